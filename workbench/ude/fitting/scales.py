"""Find the natural size of every unknown, so that nothing depends on the user's units.

The data give the size and rate of what was measured. For anything else, the size is the change
that would move some derivative by its typical rate, or some measured quantity by its spread.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from workbench.data.interpolation import replicates
from workbench.runtime.team import ALONE
from workbench.ude.equations import size_of, slices, split
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.probe import directions, probe_some
from workbench.ude.fitting.problem import Problem, durations
from workbench.ude.fitting.timeline import Rows
from workbench.ude.fitting.unknowns import Group, Kind, Vector
from workbench.ude.fitting.values import Values
from workbench.ude.model import networks

_MOST_ROWS = 2**16
# A parameter that starts at or near zero still takes steps of a useful size.
_LEAST_SHARE_OF_NATURAL_SIZE = 0.03


class Pace(NamedTuple):
    rate: Float[np.ndarray, " measured"]
    """Each measured column's typical derivative."""
    lag: int
    """How many samples it takes for change to stand out from noise."""


def pace_of(problem: Problem) -> Pace:
    data, team = problem.data, problem.team
    rows = slice(max(_MOST_ROWS - team.span(len(data.t))[0], 0))
    target, t = problem.typical_at(rows), data.t[rows]
    series = problem.series_of(np.arange(len(t)))
    duration = team.sum(durations(data, problem.model).sum()) / problem.all_series
    rate, lags = problem.spread / (duration or 1), []
    for place in slices(problem.measured).values():
        noise, lag = None, 1
        while lag <= max(problem.longest // 4, 1):
            change = target[lag:, place] - target[:-lag, place]
            usable = (series[lag:] == series[:-lag])[:, None] & ~np.isnan(change)
            elapsed = team.moments((t[lag:] - t[:-lag])[usable.any(axis=1)]).rms
            if (size := team.moments(change[usable]).rms) > 0 and elapsed > 0:
                rate[place] = size / elapsed
                noise = noise or size
                if size > 1.7 * noise:
                    lags.append(lag)
                    break
            lag *= 2
    return Pace(rate, min(lags, default=2))


def shortest_window(problem: Problem, pace: Pace, rows: Rows) -> int:
    """Eight sample times, or more if they are oversampled or too sparse to pin the states down."""
    known = ~np.isnan(problem.typical_at(rows))
    per_row = max(problem.team.moments(known.sum(axis=1)).mean, 1e-3)
    per_time = 1 / (1 - problem.team.moments(replicates(problem.data.samples)[rows]).mean)
    return int(max(4 * max(pace.lag, 2 * per_time), 3 * size_of(problem.model.states) / per_row))


def measure(
    objective: Objective, values: Values, rows: Rows, pace: Pace
) -> tuple[Objective, dict[str, np.ndarray]]:
    """The objective with new scales, and the natural size of each parameter and network output."""
    unknowns, places = objective.unknowns, slices(objective.problem.model.states)
    sizes = _natural_sizes(objective, values, rows, pace)
    natural: dict[str, np.ndarray] = {}
    for (slot, _), size in zip(directions(unknowns), sizes[len(places) :], strict=True):
        natural[slot.name] = np.append(natural.get(slot.name, []), size)
    for name in unknowns.model.lags:  # Its effect lies at its input's steps, which no probe sees.
        natural[f"lag({name})"] = np.array(
            [objective.problem.longest_interval / _LEAST_SHARE_OF_NATURAL_SIZE]
        )
    least = {name: _LEAST_SHARE_OF_NATURAL_SIZE * size[0] for name, size in natural.items()}
    states = np.empty_like(unknowns.state_scale)
    for (name, place), size in zip(places.items(), sizes, strict=False):
        states[place] = least[f"{name}(0)"] = size
    per_series = _scales(unknowns.per_series, values.usual_per_series(objective.problem), least)
    scaled = unknowns.scaled(states, per_series, _scales(unknowns.shared, values.shared, least))
    return objective._replace(unknowns=scaled), natural


def _natural_sizes(objective: Objective, values: Values, rows: Rows, pace: Pace) -> np.ndarray:
    """One for each state, then one for each of `directions`: infinite if it has no effect."""
    problem, found = objective.problem, probe_some(objective, values, rows)
    slope_effect = _typical_effect(found.slope_effect, problem.model.states)
    measured_effect = _typical_effect(found.measured_effect, problem.measured)
    columns = [place.start for place in slices(problem.measured).values()]
    spread, measured_rate = problem.spread[columns], pace.rate[columns]
    time_scale = np.min(spread / measured_rate)
    states = {
        name: problem.team.moments(path)
        for name, path in split(values.states_at(problem, rows), problem.model.states).items()
    }
    estimated = problem.team.any(values.is_current(rows).any())
    size, rate = np.full(len(states), np.inf), np.full(len(states), np.inf)
    # Until its network speaks, a hidden state may lie still, so its path is only a lower bound.
    new = {name for name, x in networks(objective.unknowns.model).items() if not x.trained}
    silent = [slot.name in new for slot, _ in directions(objective.unknowns)]
    awaits_network = np.count_nonzero(slope_effect[len(states) :][silent], axis=0)
    least = np.zeros(len(states))

    def from_effects() -> np.ndarray:
        rates = np.where(np.isfinite(rate), rate, size / time_scale)
        with np.errstate(divide="ignore"):
            return np.hstack([rates / slope_effect, spread / measured_effect]).min(axis=1)

    for index, (name, moments) in enumerate(states.items()):
        if name not in problem.hidden and problem.model.observe is None:
            column = list(problem.measured).index(name)
            size[index], rate[index] = spread[column], measured_rate[column]
        elif estimated and moments.varies:
            (least if awaits_network[index] else size)[index] = moments.std
    for _ in states:  # Each round reaches the states one equation further from the data.
        size = np.where(np.isfinite(size), size, from_effects()[: len(states)].clip(min=least))
    otherwise = [x or moments.rms or 1 for x, moments in zip(least, states.values(), strict=True)]
    size = np.where(np.isfinite(size), size, otherwise)
    return np.concatenate([size, from_effects()[len(states) :]])


def _scales(group: Group, values: Vector, least: dict[str, float]) -> Vector:
    scales = group.scale.copy()
    for slot in group.slots:
        value = values[slot.place]
        if slot.kind == Kind.PHYSICS:
            scale = np.maximum(np.abs(value), np.nan_to_num(least[slot.name], posinf=0))
            width = (group.upper - group.lower)[slot.place]
            scales[slot.place] = np.minimum(np.where(scale > 0, scale, 1), width)
        elif slot.kind == Kind.MODULE:
            scales[slot.place] = ALONE.moments(value).rms or 1
    return scales


def _typical_effect(effect: np.ndarray, shapes: dict[str, Any]) -> np.ndarray:
    """`(direction, name)`: the RMS over points and cells, leaving out what is not finite."""
    squares = np.where(np.isfinite(effect), effect, 0) ** 2
    means = [squares[..., place].mean(axis=(0, 2)) for place in slices(shapes).values()]
    return np.sqrt(np.stack(means, axis=1))
