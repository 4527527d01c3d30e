"""The memory budget. A job estimates its peak, and then cuts its work to fit or refuses it.

Budgets and estimates count what a job adds to the memory that the process already holds.
"""

import ctypes
import gc
import math
import numbers
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import psutil

from workbench.runtime import events
from workbench.runtime.devices import current_devices
from workbench.runtime.display import byte_size
from workbench.runtime.errors import MemoryLimitError, WorkbenchError
from workbench.runtime.limits import host_rooms, rooms

MemoryLimit: TypeAlias = str | float | None
Result = TypeVar("Result")

COMPILER_BYTES = 200e6
"""What XLA takes to compile a job. Estimates leave it out, since a second run takes none."""

_SAMPLE_SECONDS = 0.005
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]?)(i?)b?\s*", re.IGNORECASE)


def resident_bytes() -> int:
    """The process's RSS. JAX reports nothing for a CPU, and its live arrays miss temporaries."""
    return int(psutil.Process().memory_info().rss)


def device_bytes() -> tuple[int, int] | None:
    """What the accelerators hold now, and the sum of their peaks. None on a CPU."""
    stats = [device.memory_stats() or {} for device in current_devices()]
    if not all("bytes_in_use" in each for each in stats):
        return None
    return sum(x["bytes_in_use"] for x in stats), sum(x.get("peak_bytes_in_use", 0) for x in stats)


def release_unused() -> None:
    """Hand freed memory back to the system. The C library keeps it, and it counts as in use."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def measured(work: Callable[[], Result]) -> tuple[Result, int]:
    """What `work` returns, and the most that it added to the resident memory."""
    release_unused()
    before, finished = resident_bytes(), threading.Event()
    samples = [before]

    def sample() -> None:
        while not finished.wait(_SAMPLE_SECONDS):
            samples.append(resident_bytes())

    sampler = threading.Thread(target=sample, name="workbench memory", daemon=True)
    sampler.start()
    try:
        return work(), max(resident_bytes(), *samples) - before
    finally:
        finished.set()
        sampler.join()


@dataclass(frozen=True)
class Budget:
    limit: int | None
    """The user's `memory_limit`, which overrides what is free."""
    free: int
    tightest: str
    """What it is that leaves no more than `free`."""

    @classmethod
    def now(cls, memory_limit: MemoryLimit = None) -> "Budget":
        limit = parse_limit(memory_limit)
        free, tightest = min(rooms())
        return cls(limit, max(int(free - COMPILER_BYTES), 0), tightest)

    @classmethod
    def of_host(cls) -> "Budget":
        """For work that JAX has no part in. It starts no backend."""
        free, tightest = min(host_rooms())
        return cls(None, max(int(free), 0), tightest)

    @property
    def size(self) -> int:
        return self.free if self.limit is None else self.limit

    def require(self, needed: float, what: str, fix: str = "") -> None:
        """Refuse a job that needs more than the budget. Otherwise, show a panel the estimate."""
        needed = float(needed)
        needs = f"{what} needs about {byte_size(needed)}"
        free = f"{byte_size(self.free)} is free under {self.tightest}"
        if needed > self.size:
            have = free if self.limit is None else f"memory_limit is {byte_size(self.limit)}"
            enough = f'memory_limit="{_at_least(needed)}" would fit.' * (needed <= self.free)
            raise MemoryLimitError(" ".join(filter(None, [f"{needs}, and {have}.", fix, enough])))
        if needed > self.free:
            events.warn(f"{needs}. memory_limit allows that, but only {free}.")
        events.planned(int(needed), self.size)

    def chunk(self, needed: Callable[[int], float], most: int, what: str, fix: str = "") -> int:
        """The largest chunk that fits, given the bytes that the job needs with each size.

        It is `most` or a power of two, so that a little more or less free memory compiles nothing.
        """
        size, room = max(most, 1), min(self.free, max(self.size - COMPILER_BYTES, self.size / 2))
        while size > 1 and needed(size) > room:
            size = 1 << (size - 1).bit_length() - 1
        self.require(needed(size), what, fix)
        return size


def parse_limit(memory_limit: MemoryLimit) -> int | None:
    if memory_limit is None:
        return None
    size = 0.0
    if isinstance(memory_limit, str) and (match := _SIZE.fullmatch(memory_limit)):
        number, prefix, binary = match.groups()
        size = float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix.lower() or " ")
    elif isinstance(memory_limit, numbers.Real) and not isinstance(memory_limit, bool):
        size = float(memory_limit)
    if not 1 <= size < math.inf:
        raise WorkbenchError(
            'memory_limit must be a size such as "2GB" or "512MiB", or a number of bytes, got '
            f"{memory_limit!r}."
        )
    return int(size)


def _at_least(needed: float) -> str:
    return f"{math.ceil(needed / 1e8) / 10:g}GB" if needed > 1e9 else f"{math.ceil(needed / 1e6)}MB"
