"""One step of fourth order, explicit or implicit, and its derivatives from its stages.

Both steps read the equations at the step's start, middle and end, which are nodes 0, 1 and 2.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Slope: TypeAlias = Callable[[Any, jax.Array], jax.Array]
"""Takes the node and the states."""

RK4_WEIGHTS = np.array([1, 2, 2, 1]) / 6
RK4_REACH = np.array([0, 0.5, 0.5, 1])
"""How far each stage lies along the slope of the one before."""

_RK4_NODES, _LOBATTO_NODES = np.array([0, 1, 1, 2], np.int32), np.arange(3, dtype=np.int32)
_LOBATTO_IIIC = [[1 / 6, -1 / 3, 1 / 6], [1 / 6, 5 / 12, -1 / 12], [1 / 6, 2 / 3, 1 / 6]]
_BACKWARD_EULER = [[1 / 4, 0, 0], [0, 1 / 2, 0], [0, 0, 1]]
_MOST_ITERATIONS = 50
# Up to this many states, a product over them is quicker written out than as a matrix product.
_FEW_STATES = 4


class Stepper(NamedTuple):
    nodes: np.ndarray
    """Where each stage reads the equations."""
    advance: Callable[[Slope, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
    """From the slope, the states and the step's length, gives the next states and the stages."""
    derivatives: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
    """From each stage's ∂slope/∂y and the length, gives ∂next/∂y and each stage's ∂next/∂slope."""


def product(left: jax.Array, right: jax.Array) -> Any:
    if (size := left.shape[-1]) <= _FEW_STATES:
        first, *rest = (left[..., i, None] * right[..., i, None, :] for i in range(size))
        return sum(rest, first)
    return jnp.matmul(left, right, precision="highest")


def _runge_kutta(slope: Slope, y: jax.Array, h: jax.Array) -> tuple[jax.Array, jax.Array]:
    def stage(carry: Any, entry: Any) -> Any:
        (last, mean), (node, reach, weight) = carry, entry
        point = y + h * reach * last
        last = slope(node, point)
        return (last, mean + weight * last), point

    # In a loop, the equations are traced and compiled once and not four times.
    tableau = _RK4_NODES, RK4_REACH.astype(y.dtype), RK4_WEIGHTS.astype(y.dtype)
    (_, mean), stages = jax.lax.scan(stage, (jnp.zeros_like(y),) * 2, tableau)
    return y + h * mean, stages


def _runge_kutta_derivatives(jacobians: jax.Array, h: jax.Array) -> tuple[jax.Array, jax.Array]:
    eye = jnp.eye(jacobians.shape[-1])
    by_slope = [h * float(RK4_WEIGHTS[-1]) * eye]
    for stage in (3, 2, 1):
        onward = float(RK4_REACH[stage]) * product(by_slope[0], jacobians[stage])
        by_slope.insert(0, h * (float(RK4_WEIGHTS[stage - 1]) * eye + onward))
    stacked = jnp.stack(by_slope)
    return eye + product(stacked, jacobians).sum(axis=0), stacked


def _lobatto(slope: Slope, y: jax.Array, h: jax.Array) -> tuple[jax.Array, jax.Array]:
    """L-stable, so a quick mode dies out at any step. NaN if Newton's method finds no stages.

    Begun from `y`, Newton's method can find a false root. Backward Euler leads it closer.
    """
    tolerance = float(jnp.finfo(y.dtype).eps) ** (2 / 3)

    def linearised(node: Any, stage: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, pull = jax.vjp(lambda y: slope(node, y), stage)
        return value, jax.vmap(pull)(jnp.eye(y.size))[0]

    def iterate(state: Any) -> Any:
        stages, led, _, count = state
        weights = jnp.where(led, jnp.array(_LOBATTO_IIIC), jnp.array(_BACKWARD_EULER))
        slopes, jacobians = jax.vmap(linearised)(_LOBATTO_NODES, stages)
        matrix = _newton_matrix(weights, jacobians, h)
        residual = stages - y - h * (weights[..., None] * slopes).sum(axis=1)
        # Each equation is judged by the size of its own terms, so units do not matter.
        terms = (jnp.abs(matrix) * jnp.abs(stages).ravel()).sum(axis=1).reshape(stages.shape)
        terms += h * jnp.abs(slopes).max(axis=0)
        close = jnp.all(jnp.abs(residual) <= jnp.where(led, tolerance, 0.05) * terms)
        stages -= jnp.linalg.solve(matrix, residual.ravel()).reshape(stages.shape)
        return stages, led | close, led & close, count + 1

    def going(state: Any) -> jax.Array:
        return ~state[2] & (state[3] < _MOST_ITERATIONS) & jnp.isfinite(state[0]).all()

    first = jnp.tile(y, (3, 1)), jnp.array(False), jnp.array(False), 0
    stages, _, found, _ = jax.lax.while_loop(going, iterate, first)
    return jnp.where(found, stages[-1], jnp.nan), stages


def _lobatto_derivatives(jacobians: jax.Array, h: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Those of the stages' own equations, so that the iteration is never differentiated."""
    size, weights = jacobians.shape[-1], jnp.array(_LOBATTO_IIIC)
    last_stage = jnp.eye(3 * size)[:, -size:]
    by_equation = jnp.linalg.solve(_newton_matrix(weights, jacobians, h).T, last_stage)
    by_equation = by_equation.reshape(3, size, size).mT
    return by_equation.sum(axis=0), h * (weights[..., None, None] * by_equation[:, None]).sum(0)


def _newton_matrix(weights: jax.Array, jacobians: jax.Array, h: jax.Array) -> jax.Array:
    size = 3 * jacobians.shape[-1]
    coupling = weights[:, None, :, None] * jacobians.swapaxes(0, 1)
    return jnp.eye(size) - h * coupling.reshape(size, size)


RUNGE_KUTTA = Stepper(_RK4_NODES, _runge_kutta, _runge_kutta_derivatives)
LOBATTO = Stepper(_LOBATTO_NODES, _lobatto, _lobatto_derivatives)
