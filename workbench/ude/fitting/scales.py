"""Find the natural size of every unknown, so that nothing depends on the user's units.

The data give the size and rate of what was measured. For anything else, the size is the change
that would move some derivative by its typical rate, or some measured quantity by its spread.
"""

from typing import Any, NamedTuple

import numpy as np

from workbench.runtime.team import ALONE
from workbench.ude.equations import slices, split
from workbench.ude.fitting.probe import directions, probe_some
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.unknowns import Group, Kind

_MOST_ROWS = 2**16
# A parameter that starts at or near zero still takes steps of a useful size.
_LEAST_SHARE_OF_NATURAL_SIZE = 0.03


class Pace(NamedTuple):
    rate: np.ndarray
    """Each measured column's typical derivative."""
    lag: int
    """How many samples it takes for change to stand out from noise."""


def pace_of(problem: Problem) -> Pace:
    data, team = problem.data, problem.team
    rows = slice(max(_MOST_ROWS - team.span(len(data.t))[0], 0))
    target, t = problem.typical[rows], data.t[rows]
    series = np.searchsorted(data.offsets, np.arange(len(t)), "right")
    duration = team.sum(problem.grid.interval.sum()) / problem.all_series
    rate, lags = problem.spread / (duration or 1), []
    for place in slices(problem.measured).values():
        noise, lag = None, 1
        while lag <= max(problem.longest // 4, 1):
            change = target[lag:, place] - target[:-lag, place]
            usable = (series[lag:] == series[:-lag])[:, None] & ~np.isnan(change)
            if (size := team.moments(change[usable]).rms) > 0:
                rate[place] = size / team.moments((t[lag:] - t[:-lag])[usable.any(axis=1)]).rms
                noise = noise or size
                if size > 1.7 * noise:
                    lags.append(lag)
                    break
            lag *= 2
    return Pace(rate, min(lags, default=2))


def shortest_window(problem: Problem, pace: Pace, rows: np.ndarray) -> int:
    """Eight samples, or more if they are oversampled or too sparse to pin the states down."""
    per_row = max(problem.team.moments((~np.isnan(problem.target[rows])).sum(axis=1)).mean, 1e-3)
    return int(max(4 * max(pace.lag, 2), 3 * problem.states.shape[1] / per_row))


def measure(problem: Problem, rows: np.ndarray, pace: Pace) -> dict[str, np.ndarray]:
    """Set the scales of the unknowns. Returns the natural size of each parameter and output."""
    unknowns, places = problem.unknowns, slices(problem.state_shapes)
    state_sizes, other_sizes = np.split(_natural_sizes(problem, rows, pace), [len(places)])
    natural: dict[str, np.ndarray] = {}
    for (slot, _), size in zip(directions(problem), other_sizes, strict=True):
        natural[slot.name] = np.append(natural.get(slot.name, []), size)
    least = {name: _LEAST_SHARE_OF_NATURAL_SIZE * size[0] for name, size in natural.items()}
    for (name, place), size in zip(places.items(), state_sizes, strict=True):
        unknowns.state_scale[place] = least[f"{name}(0)"] = size
    _scale_group(unknowns.shared, unknowns.values, least)
    _scale_group(unknowns.per_series, problem.usual_per_series(), least)
    return natural


def _natural_sizes(problem: Problem, rows: np.ndarray, pace: Pace) -> np.ndarray:
    """One for each state, then one for each of `directions`: infinite if it has no effect."""
    found = probe_some(problem, rows)
    slope_effect = _typical_effect(found.slope_effect, problem.state_shapes)
    measured_effect = _typical_effect(found.measured_effect, problem.measured)
    columns = [place.start for place in slices(problem.measured).values()]
    spread, measured_rate = problem.spread[columns], pace.rate[columns]
    time_scale = np.min(spread / measured_rate)
    states = {
        name: problem.team.moments(values)
        for name, values in split(problem.states[rows], problem.state_shapes).items()
    }
    estimated = problem.team.any(problem.estimated[rows].any())
    size, rate = np.full(len(states), np.inf), np.full(len(states), np.inf)

    def from_effects() -> np.ndarray:
        rates = np.where(np.isfinite(rate), rate, size / time_scale)
        with np.errstate(divide="ignore"):
            return np.hstack([rates / slope_effect, spread / measured_effect]).min(axis=1)

    for index, (name, values) in enumerate(states.items()):
        if name not in problem.hidden and problem.trace.equations.model.observe is None:
            column = list(problem.measured).index(name)
            size[index], rate[index] = spread[column], measured_rate[column]
        elif estimated and values.varies:
            size[index] = values.std
    for _ in states:  # Each round reaches the states one equation further from the data.
        size = np.where(np.isfinite(size), size, from_effects()[: len(states)])
    size = np.where(np.isfinite(size), size, [values.rms or 1 for values in states.values()])
    return np.concatenate([size, from_effects()[len(states) :]])


def _scale_group(group: Group, values: np.ndarray, least: dict[str, float]) -> None:
    for slot in group.slots:
        value = values[slot.place]
        if slot.kind == Kind.PHYSICS:
            scale = np.maximum(np.abs(value), np.nan_to_num(least[slot.name], posinf=0))
            width = (group.upper - group.lower)[slot.place]
            group.scale[slot.place] = np.minimum(np.where(scale > 0, scale, 1), width)
        elif slot.kind == Kind.MODULE:
            group.scale[slot.place] = ALONE.moments(value).rms or 1


def _typical_effect(effect: np.ndarray, shapes: dict[str, Any]) -> np.ndarray:
    """`(direction, name)`: the RMS over points and cells, leaving out what is not finite."""
    squares = np.where(np.isfinite(effect), effect, 0) ** 2
    means = [squares[..., place].mean(axis=(0, 2)) for place in slices(shapes).values()]
    return np.sqrt(np.stack(means, axis=1))
