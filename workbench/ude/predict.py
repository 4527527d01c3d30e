"""Simulate measured series with a model, and compare."""

from dataclasses import replace
from typing import Any

import numpy as np

from workbench.data.dataset import Dataset, row_ranges
from workbench.runtime.devices import working_dtype
from workbench.runtime.errors import DataError, whole_number
from workbench.runtime.events import warn
from workbench.runtime.memory import Budget, MemoryLimit
from workbench.ude.equations import size_of, split
from workbench.ude.fitting import scales, start, step_size
from workbench.ude.fitting.checks import require_dataset
from workbench.ude.fitting.footprint import lanes_to_predict, require_room_for_data
from workbench.ude.fitting.own_unknowns import estimate_thoroughly
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sweep import Derivatives, sweep
from workbench.ude.fitting.unknowns import Unknowns
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE, require_model
from workbench.ude.solution import Ending, Solution

_ITERATIONS = 30
# What halving the step may change, relative to a series' range. The error left is 15 times less.
_TOLERANCE = {"float32": 1e-4, "float64": 1e-6}


def predict(
    model: UDE, data: Dataset, *, warmup: int | None = None, memory_limit: MemoryLimit = None
) -> Solution:
    """Run the model freely through each series, from states estimated on its first samples.

    Initial states and per-series parameters come from the first `warmup` samples, and `.rmse` is
    over the samples after them. Without `warmup`, all samples serve for both: the error is then
    in-sample.

    >>> decay = UDE(lambda t, y, u, p: {"x": -y.x}, ["x"])
    >>> data = Dataset.from_arrays([0, 1, 2], {"x": [1, 0.368, 0.135]})
    >>> predict(decay, data, warmup=1).rmse["x"] < 1e-3
    True
    """
    require_model(model)
    require_dataset("data", data)
    longest = int(data.lengths.max())
    if warmup is not None and whole_number("warmup", warmup, least=0) >= longest:
        raise DataError(
            f"warmup={warmup} leaves nothing to predict: the longest series has {longest} samples. "
            "Lower it, or leave it out to use every sample."
        )
    budget = Budget.now(memory_limit)
    require_room_for_data(budget, model, data, None)
    # Later samples are blanked, so that not even their spread can leak into the prediction.
    warming = row_ranges(0 * data.lengths, data.lengths) < (longest if warmup is None else warmup)
    seen = {name: np.where(warming, values.T, np.nan).T for name, values in data.observed.items()}
    problem = Problem(Unknowns(model), replace(data, observed=seen))
    problem.most_lanes = lanes_to_predict(budget, problem)
    series = Windows.cut(data, np.arange(len(data)), longest)
    _estimate_starts(
        problem, series.shortened(warmup or (longest if warmup is None else 1)), warmup
    )
    path, ending = _simulate(problem, series)

    finite = np.isfinite(path).all(axis=1)
    lost = np.cumsum(~finite)
    finite = lost == (lost - ~finite)[data.offsets[:-1]].repeat(data.lengths)
    path[~finite] = np.nan
    states = split(path[:, : size_of(model.states)], model.states)
    observed = split(path[:, size_of(model.states) :], dict(sorted(problem.trace.observed.items())))
    scored = warming if warmup is None else ~warming
    rmse = {
        name: _rmse(observed[name][scored], values[scored])
        for name, values in data.observed.items()
    }
    if failed := np.count_nonzero(ending):
        warn(f"{failed:,} of {len(data):,} series could not be predicted. See .failures.")

    def by_series(flat: np.ndarray) -> Any:
        if (data.lengths == longest).all():
            return flat.reshape(len(data), longest, *flat.shape[1:])
        return np.split(flat, data.offsets[1:-1])

    states, observed = (
        {name: by_series(x) for name, x in part.items()} for part in (states, observed)
    )
    first = data.offsets[:-1]
    last = first + np.add.reduceat(finite, first, dtype=int).clip(min=1) - 1
    return Solution(
        by_series(data.t.copy()),
        states | observed | states,
        observed,
        ending,
        data.t[last] - data.t[first],
        data,
        rmse,
        warmup,
    )


def _estimate_starts(problem: Problem, windows: Windows, warmup: int | None) -> None:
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


def _simulate(problem: Problem, series: Windows) -> tuple[np.ndarray, np.ndarray]:
    """Halve each series' steps until its path stops changing. Gives states, then observed."""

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
            waiting = waiting[ending[waiting.series] != Ending.OK]

    width = problem.states.shape[1] + size_of(problem.trace.observed)
    whole = np.empty((len(problem.data.t), width), working_dtype())
    ending, implicit = np.zeros(len(series), int), problem.implicit
    last = max(problem.level, step_size.STIFF_LEVEL)
    try_levels(np.ones(len(series), bool), problem.level, last, implicit)
    if not implicit and last < step_size.FINEST_LEVEL:
        try_levels(ending == Ending.NOT_FINITE, 0, step_size.STIFF_LEVEL, True)
    try_levels(ending != Ending.OK, last + 1, step_size.FINEST_LEVEL, implicit)
    return whole, ending


def _endings(coarse: np.ndarray, fine: np.ndarray, starts: np.ndarray, level: int) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        top, bottom = np.maximum.reduceat(fine, starts), np.minimum.reduceat(fine, starts)
        size = top - bottom + 0.1 * np.maximum(np.abs(top), np.abs(bottom))
        change = np.maximum.reduceat(np.abs(fine - coarse), starts)
        error = np.where(change == 0, 0, change / size).max(axis=1)
    done = step_size.good_enough(error, _TOLERANCE[fine.dtype.name], level)
    finite = np.isfinite(size).all(axis=1)
    return np.select([done, finite], [Ending.OK, Ending.UNRESOLVED], Ending.NOT_FINITE)


def _rmse(predicted: np.ndarray, measured: np.ndarray) -> float:
    errors = (predicted - measured)[~np.isnan(measured)]
    return (
        float(np.sqrt(np.mean(np.where(np.isnan(errors), np.inf, errors) ** 2)))
        if errors.size
        else np.nan
    )
