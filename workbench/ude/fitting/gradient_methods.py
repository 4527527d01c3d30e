"""Adam, other Optax optimisers and L-BFGS.

They move the shared parameters only. Before each gradient, every window's own unknowns take one
Gauss-Newton step, so a series that is seldom drawn is as well settled as any other. That doubles
the cost, so an Optax optimiser leaves most of them out while they gain next to nothing.
"""

from typing import NamedTuple

import numpy as np
import optax

from workbench.runtime.optimisers import Descent, Lbfgs
from workbench.ude.fitting import own_unknowns
from workbench.ude.fitting.method import Status, Tolerance
from workbench.ude.fitting.problem import Point, Problem
from workbench.ude.fitting.sweep import Derivatives, Sweep, sweep
from workbench.ude.fitting.windows import Windows

_AT_BOUND = 1e-6
_LINE_SEARCH_TRIALS = 12
_LBFGS_STEPS_JUDGED = 10
_NEGLIGIBLE_OWN_GAIN, _OWN_STEPS_SKIPPED = 1e-3, 7


class Slope(NamedTuple):
    point: Point
    result: Sweep
    gradient: np.ndarray
    """Of the loss. Zero for what is not trained, or is pressed against a bound."""


def slope_at(problem: Problem, windows: Windows, point: Point, trained: np.ndarray) -> Slope:
    point, result, _ = _after_own_step(problem, windows, point)
    return Slope(point, result, _gradient(problem, point, result, trained))


def _after_own_step(problem: Problem, windows: Windows, point: Point) -> tuple[Point, Sweep, float]:
    """Where the step leads, the gradient's sweep there, and the loss before it."""
    if not problem.team.any(own_unknowns.has_own_unknowns(problem, windows)):
        result = sweep(problem, windows, point, Derivatives.GRADIENT)
        return point, result, result.loss
    before = sweep(problem, windows, point, Derivatives.OWN)
    moved, _ = own_unknowns.own_step(problem, windows, point, before, own_unknowns.FIRST_DAMPING)
    result = sweep(problem, windows, moved, Derivatives.GRADIENT)
    group = own_unknowns.groups(windows, point)
    allowed = 1.01 * before.cost + before.count * problem.rounding_noise(before.window_loss)
    if problem.team.any((np.bincount(group, result.cost) > np.bincount(group, allowed)).any()):
        moved = own_unknowns.settle(problem, windows, point, iterations=4)
        result = sweep(problem, windows, moved, Derivatives.GRADIENT)
    return moved, result, before.loss


def _gradient(problem: Problem, point: Point, result: Sweep, trained: np.ndarray) -> np.ndarray:
    gradient = result.shared / result.measured
    free = trained & (problem.unknowns.shared.room(point.shared, gradient) > _AT_BOUND)
    return np.where(free, gradient, 0)


class OptaxDescent:
    derivatives = Derivatives.OWN
    monotone = False
    steps_per_check = 20
    patience = 4

    def __init__(
        self, problem: Problem, optimiser: optax.GradientTransformation, rate: float
    ) -> None:
        self._problem, self._optimiser, self._rate = problem, optimiser, rate

    def set_rate(self, rate: float) -> None:
        self._rate = rate

    def begin(self, trained: np.ndarray) -> None:
        self._trained = trained
        self._descent = Descent(self._optimiser, len(trained))
        self._last_sound = self._problem.unknowns.values
        self._caution, self._skips_left = 1.0, 0

    def load(self, windows: Windows) -> None:
        self._windows = windows

    def step(self, rate: float) -> Sweep:
        problem, windows, unknowns = self._problem, self._windows, self._problem.unknowns
        point, result = self._swept()
        gradient = _gradient(problem, point, result, self._trained)
        mostly_failed = result.totals.solved <= result.totals.windows / 2
        if mostly_failed and (unknowns.values != self._last_sound).any():
            unknowns.values, self._caution = self._last_sound, self._caution / 2
            return self.step(rate)
        problem.keep(windows, point)
        self._last_sound = point.shared
        step = self._descent.step(point.shared / unknowns.shared.scale, gradient, result.loss)
        step = np.where(self._trained & np.isfinite(step), step, 0)
        unknowns.values = unknowns.shared.moved(
            point.shared, self._rate * rate * self._caution * step
        )
        return result

    def latest(self) -> None:
        """It forms no JᵀJ."""

    def verdict(self, tolerance: Tolerance) -> None:
        """Single steps say nothing here. The schedule watches for a plateau."""

    def _swept(self) -> tuple[Point, Sweep]:
        problem, windows, point = self._problem, self._windows, self._problem.point(self._windows)
        if self._skips_left and problem.team.all(problem.estimated[windows.first].all()):
            self._skips_left -= 1
            return point, sweep(problem, windows, point, Derivatives.GRADIENT)
        point, result, before = _after_own_step(problem, windows, point)
        idle = result.all_solved and before < (1 + _NEGLIGIBLE_OWN_GAIN) * result.loss
        self._skips_left = _OWN_STEPS_SKIPPED if idle else 0
        return point, result


