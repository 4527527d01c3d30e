"""The loss on held-out series, measured the same way at every step."""

from typing import NamedTuple

import numpy as np

from workbench.data.dataset import Dataset
from workbench.ude.fitting.method import Score
from workbench.ude.fitting.own_unknowns import estimate, settle
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sampling import WATCHED_SERIES
from workbench.ude.fitting.start import guess_hidden_states
from workbench.ude.fitting.sweep import Derivatives, sweep
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE


class Candidate(NamedTuple):
    score: Score
    training: Score
    step: int
    model: UDE


class HeldOut:
    """Series that move no shared parameter. Their own unknowns are estimated anew each time."""

    def __init__(
        self, data: Dataset, training: Problem, shortest: int, window: int | None, seed: int
    ) -> None:
        problem, length = Problem(training.unknowns, data, like=training), window or len(data.t)
        guess_hidden_states(problem, np.arange(len(data.t)))
        self._problem, self._training, self._shortest = problem, training, shortest
        series = np.random.default_rng(seed).permutation(np.flatnonzero(problem.measured_values()))
        self._windows = Windows.cut(problem.data, np.sort(series[:WATCHED_SERIES]), length)
        self._guess = problem.point(self._windows)
        self.best = Candidate(
            Score(len(series) + 1, np.inf), Score(0, np.inf), 0, problem.unknowns.snapshot()
        )

    def check(self, step: int, training: Score) -> Score:
        """Score the present model, and remember it if it is the best so far."""
        problem, windows = self._problem, self._windows
        problem.most_lanes, problem.implicit = self._training.most_lanes, self._training.implicit
        problem.level = problem.grid.level_like(self._training.grid, self._training.level)
        # What an early, poor model made of these series could trap a later one.
        point = self._guess._replace(shared=problem.unknowns.values)
        if problem.has_own_guess:
            point = settle(problem, windows, point, iterations=1)
        else:
            problem.keep(windows, point)
            estimate(problem, windows, self._shortest, iterations=4)
            point = problem.point(windows)
        score = Score.of(sweep(problem, windows, point, Derivatives.NONE), windows)
        if score.beats(self.best.score):
            self.best = Candidate(score, training, step, problem.unknowns.snapshot())
        return score
