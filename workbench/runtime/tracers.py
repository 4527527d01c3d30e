"""Tell numbers from the stand-ins that JAX's transformations pass around."""

from typing import Any

import jax


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
