"""Measured inputs between their samples: held, linear, or a not-a-knot cubic spline.

Each kind becomes one cubic per interval, in the fraction of that interval that has passed. The
same code serves NumPy arrays on the host and traced JAX arrays.
"""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from workbench.runtime.errors import DataError, listing, suggest

KINDS = ("hold", "linear", "cubic")


def checked_kinds(interpolation: Any, inputs: Collection[str]) -> dict[str, str]:
    """The user's choice for each input. One word stands for all of them."""
    if interpolation is None:
        return {}
    chosen = (
        dict.fromkeys(inputs, interpolation) if isinstance(interpolation, str) else interpolation
    )
    if not isinstance(chosen, Mapping):
        raise DataError(f"interpolation must map inputs to {listing(KINDS)}, got {chosen!r}.")
    for name, kind in chosen.items():
        if name not in inputs:
            raise DataError(f"interpolation names {name!r}, not an input. {suggest(name, inputs)}")
        if kind not in KINDS:
            raise DataError(f"Input {name!r} has no interpolation {kind!r}. {suggest(kind, KINDS)}")
    return dict(chosen)


def guess_kind(values: np.ndarray, series: np.ndarray) -> str:
    """Hold a signal that is flat between jumps. `series` labels each of the flat `values`."""
    known = ~np.isnan(values)
    changes = (np.diff(values[known]) != 0)[np.diff(series[known]) == 0]
    bursts = np.count_nonzero(np.diff(changes.astype(int), prepend=0) == 1)
    # A smooth signal changes many times in a row. A random binary one averages two.
    isolated = changes.sum() <= 3 * bursts
    return "hold" if isolated and changes.sum() <= 2 / 3 * changes.size else "cubic"


def pieces(t: Any, values: Any, kind: str) -> Any:
    """Coefficients `(series, knot, 4)`, lowest power first. The last knot's piece is constant."""
    xp: Any = np if isinstance(values, np.ndarray) else jnp
    rise = xp.diff(values, axis=-1)
    zero = xp.zeros_like(rise)
    if kind == "hold":
        higher = [zero, zero, zero]
    elif kind == "linear" or values.shape[-1] < 3:
        higher = [rise, zero, zero]
    else:
        width = xp.diff(t, axis=-1)
        width = width / width.mean(axis=-1, keepdims=True)  # Keeps float32 clear of overflow.
        slopes = _spline_slopes(width, rise / width, xp)
        left, right = slopes[:, :-1] * width, slopes[:, 1:] * width
        higher = [left, 3 * rise - 2 * left - right, left + right - 2 * rise]
    return xp.stack([values, *(xp.pad(power, ((0, 0), (0, 1))) for power in higher)], axis=-1)


def evaluate(piece: Any, fraction: Any) -> Any:
    quadratic = piece[..., 2] + fraction * piece[..., 3]
    return piece[..., 0] + fraction * (piece[..., 1] + fraction * quadratic)


def flat_pieces(t: np.ndarray, values: np.ndarray, offsets: np.ndarray, kind: str) -> np.ndarray:
    """`pieces` for series laid end to end, as `(row, 4)`. Gaps are bridged by the same curve."""
    values = values.copy()
    for series in np.unique(np.searchsorted(offsets, np.flatnonzero(np.isnan(values)), "right")):
        rows = slice(offsets[series - 1], offsets[series])
        values[rows] = _bridged(t[rows], values[rows], kind)
    coefficients = np.empty((len(t), 4))
    lengths = np.diff(offsets)
    for length in np.unique(lengths):
        grid = offsets[:-1][lengths == length, None] + np.arange(length)
        coefficients[grid] = pieces(t[grid], values[grid], kind)
    return coefficients


def _bridged(t: np.ndarray, values: np.ndarray, kind: str) -> np.ndarray:
    known = ~np.isnan(values)
    knots = t[known]
    interval = np.searchsorted(knots, t, "right") - 1
    fraction = (t - knots[interval]) / np.append(np.diff(knots), np.inf)[interval]
    return evaluate(pieces(knots[None], values[known][None], kind)[0, interval], fraction)


def _spline_slopes(width: Any, secant: Any, xp: Any) -> Any:
    """Slopes at the knots that make the second derivative continuous."""

    def end_row(end: slice, inner: slice) -> tuple[Any, Any, Any]:
        """(diagonal, neighbour, right side), for one cubic across the outer two intervals."""
        near, far = width[:, end], width[:, inner]
        if width.shape[-1] == 2:  # Three knots allow only a parabola.
            return near, near, 2 * near * secant[:, end]
        both = near + far
        side = ((near + 2 * both) * far * secant[:, end] + near**2 * secant[:, inner]) / both
        return far, both, side

    first, last = end_row(slice(0, 1), slice(1, 2)), end_row(slice(-1, None), slice(-2, -1))
    before, after, zero = width[:, :-1], width[:, 1:], xp.zeros_like(width[:, :1])
    lower = xp.hstack([zero, after, last[1]])
    diagonal = xp.hstack([first[0], 2 * (before + after), last[0]])
    upper = xp.hstack([first[1], before, zero])
    side = xp.hstack([first[2], 3 * (after * secant[:, :-1] + before * secant[:, 1:]), last[2]])
    if xp is jnp:
        return jax.lax.linalg.tridiagonal_solve(lower, diagonal, upper, side[..., None])[..., 0]
    # End to end, the series still form one tridiagonal system.
    bands = np.stack([np.roll(upper.ravel(), 1), diagonal.ravel(), np.roll(lower.ravel(), -1)])
    return scipy.linalg.solve_banded((1, 1), bands, side.ravel()).reshape(side.shape)
