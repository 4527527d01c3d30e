"""Integrate some windows once, tile by tile, and add up what the kernels return."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import jax
import numpy as np

from workbench.runtime.devices import map_on_threads, working_dtype
from workbench.ude.equations import size_of
from workbench.ude.fitting import kernels
from workbench.ude.fitting.problem import Point, Problem
from workbench.ude.fitting.windows import Windows

# Beyond this a sum of squares is a blow-up, and about to overflow in float32.
_BLOWN_UP = 1e24
_MOST_SENSITIVITIES_PER_TILE = 2**21


class Derivatives(Enum):
    NONE = auto()
    GRADIENT = auto()
    """Of the cost, with respect to the shared parameters."""
    OWN = auto()
    """JᵀJ for each window's initial state and per-series parameters."""
    ALL = auto()


@dataclass
class Sweep:
    """Derivatives are per unit of the unknowns' scales, and leave out windows that failed."""

    cost: np.ndarray
    """Each window's sum of squared residuals. Infinite if it failed."""
    count: np.ndarray
    """How many values were measured in each window."""
    path: kernels.Path
    """At the rows of the windows, end to end."""
    shared: Any
    """The gradient, or JᵀJ over the columns `[shared | residual]`."""
    own_rows: Any
    """Each window's rows of JᵀJ."""

    @property
    def solved(self) -> np.ndarray:
        return np.isfinite(self.cost)

    @property
    def measured(self) -> int:
        return max(int(self.count[self.solved].sum()), 1)

    @property
    def amplification(self) -> np.ndarray:
        """How much each window's residuals move with its initial state."""
        states = np.arange(self.path.states.shape[1])
        return np.sqrt(self.own_rows[:, states, states].max(axis=1) / self.count.clip(min=1))

    @property
    def window_loss(self) -> np.ndarray:
        return self.cost / self.count.clip(min=1)

    @property
    def loss(self) -> float:
        return float(self.cost[self.solved].sum()) / self.measured if self.solved.any() else np.inf


def sweep(
    problem: Problem,
    windows: Windows,
    point: Point,
    derivatives: Derivatives,
    *,
    halved: bool = False,
    aim: np.ndarray | None = None,
) -> Sweep:
    """`halved` cuts each step of the grid in two. `aim` is a residual to count as zero."""
    return _Sweeper(problem, windows, point, derivatives, halved, aim).run()


