"""Fit a model to time series."""

import inspect
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

import optax

from workbench.data.dataset import Dataset
from workbench.data.shares import share_of
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.memory import Budget, MemoryLimit
from workbench.runtime.progress import Job, Progress, run
from workbench.runtime.stepping import stepped
from workbench.runtime.storage.disk import as_path
from workbench.runtime.team import Team
from workbench.ude.fitting.changes import Changes, apply
from workbench.ude.fitting.checks import (
    check_data,
    check_parameters,
    check_resolution,
)
from workbench.ude.fitting.choice import choose
from workbench.ude.fitting.footprint import lanes_that_fit, require_room_for_data
from workbench.ude.fitting.held_out import HeldOut
from workbench.ude.fitting.method import Status
from workbench.ude.fitting.misfit import checked_weighing
from workbench.ude.fitting.options import Options
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.record import Record
from workbench.ude.fitting.resume import capture, checkpoint_for, require_one_fit, restore
from workbench.ude.fitting.sampling import Sampler
from workbench.ude.fitting.schedule import Schedule
from workbench.ude.fitting.unknowns import Unknowns
from workbench.ude.model import UDE, require_model
from workbench.ude.result import Fit, covariance_of, evidence_of, with_evidence
from workbench.ude.uncertainty.seeds import one_after_another, reseeded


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
    noise: Mapping[str, float] | None = None,
    log: bool | str | Iterable[str] = False,
    robust: bool = False,
    changes: Changes | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    seeds: int = 1,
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
        noise: Each quantity's noise level, whose inverse weighs it. By default, its spread.
        log: Compare the logarithms of these quantities, or of all if true.
        robust: Use Cauchy's loss, so that outliers count for little.
        changes: Maps a step to the `learning_rate` or `batch_size` that holds from there on.
        seeds: Fit this many times from different first weights. `predict` takes their median.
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
    given = locals()
    job = fit_job(model, data, **{name: given[name] for name in default_options()})
    return run(job, callback, progress, saves=checkpoint is not None)


def default_options() -> dict[str, Any]:
    parameters = inspect.signature(fit).parameters
    return {field.name: parameters[field.name].default for field in fields(Options)}


def fit_job(model: UDE, data: Dataset, **given: Any) -> Job[Fit]:
    """`fit`, as a generator of progress records."""
    team = Team.current()
    with team.together():
        require_model(model)
        options = Options(**default_options() | given)
        if options.seeds == 1:
            return (yield from _one_fit(model, data, options, team))
        jobs: list[Callable[[], Job[Fit]]] = [
            partial(_one_fit, member, data, _for_member(options, number), team)
            for number, member in enumerate(reseeded(model, options.seeds))
        ]
        members = yield from one_after_another(jobs, lambda fit: fit.status == Status.STOPPED)
    return _best_of(members)


def _for_member(options: Options, number: int) -> Options:
    path = None if options.checkpoint is None else as_path(options.checkpoint)
    path = path and path.with_stem(f"{path.stem}.seed{number}")
    return replace(options, seed=options.seed + number, checkpoint=path)


def _best_of(fits: list[Fit]) -> Fit:
    """A fit that was cut short would only blur the finished ones."""
    members = [fit for fit in fits if fit.status != Status.STOPPED] or fits
    best = min(members, key=lambda fit: fit.loss if fit.held_out is None else fit.held_out)
    status = Status.STOPPED.value if fits[-1].status == Status.STOPPED else best.status
    return with_evidence(replace(best, members=tuple(members), status=status), evidence_of(best))


def _one_fit(model: UDE, data: Dataset, options: Options, team: Team) -> Job[Fit]:
    began, validate, window = time.perf_counter(), options.validate, options.window
    check_data(data, validate)
    weighing = checked_weighing(options.noise, options.log, options.robust, data)
    data, pool, gathers = share_of(data, team)
    budget = Budget.now(options.memory_limit)
    require_room_for_data(budget, model, data, validate)
    problem, validation = Problem(Unknowns(model), data, weighing, pool), None
    if validate is not None:
        checked_weighing(options.noise, weighing.log, options.robust, validate)
        validate, pool, _ = share_of(validate, team)
        validation = Problem(problem.unknowns, validate, weighing, pool, like=problem)
    warnings = check_parameters(problem) + check_resolution(problem)
    choice = choose(problem, options.method, options.batch_size, options.learning_rate)
    names = "method", "batch_size", "resample", "seed", "learning_rate", "window"
    settings = {name: getattr(options, name) for name in names}
    limit = options.max_steps or choice.max_steps
    if team.size > 1:
        require_one_fit(problem, settings | {"max_steps": limit, "method": choice.name}, team)
    file = None
    if options.checkpoint is not None:
        file = checkpoint_for(options.checkpoint, problem, validation, settings, team)
    saved = file and file.resume(model)
    sampler = Sampler(problem, choice.batch_size, options.resample, options.seed)
    widest = partial(lanes_that_fit, budget, problem, choice, sampler, window, validate)
    problem.most_lanes = widest()
    schedule = Schedule(problem, choice.method, sampler, window, limit)
    held_out = None
    if validation is not None:
        held_out = HeldOut(validation, problem, schedule.shortest, window, options.seed)
    record = Record(schedule, choice, held_out, gathers)
    record.warn(warnings)

    def change(step: int) -> None:
        if options.changes is not None and (found := options.changes.get(step)):
            apply(found, record, widest)

    if saved:
        history = saved["record"]["_history"]
        began -= history["seconds"].iloc[-1]
        for step in sorted(step for step in options.changes or () if step <= len(history)):
            change(step)
        restore(record, saved, team)
        if record.steps > limit:
            raise WorkbenchError(
                f"{options.checkpoint} has taken {record.steps:,} steps, and max_steps is "
                f"{limit:,}. Raise it, or name another checkpoint."
            )
    del saved
    fitting = _Fitting(record, limit, options.max_steps is None, team, change)
    result = yield from stepped(fitting, began, file, team)
    if team.size > 1:  # Later, one process might ask alone, and wait for ever.
        with suppress(WorkbenchError):
            covariance_of(result, quietly=True)
    return result


class _Fitting(NamedTuple):
    record: Record
    limit: int
    limit_is_ours: bool
    team: Team
    change: Callable[[int], None]

    def step(self, began: float) -> Progress | None:
        self.change(self.record.steps + 1)
        step = self.record.schedule.step() if self.record.steps < self.limit else None
        return None if step is None else self.record.add(step, began)

    def so_far(self) -> Fit:
        return self.record.so_far()

    def capture(self, last: bool) -> Any:
        return capture(self.record, self.team, copied=last)

    def result(self, stopped: bool) -> Fit:
        if stopped or self.record.steps < self.limit:
            return self.record.result(
                Status.STOPPED if stopped else self.record.schedule.descent.status
            )
        if self.limit_is_ours:
            self.record.warn(["The fit ran out of steps. Raise max_steps, or fit its model again."])
        return self.record.result(Status.OUT_OF_STEPS)
