"""Distinguish concrete arrays from JAX's tracers."""

from typing import Any

import jax
import numpy as np
from jax.custom_batching import custom_vmap


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def being_compiled() -> bool:
    """Whether even work on plain numbers is traced here, as it is inside `jit`."""
    return is_traced(jax.device_put(np.False_))


@custom_vmap
def any_member(condition: jax.Array) -> jax.Array:
    """Whether `condition` holds for any member of the `vmap`s around this call.

    On a condition of each member's own, a branch would run both ways, and a loop would copy all
    that it carries at each turn.
    """
    return condition.any()


@any_member.def_vmap
def _any_of_batch(size: int, batched: Any, condition: jax.Array) -> tuple[jax.Array, bool]:
    return any_member(condition), False
