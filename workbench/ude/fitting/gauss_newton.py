"""Gauss-Newton with Levenberg-Marquardt damping."""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float

from workbench.ude.fitting import geodesic, penalty
from workbench.ude.fitting.method import Mask, Outcome, Request, Status, Tolerance, blocked
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.passes import Linearisation, Simulation, linearise, simulate
from workbench.ude.fitting.schur import Reduced, least_damping, local_gain
from workbench.ude.fitting.unknowns import Kind, Point, Slot, Vector
from workbench.ude.fitting.values import Values

Matrix = Float[np.ndarray, "trained trained"]

_RUNAWAY_DAMPING = 1e7
# Convergence is looked for once a step gains less than this many tolerances.
_NEARLY_DONE = 100
_SMALL_GAIN, _GOOD_AGREEMENT = 0.01, 0.75


class State(NamedTuple):
    trained: Mask
    damping: float = 1e-3
    growth: float = 2.0
    gains: tuple[float, float] = (np.inf, np.inf)
    """Of the last two steps that were taken on these windows."""
    at_trust_limit: bool = False
    """Whether the quadratic model has yet overrated a step."""
    moved: bool = True
    earlier: Matrix | float = 0.0
    """The matrices of earlier minibatches, fading. They shorten a step where they had data."""


class _Trial(NamedTuple):
    state: State
    penalty: float
    here: Simulation
    there: Simulation
    expected: float
    """The fall in the objective that the quadratic model predicted."""
    local_gain: float
    """The part of it that the local unknowns would give on their own."""
    is_last: bool


