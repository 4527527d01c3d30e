"""Everything in a fit that changes from step to step. It is the whole of a checkpoint.

The names of these classes and their fields are part of the file format.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from workbench.ude.fitting.method import Score, Status, Tolerance
from workbench.ude.fitting.objective import Objective, Resolution
from workbench.ude.fitting.sampling import Series
from workbench.ude.fitting.unknowns import Vector
from workbench.ude.fitting.values import Values
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE


class Stage(NamedTuple):
    length: int
    """Of its windows."""
    trains_networks: bool
    optional: bool = False
    """Skipped if the physics alone has done well."""


class Leg(NamedTuple):
    """A run of steps on one sample, or on minibatches while a sample is watched."""

    sample: Windows
    watched: Windows
    tolerance: Tolerance
    limit: int | None
    """The most steps, for any leg but the last."""
    milestone: Score
    """The watched objective when it last fell clearly."""
    steps: int = 0
    rate: float = 1.0
    waited: int = 0
    fresh: bool = True
    """Whether the method has yet to step on this sample, with this penalty."""
    verdict: Status | None = None


class Best(NamedTuple):
    """The best point of a noisy descent, on the windows that it watches."""

    score: Score
    shared: Vector
    windows: Windows


class Candidate(NamedTuple):
    """The best model on held-out data."""

    score: Score
    training: Score
    step: int
    model: UDE


class Row(NamedTuple):
    """One step of the history."""

    step: int
    seconds: float
    loss: float
    held_out: float | None
    series: int
    window: int
    failed: int


class FitState(NamedTuple):
    objective: Objective
    values: Values
    stage: Stage
    agenda: tuple[Any, ...]
    """The schedule's tasks that are still to do."""
    series_loss: Float[np.ndarray, " series"]
    """Each series' loss when it was last in a step: infinite if it failed, NaN if never."""
    warming_up: bool
    optimiser: Any = None
    """The method's own state. None until the first stage opens."""
    leg: Leg | None = None
    score: Score = Score(0, np.inf)
    """Of the present model, on the latest fixed or watched sample."""
    status: Status = Status.OUT_OF_STEPS
    """How the last leg ended."""
    best: Best | None = None
    undo: tuple[Score, Values] | None = None
    """Where an attempt on longer windows began, while it is under way."""
    forgets: bool = False
    """Whether windows stopped growing because each forgets its start."""
    waiting: Series = np.empty(0, int)
    """The series that this epoch has yet to draw."""
    candidate: Candidate | None = None
    history: tuple[Row, ...] = ()
    warnings: tuple[str, ...] = ()
    """They are given when the fit ends."""
    searches: int = 0
    starts: pd.DataFrame | None = None
    """Where each start of the latest search ended."""
    rival: "FitState | None" = None
    """The fit from an earlier start, while that from a later one is under way."""
    mirrored: bool = False
    """Whether new networks have been started again, with the other sign."""

    @property
    def is_chaotic(self) -> bool:
        """Whether the windows had to stay short. Any other warning ends the fit."""
        return bool(self.warnings)

    def rng(self, seed: int, purpose: int) -> np.random.Generator:
        """The random key is the seed and the step, so none has to be stored."""
        return np.random.default_rng([seed, len(self.history), purpose])


class Outline(NamedTuple):
    """The part of a state that refers to no series, so that other processes can go on from it."""

    model: UDE
    shared: Vector
    scales: tuple[Vector, Vector, Vector]
    threshold: Vector | None
    resolution: Resolution
    stage: Stage | None
    """None before the first has opened."""
    still_growing: bool
    warming_up: bool
    candidate: Candidate | None
    history: pd.DataFrame
    noise: Vector | None = None
    ties: tuple[float, ...] | None = None
