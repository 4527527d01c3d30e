"""The loss on held-out series, measured the same way at every step."""

from typing import NamedTuple

import numpy as np

from workbench.ude.fitting.local import estimate, settle
from workbench.ude.fitting.method import Score
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.passes import simulate
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sampling import WATCHED_SERIES
from workbench.ude.fitting.start import first_values
from workbench.ude.fitting.unknowns import Vector
from workbench.ude.fitting.values import Values
from workbench.ude.fitting.windows import Windows

# One long series cannot be shared among lanes, so its check would cost more than the step.
_LONGEST_TRACKED = 2048


class HeldOut(NamedTuple):
    """Series that move no shared parameter. Their local unknowns are estimated anew each time."""

    problem: Problem
    windows: Windows
    guess: Values
    shortest: int

    @staticmethod
    def of(
        training: Objective, problem: Problem, shortest: int, window: int | None, seed: int
    ) -> "HeldOut":
        guess = first_values(training._replace(problem=problem), np.arange(len(problem.data.t)))
        measured = np.flatnonzero(problem.team.gather(problem.measured_values()))
        series = np.random.default_rng(seed).permutation(measured)[:WATCHED_SERIES]
        windows = Windows.cut(problem.data, problem.own_series(series), window or _LONGEST_TRACKED)
        return HeldOut(problem, windows, guess, shortest)

    def score(self, training: Objective, shared: Vector) -> Score:
        objective, values = self._estimated(training, shared)
        return Score.of(simulate(objective, self.windows, values.at(self.problem, self.windows)))

    def unbroken(self, training: Objective, shared: Vector, loss: float) -> float:
        """The loss with no series cut, given the `loss` as it was tracked."""
        if self.windows.length >= self.problem.longest:
            return loss
        settled = self.windows.length == _LONGEST_TRACKED
        return unbroken_score(*self._estimated(training, shared), self.windows, settled).loss

    def _estimated(self, training: Objective, shared: Vector) -> tuple[Objective, Values]:
        # Steps are to be about as short as on the training data.
        ours, theirs = (x.longest_interval for x in (self.problem, training.problem))
        level, shift = training.resolution.level, round(np.log2(ours / theirs))
        level = max(level, 0) + shift if shift > 0 else max(level + shift, min(level, 0))
        objective = training._replace(problem=self.problem, ties=None).resolved(level=level)
        # What an early, poor model made of these series could trap a later one.
        values, windows = self.guess._replace(shared=shared), self.windows
        if not objective.starts_are_measured:
            return objective, estimate(objective, values, windows, self.shortest, iterations=4)
        point = settle(objective, windows, values.at(self.problem, windows), iterations=1)
        return objective, values.keeping(windows, point)


def unbroken_score(objective: Objective, values: Values, windows: Windows, settled: bool) -> Score:
    """Of one simulation through each series. Unless `settled`, its start is estimated anew."""
    problem = objective.problem
    whole = Windows.cut(problem.data, windows.distinct_series, problem.longest)
    point = values.at(problem, whole)
    point = point if settled else settle(objective, whole, point, iterations=4)
    return Score.of(simulate(objective, whole, point))
