"""Compile small hot loops quickly."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

# For loops of small arrays, XLA's older CPU emitters compile in half the time and run as fast.
_WISHES: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_prefer_vector_width": 512}


def quick_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`eqx.filter_jit` for a function that is only ever called outside other transformations."""
    jit: Any = eqx.filter_jit
    jitted = functools.cache(lambda: jit(function, compiler_options=_options()))

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return jitted()(*args)

    return call


@functools.cache
def _options() -> dict[str, Any]:
    """XLA's options come and go between versions, and it refuses any that it does not know."""
    try:
        jax.jit(lambda: None).lower().compile(_WISHES)
    except jax.errors.JaxRuntimeError:
        return {}
    return _WISHES
