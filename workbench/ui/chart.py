"""Loss above memory on one time axis, as SVG.

A matplotlib frame holds the GIL for a tenth of a second, which the job would pay for. This takes a
few milliseconds, and follows the colours of the notebook's theme.
"""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator

from workbench.ui.worker import Curve, Timeline

_WIDTH, _HEIGHT, _LEFT, _RIGHT = 760, 356, 66, 748
_LOSS_ROWS, _MEMORY_ROWS = (216, 28), (314, 232)
_STROKES = {
    "training": 'stroke="#2f8be6"',
    "held-out": 'stroke="#f08c1e"',
    "memory": 'stroke="#2fa86b"',
    "estimate": 'stroke="#2fa86b" stroke-dasharray="4 3"',
    "budget": 'stroke="#e5484d" stroke-dasharray="4 3"',
}
_SHADE = 'fill="#9b6dd7" fill-opacity="0.22"'
_MOST_POINTS = 700

Scale = Callable[[np.ndarray], np.ndarray]


def chart(timeline: Timeline, now: float) -> str:
    training, held_out = _log_curve(timeline.training), _log_curve(timeline.held_out)
    memory = np.reshape(timeline.memory[:], (-1, 2)) / [1, 1e6]
    times = _round_ticks(max(now, 1), 8)
    levels = _levels(timeline, memory[:, 1].max(initial=1))
    megabytes = _round_ticks(max([memory[:, 1].max(initial=1), *levels.values()]), 3)
    exponents = np.concatenate([training[:, 1], held_out[:, 1]])
    low, high = (exponents.min() - 0.08, exponents.max() + 0.08) if len(exponents) else (-3, 0)
    x = _scale((0, times[-1]), (_LEFT, _RIGHT))
    y_loss, y_memory = _scale((low, high), _LOSS_ROWS), _scale((0, megabytes[-1]), _MEMORY_ROWS)

    parts = []
    for start, end in timeline.compiling[:]:
        left, right = x(np.array([start, now if end is None else end]))
        parts += [
            f'<rect class="compiling" x="{left:.1f}" y="{top}" width="{right - left:.1f}" '
            f'height="{bottom - top}" {_SHADE}/>'
            for bottom, top in (_LOSS_ROWS, _MEMORY_ROWS)
        ]
    losses = _loss_ticks(low, high)
    parts += _axis("loss", _LOSS_ROWS, y_loss(np.log10(losses)), [f"{v:.3g}" for v in losses])
    parts += _axis(
        "memory (MB)", _MEMORY_ROWS, y_memory(megabytes), [f"{v:,.0f}" for v in megabytes]
    )
    parts += [
        _text(at, _MEMORY_ROWS[0] + 16, f"{t:g}") for at, t in zip(x(times), times, strict=True)
    ]
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "time (s)"))
    parts += [
        _line("training", training, x, y_loss),
        _line("held-out", held_out, x, y_loss),
        _line("memory", memory, x, y_memory),
        *(
            _line(name, np.array([[0, level], [times[-1], level]]), x, y_memory)
            for name, level in levels.items()
        ),
        *_legend(["training", *["held-out"] * bool(len(held_out)), "memory", *levels]),
    ]
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Loss and memory" '
        f'style="width:100%;max-width:{_WIDTH}px;display:block" font-size="12" fill="currentColor">'
        f"{''.join(parts)}</svg>"
    )


def _levels(timeline: Timeline, peak: float) -> dict[str, float]:
    """Where the job should peak and where it must, in MB. A far budget would flatten the curve."""
    if timeline.estimate is None or timeline.budget is None:
        return {}
    estimate, budget = (timeline.baseline + np.array([timeline.estimate, timeline.budget])) / 1e6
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
        for left, (name, swatch) in zip(range(_LEFT, _RIGHT, 100), swatches.items(), strict=False)
    ]


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'
