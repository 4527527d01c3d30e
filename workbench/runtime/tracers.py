"""Tell numbers from the stand-ins that JAX's transformations pass around."""

from typing import Any

import equinox.internal as eqxi
import jax
import numpy as np


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def being_compiled() -> bool:
    """Whether even work on plain numbers is traced here, as it is inside `jit`."""
    return is_traced(eqxi.unvmap_any(np.False_))
