"""The compiled loops: the steps of one block, with or without derivatives.

Derivatives have one column for each unknown, in the order
`[a window's initial state | per-series parameters | shared parameters | the residual itself]`.
With the residual as a column, one product gives both JᵀJ and Jᵀr.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from workbench.runtime.compilation import quick_jit
from workbench.ude.equations import Equations, join, slices
from workbench.ude.fitting.steppers import lobatto, runge_kutta
from workbench.ude.fitting.windows import BLOCK_ROWS, CHUNK_ROWS, Block
from workbench.ude.neural import narrow_layers_elementwise

_HIGHEST = jax.lax.Precision.HIGHEST
# Up to this many states, a product over them is quicker written out than as a matrix product.
_FEW_STATES = 8


class System(eqx.Module):
    """Equations, with the positions of their trained leaves."""

    equations: Equations
    shared: tuple[int, ...] = eqx.field(static=True)
    per_series: tuple[int, ...] = eqx.field(static=True)
    measured: tuple[str, ...] = eqx.field(static=True)
    implicit: bool = eqx.field(static=True)

    def shared_leaves(self) -> list[jax.Array]:
        leaves = jax.tree.leaves(self.equations)
        return [leaves[index] for index in self.shared]

    def bound(self, per_series: jax.Array, shared: list[jax.Array]) -> Equations:
        leaves, structure = jax.tree.flatten(self.equations)
        for index, leaf in zip(self.shared, shared, strict=True):
            leaves[index] = leaf
        for index in self.per_series:
            size = leaves[index].size
            leaves[index], per_series = (
                per_series[:size].reshape(leaves[index].shape),
                per_series[size:],
            )
        return jax.tree.unflatten(structure, leaves)


class Lanes(NamedTuple):
    """What stays fixed along each window."""

    constants: Any
    per_series: Any
    opens_series: Any
    """Whether this block starts a series, where the model's `initial` applies."""
    start_time: Any
    start_inputs: Any


class Path(NamedTuple):
    """Arrays of `(row, lane, ...)`, at the start of each row."""

    states: Any
    observed: Any
    residual: Any


def _start(equations: Equations, y: jax.Array, lane: Lanes, _: None) -> jax.Array:
    u = jnp.concatenate([lane.start_inputs, lane.constants])
    return jnp.where(lane.opens_series, equations.start(lane.start_time, y, u), y)


def _step(system: System, equations: Equations, y: jax.Array, lane: Lanes, row: Block) -> jax.Array:
    def slope(equations: Equations, node: Any, y: jax.Array) -> jax.Array:
        u = jnp.concatenate([row.inputs[node], lane.constants])
        return equations.slope(row.time[node], _with_finite_gradient(y), u)

    if not system.implicit:
        return runge_kutta(partial(slope, equations), y, row.step)
    still = jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, equations)
    return lobatto(partial(slope, equations), partial(slope, still), y, row.step)


def _observe(equations: Equations, y: jax.Array, lane: Lanes, row: Block) -> dict[str, jax.Array]:
    u = jnp.concatenate([row.inputs[0], lane.constants])
    return equations.observe(row.time[0], _with_finite_gradient(y), u)


def _compare(system: System, equations: Equations, y: jax.Array, lane: Lanes, row: Block) -> Path:
    observed = _observe(equations, y, lane, row)
    error = join(observed[name] for name in system.measured) - row.target
    residual = jnp.where(row.weight > 0, error, 0) * row.weight
    return Path(y, join(observed[name] for name in sorted(observed)), residual)


@jax.custom_vjp
def _with_finite_gradient(y: jax.Array) -> jax.Array:
    """`sqrt(maximum(y, 0))` has the derivative 0 × ∞ below zero, where 0 is meant."""
    return y


_with_finite_gradient.defvjp(
    lambda y: (y, None), lambda _, gradient: (jnp.where(jnp.isfinite(gradient), gradient, 0),)
)


