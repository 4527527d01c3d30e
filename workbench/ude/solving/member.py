"""Integrate one member with Diffrax, and say how it ended."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox.internal as eqxi
import jax
import jax.numpy as jnp

from workbench.runtime.compilation import recent_jit
from workbench.ude.neural import with_fields
from workbench.ude.solution import Ending
from workbench.ude.solving.batch import Member
from workbench.ude.solving.dynamics import Dynamics, Functions, guarded_slope, plain_slope
from workbench.ude.solving.options import Options
from workbench.ude.solving.solvers import adapted
from workbench.ude.solving.stepsize import controller_for, slope_and_rate

# Stiff: the quickest mode is this many times quicker than any state's own change.
_STIFFNESS = 30
# Blowing up: a state doubles within this share of the time that has passed.
_SUDDEN = 1e-3
# Without its own jit, whose cache would hold on to every model.
_diffeqsolve = getattr(diffrax.diffeqsolve, "__wrapped__", diffrax.diffeqsolve)


class Outcome(NamedTuple):
    path: Any
    """`(sample, state)`, and NaN from a failure on."""
    ending: Any
    lasted: Any
    """The time reached, counted from the first."""


@recent_jit
def solve_member(functions: Functions, options: Options, member: Member) -> Outcome:
    """Not to be differentiated."""
    dynamics = Dynamics(functions, member)
    y0, clock = dynamics.start(member), dynamics.direction * member.elapsed
    solution = _integrate(plain_slope, diffrax.ForwardMode(), options, dynamics, member, y0, clock)
    last = jnp.isfinite(solution.ts).sum() - 1
    lasted, path = solution.ts[last], _path(solution, y0, clock)
    reached = (clock <= lasted) & (jnp.cumsum(~jnp.isfinite(path).all(axis=1)) == 0)
    solved = reached[-1] & (solution.result == diffrax.RESULTS.successful)
    path = jnp.where(reached[:, None], path, jnp.nan)

    def diagnosis() -> jax.Array:
        spent = solution.result == diffrax.RESULTS.max_steps_reached
        why = _why_failed(dynamics, lasted, solution.ys[last], path, spent, options.implicit)
        return jnp.where(solved, int(Ending.OK), why).astype(jnp.int8)

    ending = jax.lax.cond(eqxi.unvmap_any(~solved), diagnosis, lambda: jnp.int8(int(Ending.OK)))
    return Outcome(path, ending, dynamics.direction * lasted)


def retrace_member(
    functions: Functions, options: Options, member: Member, y0: jax.Array, reached: jax.Array
) -> jax.Array:
    """The path again, to be differentiated. It stops after the `reached` samples."""
    dynamics = Dynamics(functions, member)
    clock = dynamics.direction * member.elapsed
    clock = clock[jnp.minimum(jnp.arange(len(clock)), reached - 1)]
    dynamics = with_fields(dynamics, end=jax.lax.stop_gradient(clock[-1]))
    solution = _integrate(guarded_slope, options.adjoint, options, dynamics, member, y0, clock)
    # Rounding could make this solve fail where the first did not. That must not pass for zero.
    solved = solution.result == diffrax.RESULTS.successful
    return _path(solution, y0, clock) * jnp.where(solved, 1, jnp.nan)


def _integrate(
    slope: Callable[..., jax.Array],
    adjoint: diffrax.AbstractAdjoint,
    options: Options,
    dynamics: Dynamics,
    member: Member,
    y0: jax.Array,
    clock: jax.Array,
) -> Any:
    # Steps are not differentiated. They follow the whole span, so a retraced path has the same.
    still, first, (rtol, atol) = jax.lax.stop_gradient((dynamics, y0, (options.rtol, options.atol)))
    zero, span = jnp.zeros(()), jax.lax.stop_gradient(jnp.abs(member.elapsed[-1]))
    controller = controller_for(
        lambda y: still.slope(zero, y), first, span, options.implicit, rtol, atol
    )
    if isinstance(adjoint, diffrax.BacksolveAdjoint):
        backward = _landing(controller.for_any_state(), still, member)
        # Left to itself, a backward solve that fails gives a wrong gradient in silence.
        defaults = {"solver": options.solver, "stepsize_controller": backward, "throw": True}
        adjoint = diffrax.BacksolveAdjoint(**defaults | adjoint.kwargs)
    terms: Any = diffrax.ODETerm(slope)
    if options.two_terms:
        terms = diffrax.MultiTerm(diffrax.ODETerm(_no_slope), terms)
    return _diffeqsolve(
        terms,
        adapted(options.solver, controller),
        clock[0],
        clock[-1],
        controller.first_step(),
        y0,
        (dynamics, first),
        saveat=diffrax.SaveAt(ts=clock[1:-1] if len(clock) > 2 else None, t1=True),
        stepsize_controller=_landing(controller, still, member),
        adjoint=adjoint,
        max_steps=options.max_steps,
        throw=False,
    )


def _landing(controller: Any, dynamics: Dynamics, member: Member) -> Any:
    """Left alone, adaptive steps leap over a short pulse and report success."""

    def on_clock(times: list[jax.Array]) -> jax.Array | None:
        return jax.lax.stop_gradient(dynamics.direction * jnp.concatenate(times)) if times else None

    landings = [signal.knots for signal in member.inputs if signal.kind != "hold"]
    landings += [member.elapsed] if dynamics.functions.reads_time else []
    jumps = [signal.knots for signal in member.inputs if signal.kind == "hold"]
    if not landings and not jumps:
        return controller
    return diffrax.ClipStepSizeController(controller, on_clock(landings), on_clock(jumps))


def _path(solution: Any, y0: jax.Array, clock: jax.Array) -> jax.Array:
    path = jnp.concatenate([y0[None], solution.ys])[: len(clock)]
    # A solve that ends on a jump saves its last state once, however many samples lie there.
    at_end = clock == clock[-1]
    path = jnp.where(at_end[:, None], path[jnp.argmax(at_end)], path) if len(clock) > 2 else path
    return jnp.where(clock[:, None] == 0, y0, path)


def _why_failed(
    dynamics: Dynamics, lasted: Any, y: jax.Array, path: jax.Array, spent: Any, implicit: bool
) -> jax.Array:
    slope, rate = slope_and_rate(lambda y: dynamics.slope(lasted, y), y)
    size, peak = jnp.abs(y), jnp.fmax(jnp.nanmax(jnp.abs(path), axis=0), jnp.abs(y))
    sudden = (size < _SUDDEN * lasted * slope * jnp.sign(y)) | (
        size > jnp.finfo(y.dtype).max ** 0.9
    )
    blows_up = jnp.any(sudden & (size >= peak)) & (lasted > 0)
    stiff = jnp.all(_STIFFNESS * jnp.abs(slope) <= rate * peak) & (rate * lasted > _STIFFNESS)
    moment = _SUDDEN * lasted + 100 * jnp.finfo(y.dtype).eps * dynamics.end
    at_edge = ~jnp.isfinite(
        jnp.stack([slope, dynamics.slope(lasted + moment, y + moment * slope)])
    ).all()
    endings = {
        Ending.BLOWN_UP: blows_up & ~spent,
        Ending.NOT_FINITE: jnp.where(spent, ~jnp.isfinite(slope).all(), at_edge),
        Ending.TOO_QUICK: ~spent,
        Ending.STIFF: stiff & (not implicit),
    }
    return jnp.select(list(endings.values()), list(map(int, endings)), int(Ending.OUT_OF_STEPS))


def _no_slope(clock: Any, y: jax.Array, args: Any) -> jax.Array:
    return jnp.zeros_like(y)
