"""Estimate the local unknowns, initial states and per-series parameters, with the rest held."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.passes import Linearisation, Simulation, linearise, paths_from, simulate
from workbench.ude.fitting.problem import columns_of
from workbench.ude.fitting.schur import Reduced
from workbench.ude.fitting.unknowns import Point, Vector
from workbench.ude.fitting.values import Values
from workbench.ude.fitting.windows import Indices, Windows

FIRST_DAMPING = 1e-4
WINDOW_GROWTH = 4
_POOR_LOSS, _CLEARLY_BETTER = 0.2, 0.5


def growing_lengths(shortest: int, longest: int) -> Iterator[int]:
    length = shortest
    while 1.5 * length < longest:
        yield length
        length *= WINDOW_GROWTH
    yield longest


def has_local_unknowns(objective: Objective, windows: Windows) -> bool:
    model = objective.problem.model
    some_state_is_free = len(model.initial) < len(model.states)
    some_window_is_later = (windows.first > objective.problem.data.offsets[windows.series]).any()
    return some_state_is_free or some_window_is_later or len(objective.unknowns.per_series) > 0


def groups(here: Simulation) -> Indices:
    """Windows that share an unknown or a tie succeed or fail together."""
    if here.point.per_series.size:
        return here.windows.owner
    return np.cumsum(~here.windows.follows | (here.ends is None)) - 1


def local_step(here: Linearisation, damping: np.ndarray | float) -> tuple[Point, np.ndarray]:
    """Where one Gauss-Newton step leads, and what it should gain in each group of windows."""
    reduced, simulation = Reduced(here, damping), here.simulation
    gain = np.bincount(groups(simulation), reduced.window_gain)
    moved = simulation.objective.unknowns.moved(simulation.point, reduced.completed(np.empty(0)))
    return moved, gain + (reduced.series_gain if simulation.point.per_series.size else 0)


def settle(objective: Objective, windows: Windows, point: Point, iterations: int) -> Point:
    """Levenberg-Marquardt, with a damping for each group. Groups leave as they converge."""
    if not len(windows) or not has_local_unknowns(objective, windows):
        return point
    point = Point(point.shared, point.per_series.copy(), point.starts.copy())
    active, damping = np.arange(len(windows)), np.full(len(windows), FIRST_DAMPING)
    for _ in range(iterations):
        some, start = windows.select(active, point)
        here = linearise(simulate(objective, some, start, alone=True), ())
        (trial, gain), before = local_step(here, damping[active]), here.simulation
        group = groups(before)
        cost = np.bincount(group, np.where(before.solved, before.cost, 0))
        count = np.bincount(group, before.count).clip(min=1)
        noise = count * objective.problem.rounding_noise(cost / count)
        promising = (gain > 1e-4 * cost / count + noise)[group]
        if not promising.any():
            break
        after = simulate(objective, *some.select(promising, trial), alone=True)
        new_cost = np.where(before.solved[promising], after.cost, 0)
        better = (np.bincount(group[promising], new_cost, len(cost)) < cost)[group] & promising
        point.starts[active[better]] = trial.starts[better]
        point.per_series[windows.owner[active[better]]] = trial.per_series[some.owner[better]]
        damping[active] *= np.where(better, 0.2, 10)
        active = active[promising]
    return point


def estimate(
    objective: Objective, values: Values, windows: Windows, shortest: int, iterations: int
) -> Values:
    """Settle on ever more of each window. On a long one, a poor guess finds a false minimum."""
    point = values.at(objective.problem, windows)
    for length in growing_lengths(shortest, min(windows.length, objective.problem.longest)):
        point = settle(objective, windows.shortened(length), point, iterations)
    return values.keeping(windows, point)


def estimate_new(objective: Objective, values: Values, windows: Windows, shortest: int) -> Values:
    """`estimate` the series that have only a first guess, unless that will do."""
    if objective.starts_are_measured or windows.length <= shortest:
        return values
    new = np.isin(windows.series, windows.series[~values.is_current(windows.first)])
    return estimate(objective, values, windows[new], shortest, 4) if new.any() else values


def guided_starts(objective: Objective, values: Values, windows: Windows) -> Vector:
    """The states at each window's start, if the measured ones drive the hidden ones up to there.

    A position is then the integral of a measured speed, which puts it in the right well of two.
    """
    problem, objective = objective.problem, objective._replace(ties=None, guided=True)
    starts = values.forgetting_states().states_at(problem, windows.first)
    if problem.hidden:
        whole = Windows.cut(problem.data, np.unique(windows.series), problem.longest)
        # A guess can do with long steps, as long as they are stable.
        for level in dict.fromkeys(
            [min(objective.resolution.level, 0), objective.resolution.level]
        ):
            point = values.at(problem, whole)
            states = paths_from(objective.resolved(level=level), whole, point).states
            if np.isfinite(states).all():
                break
        hidden = columns_of(problem.hidden, problem.model.states)
        starts[:, hidden] = states[np.searchsorted(whole.rows, windows.first)][:, hidden]
    return starts


def with_better_starts(
    objective: Objective, values: Values, windows: Windows, starts: Vector
) -> Values:
    """Each window takes its entry of `starts`, if that fits better than the start that it has."""
    objective, point = objective._replace(ties=None), values.at(objective.problem, windows)
    old = simulate(objective, windows, point, alone=True).cost
    new = simulate(objective, windows, point._replace(starts=starts), alone=True).cost
    margin = np.where(values.is_current(windows.first), _CLEARLY_BETTER, 1)
    better = (new <= margin * old) & np.isfinite(new) & np.isfinite(starts).all(axis=1)
    return values.with_states(windows.first[better], starts[better])


def estimate_thoroughly(
    objective: Objective, values: Values, windows: Windows, shortest: int, iterations: int
) -> Values:
    """`estimate` one window per series, and try those that fit badly from other guesses.

    The first samples may be mere noise, as before an outbreak. They then pull a small state to the
    wrong sign, or leave a hidden one anywhere.
    """
    problem = objective.problem
    guess = values.at(problem, windows)
    values = estimate(objective, values, windows, shortest, iterations)
    first_try = simulate(objective, windows, values.at(problem, windows), alone=True)
    cost, other_starts = first_try.cost.copy(), np.abs([guess.starts, first_try.point.starts])
    lengths = list(growing_lengths(shortest, int(windows.lengths.max())))
    for first, starts in product(lengths[1:4], other_starts):
        if not len(poor := np.flatnonzero(cost > _POOR_LOSS * first_try.count)):
            break
        some, start = windows.select(poor, guess._replace(starts=starts))
        found = estimate(objective, values.keeping(some, start), some, first, iterations)
        tried = simulate(objective, some, found.at(problem, some), alone=True)
        won = tried.cost < cost[poor]
        values, cost[poor[won]] = values.keeping(*some.select(won, tried.point)), tried.cost[won]
    return values
