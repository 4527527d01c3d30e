"""What a batch of solves needs of memory, and the chunk that the budget allows."""

import math
from typing import Any, NamedTuple

import jax

from workbench.runtime.devices import (
    current_devices,
    on_accelerator,
    thread_count,
    working_dtype,
)
from workbench.runtime.display import counted
from workbench.runtime.memory import Budget
from workbench.runtime.reservation import Load
from workbench.ude.equations import size_of
from workbench.ude.solving.batch import Member
from workbench.ude.solving.options import Options
from workbench.ude.tracing import Trace

# A CPU is quickest on a chunk whose intermediate values stay in its cache.
_CACHED_NUMBERS, _LEAST_ON_CPU = 2**18, 64
# Compiled code takes one chunk at a time, and XLA shares out only a large one among the cores.
_COMPILED_FACTOR = 16
_LEAST_PER_DEVICE = 8
_FIX = "Ask for fewer times in t, or solve the members in parts."


class Footprint(NamedTuple):
    """Bytes. It is hashable, so that compiled code can check the budget under `vmap`."""

    members: int
    given: int
    """The arguments' copies."""
    results: int
    working: int
    """For each member of a chunk, on all devices together."""
    taped: int
    """What a derivative adds to `working`."""
    quickest: int
    """The chunk to take if memory allows."""
    devices: int

    @property
    def _per_device(self) -> int:
        return math.ceil(self.members / self.devices)

    def bytes(self, chunk: int, load: Load, compiled: bool) -> float:
        if not compiled:
            threads = min(thread_count(), math.ceil(self._per_device / chunk))
            return self.given + self.results + threads * chunk * self.working
        # The chunks' results are stacked, and then cut up by name.
        whole = (2 * self.results + self.given) * (1 + load.derivatives)
        return load.members * (whole + chunk * (self.working + load.derivatives * self.taped))

    def chunk(self, budget: Budget, wanted: int | None, compiled: bool) -> int:
        """Compiled code may be differentiated later, so its chunk leaves room for that."""
        if wanted is not None:
            chunk = min(wanted, self._per_device)
            self.require(budget, chunk, Load(), compiled)
            return chunk
        spare = self.taped * compiled
        if compiled and self.bytes(1, Load(), compiled) + spare > budget.size:
            spare = 0
        chunk = budget.chunk(
            lambda chunk: self.bytes(chunk, Load(), compiled) + chunk * spare,
            min(
                self.quickest * (_COMPILED_FACTOR if compiled else 1),
                1 << (self._per_device - 1).bit_length(),
            ),
            self._what,
            _FIX,
        )
        # Compiled for this count anyway, the chunks may as well be even.
        return (
            math.ceil(self._per_device / math.ceil(self._per_device / chunk)) if compiled else chunk
        )

    def require(self, budget: Budget, chunk: int, load: Load, compiled: bool) -> None:
        smaller = self.bytes(1, load, compiled) <= budget.size
        budget.require(
            self.bytes(chunk, load, compiled),
            f"{self._what} in chunks of {chunk:,}{load}",
            "Lower chunk_size." if smaller else _FIX,
        )

    @property
    def _what(self) -> str:
        return f"Solving {counted(self.members, 'member')}"


def devices_for(members: Member) -> tuple[Any, ...]:
    """One for a small batch, and inside the user's own `shard_map` or mesh."""
    devices, count = current_devices(), max(map(len, jax.tree.leaves(members)))
    shares_out = (
        count >= _LEAST_PER_DEVICE * len(devices) and jax.sharding.get_abstract_mesh().empty
    )
    return devices if shares_out else devices[:1]


def footprint_of(found: Trace, members: Member, options: Options, devices: int) -> Footprint:
    model, leaves = found.equations.model, jax.tree.leaves(members)
    count, samples, states = max(map(len, leaves)), members.elapsed.shape[1], size_of(model.states)
    observed = 0 if model.observe is None else size_of(found.observed)
    knots = sum(signal.knots.shape[1] for signal in members.inputs)
    own_knots = sum(
        signal.knots.shape[1]
        for signal in members.inputs
        if max(map(len, jax.tree.leaves(signal))) > 1
    )
    step = found.intermediates + 30 * states + 20 + 4 * states**2 * options.implicit
    step += options.implicit * states * found.intermediates
    path = samples * (6 * states + 4 + bool(observed) * (2 * observed + found.intermediates))
    checkpoints = getattr(options.adjoint, "checkpoints", None) or math.isqrt(2 * options.max_steps)
    # Diffrax's backward loop keeps a gradient of the parameters for each member.
    taped = checkpoints * (3 * states + 10) + 3 * (step + found.parameters + knots) + 2 * path
    cached = 1 << max(_CACHED_NUMBERS // step, _LEAST_ON_CPU).bit_length() - 1
    size = working_dtype().itemsize
    return Footprint(
        count,
        8 * sum(leaf.size for leaf in leaves),
        size * count * (samples * (states + observed) + 2),
        devices * size * (step + path + 8 * own_knots),
        devices * size * taped,
        count if on_accelerator() else cached,
        devices,
    )
