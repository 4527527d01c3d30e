"""Eliminate the local unknowns from the normal equations, in float64.

Windows touch each other only through the parameters and their ties. So a Schur complement
eliminates the initial states, and a second one each series' own parameters. One small system is
left.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from workbench.runtime.background import stop_if_asked
from workbench.runtime.compilation import quick_jit
from workbench.runtime.devices import working_epsilon
from workbench.ude.fitting.continuity import with_ties
from workbench.ude.fitting.passes import Linearisation
from workbench.ude.fitting.unknowns import Point, Vector

Rows = Float[Any, "window local column"]


def least_damping() -> float:
    """Below this, rounding in JᵀJ can outweigh the damping and make the matrix indefinite."""
    return max(4 * working_epsilon(), 1e-12)


class Reduced:
    """Half the cost's `matrix` and `gradient` in the shared parameters, the rest being optimal."""

    def __init__(self, here: Linearisation, damping: Any, bounded: bool = True) -> None:
        """`damping` is one number, or one for each window. `bounded` keeps steps within bounds."""
        simulation, local, total = here.simulation, here.local, here.gram
        owner, point = simulation.windows.owner, simulation.point
        n, (series, q) = point.starts.shape[1], point.per_series.shape
        damping = np.broadcast_to(np.maximum(damping, least_damping()), len(local))
        cost = np.where(simulation.solved, simulation.cost, 0)
        blocks = _damped(local[:, :n, :n], damping, cost)
        self.solve: Callable[[Rows], Rows]
        """Divides by the initial states' own part of JᵀJ."""
        if here.ends is None or not len(simulation.junctions):
            inverse, gram = np.linalg.inv(blocks), np.zeros_like(total)
            self.solve, parts = inverse.__matmul__, _for_each_part(here, _eliminated, inverse)
        else:
            here, self.solve = with_ties(here, blocks)
            gram, parts = here.gram, iter([(slice(None), _without(here.rows[0][1], n, self.solve))])
        self.linear, pull = here, here.local[:, :n, -1:]
        self.window_gain = (pull * self.solve(pull)).sum(axis=(1, 2))
        """How much each window's cost falls by moving its initial state alone."""

        by_series = np.zeros((series, q, q + len(total)))
        for members, (part, by_window) in parts:
            gram = gram - part
            if q:
                np.add.at(by_series, owner[members], by_window[: len(owner[members])])
        if q:
            prior, own = simulation.objective.series_prior(simulation.windows, point), np.arange(q)
            np.add.at(by_series[..., -1], owner, prior.gradient * simulation.solved[:, None])
            np.add.at(by_series, (owner[:, None], own, own), prior.curvature)
        self.series_rows = by_series
        """Each series' own rows, with its initial states eliminated."""

        first_window = np.searchsorted(owner, np.arange(series))
        per_series = simulation.objective.unknowns.per_series
        series_blocks = _damped(
            by_series[..., :q],
            damping[first_window],
            np.bincount(owner, cost),
            per_series.stiffness(point.per_series, by_series[..., -1]) if bounded else 0,
        )
        self.series_inverse = np.linalg.inv(series_blocks)
        self.series_response = self.series_inverse @ by_series[..., q:]
        if q:
            gram -= summed_product(by_series[..., q:], self.series_response)
        self.series_gain = (by_series[..., -1] * self.series_response[..., -1]).sum(axis=1)
        """How much more each series' cost falls by moving its own parameters too."""
        self.local_gain = float(
            simulation.team.sum(self.window_gain.sum() + self.series_gain.sum())
        )
        gram = total + simulation.team.sum(gram)
        self.matrix, self.gradient = gram[:-1, :-1], gram[:-1, -1]

    def completed(self, shared_step: Vector) -> Point:
        """The step of every unknown that goes with a step of the parameters that have a column."""
        here, n = self.linear, self.linear.simulation.point.starts.shape[1]
        simulation, tail = here.simulation, np.append(shared_step, 1)
        series_step = -self.series_response @ tail
        pull = np.zeros_like(simulation.point.starts)
        for members, part in _for_each_part(here, _times, None, tail):
            pull[members] = part[: len(pull[members]), :n]
        shared = np.zeros_like(simulation.point.shared)
        shared[here.parameters] = shared_step
        return Point(shared, series_step, self.state_step(series_step, pull))

    def state_step(self, series_step: Vector, pull: Vector | None = None) -> Vector:
        """Of the initial states. `pull` is their gradient after a step of the shared parameters."""
        here, n = self.linear, self.linear.simulation.point.starts.shape[1]
        by_window = series_step[here.simulation.windows.owner]
        pull = here.local[:, :n, -1] if pull is None else pull
        pull = np.einsum("wij,wj->wi", here.local[:, :n, n:-1], by_window) + pull
        return -self.solve(pull[..., None])[..., 0]


def local_gain(here: Linearisation) -> float:
    """How much the cost should fall by moving only initial states and per-series parameters."""
    return Reduced(here.only_local(), 0.0).local_gain


def summed_product(left: Any, right: Any) -> Any:
    rows = left.shape[0] * left.shape[1]
    return left.reshape(rows, left.shape[2]).T @ right.reshape(rows, right.shape[2])


def _eliminated(rows: Rows, inverse: Float[Any, "window state state"]) -> tuple[Any, Any]:
    return _without(rows.astype(inverse.dtype), inverse.shape[1], inverse.__matmul__)


def _without(rows: Rows, n: int, solve: Callable[[Rows], Rows]) -> tuple[Any, Any]:
    """What the `n` initial states take from the shared block, and the series' remaining rows."""
    q, coupling = rows.shape[1] - n, rows[:, :n, n:]
    response = solve(coupling)
    by_series = rows[:, n:, n:] - coupling[..., :q].mT @ response
    return summed_product(coupling[..., q:], response[..., q:]), by_series


def _times(rows: Rows, tail: Vector) -> Float[Any, "window local"]:
    return rows[..., -len(tail) :].astype(tail.dtype) @ tail


_ON_DEVICE = {function: quick_jit(function) for function in (_eliminated, _times)}


def _for_each_part(
    here: Linearisation, function: Callable[..., Any], by_window: Any, *common: Any
) -> Iterator[tuple[Any, Any]]:
    """Apply `function` where the rows are. On a CPU, NumPy does it with no compilation."""
    for members, rows in here.rows:
        stop_if_asked()
        own = [] if by_window is None else [by_window[members]]
        if isinstance(rows, np.ndarray):
            yield members, function(rows, *own, *common)
            continue
        with jax.enable_x64(True):
            padded = (np.resize(x, (len(rows), *x.shape[1:])) for x in own)  # Spare rows are zero.
            result = jax.device_get(_ON_DEVICE[function](rows, *padded, *common))
        yield members, result


def _damped(
    blocks: np.ndarray, damping: np.ndarray, cost: np.ndarray, stiffness: Any = 0
) -> np.ndarray:
    # The cost as a floor keeps an unknown with little influence from taking a giant step.
    diagonal = np.maximum(np.einsum("wii->wi", blocks), cost[:, None] + 1e-20)
    extra = damping[:, None] * diagonal + stiffness
    return blocks + extra[..., None] * np.eye(blocks.shape[1])
