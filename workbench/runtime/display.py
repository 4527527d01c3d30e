"""One description of a result, shown as text or as HTML."""

from html import escape
from typing import NamedTuple


class Summary(NamedTuple):
    title: str
    rows: list[tuple[str, str]]

    def text(self) -> str:
        width = max((len(label) for label, _ in self.rows), default=0)
        return "\n".join([self.title, *(f"  {label:{width}}  {cell}" for label, cell in self.rows)])

    def html(self) -> str:
        left = 'style="text-align:left;padding:2px 12px 2px 4px;line-height:1.5"'
        rows = "".join(
            f"<tr><th {left}>{escape(label)}</th><td {left}>{escape(cell)}</td></tr>"
            for label, cell in self.rows
        )
        # These classes stop MathJax from reading a dollar sign in a name as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(self.title)}</b>'
            f'<table style="margin-left:0;table-layout:auto">{rows}</table></div>'
        )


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
