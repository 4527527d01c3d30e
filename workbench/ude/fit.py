"""Fit a model to time series."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import optax
import pandas as pd

from workbench.data.dataset import Dataset
from workbench.runtime.errors import DataError, WorkbenchError, listing, whole_number
from workbench.runtime.events import warn
from workbench.runtime.progress import Job, Progress, Stop, run
from workbench.ude.fitting import start
from workbench.ude.fitting.choice import choose
from workbench.ude.fitting.descent import Step
from workbench.ude.fitting.held_out import HeldOut
from workbench.ude.fitting.method import Score, Status
from workbench.ude.fitting.own_unknowns import estimate, estimate_new
from workbench.ude.fitting.problem import Problem, require_dataset
from workbench.ude.fitting.sampling import Sampler
from workbench.ude.fitting.schedule import Schedule
from workbench.ude.fitting.unknowns import Unknowns
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE, require_model
from workbench.ude.neural import with_fields
from workbench.ude.param import Param
from workbench.ude.result import Fit

# A held-out loss is itself noisy. A finished fit gives way only to a clearly better earlier model.
_CLEARLY_BETTER = 0.02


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
        callback: Called after each step. It may raise `StopIteration` to end the fit.
        progress: Whether to show a progress line.

    >>> t = np.linspace(0, 2, 20)
    >>> model = UDE(lambda t, y, u, p: {"x": -p.k * y.x}, ["x"], {"k": Param(1)})
    >>> data = Dataset.from_arrays(t, {"x": np.exp(-3 * t)})
    >>> round(fit(model, data, progress=False).params["k"], 3)
    3.0
    """
    if callback is not None and not callable(callback):
        raise WorkbenchError(f"callback must be a function of the progress, got {callback!r}.")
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
    )
    return run(job, callback, progress)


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
) -> Job[Fit]:
    """`fit`, as a generator of progress records."""
    began = time.perf_counter()
    require_model(model)
    require_dataset("data", data)
    for name, value, least in (
        ("batch_size", batch_size, 1),
        ("window", window, 2),
        ("max_steps", max_steps, 1),
    ):
        if value is not None:
            whole_number(name, value, least)
    if not resample and batch_size is None:
        raise WorkbenchError(
            "resample=False keeps one sample of batch_size series. Give batch_size."
        )
    problem = Problem(Unknowns(model), data)
    warnings = _check_fittable(problem)
    choice = choose(problem, method, batch_size, learning_rate)
    limit = max_steps or choice.max_steps
    sampler = Sampler(problem, choice.batch_size, resample, whole_number("seed", seed, least=0))
    schedule = Schedule(problem, choice.method, sampler, window, limit)
    held_out = None if validate is None else _held_out(schedule, validate, window, seed)
    for message in warnings:
        warn(message)

    history: list[dict[str, Any]] = []
    steps, waiting = schedule.steps(), 0.0
    try:
        while len(history) < limit:
            step = next(steps)
            snapshot, number, held_out_loss = _snapshot(problem), len(history) + 1, None
            if held_out and (number - 1) % choice.method.steps_per_check == 0:
                held_out_loss = held_out.check(number, step.score).loss
            paused = time.perf_counter()
            seconds, activity = paused - began - waiting, _activity(choice.name, step, schedule)
            history.append(
                {
                    "step": number,
                    "seconds": seconds,
                    "loss": step.score.loss,
                    "held_out": held_out_loss,
                }
                | {"series": step.series, "window": step.window, "failed": step.score.failed}
            )
            yield Progress(number, step.score.loss, seconds, activity, held_out_loss, snapshot)
            waiting += time.perf_counter() - paused
        status = Status.OUT_OF_STEPS
    except StopIteration as finished:
        status = finished.value
    except Stop:
        status = Status.STOPPED

    schedule.descent.keep_best()
    score, notes, held_out_loss = schedule.descent.score, choice.notes + warnings, None
    if held_out:
        last = held_out.check(len(history), score)
        held_out_loss, best = last.loss, held_out.best
        if best.score.beats(last, 0 if status == Status.STOPPED else _CLEARLY_BETTER):
            problem.unknowns.adopt(best.model)
            score, held_out_loss = best.training, best.score.loss
            notes.append(f"The model is that of step {best.step}, which did best on held-out data.")
    warnings = schedule.notes + _closing_warnings(status, score, asked_to_end=max_steps is not None)
    for message in warnings:
        warn(message)
    fitted, params = _fitted(schedule)
    table = pd.DataFrame(history).astype({"held_out": float})
    used = int(schedule.descent.series_used.sum())
    return Fit(
        fitted,
        params,
        status.value,
        choice.name,
        score.loss,
        held_out_loss,
        used,
        table,
        (*notes, *warnings),
    )


