"""The compiled loops over one block.

Only `simulate` must go step by step. It keeps each step's stages, so the others can differentiate
the equations at many points at once, which a processor does several times faster.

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

from workbench.runtime.compilation import flattened, split_jit
from workbench.ude.equations import join, slices
from workbench.ude.fitting.steppers import RK4_REACH, RK4_WEIGHTS, product
from workbench.ude.fitting.system import Lanes, System, observe, slope, start
from workbench.ude.fitting.windows import CHUNK_ROWS, Block

_matmul = partial(jnp.matmul, precision="highest")


class Course(NamedTuple):
    """Arrays of `(row, lane, ...)`."""

    states: Any
    """At the start of each row."""
    stages: Any


# What each kernel takes after the system: the states at the block's start, the lanes, the block,
# and how many of its chunks are in use.
_BLOCK_AXES = (0, 0, 1, None)


@split_jit(_BLOCK_AXES, (0, 1, 1))
def simulate(system: System, y: Any, lanes: Lanes, block: Block, chunks: Any) -> tuple[Any, ...]:
    """The states after the block, the course through it, and what any `observe` makes of that."""
    shared, model = system.shared_leaves(), system.equations.model

    def one_lane(equations: Any, y: jax.Array, lane: Lanes, row: Block) -> Any:
        after, stages = system.stepper.advance(
            lambda node, y: slope(equations, y, lane, row, node), y, row.step
        )
        return after, (Course(y, stages), model.observe and observe(None, equations, y, lane, row))

    if model.initial:
        y = _on_lanes(system, start, shared)(y, lanes, None)
    advance = _on_lanes(system, one_lane, shared)
    y, (course, observed) = _scan(
        lambda y, row: advance(y, lanes, row), y, block, chunks * CHUNK_ROWS
    )
    return y, course, observed


@split_jit((*_BLOCK_AXES, 1, 0, None, 1, 1), (0, 0, 0))
def linearise(
    system: System,
    y: Any,
    lanes: Lanes,
    block: Block,
    chunks: Any,
    course: Course,
    sensitivity: Any,
    column_scale: Any,
    residual: Any,
    weight: Any,
) -> tuple[Any, ...]:
    """Carry `sensitivity = ∂y/∂unknowns` through the block. `weight` is ∂residual/∂measured.

    Gives the sensitivity after it, each device's JᵀJ, and each lane's own rows of JᵀJ.
    """
    own, columns = y.shape[1] + lanes.per_series.shape[1], sensitivity.shape[-1]

    def advance(carry: Any, chunk: Any) -> Any:
        (sensitivity, gram, own_rows), (rows, course, residual, weight) = carry, chunk
        sensitivity, by_row = _carried(system, sensitivity, lanes, rows, course)
        jacobian = _observed(system, system.measured, by_row, lanes, rows, course)
        jacobian = jnp.where(weight[..., None] > 0, jacobian, 0) * weight[..., None] * column_scale
        jacobian = jnp.where(np.arange(columns) == columns - 1, residual[..., None], jacobian)
        flat = jacobian.reshape(-1, columns)
        rows = jnp.einsum("rlmi,rlmj->lij", jacobian[..., :own], jacobian, precision="highest")
        return (sensitivity, gram + _matmul(flat.T, flat), own_rows + rows), None

    sums = jnp.zeros((columns, columns)), jnp.zeros((len(y), own, columns))
    carry = _started(system, y, sensitivity, lanes), *sums
    sensitivity, gram, own_rows = _scan(
        advance, carry, _by_chunk((block, course, residual, weight)), chunks
    )[0]
    return sensitivity, gram[None], own_rows


@split_jit((*_BLOCK_AXES, 1, 0, 0, None), (0, 1))
def spread(
    system: System,
    y: Any,
    lanes: Lanes,
    block: Block,
    chunks: Any,
    course: Course,
    sensitivity: Any,
    own_factor: Any,
    shared_factor: Any,
) -> tuple[Any, Any]:
    """The sensitivity after the block, and the standard errors of the states and the observed.

    Each lane's unknowns are the two factors, one above the other, times independent unit errors.
    """
    own = own_factor.shape[1]

    def advance(sensitivity: jax.Array, chunk: Any) -> Any:
        sensitivity, by_row = _carried(system, sensitivity, lanes, *chunk)
        both = jnp.concatenate([by_row, _observed(system, None, by_row, lanes, *chunk)], axis=2)
        errors = _matmul(both[..., :own], own_factor) + _matmul(both[..., own:-1], shared_factor)
        return sensitivity, jnp.linalg.norm(errors, axis=-1)

    sensitivity = _started(system, y, sensitivity, lanes)
    sensitivity, errors = _scan(advance, sensitivity, _by_chunk((block, course)), chunks)
    return sensitivity, errors.reshape(-1, *errors.shape[2:])


@split_jit((*_BLOCK_AXES, 1, 0, 1), (0, 0))
def pull_back(
    system: System,
    y: Any,
    lanes: Lanes,
    block: Block,
    chunks: Any,
    course: Course,
    adjoint: Any,
    pull: Any,
) -> tuple[Any, Any]:
    """Go back through the block. `pull` is ∂cost/∂measured.

    Gives the adjoint at its start, and each device's share of ∂cost/∂shared parameters.
    """
    shared, stepper = system.shared_leaves(), system.stepper

    def pulled(function: Any, y: Any, row: Any, cotangent: Any, gradient: Any) -> tuple[Any, Any]:
        def call(y: jax.Array, shared: list[jax.Array]) -> jax.Array:
            return _on_lanes(system, function, shared)(y, lanes, row)

        by_state, by_shared = jax.vjp(call, y, shared)[1](cotangent)
        return by_state, jax.tree.map(jnp.add, gradient, by_shared)

    def implicit_weights(equations: Any, stages: Any, lane: Lanes, row: Block) -> Any:
        at_node = jax.jacrev(lambda y, node: slope(equations, y, lane, row, node))
        return stepper.derivatives(jax.vmap(at_node)(stages, stepper.nodes), row.step)

    def retreat(done: jax.Array, carry: Any) -> Any:
        row, (states, stages), seed = _rows((block, course, pull), chunks * CHUNK_ROWS - 1 - done)
        adjoint, gradient = carry
        if system.implicit:
            by_state, by_slope = _on_lanes(system, implicit_weights, shared)(stages, lanes, row)
            direct = jnp.einsum("li,lsij->slj", adjoint, by_slope, precision="highest")
            onward = np.zeros(len(stepper.nodes), adjoint.dtype)
        else:
            direct = RK4_WEIGHTS.astype(adjoint.dtype)[:, None, None] * row.step[:, None] * adjoint
            onward = np.append(RK4_REACH[1:], 0).astype(adjoint.dtype)

        def stage(carry: Any, entry: Any) -> Any:
            (later, gradient), (node, point, direct, onward) = carry, entry
            cotangent = direct + onward * row.step[:, None] * later
            carry = pulled(partial(slope, node=node), point, row, cotangent, gradient)
            return carry, carry[0]

        entries = stepper.nodes, stages.swapaxes(0, 1), direct, onward
        (_, gradient), changes = jax.lax.scan(
            stage, (jnp.zeros_like(adjoint), gradient), entries, reverse=True
        )
        if system.implicit:  # The sum below would cancel to nothing in a stiff mode.
            adjoint = jnp.einsum("li,lij->lj", adjoint, by_state, precision="highest")
        else:
            adjoint += changes.sum(axis=0)
        seen, gradient = pulled(partial(observe, system.measured), states, row, seed, gradient)
        return adjoint + seen, gradient

    zero = jax.tree.map(jnp.zeros_like, shared)
    adjoint, gradient = jax.lax.fori_loop(0, chunks * CHUNK_ROWS, retreat, (adjoint, zero))
    adjoint, gradient = pulled(start, y, None, adjoint, gradient)
    return adjoint, join([jnp.empty(0), *gradient])[None]


def _carried(
    system: System, sensitivity: jax.Array, lanes: Lanes, rows: Block, course: Course
) -> tuple[jax.Array, jax.Array]:
    """`S ← J_y S + J_p` over a chunk. Gives the last, and that at the start of each row."""
    stepper = system.stepper

    def one_step(stages: jax.Array, lane: Lanes, row: Block) -> tuple[jax.Array, jax.Array]:
        """Reverse mode costs a pass per state here, where forward mode costs one per weight."""

        def one_slope(
            y: jax.Array, node: jax.Array, per_series: jax.Array, shared: Any
        ) -> jax.Array:
            return slope(system.bound(per_series, shared), y, lane, row, node)

        def slopes(stages: jax.Array, *parameters: Any) -> jax.Array:
            return jax.vmap(flattened(one_slope), (0, 0, None, None))(
                stages, stepper.nodes, *parameters
            )

        _, pull = jax.vjp(slopes, stages, lane.per_series, system.shared_leaves())
        pull, size = jax.vmap(pull, in_axes=1), stages.shape[1]
        jacobians = pull(
            np.broadcast_to(np.eye(size, dtype=stages.dtype), (len(stages), size, size))
        )[0]
        by_state, by_slope = stepper.derivatives(jacobians.swapaxes(0, 1), row.step)
        return by_state, _as_columns(by_state, *pull(by_slope)[1:])

    count, width = rows.step.shape
    lanes = jax.tree.map(lambda x: jax.lax.broadcast(x, [count]), lanes)
    points = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (course.stages, lanes, rows))
    steps = jax.vmap(flattened(one_step))(*points)
    steps = jax.tree.map(lambda x: x.reshape(count, width, *x.shape[1:]), steps)
    return jax.lax.scan(lambda s, step: (product(step[0], s) + step[1], s), sensitivity, steps)


def _started(system: System, y: jax.Array, sensitivity: jax.Array, lanes: Lanes) -> jax.Array:
    if not system.equations.model.initial:
        return sensitivity
    return _chained(system, start)(y, sensitivity, lanes, None)


def _observed(
    system: System,
    names: tuple[str, ...] | None,
    by_row: jax.Array,
    lanes: Lanes,
    rows: Block,
    course: Course,
) -> jax.Array:
    """The sensitivity of the named quantities, from that of the states."""
    model = system.equations.model
    if model.observe is not None:
        chained = jax.vmap(_chained(system, partial(observe, names)), (0, 0, None, 0))
        return chained(course.states, by_row, lanes, rows)
    places = slices(model.states)
    return jnp.concatenate([by_row[:, :, places[name]] for name in names or sorted(places)], axis=2)


def _chained(system: System, function: Callable[..., Any]) -> Callable[..., Any]:
    def one_lane(y: jax.Array, sensitivity: jax.Array, lane: Lanes, row: Any) -> jax.Array:
        def call(y: jax.Array, per_series: jax.Array, shared: list[jax.Array]) -> jax.Array:
            return function(system.bound(per_series, shared), y, lane, row)

        by_state, *rest = jax.jacrev(call, (0, 1, 2))(y, lane.per_series, system.shared_leaves())
        return product(by_state, sensitivity) + _as_columns(by_state, *rest)

    return jax.vmap(one_lane)


def _as_columns(by_state: jax.Array, by_series: jax.Array, by_shared: Any) -> jax.Array:
    """The direct effect of the parameters. The initial state has none, and nor has the residual."""
    size = len(by_state)
    parts = [jnp.zeros_like(by_state), by_series, *by_shared, jnp.zeros(size)]
    return jnp.concatenate([part.reshape(size, part.size // size) for part in parts], axis=1)


def _on_lanes(system: System, function: Callable[..., Any], shared: list[jax.Array]) -> Any:
    """Turn `function(equations, y, lane, row)` into one of `(y, lanes, row)` for all lanes."""
    return jax.vmap(
        lambda y, lane, row: function(system.bound(lane.per_series, shared), y, lane, row)
    )


def _rows(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, 0, False), tree)


def _by_chunk(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(len(x) // CHUNK_ROWS, CHUNK_ROWS, *x.shape[1:]), tree)


def _scan(advance: Callable[..., Any], carry: Any, entries: Any, count: jax.Array) -> Any:
    """`lax.scan` over the first `count` entries only. The other results are zero."""
    advance = jax.jit(advance)  # Traced once, for its shapes and for the loop.
    length = len(jax.tree.leaves(entries)[0])
    shapes = jax.eval_shape(advance, carry, _rows(entries, 0))[1]

    def body(index: jax.Array, state: Any) -> Any:
        carry, result = advance(state[0], _rows(entries, index))
        put = partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        return carry, jax.tree.map(put, state[1], result)

    results = jax.tree.map(lambda like: jnp.zeros((length, *like.shape), like.dtype), shapes)
    return jax.lax.fori_loop(np.int32(0), count, body, (carry, results))
