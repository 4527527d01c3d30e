"""The passes over some windows: `simulate` gives the loss, and the others build on its result.

Derivatives are per unit of the unknowns' scales, and leave out the windows that failed.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from workbench.data.dataset import row_ranges
from workbench.runtime.background import stop_if_asked
from workbench.runtime.compilation import upload
from workbench.runtime.devices import current_devices, on_accelerator, working_dtype
from workbench.runtime.fields import with_fields
from workbench.runtime.team import ALONE, Team
from workbench.ude.equations import size_of
from workbench.ude.fitting import kernels
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.tiles import Tile, Tiling, map_tiles
from workbench.ude.fitting.unknowns import Point, Slot, Vector
from workbench.ude.fitting.windows import Indices, Windows

Result = TypeVar("Result")

KEPT_TAPE_BYTES = 2**19
"""For each lane. A larger pass keeps no tapes, and its derivatives simulate again."""
# Beyond this a sum of squares is a blow-up, and about to overflow in float32.
_BLOWN_UP = 1e24
_SHORTEST_THINNED = 64


class Totals(NamedTuple):
    """Over the windows of all processes."""

    cost: float
    measured: float
    solved: float
    windows: float


@dataclass(frozen=True, eq=False)
class Simulation:
    tiling: Tiling
    tapes: list[list[Tile]] | None
    team: Team
    cost: Float[np.ndarray, " window"]
    """Each window's sum of squared residuals. Infinite if it failed."""
    count: Int[np.ndarray, " window"]
    """How many values were measured in each window."""
    ends: Float[np.ndarray, "window state"] | None
    """The states at the next window's first sample, if windows are tied."""
    totals: Totals

    def with_cost(self, cost: Float[np.ndarray, " window"]) -> "Simulation":
        """Every process of the team must make this call."""
        solved = np.isfinite(cost)
        sums = cost[solved].sum(), self.count[solved].sum(), solved.sum(), len(solved)
        return replace(self, cost=cost, totals=Totals(*map(float, self.team.sum(sums))))

    def tiles(self) -> Iterable[list[Tile]]:
        return self.tapes or self.tiling.tiles()

    @property
    def objective(self) -> Objective:
        return self.tiling.objective

    @property
    def windows(self) -> Windows:
        return self.tiling.windows

    @property
    def point(self) -> Point:
        return self.tiling.point

    @cached_property
    def solved(self) -> Bool[np.ndarray, " window"]:
        return np.isfinite(self.cost)

    @cached_property
    def junctions(self) -> Indices:
        """The windows that are tied to the next one."""
        return np.flatnonzero(self.windows.follows[1:] & self.solved[:-1] & self.solved[1:])

    @cached_property
    def gaps(self) -> Float[np.ndarray, "junction state"]:
        assert self.ends is not None
        return self.ends[self.junctions] - self.point.starts[self.junctions + 1]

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
    def window_loss(self) -> Float[np.ndarray, " window"]:
        return self.cost / self.count.clip(min=1)

    @property
    def loss(self) -> float:
        return self.totals.cost / self.measured if self.any_solved else np.inf


class Paths(NamedTuple):
    """At the rows of the windows, end to end."""

    states: Float[np.ndarray, "row state"]
    observed: Float[np.ndarray, "row observed"]
    residual: Float[np.ndarray, "row measured"]


