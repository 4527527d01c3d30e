"""One description of a result, shown as text or as HTML."""

from collections.abc import Iterable
from html import escape
from typing import Any, NamedTuple

import pandas as pd

_LEFT = 'style="text-align:left;padding:2px 12px 2px 4px;line-height:1.5"'


class Summary(NamedTuple):
    title: str
    rows: list[tuple[str, str]]

    def text(self) -> str:
        width = max((len(label) for label, _ in self.rows), default=0)
        return "\n".join([self.title, *(f"  {label:{width}}  {cell}" for label, cell in self.rows)])

    def html(self) -> str:
        rows = "".join(
            f"<tr><th {_LEFT}>{escape(label)}</th><td {_LEFT}>{escape(cell)}</td></tr>"
            for label, cell in self.rows
        )
        return _in_table(self.title, rows)


class Summarised:
    """Shows its `_summary` as text in a terminal, and as a table in a notebook."""

    def _summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 or noun.endswith('s') else 's'}"


def byte_size(count: float) -> str:
    for unit, size, digits in [("TB", 1e12, 1), ("GB", 1e9, 1), ("MB", 1e6, 0), ("kB", 1e3, 0)]:
        if count >= size:
            return f"{count / size:,.{digits}f} {unit}"
    return counted(int(count), "byte")


def as_table(frame: pd.DataFrame) -> str:
    """HTML in which names stay text."""

    def shown(x: Any) -> str:
        if pd.isna(x):
            return ""
        if isinstance(x, float):  # A browser would break 1e-05 at its sign.
            return f'<span style="white-space:nowrap">{x:.4g}</span>'
        return escape(str(x))

    def row(tag: str, cells: Iterable[Any]) -> str:
        return "<tr>" + "".join(f"<{tag} {_LEFT}>{shown(x)}</{tag}>" for x in cells) + "</tr>"

    rows = [row("th", frame.columns), *(row("td", x) for x in frame.itertuples(index=False))]
    return _in_table("", "".join(rows))


def _in_table(title: str, rows: str) -> str:
    # These classes stop MathJax from reading a dollar sign in a name as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto"><b>{escape(title)}</b>'
        f'<table style="margin-left:0;table-layout:auto">{rows}</table></div>'
    )