class LimitedMemoryBfgs:
    derivatives = Derivatives.OWN
    monotone = True
    steps_per_check = 5
    patience = 4

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def begin(self, trained: np.ndarray) -> None:
        self._trained, self._memory = trained, Lbfgs(len(trained))
        self._remembers = False

    def load(self, windows: Windows) -> None:
        self._windows = windows
        self._here = slope_at(self._problem, windows, self._problem.point(windows), self._trained)
        self._problem.keep(windows, self._here.point)
        self._losses, self._blocked = [self._here.result.loss], False

    def step(self, rate: float) -> Sweep:
        here = self._here
        there = self._search(self._memory.direction(here.gradient) * (here.gradient != 0), rate)
        self._blocked = there is None and not self._remembers
        self._remembers = there is not None
        if there is None:
            self._memory.forget()
        else:
            moved = (there.point.shared - here.point.shared) / self._problem.unknowns.shared.scale
            self._memory.learn(moved, there.gradient - here.gradient)
            self._problem.keep(self._windows, there.point)
            self._here = there
        self._losses.append(self._here.result.loss)
        return self._here.result

    def latest(self) -> None:
        """It forms no JᵀJ."""

    def verdict(self, tolerance: Tolerance) -> Status | None:
        enough = tolerance.at(self._problem, self._losses[-1])
        recent = self._losses[-_LBFGS_STEPS_JUDGED - 1 :]
        flat = len(recent) > _LBFGS_STEPS_JUDGED and recent[0] - recent[-1] < 2 * enough
        if not (self._blocked or flat):
            return None
        if not self._here.result.any_solved:
            return Status.STALLED
        left = downhill_gain(self._problem, self._windows, self._trained)
        return Status.CONVERGED if left < 10 * enough else Status.STALLED

    def _search(self, direction: np.ndarray, longest: float) -> Slope | None:
        """Backtrack until the loss falls as Armijo's rule asks, or stretch while it stays steep."""
        here, shared = self._here, self._problem.unknowns.shared
        live, slope = here.result.solved, here.gradient @ direction
        length, best = longest, None
        for _ in range(_LINE_SEARCH_TRIALS if slope < 0 else 0):
            values = shared.moved(here.point.shared, length * direction)
            there = slope_at(
                self._problem, self._windows, here.point._replace(shared=values), self._trained
            )
            rise = self._problem.team.sum((there.result.cost[live] - here.result.cost[live]).sum())
            change = rise / here.result.measured
            if change < 1e-4 * min(
                here.gradient @ ((values - here.point.shared) / shared.scale), 0
            ):
                best = there
                if length < 1 or there.gradient @ direction > 0.9 * slope:
                    break
                length *= 4
            elif best is not None:
                break
            else:  # To the lowest point of the parabola through what is known.
                bend = max(change - slope * length, 1e-300)
                length *= np.clip(-slope * length / (2 * bend), 0.1, 0.5)
        return best


def downhill_gain(problem: Problem, windows: Windows, trained: np.ndarray) -> float:
    """What a step down the gradient should gain, from the curvature along it.

    Little at a minimum. Much where a method has halted for another reason: a step size that is
    too small, a wrong derivative, or a cliff beyond which the equations fail.
    """
    point, here, gradient = slope_at(problem, windows, problem.point(windows), trained)
    if not gradient.any():
        return 0.0
    length, shared = 1e-3, problem.unknowns.shared
    steepness = np.linalg.norm(gradient)
    for sign in (1, -1):  # Uphill first, away from any cliff.
        values = shared.moved(point.shared, sign * length * gradient / steepness)
        there = sweep(problem, windows, point._replace(shared=values), Derivatives.NONE)
        went = abs((values - point.shared) / shared.scale @ gradient) / steepness
        if problem.team.all(there.solved[here.solved].all()) and went > length / 10:
            rows = here.solved.repeat(windows.lengths)
            change = there.path.residual[rows].astype(np.float64) - here.path.residual[rows]
            curvature = problem.team.sum((change**2).sum()) / here.measured / went**2
            return min(steepness**2 / (4 * max(curvature, 1e-300)), here.loss)
    return here.loss
