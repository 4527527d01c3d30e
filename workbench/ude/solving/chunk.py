"""Solve some members side by side, so that no failure reaches a derivative.

Masking a failed member's path is not enough: its share of a gradient is then 0 × NaN. So members
are first solved without derivatives. Derivatives come from a second solve, in which each stops at
its last good sample. Chunks need that second solve in any case, to keep their memory apart.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from workbench.ude.solving.batch import Member
from workbench.ude.solving.dynamics import Dynamics, Functions
from workbench.ude.solving.member import Outcome, retrace_member, solve_member
from workbench.ude.solving.options import Options


class Common(NamedTuple):
    functions: Functions
    member: Member
    """What all members share, with None for what each has of its own."""

    def joined(self, own: Member) -> Member:
        return eqx.combine(own, self.member)

    def dynamics(self, own: Member) -> Dynamics:
        return Dynamics(self.functions, self.joined(own))


def solve_chunk(common: Common, options: Options, own: Member) -> tuple[Outcome, dict[str, Any]]:
    """The outcomes, and what `observe` makes of them."""
    outcome = _outcomes(common, options, own)
    if common.functions.observe is None:
        return outcome, {}

    def arguments(common: Common, item: tuple[Member, jax.Array]) -> Any:
        dynamics, elapsed = common.dynamics(item[0]), common.joined(item[0]).elapsed
        return jax.vmap(dynamics.arguments)(dynamics.direction * elapsed, item[1])

    reached = ~jnp.isnan(outcome.path[..., 0])
    points = _only_for(reached[:, 0], arguments, common, (own, outcome.path))
    points = jax.tree.map(
        lambda array: array.reshape(reached.size, array.size // reached.size), points
    )
    observed = _only_for(
        reached.ravel(),
        lambda observe, point: observe(point[0][0], *point[1:]),
        common.functions.observe,
        points,
    )
    return outcome, {name: x.reshape(*reached.shape, *x.shape[1:]) for name, x in observed.items()}


@eqx.filter_custom_jvp
def _outcomes(common: Common, options: Options, own: Member) -> Outcome:
    return jax.vmap(lambda own: solve_member(common.functions, options, common.joined(own)))(own)


@_outcomes.def_jvp
def _outcomes_derivative(primals: Any, tangents: Any) -> tuple[Outcome, Outcome]:
    outcome = _outcomes(*primals)
    reached = ~jnp.isnan(outcome.path[..., 0])
    _, change = eqx.filter_jvp(
        eqx.filter_checkpoint(partial(_retraced, reached)), primals, tangents
    )
    change = 0 if change is None else change
    path = jnp.where(reached[..., None], change, jnp.zeros_like(outcome.path))
    return outcome, Outcome(path, None, jnp.zeros_like(outcome.lasted))


def _retraced(reached: jax.Array, common: Common, options: Options, own: Member) -> jax.Array:
    def start(common: Common, own: Member) -> jax.Array:
        return common.dynamics(own).start(common.joined(own))

    def retrace(common: Common, item: tuple[Member, jax.Array, jax.Array]) -> jax.Array:
        return retrace_member(common.functions, options, common.joined(item[0]), *item[1:])

    elapsed = jax.vmap(lambda own: common.joined(own).elapsed)(own)
    moved = jnp.any(reached & (elapsed != 0), axis=1)
    y0 = _only_for(reached[:, 0], start, common, own)
    path = _only_for(moved, retrace, common, (own, y0, reached.sum(axis=1).clip(min=1)))
    return jnp.where(moved[:, None, None], path, y0[:, None])


def _only_for(wanted: jax.Array, function: Callable[..., Any], shared: Any, items: Any) -> Any:
    """Map `function(shared, item)` over the wanted items. Others give NaN, and no derivative."""

    def where_wanted(array: jax.Array, otherwise: Any) -> jax.Array:
        return jnp.where(wanted.reshape(-1, *[1] * (array.ndim - 1)), array, otherwise)

    def muted_if_none(leaf: Any) -> Any:
        if not eqx.is_inexact_array(leaf):
            return leaf
        return jnp.where(wanted.any(), leaf, jax.lax.stop_gradient(leaf))

    stand_in = jnp.argmax(wanted)
    items = jax.tree.map(lambda x: where_wanted(x, jax.lax.stop_gradient(x[stand_in])), items)
    results = jax.vmap(partial(function, jax.tree.map(muted_if_none, shared)))(items)
    return jax.tree.map(lambda result: where_wanted(result, jnp.nan), results)
