"""Estimate where each series starts, and simulate it to its end with steps that are fine enough."""

import numpy as np

from workbench.runtime.devices import working_dtype
from workbench.runtime.errors import DataError
from workbench.runtime.events import warn
from workbench.ude.equations import size_of
from workbench.ude.fitting import scales, start, step_size
from workbench.ude.fitting.own_unknowns import estimate, estimate_thoroughly, reweigh
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sweep import Derivatives, sweep
from workbench.ude.fitting.windows import Windows
from workbench.ude.solution import Ending

_ITERATIONS = 30
# What halving the step may change, relative to a series' range. The error left is 15 times less.
_TOLERANCE = {"float32": 1e-4, "float64": 1e-6}


def estimate_starts(problem: Problem, windows: Windows, warmup: int | None) -> None:
    data = problem.data
    free = {
        name: shape
        for name, shape in problem.state_shapes.items()
        if name not in problem.set_by_model
    }
    needed = size_of(free) + len(problem.unknowns.per_series)
    values = problem.measured_values()
    if len(short := np.flatnonzero(values < needed)):
        message = (
            f"{len(short):,} of {len(data):,} series (the first is {data.ids[short[0]]}) have "
            f"fewer measured values{'' if warmup is None else ' in their warm-up'} than their "
            f"{needed} unknown initial states and parameters. Give more samples, or set states in "
            "the model's initial."
        )
        if len(short) == len(data):
            raise DataError(message)
        warn(message)
    start.guess_hidden_states(problem, windows.rows)
    start.check_start(problem)
    if needed:
        pace = scales.pace_of(problem)
        scales.measure(problem, windows.rows, pace)
        shortest = scales.shortest_window(problem, pace, windows.rows)
        some = windows[np.unique(np.linspace(0, len(windows) - 1, 128).astype(int))]
        step_size.refine(problem, some.shortened(shortest), Derivatives.OWN)
        steps = None
        while steps != (problem.level, problem.implicit):
            steps = problem.level, problem.implicit
            estimate_thoroughly(problem, windows, shortest, _ITERATIONS)
            step_size.refine(problem, some, Derivatives.OWN)
        while reweigh(problem, windows):
            estimate(problem, windows, windows.length, _ITERATIONS)


def simulate(problem: Problem, series: Windows) -> tuple[np.ndarray, np.ndarray, tuple[int, bool]]:
    """Halve each series' steps until its path stops changing.

    Gives the states and then the observed, each series' ending, and steps that serve for all.
    """

    def paths(windows: Windows, halved: bool) -> np.ndarray:
        path = sweep(problem, windows, problem.point(windows), Derivatives.NONE, halved=halved).path
        return np.hstack([path.states, path.observed])

    def try_levels(chosen: np.ndarray, first: int, last: int, implicit: bool) -> None:
        problem.implicit, waiting = implicit, series[chosen]
        for problem.level in range(first, last + 1):
            if not len(waiting):
                break
            coarse, fine = paths(waiting, halved=False), paths(waiting, halved=True)
            whole[waiting.rows] = fine
            ending[waiting.series] = _endings(coarse, fine, waiting.offsets[:-1], problem.level)
            if (done := ending[waiting.series] == Ending.OK).any():
                enough.append((problem.level, implicit))
            waiting = waiting[~done]

    width = problem.states.shape[1] + size_of(problem.trace.observed)
    whole = np.empty((len(problem.data.t), width), working_dtype())
    ending, implicit = np.zeros(len(series), int), problem.implicit
    enough = [(problem.level, implicit)]
    last = max(problem.level, step_size.STIFF_LEVEL)
    try_levels(np.ones(len(series), bool), problem.level, last, implicit)
    if not implicit and last < step_size.FINEST_LEVEL:
        try_levels(ending == Ending.NOT_FINITE, 0, step_size.STIFF_LEVEL, True)
    try_levels(ending != Ending.OK, last + 1, step_size.FINEST_LEVEL, implicit)
    return whole, ending, enough[-1]


def _endings(coarse: np.ndarray, fine: np.ndarray, starts: np.ndarray, level: int) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        top, bottom = np.maximum.reduceat(fine, starts), np.minimum.reduceat(fine, starts)
        size = top - bottom + 0.1 * np.maximum(np.abs(top), np.abs(bottom))
        change = np.maximum.reduceat(np.abs(fine - coarse), starts)
        error = np.where(change == 0, 0, change / size).max(axis=1)
    done = step_size.good_enough(error, _TOLERANCE[fine.dtype.name], level)
    finite = np.isfinite(size).all(axis=1)
    return np.select([done, finite], [Ending.OK, Ending.UNRESOLVED], Ending.NOT_FINITE)
