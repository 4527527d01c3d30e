"""Solve a model from given initial states, for a batch of series at once."""

from collections.abc import Mapping
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from workbench.data import interpolation as curves
from workbench.runtime.devices import working_dtype, working_epsilon
from workbench.runtime.errors import WorkbenchError, positive_number, suggest, whole_number
from workbench.runtime.events import warn
from workbench.runtime.tracers import is_traced
from workbench.ude.batch import Member, Signal, gather_members
from workbench.ude.equations import Equations, join, split
from workbench.ude.model import UDE, require_model
from workbench.ude.neural import with_fields
from workbench.ude.solution import Ending, Solution
from workbench.ude.stepsize import controller_for
from workbench.ude.tracing import check_time_precision, trace


def solve(
    model: UDE,
    y0: Mapping[str, Any],
    t: Any,
    *,
    inputs: Mapping[str, tuple[Any, Any]] | None = None,
    constants: Mapping[str, Any] | None = None,
    interpolation: Mapping[str, str] | str | None = None,
    solver: diffrax.AbstractSolver | None = None,
    rtol: float | None = None,
    atol: float | Mapping[str, float] | None = None,
    max_steps: int | None = None,
) -> Solution:
    """Integrate from `y0` at `t[0]`, with adaptive steps. Works under `jit`, `grad` and `vmap`.

    `y0` and `constants` map names to a number or a `(series,)` array; `y0` may leave out states
    that the model's `initial` sets. `t` is `(sample,)` or `(series, sample)`, and an input is
    `(times, values)` in those shapes. `solver` is an adaptive Diffrax solver, by default `Tsit5`.
    `rtol` defaults to 1e-6 in float32 and 1e-8 in float64. Without `atol`, a number or a dict by
    state, each state's tolerance follows its own size.

    >>> decay = UDE(lambda t, y, u, p: {"x": -y.x}, ["x"])
    >>> print(f"{solve(decay, {'x': [1, 2]}, [0, 1]).y['x'][1, -1]:.4f}")
    0.7358
    """
    require_model(model)
    members, times, signals = gather_members(model, y0, t, inputs, constants, interpolation)
    rules = {name: rule for name, rule in model.initial.items() if name not in y0}
    equations = trace(with_fields(model, initial=rules), signals).equations
    if not is_traced(times) and times.shape[1] > 1:
        span, step = np.ptp(times, axis=1).max(), np.median(np.abs(np.diff(times)))
        check_time_precision(equations, np.abs(times).max(), span, step or span)

    solver = diffrax.Tsit5() if solver is None else solver
    if not isinstance(solver, diffrax.AbstractAdaptiveSolver):
        raise WorkbenchError(
            f"solver must be a Diffrax solver with an error estimate, such as diffrax.Tsit5() or "
            f"diffrax.Kvaerno5(); got {solver!r}."
        )
    if max_steps is None:
        knots = sum(signal.knots.shape[-1] for signal in members.inputs)
        max_steps = 2**15 + 16 * (times.shape[1] + knots)
    states, observed, ending, reached = _solve_members(
        equations,
        members,
        solver,
        _relative_tolerance(rtol),
        _absolute_tolerance(atol, model),
        whole_number("max_steps", max_steps),
    )
    times = (jnp if is_traced(times) else np).broadcast_to(times, (len(ending), times.shape[1]))
    states = {name: states[name] for name in model.states}  # jit sorts the keys.
    return Solution(times, states | observed | states, observed, ending, reached)


def _relative_tolerance(rtol: float | None) -> np.ndarray:
    if rtol is None:
        rtol = 1e-6 if working_dtype() == np.float32 else 1e-8
    if positive_number("rtol", rtol) < working_epsilon():
        warn(f"rtol={rtol:g} is too fine for {working_dtype()}; {working_epsilon():.1g} is used.")
    return np.asarray(max(rtol, working_epsilon()), float)


