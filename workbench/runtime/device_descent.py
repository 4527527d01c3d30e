"""Steps of L-BFGS or gradient descent on one large array, which never leaves its device.

The loss must be scaled so that a unit step down its gradient is of about the right length.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from workbench.runtime.optimisers import lbfgs_direction, lbfgs_rule

_MOST_TRIALS = 20


class Point(NamedTuple):
    position: jax.Array
    value: jax.Array
    gradient: jax.Array
    memory: Any
    """Optax's state for L-BFGS, or the last step length for gradient descent."""


def first_point(loss: Callable[[jax.Array], jax.Array], position: jax.Array, pairs: int) -> Point:
    """`pairs` is the size of L-BFGS's memory. With none, the steps go down the gradient."""
    memory = lbfgs_rule(pairs).init(position) if pairs else jnp.ones(())
    point = Point(position, *jax.value_and_grad(loss)(position), memory)
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), point)  # Weak types would recompile.


def next_point(loss: Callable[[jax.Array], jax.Array], here: Point, pairs: int) -> Point:
    """It stays where it is if no step lowers the loss."""
    if pairs:
        direction, memory = lbfgs_direction(pairs, here.memory, here.position, here.gradient)
        return _searched(loss, here, direction, jnp.ones(()))[0]._replace(memory=memory)
    there, length = _searched(loss, here, -here.gradient, 1.5 * here.memory)
    return there._replace(memory=length)


def _searched(
    loss: Callable[[jax.Array], jax.Array], here: Point, direction: jax.Array, length: jax.Array
) -> tuple[Point, jax.Array]:
    """Backtrack until Armijo's rule holds. The first trial nearly always does."""
    slope = jnp.vdot(here.gradient, direction, precision="highest")

    def too_high(state: Any) -> jax.Array:
        trials, length, value, _ = state
        return (trials <= _MOST_TRIALS) & ~(value < here.value + 1e-4 * length * slope)

    def tried(state: Any) -> Any:
        trials, length, value, _ = state
        lowest = -slope * length / (2 * (value - here.value - slope * length))  # Of the parabola.
        shrink = jnp.clip(jnp.nan_to_num(lowest), 0.1, 0.5) * (trials < _MOST_TRIALS)
        length *= jnp.where(trials == 0, 1, shrink)
        return trials + 1, length, *jax.value_and_grad(loss)(here.position + length * direction)

    first = 0, length, jnp.full((), jnp.inf), here.gradient
    _, length, value, gradient = jax.lax.while_loop(too_high, tried, first)
    return Point(here.position + length * direction, value, gradient, None), length
