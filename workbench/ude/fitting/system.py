"""The equations as compiled code sees them: for one window, at one row of a block."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from workbench.ude.equations import Equations, join
from workbench.ude.fitting.steppers import LOBATTO, RUNGE_KUTTA, Stepper
from workbench.ude.fitting.windows import Block


class Lanes(NamedTuple):
    """What stays fixed along each window."""

    constants: Any
    per_series: Any
    opens_series: Any
    """Whether this block starts a series, where the model's `initial` applies."""
    start_time: Any
    start_inputs: Any


class System(eqx.Module):
    """Equations, with the positions of their trained leaves."""

    equations: Equations
    shared: tuple[int, ...] = eqx.field(static=True)
    per_series: tuple[int, ...] = eqx.field(static=True)
    measured: tuple[str, ...] = eqx.field(static=True)
    implicit: bool = eqx.field(static=True)

    @property
    def stepper(self) -> Stepper:
        return LOBATTO if self.implicit else RUNGE_KUTTA

    def shared_leaves(self) -> list[jax.Array]:
        leaves = jax.tree.leaves(self.equations)
        return [leaves[index] for index in self.shared]

    def bound(self, per_series: jax.Array, shared: list[jax.Array]) -> Equations:
        leaves, structure = jax.tree.flatten(self.equations)
        for index, leaf in zip(self.shared, shared, strict=True):
            leaves[index] = leaf
        for index in self.per_series:
            size = leaves[index].size
            leaves[index] = per_series[:size].reshape(leaves[index].shape)
            per_series = per_series[size:]
        return jax.tree.unflatten(structure, leaves)


def start(equations: Equations, y: jax.Array, lane: Lanes, _: None) -> jax.Array:
    u = jnp.concatenate([lane.start_inputs, lane.constants])
    return jnp.where(lane.opens_series, equations.start(lane.start_time, y, u), y)


def slope(equations: Equations, y: jax.Array, lane: Lanes, row: Block, node: Any) -> jax.Array:
    u = jnp.concatenate([row.inputs[node], lane.constants])
    return equations.slope(row.time[node], _with_finite_gradient(y), u)


def observe(
    names: tuple[str, ...] | None, equations: Equations, y: jax.Array, lane: Lanes, row: Block
) -> jax.Array:
    """The named quantities in one vector. None stands for all of them, sorted."""
    u = jnp.concatenate([row.inputs[0], lane.constants])
    observed = equations.observe(row.time[0], _with_finite_gradient(y), u)
    return join(observed[name] for name in names or sorted(observed))


@jax.custom_vjp
def _with_finite_gradient(y: jax.Array) -> jax.Array:
    """`sqrt(maximum(y, 0))` has the derivative 0 × ∞ below zero, where 0 is meant."""
    return y


_with_finite_gradient.defvjp(
    lambda y: (y, None), lambda _, gradient: (jnp.where(jnp.isfinite(gradient), gradient, 0),)
)
