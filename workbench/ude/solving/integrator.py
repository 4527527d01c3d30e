"""The loop that takes one member through the steps of a Diffrax solver and controller.

`diffeqsolve` runs to its end in one call and keeps its steps to itself. This loop can pause, so
that a job can be stopped, and `adjoint.py` can go back through the same steps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from workbench.runtime.compilation import recent_jit
from workbench.runtime.tracers import any_member
from workbench.ude.solving.dynamics import MemberDynamics, plain_slope, terms_of
from workbench.ude.solving.options import SolveOptions
from workbench.ude.solving.solvers import adapted
from workbench.ude.solving.stepsize import Controller

# As in Diffrax, a step that would end within this many rounding errors of the end goes there.
_NEAR_END = 100


class IntegratorState(NamedTuple):
    """The state between two steps. Only `y` and `solver` have derivatives."""

    y: jax.Array
    solver: Any
    time: jax.Array
    next_time: jax.Array
    controller: Any
    jumped: jax.Array | None
    """Whether an input jumps at `time`. None if no input ever does."""
    before: jax.Array | None
    """Where the last step ended, which is short of any jump. None unless a lag is traced."""
    event: jax.Array | None
    """The index of the next event, or None if there are no events."""
    gave_up: jax.Array
    steps: jax.Array
    """The steps that the chunk has attempted, since its members step together."""


class Span(NamedTuple):
    """One step's data for dense output."""

    start: jax.Array
    end: jax.Array
    y: jax.Array
    dense: dict[str, Any]
    event: jax.Array | None
    """The time of the event that ends the step, or infinity. `y` is the state after it."""


class Attempt(NamedTuple):
    span: Span
    solver: Any
    """The solver's state after the step."""
    y: jax.Array
    """The state after the step, before any event."""
    error: jax.Array
    failed: jax.Array


