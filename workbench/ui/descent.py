"""The live panel, for any loss."""

from collections.abc import Callable
from typing import Any

from workbench.runtime.errors import WorkbenchError, whole_number
from workbench.runtime.minimise import minimise_job
from workbench.ui.panel import Panel


def descent_panel(loss: Callable[[Any], Any], start: Any, *, max_steps: int = 500) -> Panel:
    """Minimise `loss(position)` by L-BFGS from `start`, which is any tree of numbers and arrays.

    `await` the panel for a result with `.position`, `.loss` and `.status`.
    """
    if not callable(loss):
        raise WorkbenchError(f"loss must be a function of the position, got {loss!r}.")
    max_steps = whole_number("max_steps", max_steps)
    return Panel(lambda: minimise_job(loss, start, max_steps))
