"""Deal windows into tiles of one width, and simulate each tile block by block on the device.

Whatever the number of windows, a pass uploads the parameters and one small table.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Float

from workbench.runtime.background import Pass, stop_if_asked
from workbench.runtime.compilation import Flat, upload, upload_rows
from workbench.runtime.devices import current_devices, map_on_threads, on_accelerator, working_dtype
from workbench.ude.equations import size_of
from workbench.ude.fitting import blocks, kernels
from workbench.ude.fitting.blocks import BLOCK_AXES, Block, Layout
from workbench.ude.fitting.device_data import DeviceData
from workbench.ude.fitting.kernels import Numbers, Tape
from workbench.ude.fitting.objective import Dynamics, Objective
from workbench.ude.fitting.problem import columns_of
from workbench.ude.fitting.unknowns import Point, Vector
from workbench.ude.fitting.windows import FEW_LANES, Indices, Windows
from workbench.ude.model import is_real_array

Result = TypeVar("Result")

BLOCK_KNOTS = 128
_LONGEST_CHUNK, _CHUNK_NUMBERS = 8, 2**12
STREAMED_TILES = 16
"""Data that the device cannot hold are uploaded for this many tiles at a time."""


class Simulated(NamedTuple):
    block: Block
    tape: Tape
    sums: tuple[Float[Array, "lane 2"], blocks.States]
    """Each lane's cost and count of measured values, and its states after the block."""


class Tile(NamedTuple):
    members: Indices
    """Its windows. Any further lanes repeat them, and measure nothing."""
    blocks: Iterable[Simulated]
    share: float
    """Of the whole pass, for each block."""


