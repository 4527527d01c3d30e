"""Small plots as SVG. Like the chart, they are quick, safe in any thread, and follow the theme."""

from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

_HEIGHT, _LEFT, _TOP, _BOTTOM = 160, 52, 22, 126
_MOST_POINTS = 2000
_STYLES = {
    "measured": 'stroke="currentColor" stroke-opacity="0.55" stroke-linecap="round"',
    "model": 'stroke="#2f8be6"',
    "guess": 'stroke="#f08c1e"',
    "low": 'stroke="#2fa86b"',
    "high": 'stroke="#d65db1"',
    "zero": 'stroke="#2f8be6" stroke-opacity="0.6"',
    "band": 'fill="#2f8be6" fill-opacity="0.25"',
}


class Mark(NamedTuple):
    """Dots if it is "measured", the outline of an area if it is a "band", and else a line."""

    kind: str
    x: np.ndarray
    y: np.ndarray
    label: str = ""


def sketch(title: str, across: str, marks: Sequence[Mark], wide: bool = False) -> str:
    """The first mark sets the scale. The others widen it, but a blow-up does not flatten it."""
    width = 760 if wide else 380
    xs, ys = _span([mark.x for mark in marks]), _span([mark.y for mark in marks])
    low, high = _span([marks[0].y])
    ys = np.clip(ys, low - 2 * (high - low), high + 2 * (high - low))
    ys += np.array([-0.05, 0.05]) * (ys[1] - ys[0])
    right = width - 12

    def x(value: np.ndarray) -> np.ndarray:
        return _LEFT + (value - xs[0]) / (xs[1] - xs[0]) * (right - _LEFT)

    def y(value: np.ndarray) -> np.ndarray:
        return np.clip(_BOTTOM - (value - ys[0]) / (ys[1] - ys[0]) * (_BOTTOM - _TOP), -1e4, 1e4)

    box = f'x="{_LEFT}" y="{_TOP}" width="{right - _LEFT}" height="{_BOTTOM - _TOP}"'
    window = f"{_LEFT} {_TOP} {right - _LEFT} {_BOTTOM - _TOP}"
    paths = "".join(_path(mark.kind, x(mark.x), y(mark.y.astype(float))) for mark in marks)
    key = "".join(
        f'<tspan dx="8" {_STYLES[mark.kind].replace("stroke", "fill")}>{escape(mark.label)}</tspan>'
        for mark in marks
        if mark.label
    )
    labels: list[tuple[Any, Any, str, str]]
    labels = [(x(at), _BOTTOM + 14, text, "middle") for at, text in _ticks(xs, 4 + 4 * wide)]
    labels += [(_LEFT - 4, y(at) + 4, text, "end") for at, text in _ticks(ys, 4)]
    labels += [(_LEFT, _TOP - 6, title, "start"), (_LEFT, _HEIGHT - 5, across, "start")]
    texts = "".join(
        f'<text x="{left:.1f}" y="{top:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
        for left, top, text, anchor in labels
    )
    return (
        f'<svg viewBox="0 0 {width} {_HEIGHT}" role="img" aria-label="{escape(title)}" '
        f'style="width:{100 if wide else 50}%" font-size="12" fill="currentColor">'
        f'<rect {box} fill="none" stroke="currentColor" stroke-opacity="0.4"/>'
        f'<svg {box} viewBox="{window}" fill="none">{paths}</svg>{texts}'
        f'<text x="{right}" y="{_HEIGHT - 5}" text-anchor="end">{key}</text></svg>'
    )


def _span(arrays: Sequence[np.ndarray]) -> np.ndarray:
    values = np.concatenate(arrays, dtype=float)
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    margin = 0 if high > low else abs(high) / 10 or 1
    return np.array([low - margin, high + margin], float)


def _ticks(span: np.ndarray, count: int) -> list[tuple[np.ndarray, str]]:
    ticks = np.asarray(MaxNLocator(count, steps=[1, 2, 5, 10]).tick_values(*span))
    digits = 4 + int(np.log10(np.abs(span).max() / (span[1] - span[0]) + 1))
    return [(at, f"{at:.{digits}g}") for at in ticks if span[0] <= at <= span[1]]


def _path(kind: str, x: np.ndarray, y: np.ndarray) -> str:
    dots = kind == "measured"
    if dots:
        x, y = x[~np.isnan(y)], y[~np.isnan(y)]
    every = -(-len(x) // _MOST_POINTS) or 1
    x, y = x[::every], y[::every]
    known = ~np.isnan(y)
    step = "M{:.1f} {:.1f}h0" if dots else "{:.1f} {:.1f} "
    steps = "".join(map(step.format, x[known].tolist(), y[known].tolist()))
    size = np.interp(len(x), [30, 600], [5, 2]) if dots else 1.5 - 0.7 * (len(x) > 1000)
    start = "M" * (bool(steps) and not dots)
    return f'<path class="{kind}" d="{start}{steps}" stroke-width="{size:.1f}" {_STYLES[kind]}/>'