def _absolute_tolerance(atol: Any, model: UDE) -> np.ndarray | None:
    if atol is None:
        return None
    by_state = atol if isinstance(atol, Mapping) else dict.fromkeys(model.states, atol)
    for name in by_state.keys() ^ model.states.keys():
        raise WorkbenchError(
            f"atol needs one entry for each state, and differs at {name!r}. "
            f"{suggest(name, model.states)}"
        )
    return np.concatenate(
        [
            np.full(shape, positive_number("atol", by_state[name])).ravel()
            for name, shape in model.states.items()
        ]
    )


@eqx.filter_jit
def _solve_members(
    equations: Equations,
    members: Member,
    solver: diffrax.AbstractSolver,
    rtol: Any,
    atol: Any,
    max_steps: int,
) -> Any:
    # What all members share has a leading axis of one, and is not copied for each.
    count = max(len(leaf) for leaf in jax.tree.leaves(members))
    axes = jax.tree.map(lambda leaf: 0 if len(leaf) == count else None, members)
    members = jax.tree.map(lambda leaf: leaf if len(leaf) == count else leaf[0], members)
    return jax.vmap(
        lambda member: _solve_member(equations, member, solver, rtol, atol, max_steps), (axes,)
    )(members)


def _solve_member(
    equations: Equations,
    member: Member,
    solver: diffrax.AbstractSolver,
    rtol: Any,
    atol: Any,
    max_steps: int,
) -> Any:
    readers = [_reader(signal) for signal in member.inputs]

    def signals(elapsed: jax.Array) -> jax.Array:
        return jnp.array([*(read(elapsed) for read in readers), *member.constants], float)

    def slope(elapsed: Any, y: jax.Array, equations: Equations) -> jax.Array:
        return equations.slope(member.origin + elapsed, y, signals(elapsed))

    zero, end = jnp.zeros(()), member.elapsed[-1]
    shapes = equations.model.states
    given = join(member.y0.get(name, jnp.zeros(shape)) for name, shape in shapes.items())
    y0 = equations.start(member.origin, given, signals(zero))

    controller: Any = controller_for(
        lambda y: slope(zero, y, equations), y0, abs(end), solver, rtol, atol
    )
    # Left alone, adaptive steps leap over a short pulse and report success.
    landings = [signal.knots for signal in member.inputs if signal.kind != "hold"]
    landings += [member.elapsed] if equations.reads_time else []
    jumps = [signal.knots for signal in member.inputs if signal.kind == "hold"]
    if landings or jumps:
        controller = diffrax.ClipStepSizeController(controller, _joined(landings), _joined(jumps))
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(slope),
        solver,
        zero,
        end,
        jax.lax.stop_gradient(end) * 1e-3,
        y0,
        equations,
        saveat=diffrax.SaveAt(ts=member.elapsed),
        stepsize_controller=controller,
        max_steps=max_steps,
        throw=False,
    )
    path = solution.ys.at[0].set(y0)
    finite = jnp.cumsum(~jnp.isfinite(path).all(axis=1)) == 0
    solved = (solution.result == diffrax.RESULTS.successful) & finite[-1]
    # NaN slopes make the solver shrink its step for ever, so they too exhaust its steps.
    spent = solution.result == diffrax.RESULTS.max_steps_reached
    spent &= jnp.isfinite(slope(zero, y0, equations)).all()
    ending = jnp.select(
        [solved, spent], [int(Ending.OK), int(Ending.OUT_OF_STEPS)], int(Ending.NOT_FINITE)
    )
    path = jnp.where(finite[:, None], path, jnp.nan)
    observed = jax.vmap(lambda s, y: equations.observe(member.origin + s, y, signals(s)))(
        member.elapsed, path
    )
    return split(path, shapes), observed, ending, finite.sum()


def _reader(signal: Signal) -> Any:
    pieces = curves.pieces(signal.knots[None], signal.values[None], signal.kind)[0]
    widths = jnp.append(jnp.diff(signal.knots), 1.0)

    def read(elapsed: jax.Array) -> jax.Array:
        interval = jnp.maximum(jnp.searchsorted(signal.knots, elapsed, side="right") - 1, 0)
        fraction = (elapsed - signal.knots[interval]) / widths[interval]
        return curves.evaluate(pieces[interval], fraction)

    return read


def _joined(times: list[jax.Array]) -> jax.Array | None:
    return jax.lax.stop_gradient(jnp.concatenate(times)) if times else None
