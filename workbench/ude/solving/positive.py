"""States that must stay positive.

They are kept at or above the smallest normal number, where a logarithm or a root is still finite,
and so is its derivative.
"""

from typing import Any

import jax
import jax.numpy as jnp


def lifted(y: jax.Array, positive: jax.Array | None) -> jax.Array:
    if positive is None:
        return y
    return jnp.where(positive, _at_least(y, jnp.finfo(y.dtype).tiny), y)


def held(slope: jax.Array, y: jax.Array, positive: jax.Array | None) -> jax.Array:
    """Zero a negative slope where a positive state has reached zero."""
    if positive is None:
        return slope
    return jnp.where(positive & (y <= jnp.finfo(y.dtype).tiny), _at_least(slope, 0), slope)


def _at_least(x: jax.Array, floor: Any) -> jax.Array:
    """Clip at `floor`, but keep the derivative on underflow, so that a state at zero has one."""
    precision = jnp.finfo(x.dtype)
    resting = x > -precision.tiny / precision.eps
    return jnp.where(x < floor, floor + jnp.where(resting, x - jax.lax.stop_gradient(x), 0), x)
