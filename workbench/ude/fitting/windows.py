"""Multiple shooting's windows: stretches of series that are integrated independently."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from workbench.data.dataset import Dataset, offsets_of, row_ranges
from workbench.ude.fitting.unknowns import Point

Indices = Int[np.ndarray, " window"]

CPU_LANES, FEW_LANES, ACCELERATOR_LANES = 32, 4, 2048
"""How many windows a device integrates side by side."""
_FEW_SAMPLES = 2048


@dataclass(frozen=True, eq=False)
class Windows:
    """Window `i` is the dataset's rows `first[i]:end[i]`. They are in the dataset's order."""

    series: Indices
    first: Indices
    end: Indices
    length: int
    """The most samples that a window may have."""
    few: bool
    """Whether they would leave most of a tile empty. A CPU then takes narrow tiles."""

    @staticmethod
    def cut(data: Dataset, series: Indices, length: int) -> "Windows":
        whole = Windows(series, data.offsets[series], data.offsets[series + 1], length, False)
        windows = whole.recut(length)
        small = len(windows) <= 4 * FEW_LANES or len(data.t) <= _FEW_SAMPLES
        return replace(windows, few=len(data) <= FEW_LANES and small)

    def recut(self, lengths: Indices | int) -> "Windows":
        """Cut each window into parts of at most its entry in `lengths`."""
        counts = -(-self.lengths // lengths)
        parts = self[np.arange(len(self)).repeat(counts)]
        size = np.broadcast_to(lengths, len(self)).repeat(counts)
        first = parts.first + size * row_ranges(0 * counts, counts)
        return replace(parts, first=first, end=np.minimum(first + size, parts.end))

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, index: np.ndarray | slice) -> "Windows":
        return replace(
            self, series=self.series[index], first=self.first[index], end=self.end[index]
        )

    def select(self, index: np.ndarray | slice, point: Point) -> tuple["Windows", Point]:
        """Some of these windows, and their part of `point`."""
        per_series = point.per_series[np.unique(self.owner[index])]
        return self[index], Point(point.shared, per_series, point.starts[index])

    def shortened(self, length: int) -> "Windows":
        return replace(self, end=np.minimum(self.end, self.first + length), length=length)

    @property
    def rows(self) -> Int[np.ndarray, " row"]:
        return row_ranges(self.first, self.end)

    @cached_property
    def lengths(self) -> Indices:
        return self.end - self.first

    @cached_property
    def offsets(self) -> Int[np.ndarray, " window+1"]:
        """Where each window starts within `rows`."""
        return offsets_of(self.lengths)

    @cached_property
    def follows(self) -> Bool[np.ndarray, " window"]:
        """Whether each begins where the one before it ends."""
        return (self.first == np.roll(self.end, 1)) & (np.diff(self.series, prepend=-1) == 0)

    @cached_property
    def owner(self) -> Indices:
        """Each window's series, counted within this selection."""
        return np.cumsum(np.diff(self.series, prepend=-1) != 0) - 1

    @cached_property
    def distinct_series(self) -> Int[np.ndarray, " series"]:
        return self.series[np.diff(self.series, prepend=-1) != 0]
