"""One step of fourth order, explicit or implicit. Both read the step's start, middle and end."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

Slope: TypeAlias = Callable[[Any, jax.Array], jax.Array]
"""Takes the node (0, 1 or 2) and the states."""

_LOBATTO_IIIC = [[1 / 6, -1 / 3, 1 / 6], [1 / 6, 5 / 12, -1 / 12], [1 / 6, 2 / 3, 1 / 6]]
_BACKWARD_EULER = [[1 / 4, 0, 0], [0, 1 / 2, 0], [0, 0, 1]]
_MOST_ITERATIONS = 50


def runge_kutta(slope: Slope, y: jax.Array, h: jax.Array) -> jax.Array:
    k1 = slope(0, y)
    k2 = slope(1, y + h / 2 * k1)
    k3 = slope(1, y + h / 2 * k2)
    k4 = slope(2, y + h * k3)
    return y + h / 6 * (k1 + 2 * (k2 + k3) + k4)


def lobatto(slope: Slope, still: Slope, y: jax.Array, h: jax.Array) -> jax.Array:
    """L-stable, so a quick mode dies out at any step. NaN if Newton's method finds no stages.

    `still` is `slope` with no derivative in anything but the states.
    """
    stages, factors, found = _stages(still, *jax.lax.stop_gradient((y, h)))
    # One more Newton step from the solution has the solution's own derivatives.
    residual = _residual(_LOBATTO_IIIC, stages, jax.vmap(slope)(jnp.arange(3), stages), y, h)
    return jnp.where(found, (stages - _solved(factors, residual))[-1], jnp.nan)


def _stages(slope: Slope, y: jax.Array, h: jax.Array) -> tuple[jax.Array, Any, jax.Array]:
    """Begun from `y`, Newton's method can find a false root. Backward Euler leads it closer."""
    size, tolerance = 3 * y.size, float(jnp.finfo(y.dtype).eps) ** (2 / 3)

    def linearised(node: jax.Array, stage: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, pull = jax.vjp(lambda y: slope(node, y), stage)
        return value, jax.vmap(pull)(jnp.eye(y.size))[0]

    def iterate(state: Any) -> Any:
        stages, _, led, _, count = state
        weights = jnp.where(led, jnp.array(_LOBATTO_IIIC), jnp.array(_BACKWARD_EULER))
        slopes, jacobians = jax.vmap(linearised)(jnp.arange(3), stages)
        coupling = weights[:, None, :, None] * jacobians.swapaxes(0, 1)
        matrix = jnp.eye(size) - h * coupling.reshape(size, size)
        residual, factors = (
            _residual(weights, stages, slopes, y, h),
            jax.scipy.linalg.lu_factor(matrix),
        )
        # Each equation is judged by the size of its own terms, so units do not matter.
        terms = (jnp.abs(matrix) * jnp.abs(stages).ravel()).sum(axis=1).reshape(stages.shape)
        terms += h * jnp.abs(slopes).max(axis=0)
        close = jnp.all(jnp.abs(residual) <= jnp.where(led, tolerance, 0.05) * terms)
        found = led & close
        stages = jnp.where(found, stages, stages - _solved(factors, residual))
        return stages, factors, led | close, found, count + 1

    def going(state: Any) -> jax.Array:
        return ~state[3] & (state[4] < _MOST_ITERATIONS) & jnp.isfinite(state[0]).all()

    factors = jnp.eye(size), jnp.arange(size, dtype=jnp.int32)
    first = jnp.tile(y, (3, 1)), factors, jnp.array(False), jnp.array(False), 0
    stages, factors, _, found, _ = jax.lax.while_loop(going, iterate, first)
    return stages, factors, found


def _residual(weights: Any, stages: Any, slopes: Any, y: jax.Array, h: jax.Array) -> jax.Array:
    return stages - y - h * (jnp.array(weights, y.dtype)[..., None] * slopes).sum(axis=1)


def _solved(factors: Any, residual: jax.Array) -> jax.Array:
    return jax.scipy.linalg.lu_solve(factors, residual.ravel()).reshape(residual.shape)