class Linearisation(NamedTuple):
    """JᵀJ, with the columns `[local | shared | residual]`. The Jacobian itself never exists."""

    simulation: Simulation
    """A window whose derivatives are not finite counts as failed in it."""
    parameters: Int[np.ndarray, " shared"]
    """The shared parameters that have a column."""
    gram: Float[np.ndarray, "shared+1 shared+1"]
    local: Float[np.ndarray, "window local local+1"]
    """Each window's own rows, in the columns `[local | residual]`."""
    rows: list[tuple[Any, Float[Any, "window local column"]]]
    """The same with all columns, in parts, each after its windows. A GPU keeps them."""
    ends: Float[np.ndarray, "window state column"] | None = None
    """The sensitivity of each window's end, if windows are tied. The rest leaves the ties out."""

    @property
    def amplification(self) -> Float[np.ndarray, " window"]:
        """How much each window's residuals move with its initial state."""
        states = np.arange(self.simulation.point.starts.shape[1])
        return np.sqrt(
            self.local[:, states, states].max(axis=1) / self.simulation.count.clip(min=1)
        )

    def only_local(self) -> "Linearisation":
        rows, gram = [(slice(None), self.local)], np.zeros((1, 1))
        ends = None if self.ends is None else self.ends[..., : self.local.shape[2]]
        return Linearisation(self.simulation, np.empty(0, int), gram, self.local, rows, ends)

    def host_rows(self) -> Float[np.ndarray, "window local column"]:
        count, local, _ = self.local.shape
        dtype = np.result_type(working_dtype(), *(rows.dtype for _, rows in self.rows))
        whole = np.zeros((count, local, local + len(self.gram)), dtype)
        for members, rows in self.rows:
            whole[members] = np.asarray(rows)[: len(whole[members])]
        return whole


def simulate(
    objective: Objective, windows: Windows, point: Point, *, alone: bool = False
) -> Simulation:
    """Unless it is made `alone`, every process must make this pass and those that build on it."""
    found = _cached("simulation", objective, windows, point, _simulated)
    team = ALONE if alone else objective.problem.team
    tiling, cost = with_fields(found.tiling, objective=objective), found.cost.copy()
    if objective.ties:
        cost[found.junctions + 1] += ((found.gaps * objective.ties) ** 2).sum(axis=1)
    return replace(found, tiling=tiling, team=team).with_cost(cost)


def paths(simulation: Simulation) -> Paths:
    return _paths(simulation.tiling, simulation.tiles())


def paths_from(objective: Objective, windows: Windows, point: Point) -> Paths:
    """Without the loss, for which a long window would have to be simulated twice."""
    tiling = Tiling(objective, windows, point)
    return _paths(tiling, tiling.tiles())


def _paths(tiling: Tiling, tiles: Iterable[list[Tile]]) -> Paths:
    problem, offsets = tiling.objective.problem, tiling.windows.offsets
    widths = map(size_of, (problem.model.states, problem.observed, problem.measured))
    whole = Paths(*(np.empty((offsets[-1], width), working_dtype()) for width in widths))

    def fill(tile: Tile) -> None:
        def joined(tape: kernels.Tape) -> np.ndarray:
            observed = tape.states if tape.observed is None else tape.observed
            return np.concatenate(jax.device_get((tape.states, observed, tape.residual)), axis=-1)

        found = tiling.at_samples(tile.members, (joined(each.tape) for each in tile.blocks))
        rows = row_ranges(offsets[tile.members], offsets[tile.members + 1])
        edges = np.cumsum([part.shape[1] for part in whole[:2]])
        for part, values in zip(whole, np.hsplit(found, edges), strict=True):
            part[rows] = values

    list(map_tiles(fill, tiles))
    return whole


def gradient(simulation: Simulation) -> tuple[Simulation, Vector]:
    """Of the loss, in the shared parameters. A window may fail here that did not before."""
    tiling, shared = simulation.tiling, simulation.objective.unknowns.shared
    kernel = tiling.kernel(kernels.pull_back, (tiling.dynamics, shared.slots))
    shapes = (tiling.lanes, tiling.layout.states), (len(current_devices()), len(shared))
    zeros = upload([np.zeros(shape, working_dtype()) for shape in shapes], 0)

    def pulled_back(tile: Tile) -> tuple[Any, ...]:
        carry = zeros
        for block, tape, _ in reversed(list(tile.blocks)):
            stop_if_asked()
            carry = kernel(tiling.numbers, block, tape, *carry)
        return np.asarray(carry[1]).sum(axis=0, dtype=float), None, None

    total, cost = np.zeros(len(shared)), np.full(len(simulation.cost), np.inf)
    for members, part, _, _ in _without_failures(simulation, pulled_back):
        total += part
        cost[members] = simulation.cost[members]
    simulation = simulation.with_cost(cost)
    unit = shared.unit(simulation.point.shared)
    return simulation, simulation.team.sum(total) * unit / simulation.measured


