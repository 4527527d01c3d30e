"""The compiled steps of each method. Only the loss has to leave the device."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from workbench.imaging.convolution import Shape, cropped
from workbench.imaging.objective import BARELY_SEEN, Objective, Optics
from workbench.runtime.compilation import recent_jit
from workbench.runtime.device_descent import Point, first_point, next_point

RICHARDSON_LUCY = "richardson-lucy"
METHODS = ("lbfgs", "gradient-descent", RICHARDSON_LUCY)


@recent_jit
def optics_of(psf: Any, shape: Shape, grid: Shape) -> Optics:
    return Optics(psf, shape, grid)


@recent_jit
def start(objective: Objective, method: str, pairs: int) -> Point:
    if method == RICHARDSON_LUCY:
        return _lucy_point(objective, objective.first_guess())
    return first_point(objective, objective.position(objective.first_guess()), pairs)


@partial(recent_jit, consumes_first=True)
def advance(point: Point, objective: Objective, method: str, pairs: int) -> Point:
    if method == RICHARDSON_LUCY:
        return _lucy_point(objective, point.position * point.gradient)
    return next_point(objective, point, pairs)


@recent_jit
def picture(position: jax.Array, objective: Objective, method: str) -> jax.Array:
    """The estimate, in the user's units."""
    image = position if method == RICHARDSON_LUCY else objective.image(position)
    return objective.scale * cropped(image, objective.measured.shape)


@recent_jit
def squared_norm(gradient: jax.Array) -> jax.Array:
    return jnp.sum(gradient**2)


def _lucy_point(objective: Objective, image: jax.Array) -> Point:
    """In place of a gradient, it holds the factor that the next step applies."""
    expected = objective.expected(image)
    ratio = jnp.divide(*objective.above_rounding(expected))
    factor = (objective.back_projected(ratio) + BARELY_SEEN) / (objective.optics.seen + BARELY_SEEN)
    return Point(image, objective.misfit(expected) / 4, jnp.maximum(factor, 0), None)
