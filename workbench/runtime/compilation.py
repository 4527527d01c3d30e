"""Compile functions of models, and forget the models that are no longer in use."""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from workbench.runtime.devices import (
    current_device,
    current_devices,
    in_thread,
    working_dtype,
)

# With these, loops of small arrays compile in less than half the time and run no slower. Each call
# stays on one core, since threads share out the calls.
_WISHES: dict[str, dict[str, Any]] = {
    "cpu": {
        "xla_backend_optimization_level": 1,
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT",
        "xla_cpu_parallel_codegen_split_count": 1,
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_use_fusion_emitters": False,
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    },
}
_KEPT = 12
# JAX 0.10 divides a batch of factorisations among XLA's threads, and waits for them in one of those
# threads. With as many such calls at once as there are threads, they deadlock.
_LAPACK = threading.Lock()
# By default a GPU multiplies the user's matrices in TF32, whose noise shortens a solver's steps.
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
        options = _options(current_device().platform) if quick else None
        return jax.jit(of_arrays, donate_argnums=tuple(donated), compiler_options=options)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        flat = Flat.of(args)
        return variant(flat.key)(*flat.arrays)

    return call


def quick_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a small hot loop that is only ever called outside other transformations."""
    return recent_jit(function, quick=True)


def split_jit(in_axes: tuple[Any, ...], out_axes: Any) -> Callable[..., Any]:
    """`quick_jit` for `function(static, *arrays)`, with each array cut along an axis by device.

    Call the result as `kernel(static, shapes)(*arrays)`, with arrays from `upload`. `shapes` is any
    key that changes with the shapes of the arrays. A third argument says whether it `factorises`.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.lru_cache(_KEPT)
        def variant(static: Any, devices: tuple[Any, ...]) -> Callable[[Any, bool], Compiled]:
            def of_arrays(*arrays: Any) -> Any:
                with _full_precision():
                    return function(static, *arrays)

            of_arrays.__name__ = function.__name__
            split = on_devices(of_arrays, devices, in_axes, out_axes) if devices[1:] else of_arrays
            on_cpu = devices[0].platform == "cpu"
            jitted = jax.jit(split, compiler_options=_options(devices[0].platform))
            return functools.cache(
                lambda shapes, factorises: Compiled(jitted, factorises and on_cpu)
            )

        def kernel(static: Any, shapes: Any, factorises: bool = False) -> Compiled:
            return variant(static, current_devices())((shapes, working_dtype()), factorises)

        return kernel

    return decorate


class Compiled:
    """A jitted function for one set of shapes. Concurrent threads compile it only once."""

    def __init__(self, jitted: Any, uses_lapack: bool) -> None:
        self._jitted, self._first_call, self.ready = jitted, threading.Lock(), False
        self._uses_lapack = uses_lapack

    def __call__(self, *arrays: Any) -> Any:
        if self.ready:
            return self._run(*arrays)
        with self._first_call:
            result = self._run(*arrays)
            self.ready = True
            return result

    def _run(self, *arrays: Any) -> Any:
        if not self._uses_lapack:
            return self._jitted(*arrays)
        with _LAPACK:
            return jax.block_until_ready(self._jitted(*arrays))

    def compile_meanwhile(self, *arrays: Any) -> Any:
        """Make a first call in another thread, and give the shapes of its result.

        It is traced here, since tracing holds the GIL.
        """
        shapes = self._jitted.lower(*arrays).out_info
        in_thread(functools.partial(self, *arrays))
        return shapes


def upload(arrays: Any, axis: int | None = None) -> Any:
    """Put a tree of arrays on the present devices: whole on each, or cut along `axis`."""
    devices = current_devices()
    return jax.device_put(
        arrays, NamedSharding(_mesh(devices), _spec(axis)) if devices[1:] else None
    )


def upload_rows(table: np.ndarray) -> Iterator[jax.Array]:
    """Upload `table` once, and give each of its rows sharded along the first axis."""
    if len(table) == 1:
        yield upload(table[0], 0)
        return
    size = 16 ** math.ceil(math.log(len(table), 16))  # Each new size would compile.
    padded = np.zeros((size, *table.shape[1:]), table.dtype)
    padded[: len(table)] = table
    whole, index = upload(padded, 1), _first_row(current_devices())
    for _ in table:
        row, index = _next_row(whole, index)
        yield row


@functools.cache
def _first_row(devices: tuple[Any, ...]) -> jax.Array:
    return upload(np.uint32(0))


@quick_jit
def _next_row(table: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.lax.dynamic_index_in_dim(table, index, keepdims=False), index + 1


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


def keep_on_disk(folder: Path, most_bytes: int) -> None:
    """Turn on JAX's compilation cache in `folder`.

    JAX writes an entry and then its access time. If it is killed in between, the entry may be cut
    short, and every later write fails for want of that time. So such entries are removed.
    """
    for entry in folder.glob("*-cache"):
        if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
            with suppress(OSError):
                entry.unlink()
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", most_bytes)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def flattened(function: Callable[..., Any]) -> Callable[..., Any]:
    """Trace `function` to primitive operations before any transformation is applied.

    That is several times quicker than tracing `jax.numpy`'s functions under nested transformations.
    """

    def call(*args: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = jaxpr_as_fun(program)(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


@functools.cache
def _options(platform: str) -> dict[str, Any]:
    """The options that this version of XLA knows, since it refuses any others."""
    wishes = _WISHES.get(platform, {})

    def known(options: dict[str, Any]) -> bool:
        try:
            jax.jit(lambda: None).lower().compile(options)
        except jax.errors.JaxRuntimeError:
            return False
        return True

    return wishes if known(wishes) else {name: x for name, x in wishes.items() if known({name: x})}
