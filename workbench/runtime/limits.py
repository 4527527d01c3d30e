"""Every limit on this process's memory, each as the bytes that it still leaves."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from workbench.runtime.devices import current_device, thread_count

_PROCESS_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Each thread that XLA has yet to start maps a stack and a malloc arena, which hold next to nothing.
_MAPPED_PER_THREAD = 75e6

Room = tuple[float, str]


def rooms() -> Iterator[Room]:
    # First, since starting JAX's backend takes a gigabyte of address space.
    yield from _device()
    yield from host_rooms()


def host_rooms() -> Iterator[Room]:
    yield psutil.virtual_memory().available, "the machine's free memory"
    yield from _cgroups()
    held = psutil.Process().memory_info()
    yield from _slurm(held.rss)
    if sys.platform == "linux":
        import resource

        threads = _MAPPED_PER_THREAD * (thread_count() + 2)
        for kind, used, name in [
            (resource.RLIMIT_AS, held.vms + threads, "the address-space limit, ulimit -v"),
            (resource.RLIMIT_DATA, held.data, "the data limit, ulimit -d"),
            # Linux ignores this one, but schedulers set it to what they will kill a job for.
            (resource.RLIMIT_RSS, held.rss, "the resident-set limit, ulimit -m"),
        ]:
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - used, name


def _device() -> Iterator[Room]:
    device = current_device()
    stats = device.memory_stats() or {}
    if "bytes_limit" in stats:
        yield stats["bytes_limit"] - stats["bytes_in_use"], f"the memory of {device.device_kind}"


def _cgroups() -> Iterator[Room]:
    """A group is held to its own limit, and to that of each group above it."""
    for line in _read(_PROCESS_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, limit_files, usage_file = _CGROUP_ROOT, ["max", "high"], "current"
        elif "memory" in controllers.split(","):
            root, limit_files = _CGROUP_ROOT / "memory", ["limit_in_bytes"]
            usage_file = "usage_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (root / path for path in [own, *own.parents]):
            limits = [int(x) for f in limit_files if (x := _read(folder / f"memory.{f}")).isdigit()]
            if limits:
                used = int(_read(folder / f"memory.{usage_file}") or 0) - _file_cache(folder)
                yield min(limits) - used, "the cgroup's limit"


def _file_cache(folder: Path) -> int:
    """It counts as used, but the kernel drops it before it kills anything."""
    stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
    return sum(
        int(stats.get(f"total_{name}", stats.get(name, 0)))
        for name in ("active_file", "inactive_file")
    )


def _slurm(resident: int) -> Iterator[Room]:
    """Slurm may enforce its limit by polling, with no cgroup."""

    def number(name: str) -> int:
        value = os.environ.get(f"SLURM_{name}", "")
        return int(value) if value.isdigit() else 0

    per_cpu = number("MEM_PER_CPU") * (number("CPUS_ON_NODE") or 1)
    if mebibytes := number("MEM_PER_NODE") or per_cpu:
        yield mebibytes * 2**20 - resident, "Slurm's limit"


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