def _on_lanes(system: System, function: Callable[..., Any], shared: list[jax.Array]) -> Any:
    """Turn `function(equations, y, lane, row)` into one of `(y, lanes, row)` for all lanes."""
    return jax.vmap(
        lambda y, lane, row: function(system.bound(lane.per_series, shared), y, lane, row)
    )


def _rows(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array[index], tree)


def _by_chunk(block: Block) -> Block:
    return jax.tree.map(
        lambda array: array.reshape(BLOCK_ROWS // CHUNK_ROWS, CHUNK_ROWS, *array.shape[1:]), block
    )


def _run_chunks(
    advance: Callable[..., Any], carry: Any, block: Block, chunks: jax.Array, like: Path
) -> tuple[Any, Path]:
    """Call `advance(carry, chunk) -> (carry, path)` on the first `chunks` chunks of `block`."""
    chunked = _by_chunk(block)

    def body(index: jax.Array, state: tuple[Any, Path]) -> tuple[Any, Path]:
        carry, part = advance(state[0], _rows(chunked, index))
        return carry, jax.tree.map(lambda whole, new: whole.at[index].set(new), state[1], part)

    empty = _by_chunk(jax.tree.map(lambda row: jnp.zeros((BLOCK_ROWS, *row.shape)), like))
    carry, path = jax.lax.fori_loop(0, chunks, body, (carry, empty))
    return carry, jax.tree.map(lambda array: array.reshape(BLOCK_ROWS, *array.shape[2:]), path)


@quick_jit
@narrow_layers_elementwise()
def simulate(system: System, y: Any, lanes: Lanes, block: Block, chunks: Any) -> tuple[Any, Path]:
    """The states after the block, and the path through it."""
    shared = system.shared_leaves()
    compare = _on_lanes(system, partial(_compare, system), shared)

    def advance(y: jax.Array, row: Block) -> tuple[jax.Array, Path]:
        return _on_lanes(system, partial(_step, system), shared)(y, lanes, row), compare(
            y, lanes, row
        )

    y = _on_lanes(system, _start, shared)(y, lanes, None)
    like = jax.eval_shape(compare, y, lanes, _rows(block, 0))
    return _run_chunks(lambda y, chunk: jax.lax.scan(advance, y, chunk), y, block, chunks, like)


@quick_jit
def pull_back(
    system: System, adjoint: Any, y: Any, states: Any, lanes: Lanes, block: Block, chunks: Any
) -> tuple[Any, Any]:
    """Reverse `simulate`, which began at `y` and passed through `states`.

    Gives the adjoint at the block's start, and the block's share of the gradient of the sum of
    squares with respect to the shared parameters.
    """

    def row_map(y: jax.Array, shared: list[jax.Array], row: Block) -> tuple[jax.Array, jax.Array]:
        path = _on_lanes(system, partial(_compare, system), shared)(y, lanes, row)
        return _on_lanes(system, partial(_step, system), shared)(y, lanes, row), jnp.sum(
            path.residual**2
        )

    def retreat(done: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        index = chunks * CHUNK_ROWS - 1 - done
        _, pull = jax.vjp(partial(row_map, row=_rows(block, index)), states[index], shared)
        adjoint, gradient = pull((carry[0], jnp.ones(())))
        return adjoint, jax.tree.map(jnp.add, carry[1], gradient)

    shared = system.shared_leaves()
    zero = jax.tree.map(jnp.zeros_like, shared)
    adjoint, gradient = jax.lax.fori_loop(0, chunks * CHUNK_ROWS, retreat, (adjoint, zero))
    _, pull = jax.vjp(
        lambda y, shared: _on_lanes(system, _start, shared)(y, lanes, None), y, shared
    )
    adjoint, through_start = pull(adjoint)
    return adjoint, join([jnp.empty(0), *jax.tree.map(jnp.add, gradient, through_start)])


@quick_jit
@narrow_layers_elementwise()
def linearise(
    system: System,
    column_scale: Any,
    y: Any,
    sensitivity: Any,
    lanes: Lanes,
    block: Block,
    chunks: Any,
) -> tuple[Any, ...]:
    """`simulate`, carrying `sensitivity = ∂y/∂unknowns` along.

    Gives the states and sensitivity after the block, the path, JᵀJ summed over the lanes, and
    each lane's rows of JᵀJ for its own unknowns.
    """
    shared, model = system.shared_leaves(), system.equations.model
    count, columns = y.shape[1], sensitivity.shape[-1]
    own = count + lanes.per_series.shape[1]

    def chained(function: Callable[..., Any]) -> Callable[..., Any]:
        """Reverse mode costs a pass per state here, where forward mode costs one per weight."""

        def one_lane(y: jax.Array, sensitivity: jax.Array, lane: Lanes, row: Any) -> Any:
            def call(y: jax.Array, per_series: jax.Array, shared: list[jax.Array]) -> jax.Array:
                return function(system.bound(per_series, shared), y, lane, row)

            value, pull = jax.vjp(call, y, lane.per_series, shared)
            by_state, by_series, by_shared = jax.vmap(pull)(jnp.eye(value.size))
            direct = [jnp.zeros_like(by_state), by_series, *by_shared, jnp.zeros((value.size, 1))]
            direct = [part.reshape(value.size, part.size // value.size) for part in direct]
            return value, _product(by_state, sensitivity) + jnp.concatenate(direct, axis=1)

        return jax.vmap(one_lane)

    def measure(equations: Equations, y: jax.Array, lane: Lanes, row: Block) -> jax.Array:
        observed = _observe(equations, y, lane, row)
        return join(observed[name] for name in system.measured)

    def measured_sensitivity(y: jax.Array, sensitivity: jax.Array, row: Block) -> jax.Array:
        if model.observe is not None:
            return chained(measure)(y, sensitivity, lanes, row)[1]
        places = slices(model.states)
        return jnp.concatenate([sensitivity[:, places[name]] for name in system.measured], axis=1)

    compare = _on_lanes(system, partial(_compare, system), shared)

    def advance_row(carry: tuple[Any, Any], row: Block) -> Any:
        path = compare(carry[0], lanes, row)
        weight = row.weight[..., None]
        jacobian = jnp.where(weight > 0, measured_sensitivity(*carry, row), 0) * weight
        jacobian = jnp.where(jnp.arange(columns) == columns - 1, path.residual[..., None], jacobian)
        return chained(partial(_step, system))(*carry, lanes, row), (path, jacobian * column_scale)

    def advance(carry: tuple[Any, ...], chunk: Block) -> Any:
        state, gram, own_rows = carry
        state, (path, jacobian) = jax.lax.scan(advance_row, state, chunk)
        flat = jacobian.reshape(-1, columns)
        gram += jnp.matmul(flat.T, flat, precision=_HIGHEST)
        own_rows += jnp.einsum("rlmi,rlmj->lij", jacobian[..., :own], jacobian, precision=_HIGHEST)
        return (state, gram, own_rows), path

    state = chained(_start)(y, sensitivity, lanes, None) if model.initial else (y, sensitivity)
    sums = jnp.zeros((columns, columns)), jnp.zeros((len(y), own, columns))
    like = jax.eval_shape(compare, y, lanes, _rows(block, 0))
    (state, gram, own_rows), path = _run_chunks(advance, (state, *sums), block, chunks, like)
    return *state, path, gram, own_rows


def _product(matrix: jax.Array, sensitivity: jax.Array) -> Any:
    if len(sensitivity) <= _FEW_STATES:
        return sum(matrix[:, index, None] * row for index, row in enumerate(sensitivity))
    return jnp.matmul(matrix, sensitivity, precision=_HIGHEST)