def linear_lanes(most: int, states: int, columns: int) -> int:
    return int(np.clip(_MOST_SENSITIVITIES_PER_TILE // (states * columns), 1, most))


class _Sweeper:
    def __init__(
        self,
        problem: Problem,
        windows: Windows,
        point: Point,
        derivatives: Derivatives,
        halved: bool,
        aim: np.ndarray | None,
    ) -> None:
        self.aim = aim
        self.problem, self.windows, self.point = problem, windows, point
        self.derivatives, self.dtype = derivatives, working_dtype()
        self.steps = problem.grid.first_steps(problem.level, halved, problem.implicit)
        unknowns, states = problem.unknowns, point.starts.shape[1]
        with_shared = derivatives != Derivatives.OWN
        self.system = problem.system(point.shared, differentiate_shared=with_shared)
        self.own, self.lanes = unknowns.own_count, min(windows.lanes, problem.most_lanes)

        own_rows = None
        if derivatives in {Derivatives.OWN, Derivatives.ALL}:
            shared_scale = unknowns.shared.scale if with_shared else np.empty(0)
            scale = np.concatenate(
                [unknowns.state_scale, unknowns.per_series.scale, shared_scale, [1]]
            )
            self.lanes = linear_lanes(self.lanes, states, len(scale))
            seed = np.tile(np.eye(states, len(scale), dtype=self.dtype), (self.lanes, 1, 1))
            self.column_scale, self.seed = scale.astype(self.dtype), jax.device_put(seed)
            own_rows = np.zeros((len(windows), self.own, len(scale)), self.dtype)
        widths = states, size_of(problem.trace.observed), problem.target.shape[1]
        path = kernels.Path(*(np.empty((windows.offsets[-1], n), self.dtype) for n in widths))
        self.result = Sweep(
            np.zeros(len(windows)), np.zeros(len(windows), int), path, 0.0, own_rows
        )

    def run(self) -> Sweep:
        windows = self.windows
        # A tile takes as long as its longest window, so like goes with like.
        order = np.argsort(self.steps[windows.end - 1] - self.steps[windows.first], kind="stable")
        tiles = np.split(order, range(self.lanes, len(order), self.lanes))
        compiled, key = self.problem.compiled, (self.derivatives, self.lanes, self.problem.implicit)
        if key not in compiled:  # Threads that start together would each compile the kernel.
            self.result.shared += self._tile(tiles.pop(0))
            compiled.add(key)
        for share in map_on_threads(self._tile, tiles):  # In a fixed order, so that runs repeat.
            self.result.shared += share
        if self.derivatives == Derivatives.GRADIENT:
            self.result.shared = self.result.shared * self.problem.unknowns.shared.scale
        return self.result

    def _tile(self, members: np.ndarray) -> Any:
        """Fill in the results of these windows, and return their share of the sum."""
        if not len(members):
            return 0.0
        with np.errstate(over="ignore", invalid="ignore"):
            cost, share, own_rows = self._integrate(members)
            solved = cost < _BLOWN_UP
            if own_rows is not None:
                solved &= np.abs(own_rows).max(axis=(1, 2)) < _BLOWN_UP
        if solved.all() and not np.isfinite(share).all():
            if len(members) > 1:  # Some window has a derivative that is not finite. Find it.
                return sum(map(self._tile, np.array_split(members, 2)))
            solved[:] = False
        self.result.cost[members] = np.where(solved, cost, np.inf)
        if not solved.all() and self.derivatives != Derivatives.NONE:
            return self._tile(members[solved])  # One NaN has spoilt the tile's whole sum.
        if own_rows is not None:
            self.result.own_rows[members] = own_rows
        return share

    def _integrate(self, members: np.ndarray) -> tuple[np.ndarray, Any, Any]:
        problem, windows, used = self.problem, self.windows, len(members)
        padded = np.resize(members, self.lanes)
        first, series = windows.first[padded], windows.series[padded]
        lanes = kernels.Lanes(
            problem.constants[series].astype(self.dtype),
            self.point.per_series[windows.owner[padded]].astype(self.dtype),
            first == problem.data.offsets[series],
            problem.data.t[first].astype(self.dtype),
            problem.grid.inputs_at(first).astype(self.dtype),
        )
        y = self.point.starts[padded].astype(self.dtype)
        linear = self.result.own_rows is not None
        sensitivity = self.seed if linear else None
        cost, count, tape = np.zeros(self.lanes), np.zeros(self.lanes, int), []
        share: Any = 0.0
        own_rows: Any = 0.0
        for packed in problem.grid.blocks(first, windows.end[padded], self.steps):
            block, chunks = packed.block, packed.chunks
            block.weight[:, used:] = 0
            samples = np.nonzero(packed.at_sample[:, :used])
            rows = windows.offsets[members][samples[1]] + packed.sample[samples]
            if self.aim is not None:
                block.target[samples] += self.aim[rows] * problem.spread
            if linear:
                y, sensitivity, path, gram, own = kernels.linearise(
                    self.system, self.column_scale, y, sensitivity, lanes, block, chunks
                )
                share = share + np.asarray(gram)[self.own :, self.own :].astype(np.float64)
                own_rows = own_rows + np.asarray(own)[:used].astype(np.float64)
            else:
                start = y
                y, path = kernels.simulate(self.system, y, lanes, block, chunks)
                if self.derivatives == Derivatives.GRADIENT:
                    tape.append((start, path.states, lanes, block, chunks))
            path = kernels.Path(*(np.asarray(part)[: len(packed.sample)] for part in path))
            cost += np.einsum("rlm,rlm->l", path.residual, path.residual, dtype=np.float64)
            count += np.count_nonzero(block.weight[: len(packed.sample)], axis=(0, 2))
            for whole, part in zip(self.result.path, path, strict=True):
                whole[rows] = part[samples]
            lanes = lanes._replace(opens_series=np.zeros(self.lanes, bool))
        adjoint = np.zeros(y.shape, self.dtype)
        for entry in reversed(tape):
            adjoint, gradient = kernels.pull_back(self.system, adjoint, *entry)
            share = share + np.asarray(gradient, np.float64)
        self.result.count[members] = count[:used]
        return cost[:used], share, own_rows if linear else None
