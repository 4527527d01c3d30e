"""Adam, other Optax optimisers and L-BFGS.

They move the shared parameters only. Before each gradient, every window's local unknowns take one
Gauss-Newton step, so a series that is seldom drawn is as well settled as any other. That doubles
the cost, so an Optax optimiser leaves most of them out while they gain next to nothing.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Float

from workbench.runtime import lbfgs
from workbench.runtime.devices import working_dtype
from workbench.runtime.errors import WorkbenchError
from workbench.ude.fitting import local
from workbench.ude.fitting.method import Mask, Outcome, Request, Status, blocked
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.passes import Simulation, gradient, linearise, paths, simulate
from workbench.ude.fitting.unknowns import Point, Slot, Vector
from workbench.ude.fitting.values import Values
from workbench.ude.fitting.windows import Windows

ADAM = optax.adam(1.0)
"""One object, since a new one would be compiled again. `OptaxDescent` sets the step length."""

_LAST_LOCAL_STEPS = 20
_AT_BOUND = 1e-6
_LBFGS, _LBFGS_STEPS_JUDGED = lbfgs.Lbfgs(), 10
_NEGLIGIBLE_LOCAL_GAIN, _MOST_LOCAL_STEPS_SKIPPED = 1e-3, 31


class OptaxState(NamedTuple):
    trained: Mask
    inner: Any
    last_sound: Vector
    """The latest parameters at which most windows were solved."""
    caution: float = 1.0
    skips: int = 0
    """How many steps pass between two steps of the local unknowns."""
    skips_left: int = 0


class OptaxDescent(NamedTuple):
    """Any Optax optimiser that needs no more than the objective and its gradient."""

    optimiser: optax.GradientTransformation
    learning_rate: float
    slots: tuple[Slot, ...] = ()
    monotone: bool = False
    steps_per_check: int = 20
    patience: int = 4

    def init(self, values: Values, trained: Mask) -> OptaxState:
        inner = _optax_init(self.optimiser, np.zeros(len(trained), working_dtype()))
        return OptaxState(trained, inner, values.shared)

    def step(
        self, objective: Objective, values: Values, state: OptaxState, request: Request
    ) -> Outcome:
        windows, shared = request.windows, objective.unknowns.shared
        here = before = simulate(objective, windows, values.at(objective.problem, windows))
        if state.skips_left and here.team.all(values.is_current(windows.first).all()):
            state = state._replace(skips_left=state.skips_left - 1)
        else:
            here = _after_local_step(before)
            idle = here.all_solved and before.loss < (1 + _NEGLIGIBLE_LOCAL_GAIN) * here.loss
            skips = min(2 * state.skips + 3, _MOST_LOCAL_STEPS_SKIPPED) if idle else 0
            state = state._replace(skips=skips, skips_left=skips)
        here, value, slope = _slope(here, values.penalty, state.trained)
        mostly_failed = here.totals.solved <= here.totals.windows / 2
        if mostly_failed and (values.shared != state.last_sound).any():
            careful = state._replace(caution=state.caution / 2)
            return self.step(objective, values._replace(shared=state.last_sound), careful, request)

        numbers = (
            np.asarray(x, working_dtype()) for x in (shared.position(values.shared), slope, value)
        )
        try:
            update, inner = _optax_update(self.optimiser, state.inner, *numbers)
        except TypeError as error:
            raise WorkbenchError(
                f"This Optax optimiser needs more than the loss and its gradient ({error}). "
                'For a line search, use method="lbfgs".'
            ) from error
        step = np.asarray(update, np.float64) * (self.learning_rate * request.rate * state.caution)
        moved = shared.moved(values.shared, np.where(state.trained & np.isfinite(step), step, 0))
        return Outcome(
            values.keeping(windows, here.point._replace(shared=moved)),
            state._replace(inner=inner, last_sound=values.shared),
            here,
        )


class LbfgsState(NamedTuple):
    trained: Mask
    inner: lbfgs.State
    cost: Float[np.ndarray, " window"]
    recent: Float[np.ndarray, " step"]
    """The objective after each of the latest steps on these windows."""


class LimitedMemoryBfgs(NamedTuple):
    slots: tuple[Slot, ...] = ()
    monotone: bool = True
    steps_per_check: int = 5
    patience: int = 4

    def init(self, values: Values, trained: Mask) -> LbfgsState:
        origin = lbfgs.Point(0 * values.shared, 0.0, 0 * values.shared)
        return LbfgsState(trained, _LBFGS.init(origin), np.empty(0), np.empty(0))

    def step(
        self, objective: Objective, values: Values, state: LbfgsState, request: Request
    ) -> Outcome:
        windows, shared, trained = request.windows, objective.unknowns.shared, state.trained

        def evaluated(point: Point) -> lbfgs.Point:
            found = _after_local_step(simulate(objective, windows, point))
            found, value, slope = _slope(found, values.penalty, trained)
            return lbfgs.Point(shared.position(point.shared), value, slope, found)

        def move(_: lbfgs.Point, direction: Vector, length: float) -> lbfgs.Point:
            there = evaluated(start._replace(shared=shared.moved(start.shared, length * direction)))
            lost = np.isfinite(state.cost) & ~there.extra.solved
            return there._replace(value=np.inf) if there.extra.team.any(lost.any()) else there

        start = values.at(objective.problem, windows)
        if request.fresh:
            here = evaluated(start)
            start, inner = (
                here.extra.point,
                _LBFGS.with_point(state.inner, here._replace(extra=None)),
            )
            state = LbfgsState(trained, inner, here.extra.cost, np.array([here.value]))
        inner, moved = _LBFGS.step(state.inner, move, request.rate)
        found = inner.point.extra or simulate(objective, windows, start).with_cost(state.cost)
        stuck = not (moved or state.inner.learned)
        recent = np.append(state.recent[-_LBFGS_STEPS_JUDGED:], inner.point.value)
        state = LbfgsState(
            trained, inner._replace(point=inner.point._replace(extra=None)), found.cost, recent
        )
        values, verdict = values.keeping(windows, found.point), None
        if request.tolerance and not found.any_solved:
            verdict = Status.STALLED
        elif request.tolerance:
            enough = request.tolerance.at(objective, found.loss)
            if stuck or (len(recent) > _LBFGS_STEPS_JUDGED and recent[0] - recent[-1] < 2 * enough):
                # The local unknowns have had only one step for each gradient, which may be few.
                point = local.settle(objective, windows, found.point, _LAST_LOCAL_STEPS)
                values, found = values.keeping(windows, point), simulate(objective, windows, point)
                left = downhill_gain(objective, values, windows, trained)
                verdict = Status.CONVERGED if left < 10 * enough else blocked(found, left)
        return Outcome(values, state, found, verdict)


def downhill_gain(objective: Objective, values: Values, windows: Windows, trained: Mask) -> float:
    """What a step down the gradient should gain, from the curvature along it.

    Little at a minimum. Much where a method has halted for another reason: a step size that is
    too small, a wrong derivative, or a cliff beyond which the equations fail.
    """
    start = simulate(objective, windows, values.at(objective.problem, windows))
    here, _, slope = _slope(_after_local_step(start), values.penalty, trained)
    if not slope.any():
        return 0.0
    length, shared, point = 1e-3, objective.unknowns.shared, here.point
    steepness, team = np.linalg.norm(slope), here.team
    for sign in (1, -1):  # Uphill first, away from any cliff.
        moved = shared.moved(point.shared, sign * length * slope / steepness)
        there = simulate(objective, windows, point._replace(shared=moved))
        step = shared.position(moved) - shared.position(point.shared)
        went = abs(step @ slope) / steepness
        if team.all(there.solved[here.solved].all()) and went > length / 10:
            rows = here.solved.repeat(windows.lengths)
            change = paths(there).residual[rows].astype(np.float64) - paths(here).residual[rows]
            rise = team.sum((change**2).sum()) / here.measured
            rise += objective.prior(moved, values.penalty).curvature @ step**2
            return min(steepness**2 / (4 * max(rise / went**2, 1e-300)), here.loss)
    return here.loss


def _after_local_step(before: Simulation) -> Simulation:
    objective, windows, point, team = before.objective, before.windows, before.point, before.team
    if not team.any(local.has_local_unknowns(objective, windows)):
        return before
    moved, _ = local.local_step(linearise(before, ()), local.FIRST_DAMPING)
    after, group = simulate(objective, windows, moved), local.groups(before)
    allowed = 1.01 * before.cost + before.count * objective.problem.rounding_noise(
        before.window_loss
    )
    if team.any((np.bincount(group, after.cost) > np.bincount(group, allowed)).any()):
        return simulate(objective, windows, local.settle(objective, windows, point, iterations=4))
    return after


def _slope(here: Simulation, penalty: float, trained: Mask) -> tuple[Simulation, float, Vector]:
    """The objective and its gradient, which is zero for what is held or pressed against a bound."""
    (here, slope), shared = gradient(here), here.point.shared
    prior = here.objective.prior(shared, penalty)
    slope += 2 * prior.gradient
    free = trained & (here.objective.unknowns.shared.room(shared, slope) > _AT_BOUND)
    return here, float(here.loss + prior.cost.sum()), np.where(free, slope, 0)


@partial(jax.jit, static_argnums=0)
def _optax_init(optimiser: optax.GradientTransformation, position: jax.Array) -> Any:
    # Weak types would compile the update twice.
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), optimiser.init(position))


@partial(jax.jit, static_argnums=0)
def _optax_update(
    optimiser: optax.GradientTransformation, state: Any, position: Any, slope: Any, value: Any
) -> tuple[jax.Array, Any]:
    update = optax.with_extra_args_support(optimiser).update
    return update(slope, state, position, value=value, grad=slope)
