"""Which series each step sees."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.windows import Windows

Series = Int[np.ndarray, " series"]

FEW_SERIES = 32
WATCHED_SERIES = 128
VALUES_PER_UNKNOWN = 16
SHORTEST_STRETCH = 512
_GROWTH = 4


class Sampler(NamedTuple):
    """Samples are the first few of one random order, so each contains every smaller one."""

    problem: Problem
    order: Series
    sizes: tuple[int, ...]
    """Of the growing sample, or of the watched one if there are minibatches."""
    batch_size: int
    minibatches: bool
    population: int
    """How many values were measured in all the series of `order`."""
    stretches: Windows | None = None
    """This process's parts of a few long records. A sample is then made of these."""

    @staticmethod
    def of(
        problem: Problem, batch_size: int | None, resample: bool, seed: int, parameters: int
    ) -> "Sampler":
        counts = problem.team.gather(problem.measured_values())
        # A sample of series with nothing measured would look like a perfect fit.
        order = np.random.default_rng(seed).permutation(np.flatnonzero(counts))
        size = min(batch_size or len(order), len(order))
        minibatches, sizes = resample and size < len(order), [WATCHED_SERIES]
        if batch_size and not minibatches:
            order, sizes = order[:size], [size]
        elif not minibatches:
            enough = np.searchsorted(np.cumsum(counts[order]), VALUES_PER_UNKNOWN * parameters) + 1
            sizes = list(_growing(max(FEW_SERIES, int(enough)), len(order)))
        return Sampler(problem, order, tuple(sizes), size, minibatches, int(counts[order].sum()))

    def in_stretches(self, length: int, seed: int, parameters: int) -> "Sampler":
        """Samples grow stretch by stretch, so the early stages cost no more on a long record."""
        stretches = self.windows(self.order, length)
        order = np.random.default_rng(seed).permutation(self.problem.team.span(len(stretches))[1])
        enough = VALUES_PER_UNKNOWN * parameters * len(order) // self.population + 1
        sizes = tuple(_growing(max(FEW_SERIES, enough), len(order)))
        return self._replace(order=order, sizes=sizes, stretches=stretches)

    def first(self, size: int | None, length: int) -> Windows:
        if (every := self.stretches) is None:
            return self.windows(self.order[:size], length)
        own = np.sort(self.order[:size]) - self.problem.team.span(len(every))[0]
        some = every[own[(own >= 0) & (own < len(every))]]
        if length > every.length or len(some) == len(every):
            return Windows.cut(self.problem.data, some.distinct_series, length)
        return replace(some.recut(length), length=length, few=False)

    def windows(self, series: Series, length: int) -> Windows:
        return Windows.cut(self.problem.data, self.problem.own_series(series), length)

    def next_batch(self, waiting: Series, rng: np.random.Generator) -> tuple[Series, Series]:
        """A batch, and the series that still wait. Each epoch takes them all in a new order."""
        if len(waiting) < self.batch_size:
            shuffled = rng.permutation(self.order)
            waiting = np.append(waiting, shuffled[~np.isin(shuffled, waiting)])
        return waiting[: self.batch_size], waiting[self.batch_size :]

    def thinned(self, windows: Windows, most: int, rng: np.random.Generator) -> Windows:
        """At most `most` of `windows`, at random."""
        return windows[np.sort(self.problem.team.draw(rng, len(windows), most))]


def _growing(size: int, total: int) -> Iterator[int]:
    while 2 * size <= total:
        yield size
        size *= _GROWTH
    yield total
