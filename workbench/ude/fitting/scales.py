"""Find the natural size of every unknown, so that nothing depends on the user's units.

The data give the size and rate of what was measured. For anything else, the size is the change
that would move some derivative by its typical rate, or some measured quantity by its spread.
"""

from typing import Any, NamedTuple

import numpy as np

from workbench.ude.equations import slices
from workbench.ude.fitting.probe import directions, probe_some
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.unknowns import Kind

_MOST_ROWS = 2**16
# A parameter that starts at or near zero still takes steps of a useful size.
_LEAST_SHARE_OF_NATURAL_SIZE = 0.03


class Pace(NamedTuple):
    rate: np.ndarray
    """Each measured column's typical derivative."""
    lag: int
    """How many samples it takes for change to stand out from noise."""


def pace_of(problem: Problem) -> Pace:
    data = problem.data
    target, t = problem.target[:_MOST_ROWS], data.t[:_MOST_ROWS]
    series = np.searchsorted(data.offsets, np.arange(len(t)), "right")
    rate, lags = problem.spread / (problem.grid.interval.sum() / len(data) or 1), []
    for place in slices(problem.measured).values():
        noise, lag = None, 1
        while lag <= max(data.lengths.max() // 4, 1):
            change = target[lag:, place] - target[:-lag, place]
            usable = (series[lag:] == series[:-lag])[:, None] & ~np.isnan(change)
            if usable.any() and (size := rms(change[usable])) > 0:
                rate[place] = size / rms((t[lag:] - t[:-lag])[usable.any(axis=1)])
                noise = noise or size
                if size > 1.7 * noise:
                    lags.append(lag)
                    break
            lag *= 2
    return Pace(rate, min(lags, default=2))


def shortest_window(problem: Problem, pace: Pace, rows: np.ndarray) -> int:
    """Eight samples, or more if they are oversampled or too sparse to pin the states down."""
    per_row = max(np.mean(~np.isnan(problem.target[rows])) * problem.target.shape[1], 1e-3)
    return int(max(4 * max(pace.lag, 2), 3 * problem.states.shape[1] / per_row))


def measure(problem: Problem, rows: np.ndarray, pace: Pace) -> dict[str, np.ndarray]:
    """Set the scales of the unknowns. Returns how far each network's outputs should reach."""
    unknowns, places = problem.unknowns, slices(problem.state_shapes)
    found = probe_some(problem, rows)
    slope_effect, measured_effect = (
        _typical_effect(effect, shapes)
        for effect, shapes in (
            (found.slope_effect, problem.state_shapes),
            (found.measured_effect, problem.measured),
        )
    )
    columns = [place.start for place in slices(problem.measured).values()]
    spread, measured_rate = problem.spread[columns], pace.rate[columns]
    time_scale = np.min(spread / measured_rate)

    size, rate = np.full(len(places), np.inf), np.full(len(places), np.inf)

    def natural() -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.hstack([rate / slope_effect, spread / measured_effect]).min(axis=1)

    for index, (name, place) in enumerate(places.items()):
        values = problem.states[rows, place]
        if name not in problem.hidden and problem.trace.equations.model.observe is None:
            column = list(problem.measured).index(name)
            size[index], rate[index] = spread[column], measured_rate[column]
        elif problem.estimated[rows].any() and values.std() > 1e-6 * rms(values):
            size[index], rate[index] = values.std(), values.std() / time_scale
    for _ in places:  # Each round reaches the states one equation further from the data.
        size = np.where(np.isfinite(size), size, natural()[: len(places)])
        rate = np.where(np.isfinite(rate), rate, size / time_scale)
    for index, place in enumerate(places.values()):
        size[index] = (
            size[index] if np.isfinite(size[index]) else rms(problem.states[rows, place]) or 1
        )
        unknowns.state_scale[place] = size[index]
    rate = np.where(np.isfinite(rate), rate, size / time_scale)

    sizes: dict[str, np.ndarray] = {}
    for (slot, _), value in zip(directions(problem), natural()[len(places) :], strict=True):
        sizes[slot.name] = np.append(sizes.get(slot.name, []), value)
    for group in (unknowns.shared, unknowns.per_series):
        values = (
            unknowns.values if group is unknowns.shared else np.median(problem.per_series, axis=0)
        )
        for slot in group.slots:
            value = values[slot.place]
            if slot.kind == Kind.PHYSICS:
                is_state = slot.name.removesuffix("(0)") in places and slot.name.endswith("(0)")
                least = (
                    size[list(places).index(slot.name[:-3])]
                    if is_state
                    else _LEAST_SHARE_OF_NATURAL_SIZE * sizes[slot.name][0]
                )
                scale = np.maximum(np.abs(value), least if np.isfinite(least) else 0)
                width = (group.upper - group.lower)[slot.place]
                group.scale[slot.place] = np.minimum(np.where(scale > 0, scale, 1), width)
            elif slot.kind == Kind.MODULE:
                group.scale[slot.place] = rms(value) or 1
    return sizes


def _typical_effect(effect: np.ndarray, shapes: dict[str, Any]) -> np.ndarray:
    """`(direction, name)`: the RMS over points and cells, leaving out what is not finite."""
    squares = np.where(np.isfinite(effect), effect, 0) ** 2
    means = [squares[..., place].mean(axis=(0, 2)) for place in slices(shapes).values()]
    return np.sqrt(np.stack(means, axis=1))


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2))) if values.size else 0.0
