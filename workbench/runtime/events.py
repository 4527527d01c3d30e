"""Report warnings, compilation and memory estimates from inside a step to a watcher."""

import functools
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, Protocol

import jax

from workbench.runtime.errors import WorkbenchWarning

# JAX reports tracing, lowering and compiling as separate, sometimes nested, events.
_COMPILE_EVENTS = "/jax/core/compile/"


class Watcher(Protocol):
    def warned(self, message: str) -> None: ...
    def planned(self, estimate: int, budget: int) -> None: ...
    def compile_started(self) -> None: ...
    def compile_ended(self) -> None: ...


_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
_compilations: list[str] = []
_said: ContextVar[set[str] | None] = ContextVar("said", default=None)


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    """Send this context's events to `watcher`. Jobs in other threads keep their own."""
    _listen_to_jax()
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextmanager
def without_repeats(said: set[str]) -> Iterator[None]:
    """Collect warnings in `said`, and pass on only new ones."""
    token = _said.set(said)
    try:
        yield
    finally:
        _said.reset(token)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Collect warnings instead of showing them."""
    collector = _Collector()
    token = _watcher.set(collector)
    try:
        yield collector
    finally:
        _watcher.reset(token)


class _Collector(list[str]):
    def warned(self, message: str) -> None:
        self.append(message)

    def planned(self, estimate: int, budget: int) -> None: ...
    def compile_started(self) -> None: ...
    def compile_ended(self) -> None: ...


def warn(message: str) -> None:
    """Tell the watcher, or else raise a Python warning that points at the user's line."""
    if (said := _said.get()) is not None:
        if message in said:
            return
        said.add(message)
    if (watcher := _watcher.get()) is not None:
        watcher.warned(message)
        return
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("workbench."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, WorkbenchWarning, stacklevel=level)


def planned(estimate: int, budget: int) -> None:
    if watcher := _watcher.get():
        watcher.planned(estimate, budget)


class Stopwatch:
    """Counts the time during which no thread of this process is compiling. Read it often."""

    def __init__(self) -> None:
        _listen_to_jax()
        self._seconds, self._last_read = 0.0, time.perf_counter()

    def read(self) -> float:
        now = time.perf_counter()
        self._seconds += 0 if _compilations else now - self._last_read
        self._last_read = now
        return self._seconds


@functools.cache
def _listen_to_jax() -> None:
    def started(event: str, *_: Any, **__: Any) -> None:
        if event.startswith(_COMPILE_EVENTS):
            _compilations.append(event)
            if watcher := _watcher.get():
                watcher.compile_started()

    def ended(event: str, *_: Any, **__: Any) -> None:
        if event in _compilations:
            _compilations.remove(event)
            if watcher := _watcher.get():
                watcher.compile_ended()

    jax.monitoring.register_scalar_listener(started)
    jax.monitoring.register_event_time_span_listener(ended)
