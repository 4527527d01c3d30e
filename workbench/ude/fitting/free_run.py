"""Estimate where each series starts, and simulate it to its end with steps that are fine enough."""

import numpy as np
from jaxtyping import Bool, Float, Int

from workbench.data.dataset import row_ranges
from workbench.runtime.devices import working_dtype
from workbench.runtime.errors import DataError
from workbench.runtime.events import warn
from workbench.ude.equations import size_of
from workbench.ude.fitting import scales, start, step_size
from workbench.ude.fitting.local import estimate, estimate_thoroughly, has_local_unknowns
from workbench.ude.fitting.noise import with_estimated_noise, with_suited_threshold
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.passes import paths_from
from workbench.ude.fitting.unknowns import Point
from workbench.ude.fitting.values import Values
from workbench.ude.fitting.windows import Windows
from workbench.ude.solution import Ending

_ITERATIONS = 30
# What halving the step may change, relative to a series' range. The error left is 15 times less.
_TOLERANCE = {"float32": 1e-4, "float64": 1e-6}


def estimate_starts(
    objective: Objective, windows: Windows, warmup: int | None
) -> tuple[Objective, Values]:
    problem, data, model = objective.problem, objective.problem.data, objective.problem.model
    free = {name: shape for name, shape in model.states.items() if name not in model.initial}
    per_series = objective.unknowns.per_series
    needed = size_of(free) + int(np.isinf(per_series.sd).sum())
    if len(short := np.flatnonzero(problem.measured_values() < needed)):
        message = (
            f"{len(short):,} of {len(data):,} series (the first is {data.ids[short[0]]}) have "
            f"fewer measured values{'' if warmup is None else ' in their warm-up'} than their "
            f"{needed} unknown initial states and parameters. Give more samples, or set states in "
            "the model's initial."
        )
        if len(short) == len(data):
            raise DataError(message)
        warn(message)
    rows = windows.rows
    start.check_start(objective, values := start.first_values(objective, rows))
    if not has_local_unknowns(objective, windows):
        return objective, values
    objective, _ = scales.measure(objective, values, rows, pace := scales.pace_of(problem))
    shortest = scales.shortest_window(problem, pace, rows)
    some = windows[np.unique(np.linspace(0, len(windows) - 1, 128).astype(int))]
    objective, _ = step_size.refine(objective, values, some.shortened(shortest), ())
    resolution = None
    while resolution != objective.resolution:
        resolution = objective.resolution
        values = estimate_thoroughly(objective, values, windows, shortest, _ITERATIONS)
        objective, _ = step_size.refine(objective, values, some, ())
    for _ in range(_ITERATIONS):
        tighter = with_suited_threshold(objective, values, windows)
        if not problem.weighing.noise:
            tighter = with_estimated_noise(tighter or objective, values, windows, 0.01) or tighter
        if tighter is None:
            break
        objective, values = tighter, estimate(tighter, values, windows, windows.length, _ITERATIONS)
    return objective, values


def run_freely(
    objective: Objective, windows: Windows, point: Point
) -> tuple[Float[np.ndarray, "row column"], Int[np.ndarray, " window"], Objective]:
    """Halve each window's steps until its path stops changing.

    Gives the states and then the observed, each window's ending, and an objective with such steps.
    A window that failed is NaN from there on.
    """
    problem, (first, implicit, _) = objective.problem, objective.resolution

    def path(objective: Objective, chosen: np.ndarray) -> np.ndarray:
        return np.hstack(paths_from(objective, *windows.select(chosen, point))[:2])

    def try_levels(chosen: np.ndarray, first: int, last: int, implicit: bool) -> None:
        waiting = np.flatnonzero(chosen)
        for level in range(first, last + 1):
            if not len(waiting):
                break
            tried = objective.resolved(level=level, implicit=implicit)
            coarse, fine = path(tried, waiting), path(tried.resolved(halved=True), waiting)
            ending[waiting], sound = _endings(coarse, fine, windows[waiting], level)
            rows = row_ranges(windows.offsets[waiting], windows.offsets[waiting + 1])
            whole[rows] = np.where(sound[:, None], fine, np.nan)
            if (done := ending[waiting] == Ending.OK).any():
                enough.append(tried)
            waiting = waiting[~done]

    width = size_of(problem.model.states) + size_of(problem.observed)
    whole, ending = (
        np.empty((windows.offsets[-1], width), working_dtype()),
        np.zeros(len(windows), int),
    )
    enough, last = [objective], max(first, step_size.STIFF_LEVEL)
    try_levels(np.ones(len(windows), bool), first, last, implicit)
    if not implicit and last < step_size.FINEST_LEVEL:
        try_levels(ending == Ending.NOT_FINITE, 0, step_size.STIFF_LEVEL, True)
    try_levels(ending != Ending.OK, last + 1, step_size.FINEST_LEVEL, implicit)
    return whole, ending, enough[-1]


def _endings(
    coarse: np.ndarray, fine: np.ndarray, windows: Windows, level: int
) -> tuple[Int[np.ndarray, " window"], Bool[np.ndarray, " row"]]:
    """Also gives the rows before each window's first failure."""
    starts, lengths = windows.offsets[:-1], windows.lengths
    finite = np.isfinite(fine).all(axis=1)
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        known = np.where(finite[:, None], fine, np.nan)
        top, bottom = np.fmax.reduceat(known, starts), np.fmin.reduceat(known, starts)
        size = (top - bottom + 0.1 * np.maximum(np.abs(top), np.abs(bottom))).repeat(
            lengths, axis=0
        )
        error = np.where(fine == coarse, 0, np.abs(fine - coarse) / size).max(axis=1)
    failed = ~(finite & step_size.good_enough(error, _TOLERANCE[fine.dtype.name], level))
    failures = np.cumsum(failed)
    sound = failures == (failures - failed)[starts].repeat(lengths)
    outcomes = [np.logical_and.reduceat(x, starts) for x in (sound, finite)]
    return np.select(outcomes, [Ending.OK, Ending.UNRESOLVED], Ending.NOT_FINITE), sound
