"""Tie a panel to the notebook cell that made it."""

import functools
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython

_on_rerun: dict[str, list[Callable[[], None]]] = {}


def in_notebook() -> bool:
    return hasattr(get_ipython(), "kernel")


def current_execution() -> str | None:
    """Differs each time that any cell is run."""
    return _request().get("header", {}).get("msg_id")


def when_rerun(action: Callable[[], None]) -> None:
    """Call `action` just before the cell that is now running runs again."""
    if in_notebook():
        _watch_cells()
        request = _request()
        # Without an id from the front end, a cell is known by its text.
        cell = request.get("metadata", {}).get("cellId") or request.get("content", {}).get("code")
        _on_rerun.setdefault(cell, []).append(action)


def _request() -> dict[str, Any]:
    shell: Any = get_ipython()
    return shell.get_parent() if in_notebook() else {}


@functools.cache
def _watch_cells() -> None:
    def before_cell(info: Any) -> None:
        for action in _on_rerun.pop(info.cell_id or info.raw_cell, []):
            action()

    shell: Any = get_ipython()
    shell.events.register("pre_run_cell", before_cell)
