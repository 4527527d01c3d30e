"""Turn anything that takes steps into a job that can be stopped, saved and resumed."""

import time
from typing import Any, Protocol, TypeVar

from workbench.runtime.errors import TeamError
from workbench.runtime.progress import Job, Progress, Stop
from workbench.runtime.storage.checkpoint import Checkpoint
from workbench.runtime.team import ALONE, Team

Result = TypeVar("Result", covariant=True)


class Stepper(Protocol[Result]):
    def step(self, began: float) -> Progress | None:
        """None once it is over. `began` is the zero of its clock, by `time.perf_counter`."""

    def so_far(self) -> Result:
        """The result as it stands. Asking for it changes nothing, and needs no other process."""

    def result(self, stopped: bool) -> Result: ...

    def capture(self, last: bool) -> Any:
        """Its state. The `last` one must outlast a call of `result`."""


def stepped(
    stepper: Stepper[Result], began: float, file: Checkpoint | None, team: Team = ALONE
) -> Job[Result]:
    stopped = moved = False
    try:
        while not stopped and (progress := stepper.step(began)) is not None:
            if file and file.due:
                file.write(stepper.so_far(), stepper.capture(False))
            moved, paused = True, time.perf_counter()
            try:
                yield progress
            except Stop:
                stopped = True
            began += time.perf_counter() - paused
            stopped = team.any(stopped)
    except (GeneratorExit, TeamError):  # An interrupt, an error in a callback, or a lost process.
        if file and moved:
            file.write(stepper.so_far(), stepper.capture(False))
        raise
    if not (file and moved):
        return stepper.result(stopped)
    state = stepper.capture(True)
    result = stepper.result(stopped)
    file.write(result, state)
    return result
