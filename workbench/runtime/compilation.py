"""Compile functions of models, and forget the models that are no longer in use."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from workbench.runtime.tracers import is_traced

# For loops of small arrays, XLA's older CPU emitters compile in half the time and run as fast.
_WISHES: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_prefer_vector_width": 512}
_KEPT = 12


def recent_jit(
    function: Callable[..., Any], quick: bool = False, consumes_first: bool = False
) -> Callable[..., Any]:
    """`eqx.filter_jit` that keeps only its latest variants.

    JAX would keep the code of every model that a notebook ever defined. With `consumes_first`, the
    result reuses the memory of the first argument.
    """

    @functools.lru_cache(_KEPT)
    def variant(structure: Any, static: tuple[Any, ...]) -> Callable[..., Any]:
        def of_arrays(*arrays: Any) -> Any:
            leaves = (
                x if kept is None else kept[1] for x, kept in zip(arrays, static, strict=True)
            )
            return function(*jax.tree.unflatten(structure, leaves))

        of_arrays.__name__ = function.__name__
        donated = range(structure.children()[0].num_leaves * consumes_first)
        options = _options() if quick else None
        return jax.jit(of_arrays, donate_argnums=tuple(donated), compiler_options=options)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        static: Any = tuple(None if eqx.is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
        arrays = (None if kept else leaf for leaf, kept in zip(leaves, static, strict=True))
        return variant(structure, static)(*arrays)

    return call


def quick_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a small hot loop that is only ever called outside other transformations."""
    return recent_jit(function, quick=True)


def program_digest(program: ClosedJaxpr, *, portable: bool = False) -> str:
    """Changes with what a traced function computes. If `portable`, alike in every process."""
    text = re.sub(r" at 0x\w+", "", str(program)) if portable else str(program)
    digest = hashlib.sha256(text.encode())
    for constant in _constants(program):
        is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.hexdigest()


def _constants(part: Any) -> Iterator[Any]:
    """At any depth, since a function that is jitted inside another keeps its own."""
    if isinstance(part, ClosedJaxpr):
        yield from (constant for constant in part.consts if not is_traced(constant))
    if isinstance(part, ClosedJaxpr | Jaxpr):
        for equation in part.eqns:
            yield from (x.val for x in equation.invars if isinstance(x, Literal) and np.ndim(x.val))
            yield from _constants(tuple(equation.params.values()))
    elif isinstance(part, tuple | list):
        for item in part:
            yield from _constants(item)


@functools.cache
def _options() -> dict[str, Any]:
    """XLA's options come and go between versions, and it refuses any that it does not know."""
    try:
        jax.jit(lambda: None).lower().compile(_WISHES)
    except jax.errors.JaxRuntimeError:
        return {}
    return _WISHES
