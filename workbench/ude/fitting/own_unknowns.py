"""Estimate initial states and per-series parameters, with the shared parameters held still."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from workbench.ude.fitting.normal_equations import Reduced
from workbench.ude.fitting.problem import Point, Problem
from workbench.ude.fitting.sweep import Derivatives, Sweep, sweep
from workbench.ude.fitting.windows import Windows

FIRST_DAMPING = 1e-4
WINDOW_GROWTH = 4
_POOR_LOSS = 0.2
_LEAST_THRESHOLD, _MOST_TIGHTENING = 1000, 10


def growing_lengths(shortest: int, longest: int) -> Iterator[int]:
    length = shortest
    while 1.5 * length < longest:
        yield length
        length *= WINDOW_GROWTH
    yield longest


def has_own_unknowns(problem: Problem, windows: Windows) -> bool:
    some_state_is_free = len(problem.set_by_model) < len(problem.state_shapes)
    some_window_is_later = len(windows) > len(windows.distinct_series)
    return some_state_is_free or some_window_is_later or len(problem.unknowns.per_series) > 0


def own_step(
    problem: Problem, windows: Windows, point: Point, here: Sweep, damping: np.ndarray | float
) -> tuple[Point, np.ndarray]:
    """Where one Gauss-Newton step leads, and what it should gain in each group of windows."""
    reduced = Reduced(problem, windows, point, here, damping)
    step = reduced.completed(np.empty(0))._replace(shared=np.zeros_like(point.shared))
    gain = np.bincount(groups(windows, point), reduced.window_gain)
    return problem.moved(point, step), gain + (reduced.series_gain if point.per_series.size else 0)


def groups(windows: Windows, point: Point) -> np.ndarray:
    """Windows that share an unknown succeed or fail together."""
    return windows.owner if point.per_series.size else np.arange(len(windows))


def settle(problem: Problem, windows: Windows, point: Point, iterations: int) -> Point:
    """Levenberg-Marquardt, with a damping for each group. Groups leave as they converge."""
    if not len(windows) or not has_own_unknowns(problem, windows):
        return point
    point = Point(point.shared, point.per_series.copy(), point.starts.copy())
    group = groups(windows, point)
    here = sweep(problem, windows, point, Derivatives.OWN, alone=True)
    damping = np.full(len(windows), FIRST_DAMPING)
    for _ in range(iterations):
        trial, gain = own_step(problem, windows, point, here, damping)
        cost = np.bincount(group, np.where(here.solved, here.cost, 0))
        count = np.bincount(group, here.count).clip(min=1)
        promising = gain > 1e-4 * cost / count + count * problem.rounding_noise(cost / count)
        active = np.flatnonzero(promising[group])
        if not len(active):
            break
        series = np.unique(windows.owner[active])
        part = Point(point.shared, trial.per_series[series], trial.starts[active])
        there = sweep(problem, windows[active], part, Derivatives.OWN, alone=True)
        new_cost = np.where(here.solved[active], there.cost, 0)
        better = (np.bincount(group[active], new_cost, len(cost)) < cost)[group[active]]
        moved = active[better]
        point.starts[moved] = trial.starts[moved]
        point.per_series[windows.owner[moved]] = trial.per_series[windows.owner[moved]]
        here.cost[moved], here.own_rows[moved] = there.cost[better], there.own_rows[better]
        damping[active] *= np.where(better, 0.2, 10)
    return point


def estimate(problem: Problem, windows: Windows, shortest: int, iterations: int) -> None:
    """Settle on ever more of each window. On a long one, a poor guess finds a false minimum."""
    point = problem.point(windows)
    for length in growing_lengths(shortest, min(windows.length, problem.longest)):
        point = settle(problem, windows.shortened(length), point, iterations)
    problem.keep(windows, point)


def estimate_new(problem: Problem, windows: Windows, shortest: int) -> None:
    """`estimate` the series that have only a first guess, unless that will do."""
    if not problem.has_own_guess and windows.length > shortest:
        new = np.isin(windows.series, windows.series[~problem.estimated[windows.first]])
        if new.any():
            estimate(problem, windows[new], shortest, iterations=4)


def reweigh(problem: Problem, windows: Windows) -> bool:
    """Fit a robust loss's threshold to the noise. False if it suits the noise as it is."""
    if (old := problem.misfit.threshold) is None:
        return False
    result = sweep(problem, windows, problem.point(windows), Derivatives.NONE)
    residual = result.path.residual[result.solved.repeat(windows.lengths)]
    least = _LEAST_THRESHOLD * problem.resolution
    misfit = problem.misfit.reweighed(residual, problem.measured, least, problem.team)
    assert misfit.threshold is not None
    # It only ever falls, so this cannot go round in circles.
    threshold = np.clip(misfit.threshold, old / _MOST_TIGHTENING, old)
    if tighter := bool((threshold < 0.85 * old).any()):
        problem.misfit = replace(misfit, threshold=threshold)
    return tighter


def estimate_thoroughly(problem: Problem, windows: Windows, shortest: int, iterations: int) -> None:
    """`estimate` one window per series, and try those that fit badly from other guesses.

    The first samples may be mere noise, as before an outbreak. They then pull a small state to the
    wrong sign, or leave a hidden one anywhere.
    """
    guess = problem.point(windows)
    estimate(problem, windows, shortest, iterations)
    best = problem.point(windows)
    result = sweep(problem, windows, best, Derivatives.NONE, alone=True)
    lengths = list(growing_lengths(shortest, int(windows.lengths.max())))
    for first, starts in product(lengths[1:4], (np.abs(guess.starts), np.abs(best.starts))):
        if not len(poor := np.flatnonzero(result.cost > _POOR_LOSS * result.count)):
            break
        some = windows[poor]
        problem.keep(some, Point(guess.shared, guess.per_series[poor], starts[poor]))
        estimate(problem, some, first, iterations)
        point = problem.point(some)
        cost = sweep(problem, some, point, Derivatives.NONE, alone=True).cost
        won = cost < result.cost[poor]
        best.starts[poor[won]], best.per_series[poor[won]] = (
            point.starts[won],
            point.per_series[won],
        )
        result.cost[poor[won]] = cost[won]
    problem.keep(windows, best)
