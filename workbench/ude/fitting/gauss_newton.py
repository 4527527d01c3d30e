"""Gauss-Newton with Levenberg-Marquardt damping, and a penalty on network weights."""

import numpy as np
import scipy.linalg

from workbench.ude.fitting import evidence, rehearsal
from workbench.ude.fitting.method import Status, Tolerance
from workbench.ude.fitting.normal_equations import Reduced, bound_stiffness, least_damping, own_gain
from workbench.ude.fitting.problem import Point, Problem
from workbench.ude.fitting.sweep import Derivatives, Sweep, sweep
from workbench.ude.fitting.unknowns import Kind
from workbench.ude.fitting.windows import Windows

_FIRST_DAMPING = 1e-3
_RUNAWAY_DAMPING = 1e7


class GaussNewton:
    """Minimises `mean squared residual + penalty × |network weights − their anchor|²`."""

    derivatives = Derivatives.ALL
    monotone = True
    steps_per_check = 1
    patience = 10

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def begin(self, trained: np.ndarray) -> None:
        self._trained = trained
        self._is_weight = self._problem.unknowns.shared.mask(Kind.NETWORK)[trained]
        self._damping, self._penalty = _FIRST_DAMPING, evidence.USUAL_LIMIT
        self._earlier: np.ndarray | float = 0.0
        """The matrices of earlier minibatches, fading. They shorten a step where they had data."""

    def load(self, windows: Windows) -> None:
        self._windows, self._point = windows, self._problem.point(windows)
        self._here = sweep(self._problem, windows, self._point, Derivatives.ALL)
        self._damping, self._growth = min(self._damping, 1.0), 2.0
        self._gains = [np.inf, np.inf]
        self._expected, self._at_trust_limit, self._moved = np.inf, False, True

    def step(self, rate: float) -> Sweep:
        if not self._here.any_solved:
            return self._here
        step, expected = self._proposal(rate)
        trial, there = self._tried(step)
        gain, self._expected = self._judged(trial, there, expected)
        self._moved = gain > 0
        agreement = gain / self._expected if gain < self._expected > 0 else float(self._moved)
        self._at_trust_limit |= agreement < 0.75
        if self._moved:
            self._point, self._here, self._gains = trial, there, [self._gains[-1], gain]
            self._problem.keep(self._windows, trial)
            # Nielsen's rule, but quicker until the first disappointment.
            shrink = max(1 / 3 if self._at_trust_limit else 0.1, 1 - (2 * agreement - 1) ** 3)
            self._damping, self._growth = max(self._damping * shrink, least_damping()), 2.0
        else:
            self._damping = min(self._damping * self._growth, 10 * _RUNAWAY_DAMPING)
            self._growth *= 2
        return self._here

    def latest(self) -> tuple[Windows, Sweep] | None:
        current = np.array_equal(self._point.shared, self._problem.unknowns.values)
        return (self._windows, self._here) if current else None

    def verdict(self, tolerance: Tolerance) -> Status | None:
        if not self._here.any_solved:
            return Status.STALLED
        enough = tolerance.at(self._problem, self._here.loss)
        latest = self._gains[-1] if self._moved else self._expected
        if latest < 100 * enough:
            # Small steps may only reflect heavy damping, so ask what the lightest would promise.
            negligible = enough if latest < enough else tolerance.relative * self._here.loss
            if self._promise(least_damping()) < negligible:
                return Status.CONVERGED
            # In a curved valley, that promise cannot be kept.
            crawling = (
                self._at_trust_limit and (max(self._gains) if self._moved else latest) < enough
            )
            if crawling and self._promise(min(self._damping, 1e-2)) < 10 * enough:
                return Status.CONVERGED
        return Status.STALLED if self._damping > _RUNAWAY_DAMPING else None

    def _tried(self, step: Point) -> tuple[Point, Sweep]:
        problem, windows = self._problem, self._windows
        trial = problem.moved(self._point, step)
        there = sweep(problem, windows, trial, Derivatives.ALL)
        lost = np.flatnonzero(self._here.solved & ~there.solved)
        if not there.all_solved and problem.team.any(len(lost)):
            # A start at the edge of a root's domain may have been pushed over it. Hold it still.
            trial.starts[lost] = self._point.starts[lost]
            held = Point(
                trial.shared, trial.per_series[np.unique(windows.owner[lost])], trial.starts[lost]
            )
            if sweep(problem, windows[lost], held, Derivatives.ALL).all_solved:
                return trial, sweep(problem, windows, trial, Derivatives.ALL)
        return trial, there

    def _judged(self, trial: Point, there: Sweep, expected: float) -> tuple[float, float]:
        """The objective's real fall, and the expected one. No gain makes up for a lost window."""
        here, live = self._here, self._here.solved
        relief = _squared(self._strain(self._point)) - _squared(self._strain(trial))
        fall = self._problem.team.sum((here.cost[live] - there.cost[live]).sum())
        gain = fall / here.measured + self._penalty * relief
        if gain > 0 and self._gains[-1] == np.inf:
            # What new series gain by settling their own unknowns can hide a bad shared step.
            before = own_gain(self._problem, self._windows, self._point, here) / here.measured
            after = own_gain(self._problem, self._windows, trial, there) / here.measured
            if after < before / 2 and expected - before > self._problem.rounding_noise(here.loss):
                return gain - before + after, expected - before
        return gain, expected

    def _proposal(self, rate: float) -> tuple[Point, float]:
        while True:
            reduced = self._reduced(self._damping)
            try:
                if self._moved and self._is_weight.any():
                    self._update_penalty(reduced)
                step, expected = self._solve(reduced, self._damping, (1 - rate) * self._earlier)
                bent = self._rehearsed(step, expected - reduced.own_gain / self._here.measured)
                if bent is not None:  # It has the effect that `step` was meant to have.
                    matrix = reduced.matrix[np.ix_(self._trained, self._trained)]
                    self._earlier = (1 - rate) * self._earlier + matrix / self._here.measured
                    return reduced.completed(step)._replace(shared=bent), expected
                self._damping, self._at_trust_limit = self._damping * 3, True
            except np.linalg.LinAlgError:  # Rounding has left the matrix slightly indefinite.
                self._damping *= 10
            if self._damping > _RUNAWAY_DAMPING:
                return reduced.completed(np.zeros(len(self._trained))), np.inf

    def _rehearsed(self, step: np.ndarray, expected: float) -> np.ndarray | None:
        noise = float(self._problem.rounding_noise(self._here.loss))
        if self._here.totals.windows < rehearsal.FEWEST_WINDOWS or expected < noise:
            return step

        def correction(gram: np.ndarray) -> np.ndarray:
            trained, step = np.flatnonzero(self._trained), np.zeros(len(self._trained))
            matrix = gram[np.ix_(trained, trained)] + np.diag(self._damping * self._damping_scale())
            step[trained] = -_solve_definite(matrix, gram[trained, -1])
            return step

        allowed = expected / 8 + noise
        return rehearsal.rehearse(
            self._problem, self._windows, self._here, step, allowed, correction
        )

    def _promise(self, damping: float) -> float:
        reduced = self._reduced(damping)
        while damping <= _RUNAWAY_DAMPING:
            try:
                return self._solve(reduced, damping)[1]
            except np.linalg.LinAlgError:
                damping *= 10
        return np.inf

    def _reduced(self, damping: float) -> Reduced:
        return Reduced(self._problem, self._windows, self._point, self._here, damping)

    def _strain(self, point: Point) -> np.ndarray:
        return (point.shared - self._problem.unknowns.anchor)[self._trained] * self._is_weight

    def _solve(
        self, reduced: Reduced, damping: float, earlier: np.ndarray | float = 0.0
    ) -> tuple[np.ndarray, float]:
        """The step of the shared parameters, and the fall in the objective that it should give."""
        trained, count = self._trained, self._here.measured
        shared, values = self._problem.unknowns.shared, self._point.shared
        matrix = reduced.matrix[np.ix_(trained, trained)] / count
        matrix += np.diag(self._penalty * self._is_weight)
        gradient = reduced.gradient / count
        gradient[trained] += self._penalty * self._strain(self._point)
        stiffness = bound_stiffness(shared, values, gradient)[trained]
        diagonal = damping * self._damping_scale() + stiffness
        step = np.zeros(len(trained))
        step[trained] = -_solve_definite(matrix + earlier + np.diag(diagonal), gradient[trained])
        expected = -2 * gradient @ step - step[trained] @ matrix @ step[trained]
        return step, expected + reduced.own_gain / count

    def _damping_scale(self) -> np.ndarray:
        """Each parameter's own curvature, but one value for all weights, which share a scale."""
        curvature = np.diag(self._here.shared)[:-1][self._trained] / self._here.measured
        if self._is_weight.any():
            curvature[self._is_weight] = curvature[self._is_weight].mean()
        return np.maximum(curvature, self._here.loss + 1e-30)

    def _update_penalty(self, reduced: Reduced) -> None:
        weights = np.flatnonzero(self._trained)[self._is_weight]
        self._penalty = evidence.penalty(
            reduced.matrix[np.ix_(weights, weights)],
            _squared(self._strain(self._point)),
            self._here,
            evidence.correlation(self._problem, self._windows, self._here),
            self._penalty,
        )


def _solve_definite(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return scipy.linalg.cho_solve((np.linalg.cholesky(matrix), True), vector)


def _squared(vector: np.ndarray) -> float:
    return float(vector @ vector)
