"""Predict a few samples at a time, each time from states estimated on the samples before them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from workbench.ude.fitting.free_run import run_freely
from workbench.ude.fitting.local import growing_lengths, guided_starts, settle, with_better_starts
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.passes import paths_from
from workbench.ude.fitting.scales import pace_of, shortest_window
from workbench.ude.fitting.values import Values
from workbench.ude.fitting.windows import Indices, Windows

_ROWS_AT_ONCE, _ITERATIONS = 2**18, 10


@dataclass(frozen=True, eq=False)
class _Pieces(Windows):
    """Windows that overlap. Each has its own per-series parameters, so none sees its future."""

    @cached_property
    def owner(self) -> Indices:
        return np.arange(len(self))

    @cached_property
    def distinct_series(self) -> Indices:
        return self.series


def run_ahead(
    objective: Objective, values: Values, series: Windows, warmup: int, horizon: int
) -> tuple[Float[np.ndarray, "row column"], Int[np.ndarray, " series"]]:
    """The states and then the observed, and each series' ending. `values` suit the warm-up."""
    problem, opening = objective.problem, series.shortened(warmup)
    # Each piece is the past of one forecast. That of the first forecast is the warm-up.
    cut = replace(series, end=np.maximum(series.end - warmup, series.first + 1)).recut(horizon)
    ends = np.minimum(cut.first + warmup + horizon, series.end[cut.series])
    pasts = _Pieces(cut.series, cut.first, ends, warmup, cut.few).shortened(warmup)
    shortest = shortest_window(problem, pace_of(problem), opening.rows)
    guided = guided_starts(objective, values, pasts)

    parts, ending, count = [], np.zeros(len(series), int), _ROWS_AT_ONCE // (warmup + horizon) + 1
    for some in (slice(first, first + count) for first in range(0, len(pasts), count)):
        past, is_first = pasts[some], pasts.first[some] == series.first[pasts.series[some]]
        point = with_better_starts(objective, values, past, guided[some]).at(problem, past)
        for length in growing_lengths(shortest, warmup):
            point = settle(objective, past.shortened(length), point, _ITERATIONS)
        present = paths_from(objective, past, point).states[past.offsets[1:] - 1]
        point = point._replace(starts=np.where(is_first[:, None], point.starts, present))
        future = replace(past, first=np.where(is_first, past.first, past.end - 1), end=ends[some])
        path, endings, _ = run_freely(objective, future, point)
        np.maximum.at(ending, future.series, endings)
        parts.append(np.delete(path, future.offsets[:-1][~is_first], axis=0))
    return np.vstack(parts), ending
