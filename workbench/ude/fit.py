"""Fit a model to time series."""

import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from workbench.data.dataset import Dataset
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.memory import Budget, MemoryLimit
from workbench.runtime.progress import Job, Progress, run
from workbench.runtime.stepping import stepped
from workbench.ude.fitting.checks import (
    check_data,
    check_options,
    check_parameters,
    check_resolution,
)
from workbench.ude.fitting.choice import choose
from workbench.ude.fitting.footprint import lanes_that_fit, require_room_for_data
from workbench.ude.fitting.held_out import HeldOut
from workbench.ude.fitting.method import Status
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.record import Record
from workbench.ude.fitting.resume import capture, checkpoint_for, restore
from workbench.ude.fitting.sampling import Sampler
from workbench.ude.fitting.schedule import Schedule
from workbench.ude.fitting.unknowns import Unknowns
from workbench.ude.model import UDE, require_model
from workbench.ude.result import Fit


def fit(
    model: UDE,
    data: Dataset,
    *,
    validate: Dataset | None = None,
    method: str | optax.GradientTransformation = "auto",
    batch_size: int | None = None,
    resample: bool = True,
    learning_rate: float | None = None,
    window: int | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    memory_limit: MemoryLimit = None,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: Callable[[Progress], Any] | None = None,
    progress: bool = True,
) -> Fit:
    """Train the model's parameters and networks by least squares, until the loss stops falling.

    Args:
        validate: Held-out series. Their loss is tracked, and chooses the model to keep.
        method: "auto", "gauss-newton", "adam", "lbfgs" or an Optax optimiser.
        batch_size: Series per step. Without it, Adam takes 64, and the others grow to all.
        resample: Draw a new batch at each step. If false, one sample of `batch_size` is kept.
        learning_rate: Adam's first step length, relative to each parameter's size.
        window: Samples per shooting window. Without it, windows grow to whole series.
        memory_limit: The most memory to add, such as "2GB". By default, what is free.
        checkpoint: A file to save to, at intervals and on an interrupt. The same call resumes it.
        callback: Called after each step. It may raise `StopIteration` to end the fit.
        progress: Whether to show a progress line.

    >>> import numpy as np
    >>> from workbench import Param
    >>> t = np.linspace(0, 2, 20)
    >>> model = UDE(lambda t, y, u, p: {"x": -p.k * y.x}, ["x"], {"k": Param(1)})
    >>> data = Dataset.from_arrays(t, {"x": np.exp(-3 * t)})
    >>> round(fit(model, data, progress=False).params["k"], 3)
    3.0
    """
    job = fit_job(
        model,
        data,
        validate=validate,
        method=method,
        batch_size=batch_size,
        resample=resample,
        learning_rate=learning_rate,
        window=window,
        max_steps=max_steps,
        seed=seed,
        memory_limit=memory_limit,
        checkpoint=checkpoint,
    )
    return run(job, callback, progress, saves=checkpoint is not None)


def fit_job(
    model: UDE,
    data: Dataset,
    *,
    validate: Dataset | None = None,
    method: str | optax.GradientTransformation = "auto",
    batch_size: int | None = None,
    resample: bool = True,
    learning_rate: float | None = None,
    window: int | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    memory_limit: MemoryLimit = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Job[Fit]:
    """`fit`, as a generator of progress records."""
    began = time.perf_counter()
    require_model(model)
    check_data(data, validate)
    check_options(batch_size, resample, window, max_steps, seed)
    budget = Budget.now(memory_limit)
    require_room_for_data(budget, model, data, validate)
    problem = Problem(Unknowns(model), data)
    warnings = check_parameters(problem) + check_resolution(problem)
    choice = choose(problem, method, batch_size, learning_rate)
    file = None
    if checkpoint is not None:
        options = {"method": method, "batch_size": batch_size, "resample": resample, "seed": seed}
        options |= {"learning_rate": learning_rate, "window": window}
        file = checkpoint_for(checkpoint, problem, validate, options)
    saved = file and file.resume(model)
    limit = max_steps or choice.max_steps
    sampler = Sampler(problem, choice.batch_size, resample, seed)
    problem.most_lanes = lanes_that_fit(budget, problem, choice, sampler, window, validate)
    schedule = Schedule(problem, choice.method, sampler, window, limit)
    held_out = HeldOut(validate, problem, schedule.shortest, window, seed) if validate else None
    record = Record(schedule, choice, held_out)
    record.warn(warnings)
    if saved:
        began -= saved["record"]["_history"]["seconds"].iloc[-1]
        restore(record, saved)
        if record.steps > limit:
            raise WorkbenchError(
                f"{checkpoint} has taken {record.steps:,} steps, and max_steps is {limit:,}. "
                "Raise it, or name another checkpoint."
            )
    del saved
    return (yield from stepped(_Fitting(record, limit, max_steps is None), began, file))


class _Fitting(NamedTuple):
    record: Record
    limit: int
    limit_is_ours: bool

    def step(self, began: float) -> Progress | None:
        step = self.record.schedule.step() if self.record.steps < self.limit else None
        return None if step is None else self.record.add(step, began)

    def so_far(self) -> Fit:
        return self.record.so_far()

    def capture(self, last: bool) -> Any:
        return capture(self.record, copied=last)

    def result(self, stopped: bool) -> Fit:
        if stopped or self.record.steps < self.limit:
            return self.record.result(
                Status.STOPPED if stopped else self.record.schedule.descent.status
            )
        if self.limit_is_ours:
            self.record.warn(["The fit ran out of steps. Raise max_steps, or fit its model again."])
        return self.record.result(Status.OUT_OF_STEPS)
