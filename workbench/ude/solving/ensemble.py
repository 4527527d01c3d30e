"""Solve a batch chunk by chunk: on threads if it is concrete, or in one loop if it is traced."""

import math
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from workbench.runtime.background import REPORT_SECONDS, stop_if_asked
from workbench.runtime.compilation import Flat, on_devices, recent_jit
from workbench.runtime.devices import current_device, map_on_threads, working_dtype
from workbench.runtime.digests import program_digest
from workbench.runtime.memory import Budget
from workbench.runtime.reservation import reserve
from workbench.runtime.storage.checkpoint import digest_of
from workbench.runtime.team import ALONE, Team
from workbench.ude.equations import Equations
from workbench.ude.solving.batch import Member
from workbench.ude.solving.chunk import Common, Results, results_of, solve_chunk
from workbench.ude.solving.dynamics import Functions
from workbench.ude.solving.footprint import SolveFootprint
from workbench.ude.solving.member import MemberResult, Underway, advance, begin, finish
from workbench.ude.solving.options import SolveOptions
from workbench.ude.tracing import Trace

# On a CPU, JAX adopts a NumPy array that is aligned to this many bytes, and copies any other.
_ALIGNMENT = 64


class _Pace:
    """How many steps to take in one compiled call, since a call cannot be stopped."""

    def __init__(self, most: int) -> None:
        self.steps, self._most, self._shortest = 1, most, math.inf

    def learn(self, steps: int, seconds: float) -> None:
        self._shortest = min(self._shortest, seconds)
        # Each call must last well beyond its fixed overhead.
        aim = max(REPORT_SECONDS / 4, 2 * self._shortest)
        self.steps = min(math.ceil(steps * aim / seconds), self._most)


def solve_eagerly(
    found: Trace, options: SolveOptions, members: Member, chunk: int, devices: tuple[Any, ...]
) -> Results:
    """Solve concrete arrays. Processes with the same batch each solve a part, and share it."""
    equations, team, count = found.equations, Team.current(), _shared_and_own(members)[2]
    if team.size > 1:
        code = program_digest(found.program, portable=True)
        code += f"{sorted(members.params)} {options.reduce and options.reduce.program.key}"
        numbers = jax.tree.leaves(eqx.filter((equations, options, members), eqx.is_array))
        digest = digest_of([code, *numbers], {})
        team = team if len(set(map(str, team.each(digest)))) == 1 and count >= team.size else ALONE
    with team.together():
        results = _solve_part(equations, options, members, team.part(count), chunk, devices)
        return jax.device_put(jax.tree.map(team.gather, results), may_alias=True)


def _solve_part(
    equations: Equations,
    options: SolveOptions,
    members: Member,
    part: slice,
    chunk: int,
    devices: tuple[Any, ...],
) -> Results:
    """All chunks have one shape, so any number of members uses the same compiled code."""
    shared, own, _ = _shared_and_own(members)
    own, count, chunk = (
        jax.tree.map(lambda x: x[part], own),
        part.stop - part.start,
        chunk * len(devices),
    )
    place = _on_device if len(devices) == 1 else _on_host
    problem, pace = jax.tree.map(place, (equations, options, shared)), _Pace(options.max_steps)

    def solved(start: int) -> Results:
        rows = np.minimum(np.arange(start, start + chunk), count - 1)
        some = jax.tree.map(lambda leaf: leaf[rows].astype(working_dtype()), own)
        underway = _begun(*problem, some, devices)
        while True:
            stop_if_asked()
            steps, began = np.int32(pace.steps), time.perf_counter()
            underway, results = _advanced(*problem, (some, underway), steps, devices)
            if not np.asarray(underway.running).any():
                return jax.tree.map(np.asarray, results)
            pace.learn(int(steps), time.perf_counter() - began)

    def keep(start: int, part: Results) -> None:
        for whole, new in zip(jax.tree.leaves(results), jax.tree.leaves(part), strict=True):
            whole[start : start + chunk] = new[: count - start]

    first = solved(0)  # Before the threads, which would each compile it.
    results = jax.tree.map(lambda part: _aligned((count, *part.shape[1:]), part.dtype), first)
    keep(0, first)
    del first
    for _ in map_on_threads(lambda start: keep(start, solved(start)), range(chunk, count, chunk)):
        pass
    return results