def _check_fittable(problem: Problem) -> list[str]:
    unknowns, data = problem.unknowns, problem.data
    trained = {slot.name for slot in unknowns.shared.slots + unknowns.per_series.slots}
    unused = problem.trace.unused
    if not trained - set(unused):
        why = (
            f"the equations never use {listing(sorted(trained))}"
            if trained
            else "every parameter is fixed"
        )
        raise WorkbenchError(
            f"There is nothing to fit: {why}. Wrap a number in Param(...) or add a Neural(...), "
            "and read it as p.name. To estimate only initial states, use predict."
        )
    for name, values in data.observed.items():
        if np.isnan(values).all():
            raise DataError(f"{name!r} has no measured value. Leave it out of observed.")
    if data.lengths.max() < 2:
        raise DataError(
            "Each series has one sample, which shows no change. Check the series column."
        )
    if not unused:
        return []
    return [
        f"The equations never use {listing(unused)}, so the data say nothing about it. "
        f"Read it as p.{unused[0]}, or remove it from params."
    ]


def _held_out(schedule: Schedule, validate: Dataset, window: int | None, seed: int) -> HeldOut:
    require_dataset("validate", validate)
    training = schedule.problem
    for role in ("observed", "inputs", "constants"):
        if names := getattr(training.data, role).keys() ^ getattr(validate, role).keys():
            raise DataError(
                f"validate needs the same {role} as data, and differs at {listing(names)}."
            )
    if all(np.isnan(values).all() for values in validate.observed.values()):
        raise DataError("validate has no measured value.")
    problem = Problem(training.unknowns, validate, like=training)
    start.guess_hidden_states(problem, np.arange(len(validate.t)))
    return HeldOut(problem, training, schedule.shortest, window or len(validate.t), seed)


def _activity(method: str, step: Step, schedule: Schedule) -> str:
    problem, physics = schedule.problem, "" if schedule.stage.trains_networks else ", physics only"
    windows = f", windows of {step.window}" if step.window < problem.data.lengths.max() else ""
    failed = f", {step.score.failed:,} failed" if step.score.failed else ""
    return f"{method} on {step.series:,} of {len(problem.data):,} series{physics}{windows}{failed}"


def _closing_warnings(status: Status, score: Score, asked_to_end: bool) -> list[str]:
    warnings = []
    if status == Status.STALLED:
        warnings.append(
            "The fit stalled: the loss stopped falling short of a minimum. Try other starting "
            "values, bounds that keep the equations finite, float64, or another learning rate."
        )
    if status == Status.OUT_OF_STEPS and not asked_to_end:
        warnings.append("The fit ran out of steps. Raise max_steps, or fit its model again.")
    if score.failed:
        warnings.append(
            f"{score.failed:,} series blew up or turned to NaN, and the loss leaves them out. "
            "predict(fit.model, data).failures says which and where."
        )
    return warnings


def _snapshot(problem: Problem, per_series: np.ndarray | None = None) -> UDE:
    kinds = tuple(sorted(problem.data.interpolation.items()))
    return with_fields(problem.unknowns.snapshot(per_series), _interpolation=kinds)


def _fitted(schedule: Schedule) -> tuple[UDE, dict[str, Any]]:
    problem = schedule.problem
    group = problem.unknowns.per_series
    if len(group):  # Series outside the last sample still hold older estimates, or none.
        windows = Windows.cut(problem.data, np.arange(len(problem.data)), schedule.window)
        estimate_new(problem, windows, schedule.shortest)
        estimate(problem, windows, schedule.window, iterations=10)
    model = _snapshot(problem, np.median(problem.per_series, axis=0))
    initial = {
        f"{name}(0)": value for name, value in model.initial.items() if isinstance(value, Param)
    }
    params = {}
    for name, value in (model.params | initial).items():
        value = value.value if isinstance(value, Param) else value
        params[name] = value.item() if isinstance(value, np.ndarray) and not value.ndim else value
    for slot in group.slots:
        params[slot.name] = problem.per_series[:, slot.place].reshape(-1, *slot.shape)
    return model, params
