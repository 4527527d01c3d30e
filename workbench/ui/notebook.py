"""JAX's settings for a notebook."""

import os
from pathlib import Path

import jax

from workbench.runtime.compilation import keep_on_disk

_CACHE_BYTES = 10**9


def prepare() -> None:
    """Call it first in a notebook. Settings that you have made yourself are left alone.

    JAX then takes a GPU's memory only as it needs it, so that other kernels can share the card and
    the memory plot is true. It also keeps compiled code on disk, so a restarted kernel is quick.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "workbench")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # What it holds is run as code.
    except (OSError, RuntimeError):  # With no home to write in, it only compiles more often.
        return
    keep_on_disk(folder, _CACHE_BYTES)
