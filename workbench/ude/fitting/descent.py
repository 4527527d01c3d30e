"""Take steps at one window length until they stop paying."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.runtime.errors import WorkbenchError
from workbench.ude.fitting.gradient_methods import LimitedMemoryBfgs, downhill_gain
from workbench.ude.fitting.method import Method, Score, Status, Tolerance
from workbench.ude.fitting.own_unknowns import estimate_new, settle
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sampling import Sampler
from workbench.ude.fitting.sweep import Derivatives, sweep
from workbench.ude.fitting.windows import Windows

# Noisy steps cannot resolve a finer change than this share of the loss.
_PLATEAU = 2e-3
_MUCH_LEFT = 0.3
_LEAST_RATE, _LEAST_ROUGH_RATE = 1 / 200, 1 / 3

_ROUGH_BATCH_WINDOWS, _ROUGH_WATCHED_WINDOWS = 64, 256


class Step(NamedTuple):
    score: Score
    series: int
    window: int


@dataclass
class Leg:
    """A run of steps on one sample, or on minibatches while a sample is watched."""

    sample: Windows
    watched: Windows
    tolerance: Tolerance
    limit: int | None
    """With one, the leg is a rough one."""
    milestone: Score
    steps: int = 0
    rate: float = 1.0
    waited: int = 0


class Descent:
    def __init__(self, problem: Problem, method: Method, sampler: Sampler, shortest: int) -> None:
        self._problem, self._method, self._sampler = problem, method, sampler
        self._shortest = shortest

        self.score = Score(0, np.inf)
        """Of the present model, on the latest fixed or watched sample."""
        self.series_loss = np.full(len(problem.data), np.nan)
        """Each series' loss when it was last in a step: infinite if it failed, NaN if never."""
        self._best: tuple[Score, np.ndarray, Windows] | None = None
        self._leg: Leg | None = None
        self.status = Status.OUT_OF_STEPS
        """How the last leg ended."""

    @property
    def noisy(self) -> bool:
        """Whether progress must be judged on a watched sample, and not step by step."""
        return self._sampler.minibatches or not self._method.monotone

    def abandon(self) -> None:
        self._leg = self._best = None

    def start(self, windows: Windows, tolerance: Tolerance, limit: int | None) -> None:
        watched = windows
        if self.noisy:
            if limit is not None:
                watched = self._sampler.thinned(windows, _ROUGH_WATCHED_WINDOWS)
            self.score = self._watch(watched)
            self._best = self.score, self._problem.unknowns.values, watched
        else:
            self._method.load(windows)
        self._leg = Leg(windows, watched, tolerance, limit, self.score)

    def step(self) -> Step | None:
        """The leg's next step, or None once it is over."""
        if (leg := self._leg) is None:
            return None
        if leg.steps and (status := self._verdict(leg)):
            self.status, self._leg = status, None
            if self.noisy:
                self.keep_best()
                self.score = self._watch(leg.sample)
            return None
        leg.steps += 1
        if self.noisy:
            windows = self._batch(leg.sample, leg.limit is None)
            self._method.load(windows)
            return self._step(windows, self._sampler.batch_size, leg.rate)
        step = self._step(leg.sample, self._series_in(leg.sample), 1.0)
        self.score = step.score
        return step

    def keep_best(self) -> None:
        """Go back to the best model of a noisy descent, if the last one is clearly worse."""
        if self._best is not None:
            (best, values, windows), self._best = self._best, None
            self.score = self._watch(windows)
            if best.beats(self.score, _PLATEAU):
                self._problem.unknowns.values = values
                self.score = self._watch(windows)

    def _verdict(self, leg: Leg) -> Status | None:
        status = None
        if not self.noisy:
            status = self._method.verdict(leg.tolerance)
        elif not leg.steps % self._method.steps_per_check:
            status = self._look_for_plateau(leg)
        return status or (Status.OUT_OF_STEPS if leg.steps == leg.limit else None)

    def _look_for_plateau(self, leg: Leg) -> Status | None:
        """Halve the step length whenever the loss on the watched sample stops falling."""
        problem, milestone, to_the_end = self._problem, leg.milestone, leg.limit is None
        self.score, leg.waited = self._watch(leg.watched), leg.waited + 1
        if self._best is None or self.score.beats(self._best[0]):
            self._best = self.score, problem.unknowns.values, leg.watched
        fall = max(_PLATEAU * milestone.loss, leg.tolerance.at(problem, milestone.loss))
        if self.score.beats(milestone, fall / milestone.loss if 0 < milestone.loss < np.inf else 0):
            leg.milestone, leg.waited = self.score, 0
        elif leg.waited >= (self._method.patience if to_the_end else 2):
            if self._best[0].beats(self.score, 0.5):  # It is diverging, not just noisy.
                problem.unknowns.values = self._best[1]
            leg.rate, leg.waited = leg.rate / 2, 0
            if not to_the_end and leg.rate < _LEAST_ROUGH_RATE:
                return Status.CONVERGED
            if leg.rate < _LEAST_RATE:
                self.keep_best()
                return self._plateau_status(leg.watched)
        return None

    def _batch(self, sample: Windows, whole: bool) -> Windows:
        windows = sample
        if self._sampler.minibatches:
            windows = self._sampler.next_batch(sample.length)
        if not whole:  # Short windows are many, and a rough step needs only a few.
            most = max(self._series_in(windows), _ROUGH_BATCH_WINDOWS)
            windows = self._sampler.thinned(windows, most)
        estimate_new(self._problem, windows, self._shortest)
        return windows

    def _series_in(self, windows: Windows) -> int:
        return int(self._problem.team.sum(len(windows.distinct_series)))

    def _plateau_status(self, watched: Windows) -> Status:
        problem = self._problem
        left = downhill_gain(problem, watched, np.ones(len(problem.unknowns.shared), bool))
        # Any part of the data offers a little gain, by chance.
        chance = 10 / problem.team.sum(np.count_nonzero(~np.isnan(problem.target[watched.rows])))
        enough = Tolerance(0.02 + chance * self._sampler.minibatches, 1e-6).at(
            problem, self.score.loss
        )
        # The gradient alone misses a gain that lies along a narrow valley.
        overfit = len(problem.unknowns.shared) * chance / 10 * self._sampler.minibatches
        much = Tolerance(_MUCH_LEFT + overfit, 1e-5).at(problem, self.score.loss)
        return (
            Status.CONVERGED
            if left < enough and self._trial_gain(watched) < much
            else Status.STALLED
        )

    def _trial_gain(self, windows: Windows) -> float:
        """What a few steps without noise would gain. They are not kept."""
        problem, point = self._problem, self._problem.point(windows)
        method = self._method if self._method.monotone else LimitedMemoryBfgs(problem)
        method.begin(np.ones(len(problem.unknowns.shared), bool))
        method.load(windows)
        losses = [method.step(1.0).loss for _ in range(6 * method.steps_per_check)]
        problem.keep(windows, point)
        return self.score.loss - min(losses)

    def _watch(self, windows: Windows) -> Score:
        problem = self._problem
        point = settle(problem, windows, problem.point(windows), iterations=2)
        problem.keep(windows, point)
        return Score.of(problem, sweep(problem, windows, point, Derivatives.NONE), windows)

    def _step(self, windows: Windows, series: int, rate: float) -> Step:
        result = self._method.step(rate)
        if not result.any_solved and self._problem.team.all(np.isnan(self.series_loss).all()):
            raise WorkbenchError(
                "With the starting values, every series or its derivative stops being finite "
                f"within {windows.length} samples. Check the signs and sizes in params, keep the "
                "arguments of roots and logarithms above zero, or pass a shorter window."
            )
        cost, values = (np.bincount(windows.owner, part) for part in (result.cost, result.count))
        self.series_loss[windows.distinct_series] = cost / values.clip(min=1)
        return Step(Score.of(self._problem, result, windows), series, windows.length)
