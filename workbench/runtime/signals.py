"""Hold back an interrupt until a job is between two steps, where it can be saved."""

import signal
import threading
from collections.abc import Callable
from typing import Any

import jax


def reclaim_sigterm() -> None:
    """Undo the handler of `jax.distributed.initialize`, which only logs SIGTERM.

    It is set outside Python, so setting Python's handler again removes it. Only the main thread may
    do that.
    """
    handler = signal.getsignal(signal.SIGTERM)
    if jax.distributed.is_initialized() and _in_main_thread() and handler is not None:
        signal.signal(signal.SIGTERM, handler)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class HeldSignals:
    """Delays Ctrl-C and a scheduler's SIGTERM. A second signal is delivered at once."""

    def __init__(self, active: bool) -> None:
        self._active = active and _in_main_thread()
        self._handlers: dict[int, Any] = {}
        self._held: int | None = None

    def __enter__(self) -> "HeldSignals":
        reclaim_sigterm()
        for number in (signal.SIGINT, signal.SIGTERM) if self._active else ():
            if signal.getsignal(number) not in {signal.SIG_IGN, None}:
                self._handlers[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        held, self._held, self._handlers = self._held, None, {}
        if held is not None:
            signal.raise_signal(held)

    def release(self, before_dying: Callable[[], None]) -> None:
        """Deliver any signal that was held."""
        if self._held is not None:
            if self._handlers[self._held] == signal.SIG_DFL:  # No `finally` block would run.
                before_dying()
            self.__exit__()
            self.__enter__()

    def _hold(self, number: int, _: Any) -> None:
        second, self._held = self._held is not None, number
        if second:
            self.release(lambda: None)
