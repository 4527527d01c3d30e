"""The live panel: controls, Run, Pause and Stop, and loss and memory as they happen."""

import asyncio
import threading
import time
import traceback
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import wait
from html import escape
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from workbench.runtime.devices import with_current_settings
from workbench.runtime.display import byte_size
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.memory import COMPILER_BYTES
from workbench.runtime.progress import Job, Progress
from workbench.ui import cells
from workbench.ui.chart import chart
from workbench.ui.worker import Timeline, Worker

_POLL_SECONDS, _FRAME_SECONDS = 0.02, 0.25


class Panel:
    """Runs `job(**values of the controls)` in a worker thread, at once and at each press of Run.

    In a notebook it shows itself, and running its cell again stops it. `await panel` gives the
    result of the latest run, or raises its error.

    Args:
        preview: Takes the values of the controls, and gives a line about the next run.
        show: Takes a run's result, and gives HTML to stand under the chart.
        watch: Takes the latest progress, and gives HTML to stand there during the run.
        trains: If false, the job has no loss to chart.
    """

    def __init__(
        self,
        job: Callable[..., Job[Any]],
        controls: Mapping[str, widgets.ValueWidget] | None = None,
        *,
        preview: Callable[..., str] | None = None,
        show: Callable[[Any], str] | None = None,
        watch: Callable[[Progress], str] | None = None,
        trains: bool = True,
    ) -> None:
        self.controls = dict(controls or {})
        self._preview, self._trains = preview, trains
        self._watch = watch and with_current_settings(watch)
        self._watched: tuple[Progress | None, str] = None, ""
        # A button's handler runs in another thread, outside this one's JAX contexts.
        self._new_worker = with_current_settings(lambda values: Worker(lambda: job(**values), show))
        self._previewed = with_current_settings(self._preview_line)
        self._lock = threading.RLock()
        self._run = _button("Run", "play", self.run, button_style="primary")
        self._pause = _button("Pause", "pause", self._toggle_pause)
        self._stop = _button("Stop", "stop", self.stop)
        self._status, self._chart, self._messages = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._next, self._outcome = widgets.HTML(), widgets.HTML()
        self._status.add_class("workbench-status")
        for control in self.controls.values():
            control.style.description_width = "8em"
            control.layout.width = "28em"
            control.observe(lambda _: self._controls_changed(), "value")
        self.widget = widgets.VBox(
            [
                widgets.Box(list(self.controls.values()), layout={"flex_flow": "row wrap"}),
                widgets.HBox([self._run, self._pause, self._stop]),
                self._next,
                self._status,
                self._chart,
                self._messages,
                self._outcome,
            ],
            layout={"max_width": "780px"},
        )
        self._next.value = self._previewed()
        self._start()
        self._shown_in = cells.current_execution()
        cells.when_rerun(self.stop)
        if cells.in_notebook():
            display(self.widget)

    def run(self) -> None:
        """Start again with the controls as they stand, unless a run is under way."""
        with self._lock:
            if self._worker.future.done():
                self._start()

    def pause(self) -> None:
        self._worker.pause()
        self._redraw()

    def resume(self) -> None:
        self._worker.resume()
        self._redraw()

    def stop(self) -> None:
        """End the run after its present step. Its best result so far is kept."""
        self._worker.stop()
        self._redraw()

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the latest run. In a notebook, `await panel` does the same."""
        try:
            return self._worker.future.result(timeout)
        except KeyboardInterrupt:
            self.stop()
            raise
        finally:
            self._redraw()

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            # Polled, because ipykernel notices an interrupt only when its event loop wakes.
            while not self._worker.future.done():
                yield from asyncio.sleep(_POLL_SECONDS).__await__()
        except asyncio.CancelledError:
            self.stop()
            raise
        return self.result()

    def _ipython_display_(self) -> None:
        if cells.current_execution() != self._shown_in:
            display(self.widget)

    def _start(self) -> None:
        self._settings = self._values()
        self._worker = self._new_worker(self._settings)
        self._redraw()
        threading.Thread(
            target=self._follow, args=[self._worker], name="workbench panel", daemon=True
        ).start()

    def _values(self) -> dict[str, Any]:
        return {name: control.value for name, control in self.controls.items()}

    def _controls_changed(self) -> None:
        self._next.value = self._previewed()
        self._redraw()

    def _preview_line(self) -> str:
        try:
            return escape(self._preview(**self._values())) if self._preview else ""
        except WorkbenchError as error:
            return escape(str(error))

    def _toggle_pause(self) -> None:
        (self.resume if self._worker.pause_requested else self.pause)()

    def _follow(self, worker: Worker) -> None:
        drawn = time.perf_counter()
        while not wait([worker.future], _POLL_SECONDS).done:
            worker.sample_memory()
            if time.perf_counter() - drawn > _FRAME_SECONDS:
                self._redraw()
                drawn = time.perf_counter()
        self._redraw()

    def _redraw(self) -> None:
        with self._lock:
            worker = self._worker
            done, waiting = worker.future.done(), worker.pause_requested
            self._run.disabled = not done
            self._pause.disabled = self._stop.disabled = done or worker.stopping
            self._pause.description, self._pause.icon = (
                ("Resume", "play") if waiting and not done else ("Pause", "pause")
            )
            changed = " · <i>new settings wait for Run</i>" * (self._values() != self._settings)
            status = _status(worker, self._trains) + changed
            self._status.value = f"{status}<br>{_memory(worker.timeline)}"
            self._chart.value = chart(worker.timeline, worker.seconds, self._trains)
            self._messages.value = _messages(worker)
            if self._watch and (latest := worker.latest) and latest is not self._watched[0]:
                self._watched = latest, self._watch(latest)
            self._outcome.value = worker.shown or self._watched[1]


def _button(label: str, icon: str, action: Callable[[], None], **style: str) -> widgets.Button:
    button = widgets.Button(description=label, icon=icon, layout={"width": "8em"}, **style)
    button.on_click(lambda _: action())
    return button


def _state(worker: Worker) -> str:
    if worker.future.done():
        return (
            "failed"
            if worker.future.exception()
            else getattr(worker.future.result(), "status", "done")
        )
    if worker.stopping:
        return "stopping"
    if worker.pause_requested:
        return "paused" if worker.paused else "pausing"
    return "compiling" if worker.compiling else "running"


def _status(worker: Worker, trains: bool) -> str:
    parts = [f"<b>{escape(_state(worker).capitalize())}</b>", f"{worker.seconds:.1f} s"]
    if (progress := worker.latest) and (trains or not worker.future.done()):
        loss = [f"loss {progress.loss:.4g}"] * trains
        parts += [f"step {progress.step:,}", *loss, escape(progress.activity)]
    return " · ".join(parts)


def _memory(timeline: Timeline) -> str:
    held = [size for _, size in timeline.memory[:]] or [timeline.baseline]
    parts = [f"{byte_size(max(*held, timeline.baseline) - timeline.baseline)} added at the peak"]
    if timeline.estimate is not None and timeline.budget is not None:
        compiler = f", and up to {byte_size(COMPILER_BYTES)} to compile" * bool(timeline.compiling)
        parts += [
            f"estimate {byte_size(timeline.estimate)}{compiler}",
            f"budget {byte_size(timeline.budget)}",
        ]
    return f"Memory: {' · '.join(parts)} · kernel {byte_size(held[-1])}"


def _messages(worker: Worker) -> str:
    def box(level: str, content: str) -> str:
        style = "padding:2px 8px;margin:4px 0;line-height:1.4;white-space:pre-wrap"
        edge = f"border-left:4px solid var(--jp-{level}-color1)"
        return f'<div style="{edge};{style}">{content}</div>'

    boxes = [box("warn", escape(message)) for message in worker.warnings[:]]
    if worker.future.done() and (error := worker.future.exception()):
        text = f"<b>{type(error).__name__}</b>: {escape(str(error))}"
        if not isinstance(error, WorkbenchError) or error.__cause__:
            trace = escape("".join(traceback.format_exception(error)))
            text += f"<details><summary>Traceback</summary><pre>{trace}</pre></details>"
        boxes.append(box("error", text))
    return "".join(boxes)
