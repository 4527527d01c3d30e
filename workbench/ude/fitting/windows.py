"""Stretches of series that are integrated independently, and packing them into fixed shapes.

Compiled code sees only `Block`s: a fixed number of steps of a few windows side by side. So one
compilation serves any number of series, any length, any sample times and any step size.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from workbench.data.dataset import Dataset, offsets_of, row_ranges
from workbench.data.interpolation import evaluate
from workbench.runtime.devices import on_accelerator, working_dtype
from workbench.runtime.team import Team

BLOCK_ROWS, LANES, FEW_LANES = 128, 32, 4
_ACCELERATOR_LANES = 1024
CHUNK_ROWS = 8
"""Compiled loops advance by this many rows at a time."""
_NODES = np.array([0, 0.5, 1])[:, None, None]


def widest_tile() -> int:
    """Windows side by side on one device. A GPU takes as long for one as for hundreds."""
    return _ACCELERATOR_LANES if on_accelerator() else LANES


@dataclass(frozen=True)
class Windows:
    """Window `i` is the dataset's rows `first[i]:end[i]`. A series' windows are adjacent."""

    series: np.ndarray
    first: np.ndarray
    end: np.ndarray
    length: int
    """The most samples that a window may have."""
    lanes: int
    """How many windows a block holds on a CPU."""

    @staticmethod
    def cut(data: Dataset, series: np.ndarray, length: int) -> "Windows":
        whole = Windows(series, data.offsets[series], data.offsets[series + 1], length, LANES)
        windows = whole.recut(np.full(len(series), length))
        # Each width is compiled, so there are only two.
        few = len(data) <= FEW_LANES and len(windows) <= 4 * FEW_LANES
        return replace(windows, lanes=FEW_LANES) if few else windows

    def recut(self, lengths: np.ndarray) -> "Windows":
        """Cut each window into parts of at most its entry in `lengths`."""
        counts = -(-self.lengths // lengths)
        parts, size = self[np.arange(len(self)).repeat(counts)], lengths.repeat(counts)
        first = parts.first + size * row_ranges(0 * counts, counts)
        return replace(parts, first=first, end=np.minimum(first + size, parts.end))

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, index: np.ndarray) -> "Windows":
        return replace(
            self, series=self.series[index], first=self.first[index], end=self.end[index]
        )

    def shortened(self, length: int) -> "Windows":
        return replace(self, end=np.minimum(self.end, self.first + length), length=length)

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.end - self.first

    @cached_property
    def rows(self) -> np.ndarray:
        return row_ranges(self.first, self.end)

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each window starts within `rows`."""
        return offsets_of(self.lengths)

    @cached_property
    def owner(self) -> np.ndarray:
        """Each window's series, counted within this selection."""
        return np.cumsum(np.diff(self.series, prepend=-1) != 0) - 1

    @cached_property
    def distinct_series(self) -> np.ndarray:
        return self.series[np.diff(self.series, prepend=-1) != 0]


class Block(NamedTuple):
    """Arrays of `(row, lane, ...)`. Each row takes one step."""

    time: Any
    """At the step's start, middle and end, as is `inputs`."""
    inputs: Any
    step: Any


class Packed(NamedTuple):
    block: Block
    chunks: np.ndarray
    """How many chunks of the block are in use."""
    at_samples: tuple[np.ndarray, ...]
    """The rows and lanes that start at a sample of the data."""
    rows: np.ndarray
    """Which rows of the data those are."""


class Grid:
    """The integration steps: each interval between samples, cut into equal parts.

    Steps land on every sample, and so on every jump or kink of an input.
    """

    def __init__(self, data: Dataset, team: Team) -> None:
        self._t = data.t
        self._pieces = [data.input_pieces(name) for name in sorted(data.inputs)]
        self.interval = np.diff(data.t, append=0.0)
        self.interval[data.offsets[1:] - 1] = 0
        inner = self.interval[self.interval > 0]
        # Jitter in the sample times should cost no extra steps, but a long gap must get some.
        self.usual_interval = team.median(inner)
        total, count = team.sum(np.array([inner.sum(), len(inner)]))
        self._longest_step = 1.45 * max(self.usual_interval, total / max(count, 1)) or 1.0
        self._first_steps: dict[tuple[int, bool, bool], np.ndarray] = {}

    def first_steps(self, level: int, halved: bool, implicit: bool) -> np.ndarray:
        """Each sample's number among all steps. One more `level` halves the longest step.

        With implicit steps it halves them all, since stiff systems are sampled where they change.
        """
        if (key := (level, halved, implicit)) not in self._first_steps:
            parts = np.ceil(self.interval * ((1 if implicit else 2**level) / self._longest_step))
            parts = np.maximum(parts * 2**level if implicit else parts, 1).astype(np.int64)
            if len(self._first_steps) > 1:
                self._first_steps.pop(next(iter(self._first_steps)))
            self._first_steps[key] = offsets_of(parts << halved)
        return self._first_steps[key]

    def level_like(self, other: "Grid", level: int) -> int:
        """The level at which steps are about as short as those of `other` at `level`."""
        return max(level + round(np.log2(self._longest_step / other._longest_step)), 0)

    def blocks(
        self, first: np.ndarray, end: np.ndarray, steps: np.ndarray, shape: tuple[int, int]
    ) -> Iterator[Packed]:
        """The rows `first:end` of each lane, on the grid `steps` from `first_steps`.

        Blocks have the `shape` `(rows, lanes)`. Spare lanes repeat the others.
        """
        start, last = steps[first], steps[end - 1]
        count, copies = int((last - start).max()) + 1, np.arange(shape[1]) % len(first)
        one_each = np.array_equal(last - start, end - 1 - first)

        def padded(array: np.ndarray) -> np.ndarray:
            block = np.zeros((*shape, *array.shape[2:]), working_dtype())
            block[: len(array)] = array if len(first) == shape[1] else array[:, copies]
            return block

        for done in range(0, count, shape[0]):
            chunks = -(-min(count - done, shape[0]) // CHUNK_ROWS)
            wanted = start + np.arange(done, done + chunks * CHUNK_ROWS)[:, None]
            number = np.minimum(wanted, last)
            if one_each:
                row = first + number - start
            else:
                row = np.searchsorted(steps, number.T, "right").T - 1
            part, parts = number - steps[row], steps[row + 1] - steps[row]
            moving, interval = wanted < last, self.interval[row]
            fraction = (part + moving * _NODES) / parts  # The node comes first, for long loops.
            block = Block(
                np.moveaxis(self._t[row] + fraction * interval, 0, -1),
                np.moveaxis(self._inputs(row, fraction), 0, -2),
                moving * interval / parts,
            )
            at_samples = np.nonzero((part == 0) & (wanted <= last))
            yield Packed(
                Block(*map(padded, block)),
                np.asarray(chunks, np.int32),
                at_samples,
                row[at_samples],
            )

    def inputs_at(self, rows: np.ndarray) -> np.ndarray:
        return self._inputs(rows, np.zeros(len(rows)))

    def _inputs(self, row: np.ndarray, fraction: np.ndarray) -> np.ndarray:
        inputs = np.empty((*fraction.shape, len(self._pieces)))
        for index, pieces in enumerate(self._pieces):
            inputs[..., index] = evaluate(pieces[row], fraction)
        return inputs
