"""Integrate some windows once, tile by tile, and add up what the kernels return."""

from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from workbench.runtime.devices import with_current_settings, working_dtype
from workbench.ude.equations import size_of
from workbench.ude.fitting import kernels
from workbench.ude.fitting.problem import Point, Problem
from workbench.ude.fitting.tiles import Stretch, Tiles, columns_of
from workbench.ude.fitting.windows import Windows

# Beyond this a sum of squares is a blow-up, and about to overflow in float32.
_BLOWN_UP = 1e24
_MOST_NUMBERS_REMEMBERED = 2**20


class Derivatives(Enum):
    NONE = auto()
    GRADIENT = auto()
    """Of the cost, with respect to the shared parameters."""
    OWN = auto()
    """JᵀJ for each window's initial state and per-series parameters."""
    ALL = auto()


class Path(NamedTuple):
    states: Any
    observed: Any
    residual: Any


class Totals(NamedTuple):
    cost: float
    measured: float
    solved: float
    windows: float


@dataclass
class Sweep:
    """Derivatives are per unit of the unknowns' scales, and leave out windows that failed."""

    cost: np.ndarray
    """Each window's sum of squared residuals. Infinite if it failed."""
    count: np.ndarray
    """How many values were measured in each window."""
    path: Path
    """At the rows of the windows, end to end."""
    shared: Any
    """The gradient, or JᵀJ over the columns `[shared | residual]`."""
    own_rows: Any
    """Each window's rows of JᵀJ."""
    pooled: Totals | None = None
    """Those of all processes, if there are several. `shared` is then their sum too."""

    @property
    def solved(self) -> np.ndarray:
        return np.isfinite(self.cost)

    @property
    def totals(self) -> Totals:
        solved = self.solved
        sums = self.cost[solved].sum(), self.count[solved].sum(), solved.sum(), len(solved)
        return self.pooled or Totals(*map(float, sums))

    @property
    def measured(self) -> int:
        return max(int(self.totals.measured), 1)

    @property
    def any_solved(self) -> bool:
        return self.totals.solved > 0

    @property
    def all_solved(self) -> bool:
        return self.totals.solved == self.totals.windows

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
        cost, measured, solved, _ = self.totals
        return cost / max(measured, 1) if solved else np.inf


def sweep(
    problem: Problem,
    windows: Windows,
    point: Point,
    derivatives: Derivatives,
    *,
    halved: bool = False,
    aim: np.ndarray | None = None,
    alone: bool = False,
) -> Sweep:
    """`halved` cuts each step of the grid in two. `aim` is a residual to count as zero.

    Unless it is made `alone`, every process must make it, and gets the totals of all.
    """
    key = None
    if derivatives == Derivatives.ALL and not (halved or alone) and aim is None:
        key = _depended_on(problem, windows, point)
    if key is not None and problem.remembered and problem.remembered[0] == key:
        result = problem.remembered[1]
    else:
        result = _Sweeper(problem, windows, point, derivatives, halved, aim).run()
        problem.remembered = problem.remembered if key is None else (key, result)
    if alone or problem.team.size == 1:
        return result
    sums = problem.team.sum(np.append(result.totals, result.shared))
    totals, shared = np.split(sums, [len(Totals._fields)])
    return replace(result, shared=shared.reshape(np.shape(result.shared)), pooled=Totals(*totals))


def compile_meanwhile(problem: Problem, windows: Windows, derivatives: Derivatives) -> None:
    """Start on the slowest kernel to compile, while this thread goes on to the others."""
    if len(windows):
        sweeper = _Sweeper(problem, windows, problem.point(windows), derivatives, False, None)
        call = sweeper.idle_call()
        call.func.lower(*call.args)  # type: ignore[attr-defined]  # Only compiling frees the GIL.
        pool = ThreadPoolExecutor(1, "workbench compiler")
        problem.compiling = pool.submit(with_current_settings(call))
        pool.shutdown(wait=False)


