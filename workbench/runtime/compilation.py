"""Compile functions of models, and forget the models that are no longer in use."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from workbench.runtime.tracers import is_traced

# For loops of small arrays, XLA's older CPU emitters compile in half the time and run as fast.
_WISHES: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_prefer_vector_width": 512}
_KEPT = 12
# A GPU would keep ten bits in the user's own matrix products, and solvers would chase the noise.
_full_precision = functools.partial(jax.default_matmul_precision, "highest")


class Flat(NamedTuple):
    """A tree as `jax.jit` takes it: its arrays, and a key that holds everything else."""

    key: tuple[Any, tuple[Any, ...]]
    arrays: list[Any]

    @staticmethod
    def of(tree: Any) -> "Flat":
        leaves, structure = jax.tree.flatten(tree)
        static = tuple(None if eqx.is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
        arrays = [None if kept else leaf for leaf, kept in zip(leaves, static, strict=True)]
        return Flat((structure, static), arrays)

    def tree(self) -> Any:
        structure, static = self.key
        pairs = zip(self.arrays, static, strict=True)
        return jax.tree.unflatten(structure, (x if kept is None else kept[1] for x, kept in pairs))


def recent_jit(
    function: Callable[..., Any], quick: bool = False, consumes_first: bool = False
) -> Callable[..., Any]:
    """`eqx.filter_jit` that keeps only its latest variants.

    JAX would keep the code of every model that a notebook ever defined. With `consumes_first`, the
    result reuses the memory of the first argument.
    """

    @functools.lru_cache(_KEPT)
    def variant(key: Any) -> Callable[..., Any]:
        def of_arrays(*arrays: Any) -> Any:
            with _full_precision():
                return function(*Flat(key, list(arrays)).tree())

        of_arrays.__name__ = function.__name__
        donated = range(key[0].children()[0].num_leaves * consumes_first)
        options = _options() if quick else None
        return jax.jit(of_arrays, donate_argnums=tuple(donated), compiler_options=options)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        flat = Flat.of(args)
        return variant(flat.key)(*flat.arrays)

    return call


def quick_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a small hot loop that is only ever called outside other transformations."""
    return recent_jit(function, quick=True)


def split_jit(in_axes: tuple[Any, ...], out_axes: tuple[int, ...]) -> Callable[..., Any]:
    """`quick_jit` for `function(model, *arrays)`, with each array cut along an axis by device.

    Call the result as `kernel(Flat.of(model), devices)(*arrays)`.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.lru_cache(_KEPT)
        def variant(key: Any, devices: tuple[Any, ...]) -> Any:
            def of_arrays(model: list[Any], *arrays: Any) -> Any:
                with _full_precision():
                    return function(Flat(key, model).tree(), *arrays)

            of_arrays.__name__ = function.__name__
            if len(devices) == 1:
                return jax.jit(of_arrays, compiler_options=_options())
            given = tuple(NamedSharding(_mesh(devices), _spec(x)) for x in (None, *in_axes))
            split = on_devices(of_arrays, devices, (None, *in_axes), out_axes)
            return _Placing(jax.jit(split, compiler_options=_options()), given)

        return lambda model, devices: functools.partial(variant(model.key, devices), model.arrays)

    return decorate


class _Placing(NamedTuple):
    """With several processes, `jit` will not share out a NumPy array itself."""

    compiled: Any
    shardings: tuple[NamedSharding, ...]

    def __call__(self, *arrays: Any) -> Any:
        return self.compiled(*jax.device_put(arrays, self.shardings))

    def lower(self, *arrays: Any) -> Any:
        return self.compiled.lower(*jax.device_put(arrays, self.shardings))


def on_devices(
    function: Callable[..., Any], devices: tuple[Any, ...], in_axes: Any, out_axes: Any
) -> Callable[..., Any]:
    """Each device runs `function` on its part of the arrays, and they exchange nothing."""
    given, returned = (
        jax.tree.map(_spec, axes, is_leaf=lambda axis: axis is None) for axes in (in_axes, out_axes)
    )
    # The check refuses any loop whose carry starts as a constant, as Diffrax's do.
    return jax.shard_map(
        function, mesh=_mesh(devices), in_specs=given, out_specs=returned, check_vma=False
    )


def _mesh(devices: tuple[Any, ...]) -> Mesh:
    return Mesh(np.array(devices), ["devices"])


def _spec(axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "devices")


def flattened(function: Callable[..., Any]) -> Callable[..., Any]:
    """Trace `function` on its own first, and keep only the operations that reach its result.

    A transformation then meets bare operations, which is several times quicker than meeting
    `jax.numpy`'s functions under all the other transformations at once.
    """

    def call(*args: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        used, _ = dce_jaxpr(program.jaxpr, [True] * len(program.jaxpr.outvars), instantiate=True)
        results = jax.core.eval_jaxpr(used, program.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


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
