"""Simulate measured series with a model, and compare."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.data.dataset import Dataset, row_ranges
from workbench.runtime.errors import DataError, WorkbenchError, whole_number
from workbench.runtime.events import warn
from workbench.runtime.memory import Budget, MemoryLimit
from workbench.ude.equations import size_of, split
from workbench.ude.fitting.checks import require_dataset
from workbench.ude.fitting.footprint import lanes_to_predict, require_room_for_data
from workbench.ude.fitting.free_run import estimate_starts, simulate
from workbench.ude.fitting.misfit import Weighing, checked_weighing
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.unknowns import Unknowns
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE, require_model
from workbench.ude.result import Fit, covariance_of, weighing_of
from workbench.ude.solution import Ending, Solution
from workbench.ude.uncertainty.bands import path_errors
from workbench.ude.uncertainty.seeds import median_and_spread


def predict(
    model: UDE | Fit,
    data: Dataset,
    *,
    warmup: int | None = None,
    noise: Mapping[str, float] | None = None,
    log: bool | str | Iterable[str] = False,
    robust: bool = False,
    memory_limit: MemoryLimit = None,
) -> Solution:
    """Run the model freely through each series, from states estimated on its first samples.

    Initial states and per-series parameters come from the first `warmup` samples, and `.rmse` is
    over the samples after them. Without `warmup`, all samples serve for both: the error is then
    in-sample. `noise`, `log` and `robust` weigh those samples as they do in `fit`.

    Given a fit in place of its model, it weighs them as the fit found best, and the result has
    `.stderr`. For a fit of several `seeds`, it gives their median and spread.

    >>> decay = UDE(lambda t, y, u, p: {"x": -y.x}, ["x"])
    >>> data = Dataset.from_arrays([0, 1, 2], {"x": [1, 0.368, 0.135]})
    >>> predict(decay, data, warmup=1).rmse["x"] < 1e-3
    True
    """
    require_dataset("data", data)
    covariance = None
    if isinstance(model, Fit):
        if noise is not None or log or robust:
            raise WorkbenchError("A fit brings its own noise, log and robust. Pass its .model.")
        models = [member.model for member in model.members or [model]]
        covariance = covariance_of(model) if len(models) == 1 else None
        noise, log, robust = weighing_of(model, data, measured_noise=bool(covariance)) or Weighing()
    else:
        models = [require_model(model)]
    longest = int(data.lengths.max())
    if warmup is not None and whole_number("warmup", warmup, least=0) >= longest:
        raise DataError(
            f"warmup={warmup} leaves nothing to predict: the longest series has {longest} samples. "
            "Lower it, or leave it out to use every sample."
        )
    budget = Budget.now(memory_limit)
    require_room_for_data(budget, models[0], data, None)
    # Later samples are blanked, so that not even their spread can leak into the prediction.
    warming = row_ranges(0 * data.lengths, data.lengths) < (longest if warmup is None else warmup)
    seen = {name: np.where(warming, values.T, np.nan).T for name, values in data.observed.items()}
    weighing = checked_weighing(noise, log, robust, known_data := replace(data, observed=seen))
    series = Windows.cut(data, np.arange(len(data)), longest)
    opening = series.shortened(warmup or (longest if warmup is None else 1))

    paths, endings, errors = [], [], None
    for member in models:
        problem = Problem(Unknowns(member), known_data, weighing)
        problem.most_lanes = lanes_to_predict(budget, problem, len(models), covariance is not None)
        estimate_starts(problem, opening, warmup)
        path, ending, steps = simulate(problem, series)
        path[~_until_lost(np.isfinite(path).all(axis=1), data)] = np.nan
        paths.append(path)
        endings.append(ending)
    if covariance:
        problem.level, problem.implicit = steps
        size = problem.misfit.weight[0] * covariance.noise[next(iter(problem.measured))]
        errors = path_errors(problem, series, opening, covariance.factor, size) + 0 * path
    elif len(models) > 1:
        path, errors = median_and_spread(paths)
        failures = np.count_nonzero(endings, axis=0)
        ending = np.where(failures < len(models), Ending.OK, ending)
        if some := np.count_nonzero(failures[ending == Ending.OK]):
            warn(f"In {some:,} series some seeds failed, and the median is of the others.")
    if failed := np.count_nonzero(ending):
        warn(f"{failed:,} of {len(data):,} series could not be predicted. See .failures.")
    return _solution(problem, data, path, errors, ending, warming, warmup)


def _until_lost(finite: np.ndarray, data: Dataset) -> np.ndarray:
    lost = np.cumsum(~finite)
    return lost == (lost - ~finite)[data.offsets[:-1]].repeat(data.lengths)


def _solution(
    problem: Problem,
    data: Dataset,
    path: np.ndarray,
    errors: np.ndarray | None,
    ending: np.ndarray,
    warming: np.ndarray,
    warmup: int | None,
) -> Solution:
    def by_series(flat: np.ndarray) -> Any:
        if (data.lengths == data.lengths[0]).all():
            return flat.reshape(len(data), data.lengths[0], *flat.shape[1:])
        return np.split(flat, data.offsets[1:-1])

    def by_name(flat: np.ndarray) -> list[dict[str, Any]]:
        """The states, and the observed."""
        shapes = problem.state_shapes, dict(sorted(problem.trace.observed.items()))
        return list(map(split, np.hsplit(flat, [size_of(problem.state_shapes)]), shapes))

    states, observed = by_name(path)
    scored = warming if warmup is None else ~warming
    rmse = {name: _rmse(observed[name][scored], x[scored]) for name, x in data.observed.items()}
    states, observed = (
        {name: by_series(x) for name, x in part.items()} for part in (states, observed)
    )
    stderr = None
    if errors is not None:
        stderr = {name: by_series(x) for part in by_name(errors) for name, x in part.items()}
    first, finite = data.offsets[:-1], np.isfinite(path).all(axis=1)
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
        stderr,
    )


def _rmse(predicted: np.ndarray, measured: np.ndarray) -> float:
    errors = (predicted - measured)[~np.isnan(measured)]
    return (
        float(np.sqrt(np.mean(np.where(np.isnan(errors), np.inf, errors) ** 2)))
        if errors.size
        else np.nan
    )
