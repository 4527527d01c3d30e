"""Work through a batch chunk by chunk: on threads if its numbers are known, else in one loop."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from workbench.runtime.compilation import recent_jit
from workbench.runtime.devices import current_device, map_on_threads, working_dtype
from workbench.runtime.memory import Budget
from workbench.runtime.reservation import reserve
from workbench.ude.equations import Equations, split
from workbench.ude.solving.batch import Member
from workbench.ude.solving.chunk import Common, solve_chunk
from workbench.ude.solving.dynamics import Functions
from workbench.ude.solving.footprint import Footprint
from workbench.ude.solving.options import Options

# On a CPU, JAX adopts a NumPy array that is aligned to this many bytes, and copies any other.
_ALIGNMENT = 64


class Results(NamedTuple):
    states: dict[str, Any]
    observed: dict[str, Any]
    ending: Any
    lasted: Any


def solve_eagerly(equations: Equations, options: Options, members: Member, chunk: int) -> Results:
    """Every chunk has one shape, so any count of members runs the same compiled code."""
    shared, own, count = _shared_and_own(members)
    equations, shared = jax.tree.map(_on_device, (equations, shared))

    def solved(start: int) -> Results:
        rows = np.minimum(np.arange(start, start + chunk), count - 1)
        part = jax.tree.map(lambda leaf: leaf[rows].astype(working_dtype()), own)
        return jax.tree.map(np.asarray, _one_chunk(equations, options, shared, part))

    def keep(start: int, part: Results) -> None:
        for whole, new in zip(jax.tree.leaves(results), jax.tree.leaves(part), strict=True):
            whole[start : start + chunk] = new[: count - start]

    first = solved(0)  # Alone, since threads that start together would each compile.
    results = jax.tree.map(lambda part: _aligned((count, *part.shape[1:]), part.dtype), first)
    keep(0, first)
    del first
    for _ in map_on_threads(lambda start: keep(start, solved(start)), range(chunk, count, chunk)):
        pass
    return jax.device_put(results, may_alias=True)


@recent_jit
def solve_compiled(
    equations: Equations,
    options: Options,
    members: Member,
    chunk: int,
    footprint: Footprint,
    limit: int | None,
) -> Results:
    shared, own, count = _shared_and_own(members)
    chunks, common = math.ceil(count / chunk), Common(Functions(equations), shared)

    def cut(leaf: jax.Array) -> jax.Array:
        padding = jnp.broadcast_to(leaf[-1], (chunks * chunk - count, *leaf.shape[1:]))
        return jnp.concatenate([leaf, padding]).reshape(chunks, chunk, *leaf.shape[1:])

    stacked = jax.lax.map(lambda own: _results(common, options, own), jax.tree.map(cut, own))
    results = jax.tree.map(lambda x: x.reshape(chunks * chunk, *x.shape[2:])[:count], stacked)
    states = {
        name: reserve(path, lambda load: footprint.require(Budget.now(limit), chunk, load, True))
        for name, path in results.states.items()
    }
    return results._replace(states=states)


@recent_jit
def _one_chunk(equations: Equations, options: Options, shared: Member, own: Member) -> Results:
    return _results(Common(Functions(equations), shared), options, own)


def _results(common: Common, options: Options, own: Member) -> Results:
    (path, ending, lasted), observed = solve_chunk(common, options, own)
    return Results(split(path, dict(common.functions.states)), observed, ending, lasted)


def _shared_and_own(members: Member) -> tuple[Member, Member, int]:
    """What all members share has a leading axis of one, and is not copied for each."""
    count = max(map(len, jax.tree.leaves(members)))
    own, shared = eqx.partition(members, lambda leaf: len(leaf) == count)
    return jax.tree.map(lambda leaf: leaf[0, ...], shared), own, count


def _on_device(leaf: Any) -> Any:
    return jax.device_put(leaf, current_device()) if eqx.is_array(leaf) else leaf


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