def linearise(simulation: Simulation, slots: tuple[Slot, ...], thin: bool = False) -> Linearisation:
    """With columns for the local unknowns, and for the shared parameters in `slots`.

    With `thin`, JᵀJ may be estimated from one sample of each step. That halves the work.
    """
    objective, windows = simulation.objective, simulation.windows
    passes_over_samples = objective.resolution.outputs > 2 and not objective.problem.model.observe
    thin = thin and passes_over_samples and windows.length >= _SHORTEST_THINNED
    arguments = objective, windows, simulation.point
    found = _cached(
        "linearisation", *arguments, lambda *_: _linearised(simulation, slots, thin), slots, thin
    )
    pooled = simulation.with_cost(np.where(found.simulation.solved, simulation.cost, np.inf))
    return found._replace(simulation=pooled, gram=simulation.team.sum(found.gram))


def compile_meanwhile(
    objective: Objective, windows: Windows, point: Point, slots: tuple[Slot, ...]
) -> None:
    """Compile the kernels of a linearisation in other threads, while this one goes on."""
    if len(windows):
        tiling = Tiling(objective, windows, point)
        kernel, scale, zero = _linearising(tiling, slots, thin=False)
        if not kernel.ready:
            kernel.compile_meanwhile(tiling.numbers, *tiling.compile_meanwhile(), scale, zero)