class Tiling:
    """One pass over `windows` at `point`."""

    def __init__(self, objective: Objective, windows: Windows, point: Point) -> None:
        self.objective, self.windows, self.point = objective, windows, point
        problem, resolution = objective.problem, objective.resolution
        narrow = windows.few and not on_accelerator()
        lanes = min(FEW_LANES, objective.lanes) if narrow else objective.lanes
        self.lanes = lanes * len(current_devices())
        # Few windows are long ones, and each call costs the host the same.
        steps = BLOCK_KNOTS // resolution.outputs * (objective.lanes // lanes)
        states, per_series = point.starts.shape[1], point.per_series.shape[1]
        self.layout = Layout(steps, resolution.outputs, states, per_series, objective.tableau)
        self.dynamics, self.numbers, self._weighing = on_device(objective, point.shared)
        self._table = problem.device_data
        if problem.trains_lags and len(windows):
            self._table = problem.lagged_by(objective.unknowns.lags_at(point), windows)
        # A tied window runs on to the first sample of the next, and does not measure it.
        reaches = bool(objective.ties) & (windows.end < problem.data.offsets[windows.series + 1])
        self._integrated = replace(windows, end=windows.end + reaches)
        first, last = self._table.span(self._integrated)
        knots = last - first
        self._blocks = (knots * resolution.parts // resolution.stride + steps) // steps
        # A tile takes as long as its longest window, so like goes with like.
        self._order = np.argsort(knots, kind="stable")

    @property
    def tape_bytes(self) -> int:
        """For each lane, if every tile's tape is kept."""
        return int(self._blocks[self._order[:: -self.lanes]].sum()) * block_bytes(
            self.objective, self.layout.steps
        )

    def chunk(self, columns: int) -> int:
        """How many steps to differentiate at once, so that they still fit a processor's cache."""
        layout, objective = self.layout, self.objective
        each = layout.outputs * layout.states * (columns + objective.problem.trace.intermediates)
        room = _CHUNK_NUMBERS * objective.lanes * len(current_devices()) // (self.lanes * each)
        return math.gcd(layout.steps, _LONGEST_CHUNK, 1 << max(room.bit_length() - 1, 0))

    def kernel(self, kernel: Callable[..., Any], static: Any, *shapes: Any) -> Any:
        columns = jax.tree.structure(self._table.host)
        return kernel(
            static, (self.lanes, self.layout, columns, *shapes), self.layout.tableau.implicit
        )

    def tiles(self) -> Iterator[list[Tile]]:
        """In groups whose data are on the device together. Blocks are simulated when read."""
        data, order = self._table, self._order
        size = self.lanes * STREAMED_TILES if data.device is None else max(len(order), 1)
        longest = self._blocks[order[self.lanes - 1 : -1 : self.lanes]], self._blocks[order[-1:]]
        share = 1 / max(np.concatenate(longest).sum(), 1)
        for group in (order[first : first + size] for first in range(0, len(order), size)):
            present = data if data.device else data.excerpt(self._integrated[np.sort(group)])
            members = [group[i : i + self.lanes] for i in range(0, len(group), self.lanes)]
            rows = upload_rows(self._cursors(present, group, members[-1]))
            read = partial(self._simulated, present.device, *self._kernels(present.device))
            yield [Tile(x, read(x, row), share) for x, row in zip(members, rows, strict=True)]

    def compile_meanwhile(self) -> tuple[Block, Tape]:
        """Start to compile the simulation. Gives an unused block and tape, to compile others on."""
        data, first = self._table, self._order[:1]
        knots = data.device or data.excerpt(self._integrated[first]).device
        gather, simulate = self._kernels(knots)
        (row,) = upload_rows(self._cursors(data, first, first))
        block, y = _zeros(gather.compile_meanwhile(knots, row)[:2], (BLOCK_AXES, 0))
        tape = simulate.compile_meanwhile(self.numbers, self._weighing, block, y)[1]
        return block, _zeros(tape, kernels.TAPE_AXES)

    def at_samples(self, members: Indices, arrays: Iterable[Any]) -> Float[np.ndarray, "row width"]:
        """From an array `(step, lane, output, width)` for each block, these windows' rows."""
        resolution, windows = self.objective.resolution, self.windows[members]
        parts = []
        for index, block in enumerate(arrays):
            first = -index * self.layout.steps % resolution.parts
            part = np.asarray(block)[first :: resolution.parts, : len(members), : resolution.stride]
            parts.append(part.swapaxes(1, 2).reshape(-1, len(members), block.shape[-1]).copy())
        table, lengths = self._table, windows.lengths
        knots = table.position(windows.rows) - table.span(windows)[0].repeat(lengths)
        return np.concatenate(parts)[knots, np.arange(len(members)).repeat(lengths)]

    def _cursors(self, data: DeviceData, group: Indices, last: Indices) -> np.ndarray:
        """A `blocks.Cursor` for each tile. One array holds all, so that it takes one upload."""
        problem, resolution, windows = (
            self.objective.problem,
            self.objective.resolution,
            self.windows,
        )
        lanes = np.append(group, np.resize(last, -len(group) % self.lanes))
        series, first = windows.series[lanes], windows.first[lanes]
        cursor = np.zeros((len(lanes), blocks.COUNTERS), f"i{working_dtype().itemsize}")
        cursor[:, 0], cursor[:, 1] = data.span(self._integrated[lanes])
        cursor[:, 3] = first == problem.data.offsets[series]
        cursor[:, 4] = self._integrated.end[lanes] - windows.end[lanes]
        cursor[:, 5:] = resolution.stride, resolution.parts
        cursor[len(group) :, 0] = cursor[len(group) :, 1] + 1  # Spare lanes start past their end.
        parts = self.point.starts[lanes], self.point.per_series[windows.owner[lanes]]
        with np.errstate(over="ignore"):
            numbers = np.hstack([*parts, problem.constants[series]]).astype(working_dtype(), "C")
        return np.hstack([cursor, numbers.view(cursor.dtype)]).reshape(
            -1, self.lanes, blocks.COUNTERS + numbers.shape[1]
        )

    def _kernels(self, knots: Any) -> tuple[Any, Any]:
        uses = tuple(part is None for part in self._weighing)
        shapes = knots.target.shape, knots.inputs.shape, self.objective.problem.constants.shape[1]
        return (
            self.kernel(blocks.gather, self.layout, shapes),
            self.kernel(kernels.simulate, self.dynamics, uses),
        )

    def _simulated(
        self,
        knots: Any,
        gather: Any,
        simulate: Any,
        members: Indices,
        cursor: Array,
    ) -> Iterator[Simulated]:
        y = None
        for _ in range(self._blocks[members].max()):
            stop_if_asked()
            block, start, cursor = gather(knots, cursor)
            y, tape, sums = simulate(self.numbers, self._weighing, block, start if y is None else y)
            yield Simulated(block, tape, (sums, y))


def map_tiles(work: Callable[[Tile], Result], groups: Iterable[list[Tile]]) -> Iterator[Result]:
    """In a fixed order. XLA runs a small loop on one core, so on a CPU threads share the tiles."""
    this_pass = Pass()

    def counted(tile: Tile) -> Iterator[Simulated]:
        for block in tile.blocks:
            yield block
            this_pass.advance(tile.share)

    for tiles in groups:
        tiles = [tile._replace(blocks=counted(tile)) for tile in tiles]
        yield from (map if on_accelerator() else map_on_threads)(work, tiles)


def block_bytes(objective: Objective, steps: int) -> int:
    """What one lane of a block and its tape hold."""
    problem, outputs = objective.problem, objective.resolution.outputs
    states, stages = len(objective.unknowns.state_scale), len(objective.tableau.b)
    observed = size_of(problem.observed) if problem.model.observe else 0
    at_samples = stages + 1 + 3 * size_of(problem.measured) + states + observed
    table = problem.device_data.host
    each = sum(x[0].size for x in jax.tree.leaves(table._replace(target=None)))
    each += stages * states + outputs * at_samples
    return steps * each * working_dtype().itemsize


def on_device(objective: Objective, shared: Vector) -> tuple[Dynamics, Numbers, Any]:
    """The structure, the numbers and the misfit's arrays. They are uploaded only if new."""
    problem, unknowns, misfit = objective.problem, objective.unknowns, objective.misfit
    known = problem.cache.get("constants")
    if known is None or known[0] is not unknowns.model or known[1] is not misfit:
        dtype, model = working_dtype(), problem.model
        trained = {slot.leaf for slot in unknowns.shared.slots + unknowns.per_series.slots}
        structure = Flat.of(problem.trace.equations).key
        fixed = [
            None if index in trained else np.asarray(x, dtype) if is_real_array(x) else x
            for index, x in enumerate(Flat.of(unknowns.model).arrays)
        ]
        dynamics = Dynamics(
            structure,
            unknowns.shared.slots,
            unknowns.per_series.slots,
            tuple(problem.measured),
            tuple(columns_of(problem.measured, problem.observed).tolist()),
            model.observe is not None,
            bool(model.initial),
            bool(problem.data.events) or problem.trains_lags,
            objective.tableau,
        )
        known = problem.cache["constants"] = (
            unknowns.model,
            misfit,
            dynamics,
            *upload((fixed, misfit.arrays(dtype))),
        )
    values = problem.cache.get("shared")
    if values is None or values[0] is not shared:
        values = problem.cache["shared"] = shared, upload(shared.astype(working_dtype()))
    dynamics = known[2]._replace(tableau=objective.tableau)
    if objective.guided and (names := list(problem.measured_states)):
        guides = np.full(len(unknowns.state_scale), -1)
        guides[columns_of(names, problem.model.states)] = columns_of(names, problem.measured)
        dynamics = dynamics._replace(guides=tuple(guides.tolist()))
    return dynamics, Numbers(known[3], values[1]), known[4]


def _zeros(shapes: Any, axes: Any) -> Any:
    zeros = cache(lambda shape, dtype, axis: upload(np.zeros(shape, dtype), axis))
    return jax.tree.map(
        lambda axis, part: jax.tree.map(lambda x: zeros(x.shape, x.dtype, axis), part), axes, shapes
    )
