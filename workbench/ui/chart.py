"""Loss above memory on one time axis, as SVG.

A matplotlib frame holds the GIL for a tenth of a second, which the job would pay for. This takes a
few milliseconds, and follows the colours of the notebook's theme.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator

from workbench.runtime.memory import COMPILER_BYTES
from workbench.ui.worker import Curve, Timeline

_WIDTH, _LEFT, _RIGHT = 760, 66, 748
_LOSS_ROWS, _MEMORY_ROWS, _MEMORY_ALONE_ROWS = (216, 28), (314, 232), (138, 28)
_STROKES = {
    "training": 'stroke="#2f8be6"',
    "held-out": 'stroke="#f08c1e"',
    "memory": 'stroke="#2fa86b"',
    "GPU": 'stroke="#d65db1"',
    "GPU peak": 'stroke="#d65db1" stroke-dasharray="1 3"',
    "earlier": 'stroke="currentColor" stroke-opacity="0.35"',
    "estimate": 'stroke="#2fa86b" stroke-dasharray="4 3"',
    "budget": 'stroke="#e5484d" stroke-dasharray="4 3"',
}
_SHADE = 'fill="#9b6dd7" fill-opacity="0.22"'
_MOST_POINTS = 700

Scale = Callable[[np.ndarray], np.ndarray]


def chart(timeline: Timeline, now: float, with_loss: bool, earlier: Mapping[int, Timeline]) -> str:
    """`earlier` runs, by their numbers, are drawn behind."""
    ends = [other.memory[-1][0] for other in earlier.values() if other.memory]
    times = _round_ticks(max(now, 1, *ends), 8)
    x = _scale((0, times[-1]), (_LEFT, _RIGHT))
    panes = [_LOSS_ROWS, _MEMORY_ROWS] if with_loss else [_MEMORY_ALONE_ROWS]
    base = panes[-1][0]

    parts = []
    for start, end in timeline.compiling[:]:
        left, right = x(np.array([start, now if end is None else end]))
        parts += [
            f'<rect class="compiling" x="{left:.1f}" y="{top}" width="{right - left:.1f}" '
            f'height="{bottom - top}" {_SHADE}/>'
            for bottom, top in panes
        ]
    parts += [_text(at, base + 16, f"{t:g}") for at, t in zip(x(times), times, strict=True)]
    parts.append(_text((_LEFT + _RIGHT) / 2, base + 36, "time (s)"))
    losses, loss_names = _loss_pane(timeline, earlier, x) if with_loss else ([], [])
    memory, memory_names = _memory_pane(timeline, earlier, x, times[-1], panes[-1])
    parts += [*losses, *memory, *_legend(loss_names + memory_names + ["earlier"] * bool(earlier))]
    return (
        f'<svg viewBox="0 0 {_WIDTH} {base + 42}" role="img" aria-label="Progress of the run" '
        f'style="width:100%;max-width:{_WIDTH}px;display:block" font-size="12" fill="currentColor">'
        f"{''.join(parts)}</svg>"
    )


def _loss_pane(
    timeline: Timeline, earlier: Mapping[int, Timeline], x: Scale
) -> tuple[list[str], list[str]]:
    """Its drawing, and the names of its curves."""
    training, held_out = _log_curve(timeline.training), _log_curve(timeline.held_out)
    behind = {number: _log_curve(other.training) for number, other in earlier.items()}
    exponents = np.concatenate([training, held_out, *behind.values()])[:, 1]
    low, high = (exponents.min() - 0.08, exponents.max() + 0.08) if len(exponents) else (-3, 0)
    y, ticks = _scale((low, high), _LOSS_ROWS), _loss_ticks(low, high)
    parts = _axis("loss", _LOSS_ROWS, y(np.log10(ticks)), [f"{v:.3g}" for v in ticks])
    parts += _numbered(behind, x, y)
    parts += [_line("training", training, x, y), _line("held-out", held_out, x, y)]
    return parts, ["training", *["held-out"] * bool(len(held_out))]


def _memory_pane(
    timeline: Timeline, earlier: Mapping[int, Timeline], x: Scale, end: float, rows: tuple[int, int]
) -> tuple[list[str], list[str]]:
    curves = {"memory": _megabytes(timeline.memory)}
    if timeline.device:
        curves |= {"GPU": _megabytes(timeline.device), "GPU peak": _megabytes(timeline.device_peak)}
    behind = {number: _megabytes(other.memory) for number, other in earlier.items()}
    peak = np.concatenate([*curves.values(), *behind.values()])[:, 1].max(initial=1)
    levels = _levels(timeline, peak)
    ticks = _round_ticks(max([peak, *levels.values()]), 3)
    y = _scale((0, ticks[-1]), rows)
    curves |= {name: np.array([[0, at], [end, at]]) for name, at in levels.items()}
    parts = _axis("memory (MB)", rows, y(ticks), [f"{v:,.0f}" for v in ticks]) + _numbered(
        behind, x, y
    )
    return parts + [_line(name, curve, x, y) for name, curve in curves.items()], list(curves)


def _megabytes(curve: Curve) -> np.ndarray:
    return np.reshape(curve[:], (-1, 2)) / [1, 1e6]


def _numbered(curves: Mapping[int, np.ndarray], x: Scale, y: Scale) -> list[str]:
    return [
        _line("earlier", curve, x, y)
        + _text(float(x(curve[-1, 0])), float(y(curve[-1, 1])) - 4, str(number))
        for number, curve in curves.items()
        if len(curve)
    ]


def _levels(timeline: Timeline, peak: float) -> dict[str, float]:
    """Where the job should peak and where it must, in MB. A far budget would flatten the curve."""
    if timeline.estimate is None or timeline.budget is None:
        return {}
    added = [timeline.estimate + COMPILER_BYTES * bool(timeline.compiling), timeline.budget]
    estimate, budget = (timeline.baseline + np.array(added)) / 1e6
    return {"estimate": estimate} | ({"budget": budget} if budget < 2 * max(estimate, peak) else {})


def _log_curve(curve: Curve) -> np.ndarray:
    points = np.reshape(curve[:], (-1, 2))  # A copy, since the worker goes on adding.
    points = points[np.isfinite(points[:, 1]) & (points[:, 1] > 0)]
    return np.column_stack([points[:, 0], np.log10(points[:, 1])])


def _scale(values: tuple[float, float], pixels: tuple[int, int]) -> Scale:
    return lambda value: np.interp(value, values, pixels)


def _round_ticks(largest: float, count: int) -> np.ndarray:
    return np.asarray(MaxNLocator(count, steps=[1, 2, 5, 10]).tick_values(0, largest))


def _loss_ticks(low: float, high: float) -> np.ndarray:
    if high - low < 1:
        ticks = np.asarray(MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(10**low, 10**high))
    else:
        decades = 10.0 ** np.arange(np.floor(low), high + 1, (high - low) // 7 + 1)
        ticks = np.outer(decades, [1, 2, 5] if high - low < 2.5 else [1]).ravel()
    return ticks[(ticks >= 10**low) & (ticks <= 10**high)]


def _axis(
    title: str, rows: tuple[int, int], heights: np.ndarray, labels: Sequence[str]
) -> list[str]:
    bottom, top = rows
    middle = (bottom + top) / 2
    parts = [
        f'<rect x="{_LEFT}" y="{top}" width="{_RIGHT - _LEFT}" height="{bottom - top}" '
        'fill="none" stroke="currentColor" stroke-opacity="0.4"/>',
        f'<g transform="rotate(-90 11 {middle})">{_text(11, middle, title)}</g>',
    ]
    for y, label in zip(heights, labels, strict=True):
        parts.append(
            f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="currentColor" stroke-opacity="0.12"/>'
        )
        parts.append(_text(_LEFT - 5, y + 4, label, "end"))
    return parts


def _line(name: str, points: np.ndarray, x: Scale, y: Scale) -> str:
    if len(points) > _MOST_POINTS:  # Each stretch keeps its highest point, so no peak is lost.
        starts = np.linspace(0, len(points), _MOST_POINTS, endpoint=False).astype(int)
        points = np.maximum.reduceat(points, starts)
    pairs = " ".join(map("{:.1f},{:.1f}".format, x(points[:, 0]), y(points[:, 1])))
    return (
        f'<polyline class="{name}" points="{pairs}" fill="none" {_STROKES[name]} '
        'stroke-width="1.8" stroke-linejoin="round"/>'
    )


def _legend(names: list[str]) -> list[str]:
    swatches = {name: f'<path d="M0 14h18" stroke-width="3" {_STROKES[name]}/>' for name in names}
    swatches["compiling"] = f'<rect y="8" width="18" height="12" {_SHADE}/>'
    return [
        f'<g transform="translate({left})">{swatch}{_text(23, 18, name, "start")}</g>'
        for left, (name, swatch) in zip(
            range(_LEFT, _RIGHT, min(100, (_RIGHT - _LEFT) // len(swatches))),
            swatches.items(),
            strict=False,
        )
    ]


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'