def _depended_on(problem: Problem, windows: Windows, point: Point) -> list[Any] | None:
    unknowns, misfit = problem.unknowns, problem.misfit
    numbers = len(windows) * unknowns.own_count * (unknowns.own_count + len(unknowns.shared))
    if numbers + windows.offsets[-1] * problem.states.shape[1] > _MOST_NUMBERS_REMEMBERED:
        return None
    scales = unknowns.state_scale, unknowns.per_series.scale, unknowns.shared.scale
    arrays = windows.first, windows.end, *point, *scales, misfit.weight, misfit.threshold
    settings = problem.level, problem.implicit, problem.most_lanes, unknowns.adoptions
    return [*settings, *(x is None or x.tobytes() for x in arrays)]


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
        self.problem, self.derivatives, self.aim = problem, derivatives, aim
        unknowns, dtype = problem.unknowns, working_dtype()
        with_shared, self.own = derivatives != Derivatives.OWN, unknowns.own_count
        observed = dict(sorted(problem.trace.observed.items()))
        self.measured = columns_of(problem.measured, observed)

        own_rows, columns = None, None
        shared: Any = np.zeros(len(unknowns.shared) * (derivatives == Derivatives.GRADIENT))
        if derivatives in {Derivatives.OWN, Derivatives.ALL}:
            shared_scale = unknowns.shared.scale if with_shared else np.empty(0)
            scales = unknowns.state_scale, unknowns.per_series.scale, shared_scale, [1]
            self.column_scale = np.concatenate(scales).astype(dtype)
            columns = len(self.column_scale)
            own_rows = np.zeros((len(windows), self.own, columns), dtype)
            shared = np.zeros((columns - self.own,) * 2)
        self.tiles = Tiles(
            problem, windows, point, halved=halved, with_shared=with_shared, columns=columns
        )
        self.seed = columns and self.tiles.seed(columns)
        widths = point.starts.shape[1], size_of(observed), len(self.measured)
        path = Path(*(np.empty((windows.offsets[-1], width), dtype) for width in widths))
        counts = np.zeros(len(windows), int)
        self.result = Sweep(np.zeros(len(windows)), counts, path, shared, own_rows)

    def run(self) -> Sweep:
        for share in self.tiles.map(self._tile, self.derivatives):
            self.result.shared += share
        if self.derivatives == Derivatives.GRADIENT:
            self.result.shared *= self.problem.unknowns.shared.scale
        return self.result

    def idle_call(self) -> partial[Any]:
        """Of `linearise`, with arguments of the right shapes and no chunk to work on."""
        stretch = next(self.tiles.run(np.zeros(1, int), dry=True))
        zeros = stretch.laid_out(np.zeros((1, len(self.measured))))
        y, lanes, block, chunks, course = stretch.arguments
        arguments = y, lanes, block, np.zeros_like(chunks), course, self.seed, self.column_scale
        return partial(self.tiles.kernel(kernels.linearise), *arguments, zeros, zeros)

    def _tile(self, members: np.ndarray) -> Any:
        """Fill in the results of these windows, and return their share of the sum."""
        if not len(members):
            return 0.0
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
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
        used, linear = len(members), self.result.own_rows is not None
        cost, count, tape, sensitivity = np.zeros(used), np.zeros(used), [], self.seed
        share: Any = 0.0
        own_rows: Any = 0.0
        for stretch in self.tiles.run(members):
            residual, weight, known = self._compared(stretch)
            lanes, ones = stretch.at_samples[1], np.ones(residual.shape[1])
            cost += np.bincount(lanes, np.einsum("ij,ij->i", residual, residual), used)
            count += np.bincount(lanes, known @ ones, used)
            if linear:
                if self.problem.compiling:
                    wait([self.problem.compiling])
                sensitivity, gram, own = self.tiles.kernel(kernels.linearise)(
                    *stretch.arguments,
                    sensitivity,
                    self.column_scale,
                    stretch.laid_out(residual),
                    stretch.laid_out(weight),
                )
                share += np.asarray(gram)[:, self.own :, self.own :].sum(axis=0, dtype=float)
                own_rows += np.asarray(own)[:used].astype(float)
            elif self.derivatives == Derivatives.GRADIENT:
                tape.append((stretch.arguments, stretch.laid_out(2 * residual * weight)))
        adjoint = tape and np.zeros(tape[0][0][0].shape, working_dtype())
        for arguments, pull in reversed(tape):
            adjoint, gradient = self.tiles.kernel(kernels.pull_back)(*arguments, adjoint, pull)
            share += np.asarray(gradient).sum(axis=0, dtype=float)
        self.result.count[members] = count
        return cost, share, own_rows if linear else None

    def _compared(self, stretch: Stretch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The residuals, their derivatives, and what was measured. It records the path."""
        target = self.problem.target.take(stretch.data_rows, axis=0)
        predicted = stretch.observed.take(self.measured, axis=1)
        residual, weight = self.problem.misfit.residuals(predicted, target)
        if self.aim is not None:
            residual -= self.aim[stretch.window_rows]
        parts = stretch.states, stretch.observed, residual
        for whole, part in zip(self.result.path, parts, strict=True):
            whole[stretch.window_rows] = part
        return residual, weight, ~np.isnan(target)
