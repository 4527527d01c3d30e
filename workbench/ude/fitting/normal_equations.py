"""The damped Gauss-Newton step, in float64.

Windows touch each other only through the parameters. So each window's initial state is eliminated
by a Schur complement, then each series' own parameters, which leaves one small system.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.runtime.devices import working_epsilon
from workbench.ude.fitting.problem import Point, Problem
from workbench.ude.fitting.sweep import Sweep
from workbench.ude.fitting.unknowns import Group
from workbench.ude.fitting.windows import Windows

_ENTRIES_AT_ONCE = 2**20


def least_damping() -> float:
    """Below this, rounding in JᵀJ can outweigh the damping and make the matrix indefinite."""
    return max(4 * working_epsilon(), 1e-12)


def bound_stiffness(group: Group, values: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Coleman and Li's extra curvature, which ends a step at the bound that it heads for."""
    return np.abs(gradient) / np.maximum(group.room(values, gradient), 1e-30)


class Reduced:
    """Half the cost's `matrix` and `gradient` in the shared parameters, the rest being optimal."""

    def __init__(
        self, problem: Problem, windows: Windows, point: Point, here: Sweep, damping: Any
    ) -> None:
        """`damping` is one number, or one per window."""
        self._rows, self._owner = rows, owner = here.own_rows, windows.owner
        self._states = n = point.starts.shape[1]
        series, q = point.per_series.shape
        damping = np.broadcast_to(np.maximum(damping, least_damping()), len(windows))
        cost = np.where(here.solved, here.cost, 0)
        self._state_inverse = _damped_inverse(rows[:, :n, :n], damping, cost)

        columns = rows.shape[2] - n - q
        gram = np.zeros((columns, columns))
        by_series = np.zeros((series, q, q + columns))
        self.window_gain = np.empty(len(windows))
        """How much each window's cost falls by moving its initial state alone."""
        for part in self.parts():
            coupling = rows[part, :n, n:].astype(np.float64)
            response = self._state_inverse[part] @ coupling
            gram -= summed_product(coupling[..., q:], response[..., q:])
            self.window_gain[part] = (coupling[..., -1] * response[..., -1]).sum(axis=1)
            if q:
                np.add.at(
                    by_series, owner[part], rows[part, n:, n:] - coupling[..., :q].mT @ response
                )

        first_window = np.searchsorted(owner, np.arange(series))
        stiffness = bound_stiffness(
            problem.unknowns.per_series, point.per_series, by_series[..., -1]
        )
        self.series_inverse = _damped_inverse(
            by_series[..., :q], damping[first_window], np.bincount(owner, cost), stiffness
        )
        self.series_response = self.series_inverse @ by_series[..., q:]
        gram -= summed_product(by_series[..., q:], self.series_response)
        self.series_gain = (by_series[..., -1] * self.series_response[..., -1]).sum(axis=1)
        """How much more each series' cost falls by moving its own parameters too."""
        self.own_gain = float(self.window_gain.sum() + self.series_gain.sum())
        if here.pooled:
            sums = problem.team.sum(np.append(gram, self.own_gain))
            gram, self.own_gain = sums[:-1].reshape(gram.shape), sums[-1]
        gram += here.shared
        self.matrix, self.gradient = gram[:-1, :-1], gram[:-1, -1]

    def parts(self) -> Iterator[slice]:
        """A few windows at a time, so that no copy of their rows in float64 is large."""
        at_once = max(_ENTRIES_AT_ONCE // math.prod(self._rows.shape[1:]), 1)
        return (slice(start, start + at_once) for start in range(0, len(self._rows), at_once))

    def response(self, part: slice) -> tuple[np.ndarray, np.ndarray]:
        """How these windows' own unknowns follow their series' parameters, and the shared ones."""
        n, q = self._states, self.series_response.shape[1]
        states = -self._state_inverse[part] @ self._rows[part, :n, n:-1]
        to_series = np.hstack([states[..., :q], np.broadcast_to(np.eye(q), (len(states), q, q))])
        to_shared = np.pad(states[..., q:], ((0, 0), (0, q), (0, 0)))
        return to_series, to_shared - to_series @ self.series_response[self._owner[part], :, :-1]

    def completed(self, shared_step: np.ndarray) -> Point:
        """The step of every unknown that goes with `shared_step`."""
        n, q = self._states, self.series_response.shape[1]
        tail = np.append(shared_step, 1)
        series_step = -self.series_response @ tail
        pull = np.einsum("wij,j->wi", self._rows[:, :n, n + q :], tail)
        pull += np.einsum("wij,wj->wi", self._rows[:, :n, n : n + q], series_step[self._owner])
        return Point(shared_step, series_step, -np.einsum("wij,wj->wi", self._state_inverse, pull))


def own_gain(problem: Problem, windows: Windows, point: Point, here: Sweep) -> float:
    """How much the cost should fall by moving only initial states and per-series parameters."""
    own = here.own_rows.shape[1]
    alone = replace(here, shared=0.0, own_rows=here.own_rows[..., [*range(own), -1]])
    return Reduced(problem, windows, point, alone, 0.0).own_gain


def _damped_inverse(
    blocks: np.ndarray, damping: np.ndarray, cost: np.ndarray, stiffness: Any = 0
) -> np.ndarray:
    # The cost as a floor keeps an unknown with little influence from taking a giant step.
    diagonal = np.maximum(np.einsum("wii->wi", blocks), cost[:, None] + 1e-20)
    extra = damping[:, None] * diagonal + stiffness
    return np.linalg.inv(blocks + extra[..., None] * np.eye(blocks.shape[1]))


def summed_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.tensordot(left, right, ([0, 1], [0, 1]))