class GaussNewton(NamedTuple):
    slots: tuple[Slot, ...]
    monotone: bool = True
    steps_per_check: int = 1
    patience: int = 10
    sets_penalty: bool = True

    def init(self, values: Values, trained: Mask) -> State:
        return State(trained)

    def step(self, objective: Objective, values: Values, state: State, request: Request) -> Outcome:
        if request.fresh:
            state = State(state.trained, min(state.damping, 1.0), earlier=state.earlier)
        trial = self._trial(objective, values, state, request)
        if isinstance(trial, Simulation):
            return Outcome(values, state, trial, Status.STALLED)
        values = values._replace(penalty=trial.penalty)
        gain, expected, there = self._judged(trial)
        state = _adapted(trial.state, gain, expected)
        here = there if state.moved else trial.here
        values = values.keeping(request.windows, here.point) if state.moved else values
        if trial.is_last or request.tolerance is None:
            return Outcome(values, state, here, Status.CONVERGED if trial.is_last else None)
        model = _Quadratic(self.linearise(here), state.trained, values.penalty)
        return Outcome(values, state, here, _verdict(model, state, expected, request.tolerance))

    def linearise(self, here: Simulation) -> Linearisation:
        """Over many windows, the errors of a thinned JᵀJ average out."""
        return linearise(here, self.slots, thin=here.totals.windows >= geodesic.MANY_WINDOWS)

    def _trial(
        self, objective: Objective, values: Values, state: State, request: Request
    ) -> _Trial | Simulation:
        """Or only the simulation, if every window fails. JᵀJ is let go before the next is made."""
        point = values.at(objective.problem, request.windows)
        linear = self.linearise(simulate(objective, request.windows, point))
        if not (here := linear.simulation).any_solved:
            return here
        model = _Quadratic(linear, state.trained, values.penalty)
        if state.moved and model.is_weight.any() and self.sets_penalty:
            matrix = model.reduced(state.damping).matrix
            model.penalty = penalty.by_evidence(linear, matrix, values.penalty, request.population)
        step, expected, state = self._proposal(model, state, request)
        there = _simulated_after(here, step)
        is_last = False
        if model.is_weight.any() and here.totals.windows < geodesic.MANY_WINDOWS:
            there = self._corrected(model, there, expected, state)
        if request.tolerance and here.all_solved and here.totals.windows >= geodesic.MANY_WINDOWS:
            # A small step that gained all that any could makes the next, costly JᵀJ needless.
            gain, negligible = (
                _gain(here, there, model.penalty),
                request.tolerance.relative * there.loss,
            )
            if 0 < gain < _SMALL_GAIN * there.loss:
                is_last = abs(model.promise(least_damping()) - gain) < negligible
        first = state.gains[-1] == np.inf and not is_last
        local = local_gain(linear) / here.measured if first else 0.0
        return _Trial(state, model.penalty, here, there, expected, local, is_last)

    def _corrected(
        self, model: "_Quadratic", there: Simulation, expected: float, state: State
    ) -> Simulation:
        """A second-order correction: from a step that has left a curved valley, step back in."""
        here = model.linear.simulation
        gain = _gain(here, there, model.penalty)
        if not -here.loss < gain < _GOOD_AGREEMENT * expected:
            return there
        again = _Quadratic(self.linearise(there), state.trained, model.penalty)
        damping = 10 * state.damping  # Enough to keep it across the valley, and not along it.
        reduced = again.reduced(damping)
        try:
            step = reduced.completed(again.solve(reduced, damping)[0])
        except np.linalg.LinAlgError:
            return there
        further = _simulated_after(again.linear.simulation, step)
        return further if _gain(here, further, model.penalty) > gain else there

    def _proposal(
        self, model: "_Quadratic", state: State, request: Request
    ) -> tuple[Point, float, State]:
        """The step, and the fall in the objective that it should give."""
        here, earlier = model.linear.simulation, (1 - request.rate) * state.earlier
        noise = float(here.objective.problem.rounding_noise(here.loss))
        while state.damping <= _RUNAWAY_DAMPING:
            reduced = model.reduced(state.damping)
            try:
                step, expected = model.solve(reduced, state.damping, earlier)
                whole = reduced.completed(step)
                bent: Vector | None = whole.shared
                shared_gain = expected - reduced.local_gain / here.measured
                if here.totals.windows >= geodesic.MANY_WINDOWS and shared_gain >= noise:
                    allowed = shared_gain / 8 + noise
                    correction = partial(model.correction, damping=state.damping)
                    bent = geodesic.accelerated(here, self.slots, whole.shared, allowed, correction)
            except np.linalg.LinAlgError:  # Rounding has left the matrix slightly indefinite.
                state = state._replace(damping=10 * state.damping)
                continue
            if bent is not None:  # It has the effect that the straight step was meant to have.
                if request.tolerance is None:
                    state = state._replace(earlier=earlier + model.mean_matrix(reduced))
                return whole._replace(shared=bent), expected, state
            state = state._replace(damping=3 * state.damping, at_trust_limit=True)
        return model.reduced(state.damping).completed(np.zeros(len(model.trained))), np.inf, state

    def _judged(self, trial: _Trial) -> tuple[float, float, Simulation]:
        """The objective's real fall, the expected one, and the simulation after the step."""
        here, there = trial.here, trial.there
        if (gain := _gain(here, there, trial.penalty)) <= 0 or trial.is_last:
            return gain, trial.expected, there
        linear = self.linearise(there)  # A window may yet fail in its derivatives.
        gain, before = _gain(here, linear.simulation, trial.penalty), trial.local_gain
        # What new series gain by settling their local unknowns can hide a bad shared step.
        if gain > 0 and before:
            after = local_gain(linear) / here.measured
            noise = here.objective.problem.rounding_noise(here.loss)
            if after < before / 2 and trial.expected - before > noise:
                return gain - before + after, trial.expected - before, linear.simulation
        return gain, trial.expected, linear.simulation


