"""The names of other libraries that are not public, and that we cannot do without.

Each has its reason here, and a test in `tests/test_internals.py` that fails if it moves.
"""

from collections.abc import Callable
from typing import Any

import diffrax

diffeqsolve_without_jit: Callable[..., Any] = getattr(
    diffrax.diffeqsolve, "__wrapped__", diffrax.diffeqsolve
)
"""The cache of its own `jit` would hold on to every model, and has no public way to drop one."""
