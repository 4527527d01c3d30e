"""Optax's update rules, applied to a vector that lives on the host."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from workbench.runtime.devices import working_dtype
from workbench.runtime.errors import WorkbenchError

# One object each, since a new one would be compiled again. The caller sets the step length.
ADAM = optax.adam(1.0)
lbfgs_rule = functools.cache(optax.scale_by_lbfgs)
_LBFGS = lbfgs_rule(50)


def lbfgs_direction(pairs: int, state: Any, position: Any, gradient: Any) -> tuple[jax.Array, Any]:
    """For compiled code. With no curvature to go by, it is a unit step down the gradient."""
    curvature = jnp.vdot(position - state.params, gradient - state.updates, precision="highest")
    usable = (state.count > 0) & (curvature > 0)
    # Optax would keep a pair that bends the wrong way, but ignores one of zeros.
    state = state._replace(
        count=jnp.maximum(state.count, 1), updates=jnp.where(usable, state.updates, gradient)
    )
    scaled, state = lbfgs_rule(pairs).update(gradient, state, position)
    return -scaled, state


@functools.partial(jax.jit, static_argnums=0)
def _initial_state(optimiser: optax.GradientTransformation, position: jax.Array) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), optimiser.init(position))  # not weak


@functools.partial(jax.jit, static_argnums=0)
def _update(
    optimiser: optax.GradientTransformation,
    state: Any,
    position: jax.Array,
    gradient: jax.Array,
    loss: jax.Array,
) -> tuple[jax.Array, Any]:
    update = optax.with_extra_args_support(optimiser).update
    return update(gradient, state, position, value=loss, grad=gradient)


class Descent:
    """Any Optax optimiser that needs no more than the loss and its gradient."""

    def __init__(self, optimiser: optax.GradientTransformation, size: int) -> None:
        self._optimiser = optimiser
        self._state = _initial_state(optimiser, np.zeros(size, working_dtype()))

    def saved(self) -> list[Any]:
        return jax.tree.leaves(self._state)

    def restore(self, saved: list[Any]) -> None:
        self._state = jax.tree.unflatten(jax.tree.structure(self._state), saved)

    def step(self, position: np.ndarray, gradient: np.ndarray, loss: float) -> np.ndarray:
        numbers = (np.asarray(x, working_dtype()) for x in (position, gradient, loss))
        try:
            step, self._state = _update(self._optimiser, self._state, *numbers)
        except TypeError as error:
            raise WorkbenchError(
                f"This Optax optimiser needs more than the loss and its gradient ({error}). "
                'For a line search, use method="lbfgs".'
            ) from error
        return np.asarray(step, np.float64)


class Lbfgs:
    """The L-BFGS direction, from pairs of a step and the change it made to the gradient.

    The caller forms the pairs, so both ends of each can come from the same minibatch.
    """

    def __init__(self, size: int) -> None:
        self._origin = np.zeros(size, working_dtype())
        self._state: Any
        self._pair: tuple[np.ndarray, np.ndarray]
        self.forget()

    def saved(self) -> list[Any]:
        return jax.tree.leaves((self._state, self._pair))

    def restore(self, saved: list[Any]) -> None:
        structure = jax.tree.structure((self._state, self._pair))
        self._state, self._pair = jax.tree.unflatten(structure, saved)

    def forget(self) -> None:
        self._state = _initial_state(_LBFGS, self._origin)
        self._pair = (self._origin, self._origin)

    def learn(self, step: np.ndarray, gradient_change: np.ndarray) -> None:
        """Record the step taken along the last direction. Call this or `forget` after each."""
        if step @ gradient_change > 0:
            self._pair = (step, gradient_change)
        else:
            self.forget()

    def direction(self, gradient: np.ndarray) -> np.ndarray:
        step, gradient_change = self._pair
        dtype = self._origin.dtype
        # Optax subtracts the last position and gradient from the present ones to get its pair.
        state = self._state._replace(
            params=(-step).astype(dtype), updates=(gradient - gradient_change).astype(dtype)
        )
        scaled, self._state = _update(
            _LBFGS, state, self._origin, gradient.astype(dtype), dtype.type(0)
        )
        return -np.asarray(scaled, np.float64)
