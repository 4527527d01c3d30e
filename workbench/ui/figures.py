"""Make matplotlib figures, for a cell or for a panel."""

import base64
import io
from html import escape
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

BAND: dict[str, Any] = {"color": "C0", "alpha": 0.25, "linewidth": 0, "label": "90% band"}
BAND_REACH = 1.645
"""In standard errors."""


class _ShownOnce(Figure):
    """A notebook shows a cell's value, and then each open figure, which would make it twice."""

    def _repr_mimebundle_(self, **_: Any) -> None:
        if "inline" in plt.get_backend():
            plt.close(self)


def new_figure(
    rows: int, columns: int, cell: tuple[float, float], **shared: Any
) -> tuple[Figure, Any]:
    size = cell[0] * columns, cell[1] * rows + 0.5
    figure = plt.figure(figsize=size, layout="constrained", FigureClass=_ShownOnce)
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def panel_figure(columns: int) -> tuple[Figure, Any]:
    """Unknown to pyplot, which only the main thread may use."""
    figure = Figure(figsize=(9.5, 3.1), layout="constrained")
    return figure, figure.subplots(1, columns)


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


def plain(name: str) -> str:
    return name.replace("$", r"\$")  # Or matplotlib reads it as mathematics.
