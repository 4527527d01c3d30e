"""The limits that Linux's control groups, of version 1 or 2, set on this process."""

from collections.abc import Iterator
from pathlib import Path

PROCESS_CGROUPS, ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def free_memory() -> Iterator[int]:
    """The bytes that each limit still leaves."""
    for folder in _folders("memory"):
        limits = [_read(folder / f"memory.{name}") for name in ("max", "high", "limit_in_bytes")]
        if sizes := [int(limit) for limit in limits if limit.isdigit()]:
            used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
            yield min(sizes) - int(used or 0) + _file_cache(folder)


def cpu_quotas() -> Iterator[float]:
    """Each CPU quota, in cores. A container may see every core but get the time of only a few."""
    for folder in _folders("cpu"):
        quota, period = _read(folder / "cpu.max").split() or (
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        )
        if quota.isdigit() and period.isdigit():
            yield int(quota) / int(period)


def _folders(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, all of whose limits apply."""
    for line in _read(PROCESS_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, own = ROOT / controller if controllers else ROOT, Path(group.lstrip("/"))
            yield from (root / path for path in [own, *own.parents])


def _file_cache(folder: Path) -> int:
    """The file cache's bytes. They count as used, but the kernel frees them when it needs to."""
    stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
    return sum(
        int(stats.get(f"total_{name}", stats.get(name, 0)))
        for name in ("active_file", "inactive_file")
    )


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
