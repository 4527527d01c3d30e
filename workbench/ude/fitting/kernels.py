"""The compiled loops. Each works on one block: a fixed number of steps of some windows, in lanes.

Derivatives have one column for each unknown, in the order
`[a window's initial state | per-series parameters | shared parameters | the residual itself]`.
With the residual as a column, one product gives both JᵀJ and Jᵀr.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from workbench.runtime.compilation import flattened, split_jit
from workbench.ude.equations import join
from workbench.ude.fitting import misfit, runge_kutta
from workbench.ude.fitting.blocks import BLOCK_AXES, AtSamples, Block, States
from workbench.ude.fitting.objective import Bound, Dynamics, Lane, Step
from workbench.ude.fitting.runge_kutta import product
from workbench.ude.fitting.unknowns import Slot

Sensitivity = Float[Array, "lane state column"]


class Tape(NamedTuple):
    """What a simulation of one block leaves for its derivatives."""

    start: States
    stages: Float[Array, "step lane stage state"]
    states: AtSamples
    observed: AtSamples | None
    residual: AtSamples
    weight: AtSamples
    """∂residual/∂measured."""


class Numbers(NamedTuple):
    """Those of the equations."""

    fixed: list[Any]
    shared: Float[Array, " parameter"]


TAPE_AXES = Tape(0, 1, 1, 1, 1, 1)  # type: ignore[arg-type]


@split_jit((None, None, BLOCK_AXES, 0), (0, TAPE_AXES, 0))
def simulate(
    dynamics: Dynamics, numbers: Numbers, weighing: Any, block: Block, y: States
) -> tuple[States, Tape, Float[Array, "lane 2"]]:
    """The states after the block, its tape, and each lane's cost and count of measured values."""
    start = y
    on_lanes = partial(_on_lanes, dynamics, dynamics.leaves(*numbers), block.lanes)

    def one_step(bound: Bound, step: Step, y: Array) -> Any:
        outputs, stages = bound.step(step, y)
        states, observed = jnp.concatenate([y[None], outputs[:-1]]), None
        if dynamics.observes:
            observed = jax.vmap(partial(bound.observe, None, step))(step.sample_times, states)
        return outputs[-1], (stages, states, observed)

    def advance(y: States, entry: Any) -> Any:
        step, target = entry
        if dynamics.guides:
            guide = target[:, 0, guides]
            y = jnp.where((guides < 0) | jnp.isnan(guide), y, guide)
        return on_lanes(one_step)(step, y)

    if dynamics.sets_initial:
        y = on_lanes(Bound.start)(_at(block.steps, 0), y)
    guides = np.array(dynamics.guides, int)
    entries = block.steps, block.measurements.target if dynamics.guides else None
    y, (stages, states, observed) = _scan(advance, y, entries, block)
    predicted = _columns(states if observed is None else observed, dynamics.columns, axis=3)
    residual, weight, cost = misfit.residual(predicted, block.measurements, *weighing)
    sums = jnp.stack([cost, ~jnp.isnan(block.measurements.target)], axis=-1).sum(axis=(0, 2, 3))
    return y, Tape(start, stages, states, observed, residual, weight), sums


class Sums(NamedTuple):
    """What `linearise` carries from block to block."""

    sensitivity: Sensitivity
    """∂y/∂unknowns."""
    gram: Float[Array, "device column column"]
    """JᵀJ."""
    local_rows: Float[Array, "lane local column"]
    """Each lane's own rows of JᵀJ, those of its initial state and per-series parameters."""


Differentiated = tuple[Dynamics, tuple[Slot, ...]]
"""The equations, and the shared parameters that get a column."""


