"""Deal windows into tiles, and simulate a tile block by block on this process's devices."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from workbench.runtime.devices import current_devices, map_on_threads, on_accelerator, working_dtype
from workbench.ude.equations import slices
from workbench.ude.fitting import kernels
from workbench.ude.fitting.problem import Point, Problem
from workbench.ude.fitting.system import Lanes
from workbench.ude.fitting.windows import BLOCK_ROWS, CHUNK_ROWS, FEW_LANES, LANES, Windows
from workbench.ude.model import Shape

Result = TypeVar("Result")

_MOST_NUMBERS_AT_ONCE, _ACCELERATOR_FACTOR = 2**23, 16


class Stretch(NamedTuple):
    """One block, simulated."""

    arguments: tuple[Any, ...]
    """What every kernel with derivatives takes first."""
    at_samples: tuple[np.ndarray, ...]
    """The rows and lanes of the block that start at a sample. The rest has an entry for each."""
    data_rows: np.ndarray
    window_rows: np.ndarray
    states: np.ndarray
    observed: np.ndarray

    def laid_out(self, values: np.ndarray) -> np.ndarray:
        """`values` in their places in the block, with zero between them."""
        block = np.zeros((*self.arguments[2].step.shape, values.shape[1]), working_dtype())
        block[self.at_samples] = values
        return block


def numbers_per_lane(problem: Problem, columns: int) -> int:
    """What differentiating a chunk holds. Each state has its own pass through the equations."""
    states = problem.states.shape[1]
    implicit = 30 * states * problem.implicit
    return CHUNK_ROWS * states * (3 * columns + problem.trace.intermediates + 8 * states + implicit)


def linear_lanes(problem: Problem, most: int, columns: int) -> int:
    room = _MOST_NUMBERS_AT_ONCE * (_ACCELERATOR_FACTOR if on_accelerator() else 1)
    return int(np.clip(room // numbers_per_lane(problem, columns), 1, most))


def columns_of(names: Any, shapes: dict[str, Shape]) -> np.ndarray:
    """Where the named arrays lie, when all of `shapes` are flattened into one vector."""
    places = slices(shapes)
    return np.concatenate([np.arange(places[name].start, places[name].stop) for name in names])


class Tiles:
    def __init__(
        self,
        problem: Problem,
        windows: Windows,
        point: Point,
        *,
        halved: bool = False,
        with_shared: bool = True,
        columns: int | None = None,
    ) -> None:
        """`columns` counts the derivatives that will be carried, if any."""
        self._problem, self._windows, self._point = problem, windows, point
        self._steps = problem.grid.first_steps(problem.level, halved, problem.implicit)
        self._plain = problem.flat_system(point.shared)
        self._differentiated = problem.flat_system(point.shared, differentiate_shared=with_shared)
        few = windows.lanes == FEW_LANES
        self._devices = current_devices()[: 1 if few else None]
        lanes = min(FEW_LANES, problem.most_lanes) if few else problem.most_lanes
        lanes = linear_lanes(problem, lanes, columns) if columns else lanes
        self.lanes = lanes * len(self._devices)
        # Few windows are long ones, and each call costs the host the same.
        self.rows = BLOCK_ROWS * (min(LANES, problem.most_lanes) // lanes if few else 1)
        self._sorted_states = columns_of(sorted(problem.state_shapes), problem.state_shapes)

    def kernel(self, kernel: Callable[..., Any]) -> Any:
        return kernel(self._differentiated, self._devices)

    def seed(self, columns: int) -> np.ndarray:
        """The sensitivity at the start of each window."""
        eye = np.eye(self._point.starts.shape[1], columns, dtype=working_dtype())
        return np.tile(eye, (self.lanes, 1, 1))

    def map(self, work: Callable[[np.ndarray], Result], label: object) -> Iterator[Result]:
        """Call `work` with the windows of each tile. Results come in a fixed order."""
        windows, compiled = self._windows, self._problem.compiled
        # A tile takes as long as its longest window, so like goes with like.
        order = np.argsort(self._steps[windows.end - 1] - self._steps[windows.first], kind="stable")
        tiles = [order[first : first + self.lanes] for first in range(0, len(order), self.lanes)]
        if tiles and (key := (label, self.lanes, self._problem.implicit)) not in compiled:
            yield work(tiles.pop(0))  # Threads that start together would each compile the kernel.
            compiled.add(key)
        yield from map_on_threads(work, tiles)

    def run(self, members: np.ndarray, dry: bool = False) -> Iterator[Stretch]:
        """A `dry` run gives arrays of the right shapes, and simulates nothing."""
        problem, windows, dtype = self._problem, self._windows, working_dtype()
        padded = np.resize(members, self.lanes)
        first, series = windows.first[padded], windows.series[padded]
        lanes = Lanes(
            problem.constants[series].astype(dtype),
            self._point.per_series[windows.owner[padded]].astype(dtype),
            first == problem.data.offsets[series],
            problem.data.t[first].astype(dtype),
            problem.grid.inputs_at(first).astype(dtype),
        )
        y, first = self._point.starts[padded].astype(dtype), windows.first[members]
        simulate = self._dry if dry else kernels.simulate(self._plain, self._devices)
        shape, shift = (self.rows, self.lanes), windows.offsets[members] - first
        for block, chunks, at_samples, rows in problem.grid.blocks(
            first, windows.end[members], self._steps, shape
        ):
            arguments = y, lanes, block, chunks
            y, course, observed = simulate(*arguments)
            flat = at_samples[0] * self.lanes + at_samples[1]
            states = _taken(course.states, flat)
            yield Stretch(
                (*arguments, course),
                at_samples,
                rows,
                rows + shift[at_samples[1]],
                states,
                states[:, self._sorted_states] if observed is None else _taken(observed, flat),
            )
            lanes = lanes._replace(opens_series=np.zeros(self.lanes, bool))

    def _dry(self, y: np.ndarray, *_: Any) -> tuple[Any, ...]:
        stages = len(self._plain.tree().stepper.nodes)
        zeros = np.zeros((self.rows, self.lanes, stages, y.shape[1]), y.dtype)
        return y, kernels.Course(zeros[:, :, 0], zeros), None


def _taken(block: Any, places: np.ndarray) -> np.ndarray:
    return np.asarray(block).reshape(-1, block.shape[-1]).take(places, axis=0)
