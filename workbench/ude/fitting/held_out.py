"""The loss on held-out series, measured the same way at every step."""

from typing import NamedTuple

import numpy as np

from workbench.ude.fitting.method import Score
from workbench.ude.fitting.own_unknowns import estimate, settle
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sampling import WATCHED_SERIES
from workbench.ude.fitting.start import guess_hidden_states
from workbench.ude.fitting.sweep import Derivatives, sweep
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE

# One long series cannot be shared among lanes, so its check would cost more than the step.
_LONGEST_TRACKED = 2048


class Candidate(NamedTuple):
    score: Score
    training: Score
    step: int
    model: UDE


class HeldOut:
    """Series that move no shared parameter. Their own unknowns are estimated anew each time."""

    def __init__(
        self, problem: Problem, training: Problem, shortest: int, window: int | None, seed: int
    ) -> None:
        guess_hidden_states(problem, np.arange(len(problem.data.t)))
        self._problem, self._training, self._shortest = problem, training, shortest
        measured = np.flatnonzero(problem.team.gather(problem.measured_values()))
        series = problem.own_series(
            np.random.default_rng(seed).permutation(measured)[:WATCHED_SERIES]
        )
        self._windows = Windows.cut(problem.data, series, window or _LONGEST_TRACKED)
        self._guess, self._checked = problem.point(self._windows), False
        self.best = self._nobody = Candidate(
            Score(len(measured) + 1, np.inf), Score(0, np.inf), 0, problem.unknowns.snapshot()
        )

    def check(self, step: int, training: Score) -> Score:
        """Score the present model, and remember it if it is the best so far."""
        if self._checked and self._problem.misfit is not self._training.misfit:
            self.best = self._nobody  # Its score is by another measure.
        self._checked = True
        score = self._score()
        if score.beats(self.best.score):
            self.best = Candidate(score, training, step, self._problem.unknowns.snapshot())
        return score

    def unbroken(self, loss: float) -> float:
        """The present model's loss with no series cut, given its `loss` as it was tracked."""
        problem, windows = self._problem, self._windows
        if windows.length >= problem.longest:
            return loss
        self._score()
        return unbroken_score(problem, windows, settled=windows.length == _LONGEST_TRACKED).loss

    def _score(self) -> Score:
        problem, training, windows = self._problem, self._training, self._windows
        problem.most_lanes, problem.implicit = training.most_lanes, training.implicit
        problem.level = problem.grid.level_like(training.grid, training.level)
        problem.misfit = training.misfit
        # What an early, poor model made of these series could trap a later one.
        point = self._guess._replace(shared=problem.unknowns.values)
        if problem.has_own_guess:
            problem.keep(windows, settle(problem, windows, point, iterations=1))
        else:
            problem.keep(windows, point)
            estimate(problem, windows, self._shortest, iterations=4)
        result = sweep(problem, windows, problem.point(windows), Derivatives.NONE)
        return Score.of(problem, result, windows)


def unbroken_score(problem: Problem, windows: Windows, settled: bool) -> Score:
    """Of one simulation through each series. Unless `settled`, its start is estimated anew."""
    whole = Windows.cut(problem.data, windows.distinct_series, problem.longest)
    point = problem.point(whole)
    point = point if settled else settle(problem, whole, point, iterations=4)
    return Score.of(problem, sweep(problem, whole, point, Derivatives.NONE), whole)