@split_jit((None, BLOCK_AXES, TAPE_AXES, None, 0), 0)
def linearise(
    static: tuple[Differentiated, bool, int],
    numbers: Numbers,
    block: Block,
    tape: Tape,
    column_scale: Float[Array, " column"],
    before: Sums,
) -> tuple[Sums, Float[Array, "lane local local+1"]]:
    """Carry the sensitivity through the block, and add each step's rows of J to JᵀJ.

    It also gives the local rows without the shared columns, which is all that the host reads.
    If `static` says so, JᵀJ is thinned: a step's first sample stands for all that it passes over.
    Jᵀr is exact even then, and so is the minimum. Last, `static` says how many steps to take as one
    batch, since the equations are differentiated several times faster at many points than at few.
    """
    (differentiated, thin, chunk), (lanes, local, columns) = static, before.local_rows.shape
    chunk = 1 if thin else chunk
    forward = _Forward(differentiated, numbers, block, chunk)
    last = np.arange(columns) == columns - 1

    def added(sums: Sums, jacobian: Array, weight: Array, residual: Any) -> tuple[Array, Array]:
        jacobian = jnp.where(weight[..., None] > 0, jacobian * weight[..., None] * column_scale, 0)
        by_lane = jnp.where(last, residual, jacobian).reshape(len(jacobian), -1, columns)
        flat, rows = by_lane.reshape(-1, columns), by_lane[..., :local].mT @ by_lane
        rows = rows.reshape(chunk, lanes, local, columns).sum(axis=0)
        return sums.gram + flat.T @ flat, sums.local_rows + rows

    def exact(sums: Sums, entry: Any) -> tuple[Sums, None]:
        step, stages, states, residual, weight = entry
        sensitivity, at_samples = forward.through(step, stages, states, sums.sensitivity)
        jacobian = forward.observed(step, states, at_samples, only_measured=True)
        return Sums(sensitivity, *added(sums, jacobian, weight, residual[..., None])), None

    def thinned(carry: tuple[Sums, Array], entry: Any) -> Any:
        (sums, gradient), (step, stages, states, residual, weight) = carry, entry
        sensitivity, part = forward.with_gradient(step, stages, sums.sensitivity, residual * weight)
        jacobian = forward.observed(step, states, sums.sensitivity[:, None], only_measured=True)
        pooled = jnp.linalg.norm(weight, axis=1, keepdims=True)
        return (Sums(sensitivity, *added(sums, jacobian, pooled, 0)), gradient + part), None

    # Each block sums from zero, so that rounding does not build up along a long window.
    zero = Sums(forward.started(tape.start, before.sensitivity), *map(jnp.zeros_like, before[1:]))
    entries = block.steps, tape.stages, tape.states, tape.residual, tape.weight
    if thin:
        first = zero, zero.local_rows[:, 0]
        (sensitivity, gram, rows), gradient = _loop(thinned, first, entries, block)
        gradient *= column_scale
        gram += jnp.outer(gradient.sum(axis=0), last)
        rows += gradient[:, :local, None] * last
    else:
        entries = jax.tree.map(
            lambda x: x.reshape(len(x) // chunk, chunk * lanes, *x.shape[2:]), entries
        )
        chunks = block._replace(used=jax.lax.div(block.used + chunk - 1, np.int32(chunk)))
        sensitivity, gram, rows = _loop(exact, zero, entries, chunks)
    rows += before.local_rows
    small = jnp.concatenate([rows[..., :local], rows[..., -1:]], axis=-1)
    return Sums(sensitivity, before.gram + gram, rows), small


@split_jit((None, BLOCK_AXES, TAPE_AXES, 0, 0, None), (0, 1))
def spread(
    static: Differentiated,
    numbers: Numbers,
    block: Block,
    tape: Tape,
    sensitivity: Sensitivity,
    local_factor: Float[Array, "lane local error"],
    shared_factor: Float[Array, "parameter error"],
) -> tuple[Sensitivity, AtSamples]:
    """The sensitivity after the block, and the standard errors of the states and the observed.

    Each lane's unknowns are the two factors, one above the other, times independent unit errors.
    """
    forward, local = _Forward(static, numbers, block), local_factor.shape[1]

    def advance(sensitivity: Sensitivity, entry: Any) -> Any:
        step, stages, states = entry
        sensitivity, at_samples = forward.through(step, stages, states, sensitivity)
        observed = forward.observed(step, states, at_samples, only_measured=False)
        both = jnp.concatenate([at_samples, observed], axis=2)
        errors = both[..., :local] @ local_factor[:, None] + both[..., local:-1] @ shared_factor
        return sensitivity, jnp.linalg.norm(errors, axis=-1)

    entries = block.steps, tape.stages, tape.states
    return _scan(advance, forward.started(tape.start, sensitivity), entries, block)


@split_jit((None, BLOCK_AXES, TAPE_AXES, 0, 0), (0, 0))
def pull_back(
    static: Differentiated,
    numbers: Numbers,
    block: Block,
    tape: Tape,
    adjoint: States,
    total: Float[Array, "device parameter"],
) -> tuple[States, Float[Array, "device parameter"]]:
    """Go back through the block, and add ∂cost/∂shared parameters to `total`.

    This is reverse mode by hand. `jax.grad` of the loop would need a compilation for each length,
    and it ran 1.7 times slower, since it stores every stage's intermediate values.
    """
    dynamics, slots = static
    leaves, tableau = dynamics.leaves(*numbers), dynamics.tableau
    varied = [leaves[slot.leaf] for slot in slots]
    a, nodes = runge_kutta.arrays(adjoint.dtype, tableau.a, tableau.c)

    def pulled(function: Any, step: Step, y: Array, cotangent: Array, gradient: Any) -> Any:
        def call(y: Array, varied: list[Array]) -> Array:
            return _on_lanes(dynamics, leaves, block.lanes, function, slots, varied)(step, y)

        by_state, by_shared = jax.vjp(call, y, varied)[1](cotangent)
        return by_state, jax.tree.map(jnp.add, gradient, by_shared)

    def observe(bound: Bound, step: Step, states: Array) -> Array:
        return jax.vmap(partial(bound.observe, dynamics.measured, step))(step.sample_times, states)

    def implicit_derivatives(bound: Bound, step: Step, stages: Array) -> Any:
        jacobians = jax.vmap(jax.jacrev(partial(bound.slope, step), 1))(nodes, stages)
        return runge_kutta.derivatives(tableau, jacobians, step.length, step.weights)

    def retreat(carry: Any, entry: Any) -> Any:
        (adjoint, gradient), (step, stages, states, residual, weight) = carry, entry
        seen, gradient = pulled(observe, step, states, 2 * residual * weight, gradient)
        by_output = jnp.concatenate([seen[:, 1:], adjoint[:, None]], axis=1)
        if tableau.implicit:  # Summing the stages' parts would cancel to nothing in a stiff mode.
            derivatives = _on_lanes(dynamics, leaves, block.lanes, implicit_derivatives)
            by_state, by_slope = derivatives(step, stages)
            adjoint = jnp.einsum("loi,loij->lj", by_output, by_state)
            by_slope = jnp.einsum("loi,loisj->slj", by_output, by_slope)
        else:
            adjoint = by_output.sum(axis=1)
            by_slope = (step.weights[..., None] * by_output[:, :, None]).sum(axis=1)
            by_slope = (step.length[:, None, None] * by_slope).swapaxes(0, 1)

        def stage(carry: Any, entry: Any) -> Any:
            (adjoint, by_slope, gradient), (index, node, row, point) = carry, entry
            by_point, gradient = pulled(
                lambda bound, step, y: bound.slope(step, node, y),
                *(step, point, _at(by_slope, index), gradient),
            )
            if not tableau.implicit:
                adjoint += by_point
                by_slope += row[:, None, None] * (step.length[:, None] * by_point)
            return (adjoint, by_slope, gradient), None

        entries = np.arange(len(a), dtype=np.uint32), nodes, a, stages.swapaxes(0, 1)
        adjoint, _, gradient = jax.lax.scan(
            stage, (adjoint, by_slope, gradient), entries, reverse=True
        )[0]
        if dynamics.jumps:
            adjoint, gradient = pulled(Bound.discontinuity, step, states[:, 0], adjoint, gradient)
        return (adjoint + seen[:, 0], gradient), None

    entries = block.steps, tape.stages, tape.states, tape.residual, tape.weight
    zero = jax.tree.map(jnp.zeros_like, varied)
    adjoint, gradient = _loop(retreat, (adjoint, zero), entries, block, reverse=True)
    if dynamics.sets_initial:
        adjoint, gradient = pulled(Bound.start, _at(block.steps, 0), tape.start, adjoint, gradient)
    return adjoint, total + join([jnp.empty(0), *gradient])


class _Forward:
    """Forward sensitivities, `S ← J_y S + J_p`, for all lanes of a block.

    The Jacobians of the equations come from reverse mode, which costs a pass for each state where
    forward mode would cost one for each weight.
    """

    def __init__(
        self, static: Differentiated, numbers: Numbers, block: Block, chunk: int = 1
    ) -> None:
        """Its methods take `chunk` successive steps as that many times the lanes."""
        self._lanes = jax.tree.map(lambda x: jnp.concatenate([x] * chunk), block.lanes)
        self._dynamics, self._slots = static
        self._leaves, self._block = self._dynamics.leaves(*numbers), block

    def started(self, y: States, sensitivity: Sensitivity) -> Sensitivity:
        if not self._dynamics.sets_initial:
            return sensitivity
        first = _at(self._block.steps, 0)
        by_state, direct = jax.vmap(partial(self._jacobians, Bound.start))(
            self._block.lanes, first, y
        )
        return _applied(by_state, direct, sensitivity)

    def through(
        self, step: Step, stages: Array, states: Array, before: Sensitivity
    ) -> tuple[Sensitivity, Array]:
        """The sensitivity after the step, and at each of its samples."""
        size, maps = stages.shape[-1], self._transition(step, stages)
        if self._dynamics.jumps:
            by_state, direct = jax.vmap(partial(self._jacobians, Bound.discontinuity))(
                self._lanes, step, states[:, 0]
            )
            maps = product(maps[0], by_state), product(maps[0], direct) + maps[1]

        def carried(before: Sensitivity, transition: Any) -> tuple[Sensitivity, Array]:
            by_state, direct = transition
            after = _applied(by_state, direct, before)
            return after[:, -size:], jnp.concatenate([before, after[:, :-size]], axis=1)

        in_turn = [x.reshape(len(x) // len(before), len(before), *x.shape[1:]) for x in maps]
        after, at_samples = jax.lax.scan(carried, before, in_turn)
        return after, at_samples.reshape(len(stages), -1, *before.shape[1:])

    def with_gradient(
        self,
        step: Step,
        stages: Array,
        before: Sensitivity,
        pull: Float[Array, "lane output measured"],
    ) -> tuple[Sensitivity, Float[Array, "lane column"]]:
        """The sensitivity after the step, and that of the sum of `pull` × the measured states."""
        size = stages.shape[-1]
        pull = product(pull, jnp.eye(size)[np.array(self._dynamics.columns)])
        later = pull[:, 1:].reshape(len(pull), -1, 1)

        def combined(outputs: Array) -> Array:
            summed = (later * outputs[:, :-size]).sum(axis=1, keepdims=True)
            return jnp.concatenate([summed, outputs[:, -size:]], axis=1)

        after = _applied(*self._transition(step, stages, combined), before)
        return after[:, 1:], after[:, 0] + product(pull[:, :1], before)[:, 0]

    def observed(self, step: Step, states: Array, at_samples: Array, only_measured: bool) -> Array:
        """The sensitivity of the observed quantities, from that of the states."""
        if not self._dynamics.observes:
            return (
                _columns(at_samples, self._dynamics.columns, axis=2)
                if only_measured
                else at_samples
            )
        names = self._dynamics.measured if only_measured else None
        one = partial(self._jacobians, lambda bound, *rest: bound.observe(names, *rest))
        by_state, direct = jax.vmap(jax.vmap(one, (None, None, 0, 0)))(
            self._lanes, step, step.sample_times, states
        )
        return _applied(by_state, direct, at_samples)

    def _transition(
        self, step: Step, stages: Array, combined: Callable[[Array], Array] = lambda x: x
    ) -> tuple[Float[Array, "lane row state"], Float[Array, "lane row parameter"]]:
        """The Jacobians of `combined`, a linear function of the step's outputs end to end."""
        tableau, (lanes, count, size) = self._dynamics.tableau, stages.shape
        # All stages of all lanes in one batch, which is quicker to trace than two nested ones.
        each = jax.tree.map(lambda x: jnp.repeat(x, count, axis=0), (self._lanes, step))
        nodes = np.tile(np.array(tableau.c, stages.dtype), lanes)
        jacobians, direct = jax.vmap(partial(self._jacobians, Bound.slope))(
            *each, nodes, stages.reshape(-1, size)
        )
        by_state, by_slope = jax.vmap(flattened(partial(runge_kutta.derivatives, tableau)))(
            jacobians.reshape(lanes, count, size, size), step.length, step.weights
        )
        by_slope = combined(by_slope.reshape(lanes, -1, count * size))
        direct = by_slope @ direct.reshape(lanes, count * size, direct.shape[-1])
        return combined(by_state.reshape(lanes, -1, size)), direct

    def _jacobians(self, function: Callable[..., Array], lane: Lane, *arguments: Any) -> Any:
        """Of `function(bound, *arguments)`, in its last argument and in the parameters."""
        *others, y = arguments

        def call(y: Array, per_series: Array, varied: list[Array], others: Any) -> Array:
            pairs = list(zip(self._slots, varied, strict=True))
            bound = self._dynamics.bound(self._leaves, lane._replace(per_series=per_series), pairs)
            return function(bound, *others, y)

        varied = [self._leaves[slot.leaf] for slot in self._slots]
        by_state, by_series, by_shared = jax.jacrev(flattened(call), (0, 1, 2))(
            y, lane.per_series, varied, others
        )
        rows = len(by_state)
        parts = [part.reshape(rows, part.size // rows) for part in (by_series, *by_shared)]
        return by_state, jnp.concatenate(parts, axis=1)


def _applied(by_state: Array, direct: Array, sensitivity: Array) -> Array:
    """The chain rule. The initial state has no direct effect, and nor has the residual."""
    padding = [(0, 0, 0)] * (direct.ndim - 1) + [(by_state.shape[-1], 1, 0)]
    return product(by_state, sensitivity) + jax.lax.pad(direct, np.zeros((), direct.dtype), padding)


def _columns(array: Array, chosen: tuple[int, ...], axis: int) -> Array:
    if chosen == tuple(range(array.shape[axis])):
        return array
    return jnp.take(array, np.array(chosen), axis, mode="clip")


def _on_lanes(
    dynamics: Dynamics,
    leaves: list[Any],
    lanes: Lane,
    function: Callable[..., Any],
    slots: tuple[Slot, ...] = (),
    varied: Any = (),
) -> Callable[..., Any]:
    """Turn `function(bound, step, y)` into one of `(step, y)` for all lanes."""
    pairs = list(zip(slots, varied, strict=True))
    one = flattened(lambda lane, *rest: function(dynamics.bound(leaves, lane, pairs), *rest))
    return partial(jax.vmap(one), lanes)


def _at(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, 0, False), tree)


def _loop(advance: Any, carry: Any, entries: Any, block: Block, reverse: bool = False) -> Any:
    """The last carry of a scan over the block's used steps."""
    count = block.used[0].astype(np.uint32)  # An unsigned index needs no wrapping.

    def body(done: Array, carry: Any) -> Any:
        return advance(carry, _at(entries, count - 1 - done if reverse else done))[0]

    return jax.lax.fori_loop(np.uint32(0), count, body, carry)


def _scan(advance: Any, carry: Any, entries: Any, block: Block) -> Any:
    """`lax.scan` over the block's used steps. The results of the others are zero."""
    advance = jax.jit(advance)  # Traced once, for its shapes and for the loop.
    length, shapes = len(block.steps.time), jax.eval_shape(advance, carry, _at(entries, 0))[1]

    def recorded(state: Any, numbered: Any) -> Any:
        carry, result = advance(state[0], numbered[1])
        put = partial(jax.lax.dynamic_update_index_in_dim, index=numbered[0], axis=0)
        return (carry, jax.tree.map(put, state[1], result)), None

    results = jax.tree.map(lambda like: jnp.zeros((length, *like.shape), like.dtype), shapes)
    return _loop(recorded, (carry, results), (np.arange(length, dtype=np.uint32), entries), block)
