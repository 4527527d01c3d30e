"""Keep the history of a fit, and turn it into progress records and a result."""

import time
from typing import Any

import numpy as np
import pandas as pd

from workbench.runtime.errors import listing
from workbench.runtime.events import warn
from workbench.runtime.progress import Progress
from workbench.ude.fitting.choice import Choice
from workbench.ude.fitting.descent import Step
from workbench.ude.fitting.held_out import HeldOut
from workbench.ude.fitting.method import Score, Status
from workbench.ude.fitting.own_unknowns import estimate, estimate_new
from workbench.ude.fitting.schedule import Schedule
from workbench.ude.fitting.unknowns import Kind
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE
from workbench.ude.neural import with_fields
from workbench.ude.param import Param
from workbench.ude.result import Fit

# A held-out loss is itself noisy. A finished fit gives way only to a clearly better earlier model.
_CLEARLY_BETTER = 0.02


class Record:
    def __init__(self, schedule: Schedule, choice: Choice, held_out: HeldOut | None) -> None:
        self.schedule, self.choice, self.held_out = schedule, choice, held_out
        self._problem = schedule.problem
        self._notes = list(choice.notes)
        self._first_values = self._problem.unknowns.values
        self._history: list[dict[str, Any]] = []

    def warn(self, messages: list[str]) -> None:
        self._notes += messages
        for message in messages:
            warn(message)

    def add(self, step: Step, began: float) -> Progress:
        number, (failed, loss), held_out = len(self._history) + 1, step.score, None
        if self.held_out and (number - 1) % self.choice.method.steps_per_check == 0:
            held_out = self.held_out.check(number, step.score).loss
        row: dict[str, Any] = {
            "step": number,
            "seconds": time.perf_counter() - began,
            "loss": loss,
            "held_out": held_out,
        }
        self._history.append(row | {"series": step.series, "window": step.window, "failed": failed})
        return Progress(**row, activity=self._activity(step), model=self._snapshot())

    def result(self, status: Status) -> Fit:
        descent = self.schedule.descent
        self.schedule.undo_attempt()
        descent.keep_best()
        score, held_out = self._chosen(status, descent.score)
        self._notes += ["The equations are stiff, so steps were implicit."] * self._problem.implicit
        self.warn(self.schedule.notes)
        if status == Status.STALLED:
            self.warn([_STALLED])
        if status in {Status.CONVERGED, Status.STALLED} and (stuck := self._stuck()):
            self.warn([f"{listing(stuck)} {_STUCK}"])
        if failed := max(score.failed, np.isinf(descent.series_loss).sum()):
            self.warn([f"{failed:,} {_FAILED}"])
        self._estimate_every_series()
        return self._fit(status, score, held_out)

    def so_far(self) -> Fit:
        """The model as it stands. Unlike `result`, this changes nothing."""
        last = self._history[-1]
        return self._fit(Status.STOPPED, Score(last["failed"], last["loss"]), None)

    @property
    def steps(self) -> int:
        return len(self._history)

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self._history).astype({"held_out": float})

    def _fit(self, status: Status, score: Score, held_out: float | None) -> Fit:
        model, params = self._fitted()
        return Fit(
            model=model,
            params=params,
            status=status.value,
            method=self.choice.name,
            loss=score.loss,
            held_out=held_out,
            series_used=int(np.count_nonzero(~np.isnan(self.schedule.descent.series_loss))),
            history=self.table(),
            notes=tuple(self._notes),
        )

    def _chosen(self, status: Status, score: Score) -> tuple[Score, float | None]:
        """Go back to the model that did best on held-out data. Gives its two losses."""
        if self.held_out is None:
            return score, None
        last, unknowns = self.held_out.check(len(self._history), score), self._problem.unknowns
        best, margin = self.held_out.best, 0 if status == Status.STOPPED else _CLEARLY_BETTER
        # Physics alone does not overfit: its converged answer is the least-squares one.
        settled = status == Status.CONVERGED and unknowns.shared.mask(Kind.PHYSICS).all()
        if settled or not best.score.beats(last, margin):
            return score, last.loss
        unknowns.adopt(best.model)
        self._notes.append(f"The model is that of step {best.step}, the best on held-out data.")
        return best.training, best.score.loss

    def _stuck(self) -> list[str]:
        problem = self._problem
        moved = problem.unknowns.values != self._first_values
        return [
            slot.name
            for slot in problem.unknowns.shared.slots
            if slot.kind == Kind.PHYSICS
            and slot.name in set(problem.without_effect) - set(problem.trace.unused)
            and not slot.name.endswith("(0)")
            and not moved[slot.place].any()
        ]

    def _activity(self, step: Step) -> str:
        data = self._problem.data
        parts = {
            f"{self.choice.name} on {step.series:,} of {len(data):,} series": True,
            "physics only": not self.schedule.stage.trains_networks,
            f"windows of {step.window}": step.window < data.lengths.max(),
            f"{step.score.failed:,} failed": step.score.failed,
        }
        return ", ".join(part for part, applies in parts.items() if applies)

    def _snapshot(self, per_series: np.ndarray | None = None) -> UDE:
        kinds = tuple(sorted(self._problem.data.interpolation.items()))
        return with_fields(self._problem.unknowns.snapshot(per_series), _interpolation=kinds)

    def _estimate_every_series(self) -> None:
        """Series outside the last sample still hold older estimates of their own, or none."""
        problem, schedule = self._problem, self.schedule
        if len(problem.unknowns.per_series):
            windows = Windows.cut(problem.data, np.arange(len(problem.data)), schedule.window)
            estimate_new(problem, windows, schedule.shortest)
            estimate(problem, windows, schedule.window, iterations=10)

    def _fitted(self) -> tuple[UDE, dict[str, Any]]:
        problem, group = self._problem, self._problem.unknowns.per_series
        model = self._snapshot(np.median(problem.per_series, axis=0))
        initial = {f"{name}(0)": x for name, x in model.initial.items() if isinstance(x, Param)}
        params = {name: _plain(value) for name, value in (model.params | initial).items()}
        for slot in group.slots:
            params[slot.name] = problem.per_series[:, slot.place].reshape(-1, *slot.shape)
        return model, params


def _plain(parameter: Any) -> Any:
    value = parameter.value if isinstance(parameter, Param) else parameter
    return value.item() if isinstance(value, np.ndarray) and not value.ndim else value


_STALLED = (
    "The fit stalled: the loss stopped falling short of a minimum. Try other starting values, "
    "bounds that keep the equations finite, float64, another learning rate or a larger batch."
)
_STUCK = (
    "never moved, because the equations have no derivative in it there. Start it elsewhere, or "
    "if it sets a threshold, smooth the step with jax.nn.sigmoid."
)
_FAILED = (
    "series blew up or turned to NaN, and the loss leaves them out. "
    "predict(fit.model, data).failures says which and where."
)
