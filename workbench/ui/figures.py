"""Matplotlib figures as HTML, for a panel."""

import base64
import io
from html import escape
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter


def panel_figure(columns: int, rows: int = 1) -> tuple[Figure, Any]:
    """Unknown to pyplot, which only the main thread may use."""
    figure = Figure(figsize=(9.5, 3.1 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns)


def as_html(figure: Figure, description: str) -> str:
    for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)):
        if axis.get_scale() == "log":  # Its usual labels go through a parser that threads share.
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.7g}"))
            axis.set_minor_formatter(NullFormatter())
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=130)
    return png_tag(picture.getvalue(), description, "width:100%")


def png_tag(png: bytes, description: str, style: str) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img src="{source}" alt="{escape(description)}" style="{style}">'
