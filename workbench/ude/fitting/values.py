"""The present value of every unknown of a problem."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from workbench.data.dataset import Dataset
from workbench.ude.equations import slices
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.timeline import Rows
from workbench.ude.fitting.unknowns import Point, Vector
from workbench.ude.fitting.windows import Windows

USUAL_PENALTY = 1e-4


class Values(NamedTuple):
    """States are stored only at the rows where some were estimated. Elsewhere they are guessed."""

    shared: Vector
    per_series: Float[np.ndarray, "series parameter"]
    guess: Float[np.ndarray, "series state"]
    """For the hidden states. The others are guessed from the measurements."""
    rows: Rows
    states: Float[np.ndarray, "row state"]
    current: Bool[np.ndarray, " row"]
    """False for an estimate that was made with an earlier stage's model."""
    penalty: float = USUAL_PENALTY

    @staticmethod
    def first(objective: Objective) -> "Values":
        """Those in the model, with hidden states at zero."""
        unknowns, count = objective.unknowns, len(objective.problem.data)
        size = len(unknowns.state_scale)
        return Values(
            unknowns.shared.values_in(unknowns.model),
            np.tile(unknowns.per_series.values_in(unknowns.model), (count, 1)),
            np.zeros((count, size)),
            np.empty(0, int),
            np.empty((0, size)),
            np.empty(0, bool),
        )

    def states_at(self, problem: Problem, rows: Rows) -> Float[np.ndarray, "row state"]:
        states, places = self.guess[problem.series_of(rows)], slices(problem.model.states)
        for name, measured in problem.measured_states.items():
            states[:, places[name]] = measured[rows]
        place, stored = self._find(rows)
        states[stored] = self.states[place[stored]]
        return states

    def is_current(self, rows: Rows) -> Bool[np.ndarray, " row"]:
        place, stored = self._find(rows)
        stored[stored] = self.current[place[stored]]
        return stored

    def at(self, problem: Problem, windows: Windows) -> Point:
        per_series = self.per_series[windows.distinct_series]
        return Point(self.shared, per_series, self.states_at(problem, windows.first))

    def keeping(self, windows: Windows, point: Point) -> "Values":
        per_series = self.per_series.copy()
        per_series[windows.distinct_series] = point.per_series
        changed = self._replace(shared=point.shared, per_series=per_series)
        return changed.with_states(windows.first, point.starts)

    def with_states(self, rows: Rows, states: Float[np.ndarray, "row state"]) -> "Values":
        """`rows` must be in order."""
        place, stored = self._find(rows)
        every, current = self.states.copy(), self.current.copy()
        every[place[stored]], current[place[stored]] = states[stored], True
        if stored.all():
            return self._replace(states=every, current=current)
        new = place[~stored]
        return self._replace(
            rows=np.insert(self.rows, new, rows[~stored]),
            states=np.insert(every, new, states[~stored], axis=0),
            current=np.insert(current, new, True),
        )

    def forgetting_states(self) -> "Values":
        return self._replace(rows=self.rows[:0], states=self.states[:0], current=self.current[:0])

    def of_series(self, data: Dataset, series: np.ndarray, first_rows: Rows) -> "Values":
        """The starts of some series of `data`, for a dataset where they begin at `first_rows`."""
        place, stored = self._find(data.offsets[series])
        return self._replace(
            per_series=self.per_series[series],
            guess=self.guess[series],
            rows=first_rows[stored],
            states=self.states[place[stored]],
            current=self.current[place[stored]],
        )

    def usual_per_series(self, problem: Problem) -> Vector:
        return np.array([problem.team.median(column) for column in self.per_series.T])

    def _find(self, rows: Rows) -> tuple[Rows, Bool[np.ndarray, " row"]]:
        place = np.searchsorted(self.rows, rows)
        stored = place < len(self.rows)
        stored[stored] = self.rows[place[stored]] == rows[stored]
        return place, stored
