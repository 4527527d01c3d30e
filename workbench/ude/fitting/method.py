"""What the fit asks of an optimisation method: `init` and `step`, over an immutable state."""

from enum import StrEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool

from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.passes import Simulation
from workbench.ude.fitting.unknowns import Slot
from workbench.ude.fitting.values import Values
from workbench.ude.fitting.windows import Windows

Mask = Bool[np.ndarray, " parameter"]


class Status(StrEnum):
    CONVERGED = "converged"
    STALLED = "stalled"
    OUT_OF_STEPS = "out of steps"
    STOPPED = "stopped"

    def __repr__(self) -> str:
        return repr(self.value)


class Score(NamedTuple):
    """Ordered so that losing a series never passes for a better loss."""

    failed: int
    loss: float

    @staticmethod
    def of(simulation: Simulation) -> "Score":
        if simulation.all_solved:
            return Score(0, simulation.loss)
        failed = len(np.unique(simulation.windows.series[~simulation.solved]))
        return Score(int(simulation.team.sum(failed)), simulation.loss)

    def beats(self, other: "Score", margin: float = 0.0) -> bool:
        return self < (other.failed, other.loss * (1 - margin))


class Tolerance(NamedTuple):
    """A fall in the loss that is not worth another step."""

    relative: float
    absolute: float = 0.0

    def at(self, objective: Objective, loss: float) -> float:
        return self.relative * loss + self.absolute + float(objective.problem.rounding_noise(loss))


def blocked(here: Simulation, promise: float) -> Status:
    """The verdict where no step gains anything, although the derivatives `promise` a gain.

    Rounding can spoil derivatives. That is harmless within a standard error of the minimum.
    """
    return Status.CONVERGED if promise < here.loss / max(here.measured, 100) else Status.STALLED


class Request(NamedTuple):
    """The step that is wanted."""

    windows: Windows
    fresh: bool
    """Whether the windows or the objective are not those of the step before."""
    tolerance: Tolerance | None
    """None on a minibatch, where a single step says nothing about convergence."""
    rate: float = 1.0
    """A factor that shortens the step."""
    population: int | None = None
    """How many measured values the windows stand for, if they are a minibatch."""


class Outcome(NamedTuple):
    values: Values
    state: Any
    simulation: Simulation
    verdict: Status | None = None
    """Whether more steps on the same windows are pointless, and why."""


class Method(Protocol):
    @property
    def slots(self) -> tuple[Slot, ...]:
        """The shared parameters in its JᵀJ. Checks that need a JᵀJ reuse that compiled code."""

    @property
    def monotone(self) -> bool:
        """Whether each step lowers the objective on its own windows."""

    @property
    def steps_per_check(self) -> int:
        """How many steps cost about as much as measuring the loss on other series."""

    @property
    def patience(self) -> int:
        """The checks without progress after which minibatch steps are shortened."""

    def init(self, values: Values, trained: Mask) -> Any:
        """A state that moves only the shared parameters in `trained`."""

    def step(
        self, objective: Objective, values: Values, state: Any, request: Request
    ) -> Outcome: ...
