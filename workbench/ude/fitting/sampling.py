"""Which series each step sees."""

from collections.abc import Iterator

import numpy as np

from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.windows import Windows

FEW_SERIES = 32
WATCHED_SERIES = 128
_VALUES_PER_UNKNOWN = 16
_GROWTH = 4


class Sampler:
    """Samples are the first few of one random order, so each contains every smaller one."""

    def __init__(self, problem: Problem, batch_size: int | None, resample: bool, seed: int) -> None:
        self._problem, self._rng = problem, np.random.default_rng(seed)
        self._values, self._resample = problem.team.gather(problem.measured_values()), resample
        # A sample of series with nothing measured would look like a perfect fit.
        self._all = self._rng.permutation(np.flatnonzero(self._values))
        self.resize(batch_size)

    def resize(self, batch_size: int | None) -> None:
        self.asked, self._order, self._waiting = batch_size, self._all, np.empty(0, int)
        self.batch_size = min(batch_size or len(self._order), len(self._order))
        self.minibatches = self._resample and self.batch_size < len(self._order)
        if self.minibatches:
            self.sizes = [WATCHED_SERIES]
        elif batch_size:
            self._order = self._order[:batch_size]
            self.sizes = [self.batch_size]
        else:
            needed = _VALUES_PER_UNKNOWN * len(self._problem.unknowns.shared)
            enough = int(np.searchsorted(np.cumsum(self._values[self._order]), needed)) + 1
            self.sizes = list(_growing(max(FEW_SERIES, enough), len(self._order)))

    def first(self, size: int, length: int) -> Windows:
        return self._windows(self._order[:size], length)

    def every(self, length: int) -> Windows:
        """All the series that the fit may use."""
        return self._windows(self._order, length)

    def thinned(self, windows: Windows, most: int) -> Windows:
        """At most `most` of `windows`, at random."""
        return windows[np.sort(self._problem.team.draw(self._rng, len(windows), most))]

    def next_batch(self, length: int) -> Windows:
        """Pass after pass over the series, each in a new order."""
        if len(self._waiting) < self.batch_size:
            shuffled = self._rng.permutation(self._order)
            self._waiting = np.append(self._waiting, shuffled[~np.isin(shuffled, self._waiting)])
        batch, self._waiting = np.split(self._waiting, [self.batch_size])
        return self._windows(batch, length)

    def _windows(self, series: np.ndarray, length: int) -> Windows:
        return Windows.cut(self._problem.data, self._problem.own_series(series), length)


def _growing(size: int, total: int) -> Iterator[int]:
    while 2 * size <= total:
        yield size
        size *= _GROWTH
    yield total
