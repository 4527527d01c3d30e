"""Work through a batch chunk by chunk: on threads if its numbers are known, else in one loop."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from workbench.runtime.compilation import Flat, on_devices, program_digest, recent_jit
from workbench.runtime.devices import current_device, map_on_threads, working_dtype
from workbench.runtime.memory import Budget
from workbench.runtime.reservation import reserve
from workbench.runtime.storage.checkpoint import digest_of
from workbench.runtime.team import ALONE, Team
from workbench.ude.equations import Equations, split
from workbench.ude.solving.batch import Member
from workbench.ude.solving.chunk import Common, solve_chunk
from workbench.ude.solving.dynamics import Functions
from workbench.ude.solving.footprint import Footprint
from workbench.ude.solving.options import Options
from workbench.ude.tracing import Trace

# On a CPU, JAX adopts a NumPy array that is aligned to this many bytes, and copies any other.
_ALIGNMENT = 64


class Results(NamedTuple):
    states: dict[str, Any]
    observed: dict[str, Any]
    ending: Any
    lasted: Any


def solve_eagerly(
    found: Trace, options: Options, members: Member, chunk: int, devices: tuple[Any, ...]
) -> Results:
    """Processes that were all given the same batch each solve a part, and all get the whole."""
    equations, team, count = found.equations, Team.current(), _shared_and_own(members)[2]
    if team.size > 1:
        code = program_digest(found.program, portable=True)
        numbers = jax.tree.leaves(eqx.filter((equations, options, members), eqx.is_array))
        digest = digest_of([code, *numbers], {})
        team = team if len(set(map(str, team.each(digest)))) == 1 and count >= team.size else ALONE
    with team.together():
        results = _solve_part(equations, options, members, team.part(count), chunk, devices)
        return jax.device_put(jax.tree.map(team.gather, results), may_alias=True)


def _solve_part(
    equations: Equations,
    options: Options,
    members: Member,
    part: slice,
    chunk: int,
    devices: tuple[Any, ...],
) -> Results:
    """Every chunk has one shape, so any count of members runs the same compiled code."""
    shared, own, _ = _shared_and_own(members)
    own, count, chunk = (
        jax.tree.map(lambda x: x[part], own),
        part.stop - part.start,
        chunk * len(devices),
    )
    place = _on_device if len(devices) == 1 else _on_host
    equations, shared = jax.tree.map(place, (equations, shared))

    def solved(start: int) -> Results:
        rows = np.minimum(np.arange(start, start + chunk), count - 1)
        some = jax.tree.map(lambda leaf: leaf[rows].astype(working_dtype()), own)
        return jax.tree.map(np.asarray, _one_chunk(equations, options, shared, some, devices))

    def keep(start: int, part: Results) -> None:
        for whole, new in zip(jax.tree.leaves(results), jax.tree.leaves(part), strict=True):
            whole[start : start + chunk] = new[: count - start]

    first = solved(0)  # Alone, since threads that start together would each compile.
    results = jax.tree.map(lambda part: _aligned((count, *part.shape[1:]), part.dtype), first)
    keep(0, first)
    del first
    for _ in map_on_threads(lambda start: keep(start, solved(start)), range(chunk, count, chunk)):
        pass
    return results


@recent_jit
def solve_compiled(
    equations: Equations,
    options: Options,
    members: Member,
    chunk: int,
    devices: tuple[Any, ...],
    footprint: Footprint,
    limit: int | None,
) -> Results:
    shared, own, count = _shared_and_own(members)
    chunks = math.ceil(count / chunk / len(devices)) * len(devices)

    def in_turn(common: Common, options: Options, own: Member) -> Results:
        return jax.lax.map(lambda own: _results(common, options, own), own)

    def cut(leaf: jax.Array) -> jax.Array:
        padding = jnp.broadcast_to(leaf[-1], (chunks * chunk - count, *leaf.shape[1:]))
        return jnp.concatenate([leaf, padding]).reshape(chunks, chunk, *leaf.shape[1:])

    on_all, on_one = (partial(_shared_out, in_turn, devices=x) for x in (devices, devices[:1]))
    work = on_all if len(devices) == 1 else _with_derivatives_of(on_all, on_one)
    stacked = work(Common(Functions(equations), shared), options, jax.tree.map(cut, own))
    results = jax.tree.map(lambda x: x.reshape(chunks * chunk, *x.shape[2:])[:count], stacked)
    states = {
        name: reserve(path, lambda load: footprint.require(Budget.now(limit), chunk, load, True))
        for name, path in results.states.items()
    }
    return results._replace(states=states)


@recent_jit
def _one_chunk(
    equations: Equations, options: Options, shared: Member, own: Member, devices: tuple[Any, ...]
) -> Results:
    return _shared_out(_results, Common(Functions(equations), shared), options, own, devices)


def _shared_out(
    work: Callable[[Common, Options, Member], Results],
    common: Common,
    options: Options,
    own: Member,
    devices: tuple[Any, ...],
) -> Results:
    """Each device gets a part of `own`, and takes its steps without waiting for the others."""
    flat = Flat.of((common, options))

    def on_part(arrays: list[Any], own: Member) -> Results:
        return work(*Flat(flat.key, arrays).tree(), own)  # type: ignore[call-arg]

    split = on_part if len(devices) == 1 else on_devices(on_part, devices, (None, 0), 0)
    return split(flat.arrays, own)


def _with_derivatives_of(
    function: Callable[..., Results], equivalent: Callable[..., Results]
) -> Callable[..., Results]:
    """Equinox cannot go back through Diffrax's loop inside `shard_map`."""
    call = eqx.filter_custom_jvp(function)
    call.def_jvp(lambda primals, tangents: eqx.filter_jvp(equivalent, primals, tangents))
    return call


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


def _on_host(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, jax.Array) and leaf.committed else leaf


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
