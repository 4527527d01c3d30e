"""Hold a function's memory to the budget under JAX's transformations too.

A function cannot see that it is being batched or differentiated, though each multiplies what it
needs. An identity operation can: JAX calls its rules, before the work that follows it is done.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


class Load(NamedTuple):
    members: int = 1
    """How many copies `vmap` makes."""
    derivatives: int = 0

    def __str__(self) -> str:
        """A clause to follow the name of the work."""
        members = f" for {self.members:,} members under vmap" * (self.members > 1)
        return members + " with derivatives" * bool(self.derivatives)


def reserve(array: jax.Array, require: Callable[[Load], None]) -> jax.Array:
    """Gives `array` back, and calls `require` now and for each transformation of it."""
    return _bind(array, require, Load())


def _bind(array: jax.Array, require: Callable[[Load], None], load: Load) -> jax.Array:
    require(load)
    return _RESERVE.bind(array, require=require, load=load)


def _batched(arrays: Any, axes: Any, *, require: Any, load: Load) -> Any:
    members = load.members * arrays[0].shape[axes[0]]
    return _bind(arrays[0], require, load._replace(members=members)), axes[0]


def _differentiated(primals: Any, tangents: Any, *, require: Any, load: Load) -> Any:
    load = load._replace(derivatives=load.derivatives + 1)
    primal = _bind(primals[0], require, load)
    return primal, _RESERVE.bind(ad.instantiate_zeros(tangents[0]), require=require, load=load)


_RESERVE = Primitive("reserve_memory")
_RESERVE.def_impl(lambda array, **_: array)
_RESERVE.def_abstract_eval(lambda array, **_: array)
mlir.register_lowering(_RESERVE, lambda _, array, **__: [array])
batching.primitive_batchers[_RESERVE] = _batched
ad.primitive_jvps[_RESERVE] = _differentiated
ad.primitive_transposes[_RESERVE] = lambda cotangent, *_, **__: [cotangent]