def in_parts(rows: Float[np.ndarray, "window local column"]) -> Iterator[slice]:
    """A few windows at a time, so that no copy of their rows in float64 is large."""
    at_once = max(2**20 // (rows.shape[1] * rows.shape[2]), 1)
    return (slice(first, first + at_once) for first in range(0, len(rows), at_once))


def _simulated(objective: Objective, windows: Windows, point: Point) -> Simulation:
    tiling, sums = Tiling(objective, windows, point), np.zeros((len(windows), 2))
    keeps, ends = tiling.tape_bytes <= KEPT_TAPE_BYTES, np.zeros_like(point.starts)

    def add_up(tile: Tile) -> Tile:
        tile = tile._replace(blocks=list(tile.blocks)) if keeps else tile
        found, states = zip(*(block.sums for block in tile.blocks), strict=True)
        sums[tile.members] = np.sum(jax.device_get(found), axis=0, dtype=float)[: len(tile.members)]
        if objective.ties:
            ends[tile.members] = np.asarray(states[-1])[: len(tile.members)]
        return tile

    tiles = list(map_tiles(add_up, tiling.tiles()))
    if objective.has_priors:
        sums[:, 0] += objective.series_prior(windows, point).cost.sum(axis=1)
    sound = (sums[:, 0] < _BLOWN_UP) & np.isfinite(ends).all(axis=1)
    cost, count = np.where(sound, sums[:, 0], np.inf), sums[:, 1].astype(int)
    tapes, nothing = [tiles] if keeps else None, Totals(0, 0, 0, 0)
    return Simulation(tiling, tapes, ALONE, cost, count, ends if objective.ties else None, nothing)


def _linearising(
    tiling: Tiling, slots: tuple[Slot, ...], thin: bool
) -> tuple[Any, Any, kernels.Sums]:
    """The kernel, the scales of its columns, and its sums at the start of a window."""
    unknowns, dtype = tiling.objective.unknowns, working_dtype()
    unit = unknowns.shared.unit(tiling.point.shared)
    shared = (unit[slot.place] for slot in slots)
    scale = np.concatenate([unknowns.state_scale, unknowns.per_series.scale, *shared, [1]])
    columns, cache = len(scale), tiling.objective.problem.cache
    if (key := ("zero sums", tiling.lanes, columns)) not in cache:
        zero = (
            np.tile(np.eye(tiling.layout.states, columns, dtype=dtype), (tiling.lanes, 1, 1)),
            np.zeros((len(current_devices()), columns, columns), dtype),
            np.zeros((tiling.lanes, unknowns.local_count, columns), dtype),
        )
        cache[key] = kernels.Sums(*upload(zero, 0))
    kernel = tiling.kernel(
        kernels.linearise, ((tiling.dynamics, slots), thin, tiling.chunk(columns))
    )
    return kernel, upload(scale.astype(dtype)), cache[key]


def _linearised(simulation: Simulation, slots: tuple[Slot, ...], thin: bool) -> Linearisation:
    tiling, count = simulation.tiling, len(simulation.cost)
    kernel, scale, zero = _linearising(tiling, slots, thin)
    size, columns = zero.local_rows.shape[1:]
    is_tied = simulation.ends is not None
    stays = bool(slots) and on_accelerator() and not is_tied

    def summed(tile: Tile) -> tuple[Any, ...]:
        sums = zero
        for block, tape, _ in tile.blocks:
            stop_if_asked()
            sums, local = kernel(tiling.numbers, block, tape, scale, sums)
        gram, local = jax.device_get((sums.gram, local))
        gram = gram[:, size:, size:].sum(axis=0, dtype=float)
        return gram, local[: len(tile.members)], sums

    gram, local = np.zeros((columns - size,) * 2), np.zeros((count, size, size + 1))
    whole = np.zeros((0 if stays else count, size, columns), working_dtype())
    cost, parts = np.full(count, np.inf), []
    ends = np.zeros((count, tiling.layout.states, columns), whole.dtype) if is_tied else None
    for members, part, local_part, (sensitivity, _, rows) in _without_failures(simulation, summed):
        gram += part
        if ends is not None:
            ends[members] = np.nan_to_num(
                np.asarray(sensitivity)[: len(members)] * np.asarray(scale)
            )
        cost[members], local[members] = simulation.cost[members], local_part
        if stays:
            parts.append((members, rows))
        else:
            whole[members] = np.asarray(rows)[: len(members)]
    parts += [(some, whole[some]) for some in in_parts(whole)]
    parameters = np.concatenate([np.empty(0, int), *(np.arange(x.size) + x.start for x in slots)])
    return Linearisation(replace(simulation, cost=cost), parameters, gram, local, parts, ends)


def _without_failures(
    simulation: Simulation, differentiate: Callable[[Tile], tuple[Any, ...]]
) -> Iterator[tuple[Any, ...]]:
    """Each tile's windows, then its sum, its local rows and more, from `differentiate`.

    One NaN spoils the sum of a whole tile, so such a tile is done again without the culprits.
    """
    objective, windows, point = simulation.objective, simulation.windows, simulation.point

    def again(members: Indices) -> list[tuple[Any, ...]]:
        members = np.sort(members)
        tiling = Tiling(objective, *windows.select(members, point))
        return [x for group in tiling.tiles() for tile in group for x in sound(members, tile)]

    def sound(numbering: Indices | None, tile: Tile) -> list[tuple[Any, ...]]:
        members = tile.members if numbering is None else numbering[tile.members]
        if not (solved := simulation.solved[members]).all():
            return again(members[solved])
        with np.errstate(over="ignore", invalid="ignore"):
            total, local, *more = differentiate(tile)
        if local is not None and not (solved := np.abs(local).max(axis=(1, 2)) < _BLOWN_UP).all():
            return again(members[solved])
        if np.isfinite(total).all():
            return [(members, total, local, *more)]
        halves = np.array_split(members, 2) if len(members) > 1 else []
        return [x for half in halves for x in again(half)]

    for results in map_tiles(partial(sound, None), simulation.tiles()):
        yield from results


def _cached(
    name: str,
    objective: Objective,
    windows: Windows,
    point: Point,
    compute: Callable[[Objective, Windows, Point], Result],
    *more: Any,
) -> Result:
    """A step's trial is the next step's start, so the latest pass of each kind is kept."""
    cache = objective.problem.cache
    key = (
        objective.problem.device_data,
        *objective._replace(ties=objective.ties and ())[1:],  # Their weights act only on the host.
        *more,
        windows.few,
        *(x.tobytes() for x in (windows.first, windows.end, *point)),
    )
    if cache.get(name, [None])[0] != key:
        cache.pop(name, None)  # First, so that two large ones are never held together.
        cache[name] = key, compute(objective, windows, point)
    return cache[name][1]
