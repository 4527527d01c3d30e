"""Keep the history of a fit, and turn it into progress records and a result."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from workbench.runtime.devices import working_dtype
from workbench.runtime.errors import listing
from workbench.runtime.events import warn
from workbench.runtime.progress import Progress
from workbench.ude.fitting.choice import Choice
from workbench.ude.fitting.descent import Step
from workbench.ude.fitting.held_out import HeldOut, unbroken_score
from workbench.ude.fitting.method import Score, Status
from workbench.ude.fitting.normal_equations import Reduced
from workbench.ude.fitting.own_unknowns import estimate, estimate_new
from workbench.ude.fitting.sampling import WATCHED_SERIES
from workbench.ude.fitting.schedule import Schedule
from workbench.ude.fitting.unknowns import Kind
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE
from workbench.ude.neural import with_fields
from workbench.ude.param import Param
from workbench.ude.result import Fit, with_evidence
from workbench.ude.uncertainty.estimation import Evidence
from workbench.ude.uncertainty.pinning import Pinning

# A held-out loss is itself noisy. A finished fit gives way only to a clearly better earlier model.
_CLEARLY_BETTER = 0.02


class Record:
    def __init__(
        self, schedule: Schedule, choice: Choice, held_out: HeldOut | None, gathers: bool
    ) -> None:
        """If it `gathers`, per-series parameters are given for all processes' series."""
        self.schedule, self.choice, self.held_out = schedule, choice, held_out
        self._problem, self._gathers = schedule.problem, gathers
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
        problem, schedule, descent = self._problem, self.schedule, self.schedule.descent
        schedule.undo_attempt()
        descent.keep_best()
        score, held_out = self._chosen(status, descent.score)
        self._notes += ["The equations are stiff, so steps were implicit."] * problem.implicit
        self.warn(schedule.notes)
        if status == Status.STALLED:
            self.warn([_STALLED])
        if status in {Status.CONVERGED, Status.STALLED}:
            self.warn([f"{listing(stuck)} {_STUCK}"] if (stuck := self._stuck()) else [])
            self.warn(self._unpinned(stuck + problem.trace.unused))
        self._estimate_every_series()
        evidence = Evidence.of(problem, schedule.sampler.every(schedule.window), schedule.shortest)
        seen = np.flatnonzero(~np.isnan(descent.series_loss))
        counts = len(seen), np.isinf(descent.series_loss).sum()
        used, failed = map(int, problem.team.sum(counts))
        if schedule.window < problem.longest:
            self._notes.append(f"On windows of {schedule.window:,}, the loss is {score.loss:.4g}.")
            series = schedule.sampler.first(WATCHED_SERIES, schedule.window)
            estimate_new(problem, series, schedule.shortest)
            score = unbroken_score(
                problem, series, settled=schedule.forgets or status == Status.STOPPED
            )
        if failed := max(score.failed, failed):
            self.warn([f"{failed:,} {_FAILED}"])
        held_out = self.held_out.unbroken(held_out) if self.held_out and held_out else held_out
        each = problem.team.gather(problem.per_series) if self._gathers else problem.per_series
        fit = self._fit(status, score, held_out, used, problem.usual_per_series(), each)
        return with_evidence(fit, replace(evidence, gathers=self._gathers))

    def so_far(self) -> Fit:
        """The model as it stands. Unlike `result`, this changes nothing and asks no process."""
        last, each = self._history[-1], self._problem.per_series
        score, usual = Score(last["failed"], last["loss"]), np.median(each, axis=0)
        seen = int(np.count_nonzero(~np.isnan(self.schedule.descent.series_loss)))
        alone = self._problem.team.size == 1
        used = max(seen, last["series"])
        return self._fit(Status.STOPPED, score, None, used, usual, each if alone else None)

    @property
    def steps(self) -> int:
        return len(self._history)

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self._history).astype({"held_out": float})

    def _fit(
        self,
        status: Status,
        score: Score,
        held_out: float | None,
        used: int,
        usual: np.ndarray,
        each: np.ndarray | None,
    ) -> Fit:
        """`usual` and `each` are the per-series parameters for the model, and for each series."""
        model = self._snapshot(usual)
        initial = {f"{name}(0)": x for name, x in model.initial.items() if isinstance(x, Param)}
        params = {name: _plain(value) for name, value in (model.params | initial).items()}
        if each is not None:
            params |= self._problem.unknowns.per_series.by_name(each)
        return Fit(
            model=model,
            params=params,
            status=status.value,
            method=self.choice.name,
            loss=score.loss,
            held_out=held_out,
            series_used=used,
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

    def _unpinned(self, reported: list[str]) -> list[str]:
        """Only Gauss-Newton has the matrix at hand. For the others, `Fit.stderr` warns."""
        latest = None if self.schedule.descent.noisy else self.choice.method.latest()
        if latest is None or not self._problem.unknowns.shared.mask(Kind.PHYSICS).any():
            return []
        windows, here = latest
        reduced = Reduced(self._problem, windows, self._problem.point(windows), here, 0.0)
        found = Pinning(self._problem.unknowns.shared, reduced.matrix, here).warnings(reported)
        doubtful = self._problem.implicit and working_dtype() == np.float32
        return [message + _STIFF_ROUNDING * doubtful for message in found]

    def _activity(self, step: Step) -> str:
        problem = self._problem
        parts = {
            f"{self.choice.name} on {step.series:,} of {problem.all_series:,} series": True,
            "physics only": not self.schedule.stage.trains_networks,
            f"windows of {step.window}": step.window < problem.longest,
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


def _plain(parameter: Any) -> Any:
    value = parameter.value if isinstance(parameter, Param) else parameter
    return value.item() if isinstance(value, np.ndarray) and not value.ndim else value


_STIFF_ROUNDING = " In stiff equations, rounding alone can cause this: try float64."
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
