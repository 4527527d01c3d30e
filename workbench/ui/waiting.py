"""Let a cell wait for a panel while the panel's controls go on working."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython

from workbench.ui.cells import in_notebook

_POLL_SECONDS = 0.02
_waiting_cells: list[Any] = []
"""The request of each cell that waits."""


async def until(condition: Callable[[], bool]) -> None:
    _waiting_cells.append(request := _acknowledging_kernel().get_parent() if in_notebook() else {})
    try:
        # Polled, because ipykernel notices an interrupt only when its event loop wakes.
        while not condition():
            await asyncio.sleep(_POLL_SECONDS)
    finally:
        _waiting_cells.remove(request)


@functools.cache
def _acknowledging_kernel() -> Any:
    """A widget holds back its next change until the kernel reports "idle" for the last one.

    While a cell waits, ipykernel 7.4 handles the change but omits that report, so each control
    would work once and then never again. Where the kernel does report, a second one is ignored.
    """
    shell: Any = get_ipython()
    kernel, handle = shell.kernel, shell.kernel.shell_handlers["comm_msg"]

    def acknowledged(stream: Any, identities: Any, change: Any) -> Any:
        handled = handle(stream, identities, change)
        for cell in _waiting_cells[-1:]:
            for state, request in [("idle", change), ("busy", cell)]:
                kernel.session.send(
                    kernel.iopub_socket, "status", {"execution_state": state}, request
                )
        return handled

    kernel.shell_handlers["comm_msg"] = acknowledged
    return kernel
