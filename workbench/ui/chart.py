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
_COLOURS = {"training": "#2f8be6", "held-out": "#f08c1e", "memory": "#2fa86b"}
_SHADE = 'fill="#9b6dd7" fill-opacity="0.22"'
_MOST_POINTS = 700

Scale = Callable[[np.ndarray], np.ndarray]


def chart(timeline: Timeline, now: float) -> str:
    training, held_out = _log_curve(timeline.training), _log_curve(timeline.held_out)
    memory = np.reshape(timeline.memory[:], (-1, 2)) / [1, 1e6]
    times = _round_ticks(max(now, 1), 8)
    megabytes = _round_ticks(memory[:, 1].max(initial=1), 3)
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
        *_legend([name for name in _COLOURS if name != "held-out" or len(held_out)]),
    ]
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Loss and memory" '
        f'style="width:100%;max-width:{_WIDTH}px;display:block" font-size="12" fill="currentColor">'
        f"{''.join(parts)}</svg>"
    )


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
        f'<polyline class="{name}" points="{pairs}" fill="none" stroke="{_COLOURS[name]}" '
        'stroke-width="1.8" stroke-linejoin="round"/>'
    )


def _legend(names: list[str]) -> list[str]:
    swatches = {name: f'y="13" height="3" fill="{_COLOURS[name]}"' for name in names}
    swatches["compiling"] = f'y="8" height="12" {_SHADE}'
    return [
        f'<rect x="{left}" width="18" {style}/>{_text(left + 23, 18, name, "start")}'
        for left, (name, style) in zip(range(_LEFT, _RIGHT, 100), swatches.items(), strict=False)
    ]


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'