class _Quadratic:
    """The objective to second order, in the trained parameters among those that have a column."""

    def __init__(self, linear: Linearisation, trained: Mask, penalty: float) -> None:
        self.linear, self.trained, self.penalty = linear, trained[linear.parameters], penalty
        self._moving = linear.parameters[self.trained]
        self._shared = linear.simulation.objective.unknowns.shared
        self.is_weight = self._shared.mask(Kind.NETWORK)[self._moving]
        self._latest: tuple[float, Reduced] | None = None

    def reduced(self, damping: float) -> Reduced:
        if self._latest is None or self._latest[0] != damping:
            self._latest = damping, Reduced(self.linear, damping)
        return self._latest[1]

    def mean_matrix(self, reduced: Reduced) -> Matrix:
        return reduced.matrix[np.ix_(self.trained, self.trained)] / self.linear.simulation.measured

    def solve(
        self, reduced: Reduced, damping: float, earlier: Matrix | float = 0.0
    ) -> tuple[Vector, float]:
        """The step for each column, and the fall in the objective that it should give."""
        here, moving = self.linear.simulation, self._moving
        _, gradient, curvature = here.objective.prior(here.point.shared, self.penalty)
        matrix = self.mean_matrix(reduced) + np.diag(curvature[moving])
        gradient[self.linear.parameters] += reduced.gradient / here.measured
        stiffness = self._shared.stiffness(here.point.shared, gradient)[moving]
        diagonal = np.diag(damping * self._damping_scale + stiffness)
        step = np.zeros(len(self.trained))
        step[self.trained] = moved = -_solve_definite(matrix + earlier + diagonal, gradient[moving])
        expected = -2 * gradient[moving] @ moved - moved @ matrix @ moved
        return step, float(expected + reduced.local_gain / here.measured)

    def correction(self, other: Linearisation, damping: float) -> Vector:
        """The damped step of all shared parameters for `other`, with its local unknowns held."""
        gram, step = other.gram / other.simulation.measured, np.zeros(len(self._shared))
        trained = np.flatnonzero(self.trained)
        matrix = gram[np.ix_(trained, trained)] + np.diag(damping * self._damping_scale)
        step[self._moving] = -_solve_definite(matrix, gram[trained, -1])
        return step

    def promise(self, damping: float) -> float:
        """The fall that a step with this damping should give."""
        reduced = self.reduced(damping)
        while damping <= _RUNAWAY_DAMPING:
            try:
                return self.solve(reduced, damping)[1]
            except np.linalg.LinAlgError:
                damping *= 10
        return np.inf

    @cached_property
    def _damping_scale(self) -> Vector:
        """Each parameter's own curvature, but one value for all weights, which share a scale."""
        here = self.linear.simulation
        curvature = np.diag(self.linear.gram)[:-1][self.trained] / here.measured
        if self.is_weight.any():
            curvature[self.is_weight] = curvature[self.is_weight].mean()
        return np.maximum(curvature, here.loss + 1e-30)


def _simulated_after(here: Simulation, step: Point) -> Simulation:
    objective, windows = here.objective, here.windows
    there = simulate(objective, windows, objective.unknowns.moved(here.point, step))
    lost = here.solved & ~there.solved
    if not there.all_solved and here.team.any(lost.any()):
        # A start at the edge of a root's domain may have been pushed over it. Hold it still.
        starts = np.where(lost[:, None], here.point.starts, there.point.starts)
        held = there.point._replace(starts=starts)
        if simulate(objective, *windows.select(lost, held)).all_solved:
            return simulate(objective, windows, held)
    return there


def _gain(here: Simulation, there: Simulation, penalty: float) -> float:
    """The fall in the objective. No gain makes up for a lost window."""
    before, after = (here.objective.prior(x.point.shared, penalty).cost for x in (here, there))
    fall = here.team.sum((here.cost[here.solved] - there.cost[here.solved]).sum())
    return float(fall / here.measured + np.sum(before - after))


def _adapted(state: State, gain: float, expected: float) -> State:
    """Nielsen's rule for the damping, but quicker until the model first overrates a step."""
    if not gain > 0:
        damping = min(state.damping * state.growth, 10 * _RUNAWAY_DAMPING)
        return state._replace(
            damping=damping, growth=2 * state.growth, at_trust_limit=True, moved=False
        )
    agreement = gain / expected if gain < expected else 1.0
    at_trust_limit = state.at_trust_limit or agreement < _GOOD_AGREEMENT
    shrink = max(1 / 3 if at_trust_limit else 0.1, 1 - (2 * agreement - 1) ** 3)
    damping, gains = max(state.damping * shrink, least_damping()), (state.gains[-1], gain)
    return State(state.trained, damping, 2.0, gains, at_trust_limit, True, state.earlier)


def _verdict(
    model: _Quadratic, state: State, expected: float, tolerance: Tolerance
) -> Status | None:
    here = model.linear.simulation
    enough = tolerance.at(here.objective, here.loss)
    latest = state.gains[-1] if state.moved else expected
    if latest < _NEARLY_DONE * enough:
        # Small steps may only reflect heavy damping, so ask what the lightest would promise.
        negligible = enough if latest < enough else tolerance.relative * here.loss
        if model.promise(least_damping()) < negligible:
            return Status.CONVERGED
        # In a curved valley, that promise cannot be kept.
        crawling = state.at_trust_limit and (max(state.gains) if state.moved else latest) < enough
        if crawling and model.promise(min(state.damping, 1e-2)) < 10 * enough:
            return Status.CONVERGED
    return (
        blocked(here, model.promise(least_damping())) if state.damping > _RUNAWAY_DAMPING else None
    )


def _solve_definite(matrix: Matrix, vector: Vector) -> Vector:
    return scipy.linalg.cho_solve((np.linalg.cholesky(matrix), True), vector)