@recent_jit
def solve_compiled(
    equations: Equations,
    options: SolveOptions,
    members: Member,
    chunk: int,
    devices: tuple[Any, ...],
    footprint: SolveFootprint,
    limit: int | None,
) -> Results:
    shared, own, count = _shared_and_own(members)
    chunks = math.ceil(count / chunk / len(devices)) * len(devices)

    def in_turn(common: Common, options: SolveOptions, own: Member) -> Results:
        # A gradient would otherwise keep the paths of all chunks, for going back through `reduce`.
        solved = solve_chunk if options.reduce is None else eqx.filter_checkpoint(solve_chunk)
        return jax.lax.map(lambda own: solved(common, options, own), own)

    def cut(leaf: jax.Array) -> jax.Array:
        padding = jnp.broadcast_to(leaf[-1], (chunks * chunk - count, *leaf.shape[1:]))
        return jnp.concatenate([leaf, padding]).reshape(chunks, chunk, *leaf.shape[1:])

    on_all, on_one = (partial(_shared_out, in_turn, devices=x) for x in (devices, devices[:1]))
    apart = options.through_diffrax and len(devices) > 1
    work = _with_derivatives_of(on_all, on_one) if apart else on_all
    stacked = work(_common(equations, options, shared), options, jax.tree.map(cut, own))
    results = jax.tree.map(lambda x: x.reshape(chunks * chunk, *x.shape[2:])[:count], stacked)
    # The cost of `vmap` and derivatives is known only now. Check on each result, since the caller
    # may use only one.
    require = cache(lambda load: footprint.require(Budget.now(limit), chunk, load))
    return jax.tree.map(lambda result: reserve(result, require), results)


@recent_jit
def _begun(
    equations: Equations,
    options: SolveOptions,
    shared: Member,
    own: Member,
    devices: tuple[Any, ...],
) -> Underway:
    def work(common: Common, options: SolveOptions, own: Member) -> Underway:
        return jax.vmap(lambda own: begin(common.functions, options, common.joined(own)))(own)

    return _shared_out(work, _common(equations, options, shared), options, own, devices=devices)


@recent_jit
def _advanced(
    equations: Equations,
    options: SolveOptions,
    shared: Member,
    chunk: tuple[Member, Underway],
    steps: Any,
    devices: tuple[Any, ...],
) -> tuple[Underway, Results]:
    """The chunk after so many more steps, and its results if those were its last."""

    def work(
        common: Common, options: SolveOptions, steps: Any, chunk: tuple[Member, Underway]
    ) -> Any:
        def one(own: Member, underway: Underway) -> tuple[Underway, MemberResult]:
            problem = common.functions, options, common.joined(own)
            underway = advance(*problem, underway, steps)
            return underway, finish(*problem, underway)

        underway, outcome = jax.vmap(one)(*chunk)
        return underway, results_of(common, options, chunk[0], outcome)

    common = _common(equations, options, shared)
    return _shared_out(work, common, options, steps, chunk, devices=devices)


def _shared_out(work: Callable[..., Any], *arguments: Any, devices: tuple[Any, ...]) -> Any:
    """Shard the last argument among the devices, which then step independently."""
    flat = Flat.of(arguments[:-1])

    def on_part(arrays: list[Any], own: Any) -> Any:
        return work(*Flat(flat.key, arrays).tree(), own)

    split = on_part if len(devices) == 1 else on_devices(on_part, devices, (None, 0), 0)
    return split(flat.arrays, arguments[-1])


def _with_derivatives_of(
    function: Callable[..., Results], equivalent: Callable[..., Results]
) -> Callable[..., Results]:
    """Differentiate `equivalent`, as reverse mode fails on Diffrax's loop in `shard_map`."""
    call = eqx.filter_custom_jvp(function)
    call.def_jvp(lambda primals, tangents: eqx.filter_jvp(equivalent, primals, tangents))
    return call


def _common(equations: Equations, options: SolveOptions, shared: Member) -> Common:
    return Common(Functions(equations, shared.params, options.positive), shared)


def _shared_and_own(members: Member) -> tuple[Member, Member, int]:
    """Separate the arrays that all members share, whose leading axis is 1, to avoid copies."""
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
