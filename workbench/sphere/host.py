"""Run bookkeeping in NumPy where its numbers are known, and in JAX only where they are traced.

Otherwise each count of nodes is compiled for, which takes a hundred times longer than the work.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from workbench.runtime.tracers import any_member, is_traced


def known(condition: Any) -> bool | None:
    """Whether `condition` holds, for any member under `vmap`. None if it is being compiled."""
    try:
        return bool(any_member(condition) if is_traced(condition) else condition)
    except jax.errors.ConcretizationTypeError:
        return None


def frozen(tree: Any) -> Any:
    """Stop the gradient, which leaves concrete arrays unless JAX is compiling or batching."""
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def namespace(*trees: Any) -> Any:
    return jnp if is_traced(trees) else np


def host_or_compiled(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method of a hashable object that takes arrays, and uses only their `namespace`."""
    compiled = jax.jit(method, static_argnums=0)

    @functools.wraps(method)
    def call(self: Any, *arrays: Any) -> Any:
        if is_traced(arrays):
            return compiled(self, *arrays)
        with np.errstate(all="ignore"):
            return method(self, *jax.tree.map(np.asarray, arrays))

    return call