class Integrator(eqx.Module):
    dynamics: MemberDynamics
    clock: jax.Array
    """The times of the samples."""
    options: SolveOptions
    controller: Controller
    landing: Any
    """The same controller, made to end steps on the times of the inputs and events."""

    def start(self, y0: jax.Array) -> IntegratorState:
        terms, zero, end = self._terms, jnp.zeros(()), self.dynamics.end
        next_time, controller = self.landing.init(
            terms,
            *(zero, end, y0, self.controller.first_step(), self._args),
            *(self._solver.func, self._solver.error_order(terms)),
        )
        next_time = jnp.minimum(next_time, end)
        solver = self._solver.init(terms, self.clock[0], next_time, y0, self._args)
        moves = any(curve.shift is not None for curve in self.dynamics.curves)
        jumped = None if getattr(self.landing, "jump_ts", None) is None else moves
        before = zero - jnp.finfo(zero.dtype).tiny if moves else None
        events = self.dynamics.events
        event = None if events is None else (events.times[0] == 0).astype(int)
        parts = y0, solver, zero, next_time, controller, jumped, before, event, False, 0
        return IntegratorState(*jax.tree.map(jnp.asarray, parts))

    def running(self, state: IntegratorState) -> jax.Array:
        within = (state.time < self.dynamics.end) & (state.steps < self.options.max_steps)
        return within & ~state.gave_up

    def attempt(self, state: IntegratorState) -> Attempt:
        # Steps stay where they are when the times are differentiated, except at the two ends.
        start = jnp.where(state.time == 0, self.clock[0], state.time)
        end = jnp.where(state.next_time == self.dynamics.end, self.clock[-1], state.next_time)
        jumped = False if state.jumped is None else state.jumped
        y, solver = state.y, state.solver
        if (before := state.before) is not None:
            across = partial(self.dynamics.across_knots, before, start)
            y, solver = self._restarted(jumped, across, start, y, solver)
        y, error, dense, solver, result = self._solver.step(
            self._terms, start, end, y, self._args, solver, jumped
        )
        after, event = self.dynamics.lifted(y), None
        if self.dynamics.events is not None:
            time = self.dynamics.events.times[state.event]
            # Diffrax ends a step one number short of a jump, and resumes one number after it.
            due = time <= jnp.nextafter(jnp.nextafter(state.next_time, jnp.inf), jnp.inf)
            jump = partial(self.dynamics.jump, state.event, due=due)
            after, solver = self._restarted(due, jump, end, after, solver)
            event = jnp.where(due, time, jnp.inf)
        span = Span(start, end, after, dense, event)
        return Attempt(span, solver, y, error, ~diffrax.is_okay(result))

    def _restarted(
        self, due: Any, change: Callable[..., jax.Array], time: Any, y: jax.Array, solver: Any
    ) -> tuple[jax.Array, Any]:
        """Apply `change` to `y` if it is `due`, and then reinitialise the solver."""

        def changed() -> tuple[jax.Array, Any]:
            after = change(y)
            fresh = self._solver.init(self._terms, time, self.dynamics.end, after, self._args)
            return select(due, (after, fresh), (y, solver))

        return jax.lax.cond(any_member(due), changed, lambda: (y, solver))

    @recent_jit
    def step(self, state: IntegratorState, wanted: jax.Array) -> tuple[IntegratorState, Span]:
        """Attempt a step, and keep it if its error allows. Unless `wanted`, nothing changes."""
        span, solver, y, error, failed = self.attempt(state)
        keep, time, next_time, jumped, controller, result = self.landing.adapt_step_size(
            *(state.time, state.next_time, state.y, y, self._args),
            jnp.where(jnp.isnan(error), jnp.inf, error),
            *(self._solver.error_order(self._terms), state.controller),
        )
        end = self.dynamics.end
        time = jnp.minimum(time, end)
        near_end = next_time > end * (1 - _NEAR_END * jnp.finfo(end.dtype).eps)
        event = state.event
        if self.dynamics.events is not None and span.event is not None:
            event += keep & jnp.isfinite(span.event)
            near_end &= self.dynamics.events.times[event] >= end
        next_time = jnp.where(near_end, jnp.where(keep, end, (time + end) / 2), next_time)
        jumped = None if state.jumped is None else jumped
        before = None if state.before is None else state.next_time
        y, solver, jumped, before = select(
            keep,
            (span.y, solver, jumped, before),
            (state.y, state.solver, state.jumped, state.before),
        )
        gave_up = (keep & failed) | ~diffrax.is_okay(result)
        after = IntegratorState(
            y, solver, time, next_time, controller, jumped, before, event, gave_up, state.steps
        )
        return select(wanted, after, state)._replace(steps=state.steps + 1), span

    @recent_jit
    def sample(self, span: Span, index: jax.Array) -> jax.Array:
        if len(self.clock) <= 2:
            return span.y
        time = self.clock[index]
        curve = self._solver.interpolation_cls(t0=span.start, t1=span.end, **span.dense)
        last = time == self.dynamics.end
        last = last if span.event is None else last | (time >= span.event)
        return jnp.where(last, span.y, self.dynamics.lifted(curve.evaluate(time)))

    def advance(
        self, state: IntegratorState, path: jax.Array, steps: Any
    ) -> tuple[IntegratorState, jax.Array]:
        """Take at most so many steps, and write the samples that they pass into `path`."""

        def step(carry: Any) -> Any:
            state, index, path = carry
            state, span = self.step(state, self.running(state))

            def due(index: jax.Array) -> jax.Array:
                return (index < len(path)) & (self.clock[index] <= state.time)

            def save(carry: Any) -> Any:
                index, path = carry
                row = jnp.where(due(index), index, len(path))
                return index + due(index), path.at[row].set(self.sample(span, index), mode="drop")

            saved = jax.lax.while_loop(lambda carry: any_member(due(carry[0])), save, (index, path))
            return state, *saved

        pause = state.steps + steps
        state, _, path = jax.lax.while_loop(
            lambda carry: any_member(self.running(carry[0]) & (carry[0].steps < pause)),
            step,
            (state, jnp.sum(self.clock <= state.time), path),
        )
        return state, path

    @property
    def _solver(self) -> Any:
        return adapted(self.options.solver, self.controller)

    @property
    def _terms(self) -> Any:
        return terms_of(plain_slope, self.options.two_terms)

    @property
    def _args(self) -> Any:
        return self.dynamics, None


def select(condition: jax.Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), chosen, otherwise)
