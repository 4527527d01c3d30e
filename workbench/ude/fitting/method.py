"""What the schedule asks of an optimisation method."""

from enum import StrEnum
from typing import NamedTuple, Protocol

import numpy as np

from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sweep import Derivatives, Sweep
from workbench.ude.fitting.windows import Windows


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
    def of(problem: Problem, result: Sweep, windows: Windows) -> "Score":
        if result.all_solved:
            return Score(0, result.loss)
        failed = len(np.unique(windows.series[~result.solved]))
        return Score(int(problem.team.sum(failed)), result.loss)

    def beats(self, other: "Score", margin: float = 0.0) -> bool:
        return self < (other.failed, other.loss * (1 - margin))


class Tolerance(NamedTuple):
    """A fall in the loss that is not worth another step."""

    relative: float
    absolute: float = 0.0

    def at(self, problem: Problem, loss: float) -> float:
        return self.relative * loss + self.absolute + float(problem.rounding_noise(loss))


class Method(Protocol):
    derivatives: Derivatives
    """The sweep with JᵀJ for the initial states that this method compiles in any case."""
    monotone: bool
    """Whether each step lowers the loss on its own windows."""
    steps_per_check: int
    """How many steps cost about as much as measuring the loss on other series."""
    patience: int
    """The checks without progress after which minibatch steps are shortened."""

    def begin(self, trained: np.ndarray) -> None:
        """Start afresh, moving only the shared parameters in the mask `trained`."""

    def load(self, windows: Windows) -> None:
        """Take the next steps on these windows."""

    def step(self, rate: float) -> Sweep:
        """Take one step, shortened by the factor `rate`, and keep it in the problem."""

    def latest(self) -> tuple[Windows, Sweep] | None:
        """The sweep with all derivatives at the present point, if it has one."""

    def verdict(self, tolerance: Tolerance) -> Status | None:
        """Whether more steps on the same windows are pointless, and why."""
