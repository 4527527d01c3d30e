"""How much memory the process holds, and how much more it could take."""

import psutil

from workbench.runtime.display import byte_size
from workbench.runtime.errors import MemoryLimitError


def resident_bytes() -> int:
    """The process's RSS. JAX reports nothing for a CPU, and its live arrays miss temporaries."""
    return int(psutil.Process().memory_info().rss)


def free_bytes() -> int:
    return int(psutil.virtual_memory().available)


def require_memory(needed: int, what: str, fix: str) -> None:
    if needed > (free := free_bytes()):
        raise MemoryLimitError(
            f"{what} needs about {byte_size(needed)}, and {byte_size(free)} is free. {fix}"
        )
