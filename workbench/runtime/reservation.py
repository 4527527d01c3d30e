"""Check a function's memory against the budget, under JAX's transformations too.

A function cannot see that it is being batched or differentiated, though each multiplies what it
needs. An identity operation can: JAX calls its rules, before the work that follows it is done.

It has to be a primitive of our own. JAX's public `custom_vmap` and `custom_jvp` trace their
function before all the transformations are known, so a refusal would name too small a limit.
"""

import functools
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
    """Return `array`, and call `require` with the total `Load` before it is run or compiled."""
    return _RESERVE.bind(array, require=functools.cache(require), load=Load())


def _checked(array: Any, *, require: Callable[[Load], None], load: Load) -> Any:
    require(load)
    return array


def _batched(arrays: Any, axes: Any, *, require: Any, load: Load) -> Any:
    load = load._replace(members=load.members * arrays[0].shape[axes[0]])
    return _RESERVE.bind(arrays[0], require=require, load=load), axes[0]


def _differentiated(primals: Any, tangents: Any, *, require: Any, load: Load) -> Any:
    load = load._replace(derivatives=load.derivatives + 1)
    # The tangent comes first, since `jacfwd` batches it alone, and so gives it the greater load.
    tangent = _RESERVE.bind(ad.instantiate_zeros(tangents[0]), require=require, load=load)
    return _RESERVE.bind(primals[0], require=require, load=load), tangent


def _transposed(cotangent: Any, _: Any, *, require: Any, load: Load) -> Any:
    """Check again, since a compiled gradient drops an unused primal together with its check."""
    cotangent = ad.instantiate_zeros(cotangent)
    return [_RESERVE.bind(cotangent, require=lambda _: require(load), load=load)]


_RESERVE = Primitive("reserve_memory")
_RESERVE.def_impl(_checked)
_RESERVE.def_abstract_eval(lambda array, **_: array)
mlir.register_lowering(_RESERVE, lambda _, array, **params: [_checked(array, **params)])
batching.primitive_batchers[_RESERVE] = _batched
ad.primitive_jvps[_RESERVE] = _differentiated
ad.primitive_transposes[_RESERVE] = _transposed
