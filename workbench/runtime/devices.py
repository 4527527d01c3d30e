"""JAX's precision and device, and carrying both into other threads."""

import contextvars
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")
Result = TypeVar("Result")

ENABLE_FLOAT64 = 'jax.config.update("jax_enable_x64", True)'
# Each thread holds a tile's working memory, and Python's share of the work limits the gain.
_MOST_THREADS = 8


def working_dtype() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def working_epsilon() -> float:
    return float(np.finfo(working_dtype()).eps)


def current_device() -> Any:
    device = jax.default_device.value
    if device is None or isinstance(device, str):
        return jax.local_devices(backend=device)[0]
    return device


def current_devices() -> tuple[Any, ...]:
    """All of this process's devices, unless `jax.default_device` names one."""
    return tuple(jax.local_devices() if jax.default_device.value is None else [current_device()])


def on_accelerator() -> bool:
    return bool(current_device().platform != "cpu")


def with_current_settings(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap `function` to run in any thread as it would in this one.

    JAX's `enable_x64` and `default_device` contexts belong to the thread that entered them.
    """
    x64 = working_dtype() == np.float64
    device = jax.default_device.value
    context = contextvars.copy_context()

    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.enable_x64(x64), jax.default_device(device):
            return context.copy().run(function, *args, **kwargs)

    return wrapped


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def map_on_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Like `map`, in order. XLA runs a compiled loop on one core, but releases the GIL."""
    threads = min(thread_count(), len(items))
    if threads <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(with_current_settings(function), items)
