"""The polar factor of a spherical harmonic: orthonormal, and without the Condon-Shortley sign.

The recurrence runs on differences, in terms of 1 - |cos θ|. In terms of cos θ itself it would lose
l² rounding errors near the poles.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# sin^m θ underflows long before the higher degrees that grow from it do, so each value carries a
# separate exponent in this base.
_RADIX = 2.0**32


def _by_forward_mode(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Each value depends on one angle, so reverse mode need not store the recurrence."""
    wrapped = jax.custom_jvp(function, nondiff_argnums=(0,))

    @wrapped.defjvp
    def derivative(size: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        theta, *indices = primals
        ones = jnp.ones_like(theta)
        value, slope = jax.jvp(lambda x: function(size, x, *indices), (theta,), (ones,))
        return value, slope * tangents[0]

    return functools.wraps(function)(jax.jit(wrapped, static_argnums=0))


@_by_forward_mode
def polar_factor(top: int, theta: jax.Array, l: jax.Array, order: jax.Array) -> jax.Array:
    """Element by element, for degrees up to `top` and `order` = |m|."""

    def keep(found: jax.Array, degree: jax.Array, values: jax.Array) -> jax.Array:
        return jnp.where(l == degree, values, found)

    shape = jnp.broadcast_shapes(l.shape, order.shape, theta.shape)
    return _climb(order, theta, top, keep, jnp.zeros(shape, theta.dtype))


@_by_forward_mode
def polar_table(size: int, theta: jax.Array, rows: jax.Array, orders: jax.Array) -> jax.Array:
    """`(size, angle)`. Degree l of `orders[k]` goes to row `rows[l, k]`, if there is such a row."""

    def keep(table: jax.Array, degree: jax.Array, values: jax.Array) -> jax.Array:
        return table.at[rows[degree]].set(values, mode="drop")

    empty = jnp.zeros((size, len(theta)), theta.dtype)
    return _climb(orders[:, None], theta, len(rows) - 1, keep, empty)


def _climb(
    order: jax.Array, theta: jax.Array, top: int, keep: Callable[..., jax.Array], kept: jax.Array
) -> jax.Array:
    """Run the recurrence in l = m up to `order`, then in l alone, calling `keep` at each degree."""
    m, sine, south = order.astype(theta.dtype), jnp.sin(theta), jnp.cos(theta) < 0
    gap = 2 * jnp.where(south, jnp.cos(theta / 2), jnp.sin(theta / 2)) ** 2
    scales = jnp.asarray(np.append(_RADIX ** -np.arange(32.0), 0))

    def step(degree: jax.Array, state: Any) -> Any:
        value, change, lifts, kept = state
        sign = jnp.where(south & ((degree - order) % 2 == 1), -1, 1)
        kept = keep(kept, degree, sign * value * scales.at[lifts].get(mode="clip"))

        l, sectoral = degree.astype(theta.dtype), degree < order
        growth = jnp.sqrt((2 * l + 3) / (2 * l + 1) * (l + 1 + m) / jnp.maximum(l + 1 - m, 1))
        change = growth / (l + 1 + m) * ((l - m) * change - (2 * l + 1) * gap * value)
        change = jnp.where(sectoral, 0, change)
        diagonal = jnp.sqrt((2 * l + 3) / (2 * l + 2)) * sine * value
        value = jnp.where(sectoral, diagonal, growth * value + change)

        lift = sectoral & (jnp.abs(value) < 1 / _RADIX) & (value != 0)
        drop = (lifts > 0) & (jnp.abs(value) > 1)
        factor = jnp.where(lift, _RADIX, jnp.where(drop, 1 / _RADIX, 1))
        return value * factor, change * factor, lifts + lift - drop, kept

    zeros = jnp.zeros(jnp.broadcast_shapes(order.shape, theta.shape), theta.dtype)
    start = zeros + (4 * np.pi) ** -0.5, zeros, zeros.astype(jnp.int32), kept
    return jax.lax.fori_loop(0, top + 1, step, start)[-1]
