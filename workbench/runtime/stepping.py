"""Turn anything that takes steps into a job that can be stopped, saved and resumed."""

import time
from typing import Any, Protocol, TypeVar

from workbench.runtime.progress import Job, Progress, Stop
from workbench.runtime.storage.checkpoint import Checkpoint

Result = TypeVar("Result", covariant=True)


class Stepper(Protocol[Result]):
    def step(self, began: float) -> Progress | None:
        """None once it is over. `began` is the zero of its clock, by `time.perf_counter`."""

    def so_far(self) -> Result:
        """The result as it stands. Asking for it changes nothing."""

    def result(self, stopped: bool) -> Result: ...

    def capture(self, last: bool) -> Any:
        """Its state. The `last` one must outlast a call of `result`."""


def stepped(stepper: Stepper[Result], began: float, file: Checkpoint | None) -> Job[Result]:
    stopped = moved = False
    while not stopped and (progress := stepper.step(began)) is not None:
        if file and file.due:
            file.write(stepper.so_far(), stepper.capture(False))
        moved, paused = True, time.perf_counter()
        try:
            yield progress
        except Stop:
            stopped = True
        except GeneratorExit:  # An interrupt, or an error in a callback.
            if file:
                file.write(stepper.so_far(), stepper.capture(False))
            raise
        began += time.perf_counter() - paused
    if not (file and moved):
        return stepper.result(stopped)
    state = stepper.capture(True)
    result = stepper.result(stopped)
    file.write(result, state)
    return result
