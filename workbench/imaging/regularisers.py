"""Penalties on an image whose mean is about 1, summed over its pixels.

`aspect` is each axis' spacing over the finest, so that a gradient is per length and not per pixel.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

Aspect = tuple[float, ...]

# Rounds off the corner of |x|, at this share of the image's mean.
_SMOOTHING = 0.03


def tikhonov(image: jax.Array, aspect: Aspect) -> jax.Array:
    return jnp.sum(image**2) / 2


def total_variation(image: jax.Array, aspect: Aspect) -> jax.Array:
    return jnp.sum(jnp.sqrt(_squared_gradient(image, aspect) + _SMOOTHING**2) - _SMOOTHING)


def goods_roughness(image: jax.Array, aspect: Aspect) -> jax.Array:
    """|∇x|² / x, as 4 |∇√x|², which stays finite where the image is black."""
    return 4 * jnp.sum(_squared_gradient(jnp.sqrt(image + 1e-6), aspect))


def _squared_gradient(image: jax.Array, aspect: Aspect) -> jax.Array:
    first, *rest = (((jnp.roll(image, 1, i) - image) / step) ** 2 for i, step in enumerate(aspect))
    return sum(rest, first)


REGULARISERS: dict[str, Callable[[jax.Array, Aspect], jax.Array]] = {
    "tikhonov": tikhonov,
    "total-variation": total_variation,
    "goods-roughness": goods_roughness,
}
# Times the square root of the noise's misfit. Chosen on simulated images of several kinds.
USUAL_STRENGTH = {"tikhonov": 0.06, "total-variation": 0.1, "goods-roughness": 0.07}
