"""The data as the device holds them: a table with one row for each knot of the timeline.

A window is then a range of rows of that table.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from workbench.data.track import offsets_of, row_ranges
from workbench.runtime.compilation import upload
from workbench.runtime.devices import on_accelerator, working_dtype
from workbench.ude.fitting.timeline import Rows, Timeline
from workbench.ude.fitting.windows import Windows

JITTER = 1.45
"""An interval of up to this many usual ones needs no further knot."""


class Knots(NamedTuple):
    """What the data do not have is None, and so costs nothing."""

    time: Float[Any, " knot"]
    interval: Float[Any, " knot"]
    """To the next knot. It is kept apart, since `time` may be too large to show it."""
    target: Float[Any, "knot measured"]
    """NaN where nothing was measured."""
    inputs: Float[Any, "knot input power"]
    """A cubic in the fraction of the interval that has passed."""
    sigma: Float[Any, "knot measured"] | None
    censored: Float[Any, "knot measured"] | None
    readings: Float[Any, "knot input"] | None
    shifts: Float[Any, "knot input 2"] | None
    amounts: Float[Any, "knot event"] | None
    """NaN where there is no event."""


@dataclass(frozen=True, eq=False)
class DeviceData:
    host: Knots
    device: Knots | None
    """None if the table is too large for the device, so that each pass streams it."""
    knot_of_row: Rows | None
    """None if the samples are the only knots."""
    start_of_row: Rows | None
    """The same, but a series' first row gives the knot at which the series starts."""
    ranges: tuple[Rows, Rows] = (np.zeros(1, int), np.zeros(1, int))
    """The first knot of each range that the table holds, and its row there."""

    @staticmethod
    def of(timeline: Timeline, measured: Iterable[str], resident: bool) -> "DeviceData":
        data, knots, knot_of_row = timeline.data, timeline.knots, timeline.knot_of_row
        count, starts = len(knots.t), knot_of_row
        if knot_of_row is not None:
            starts = knot_of_row.copy()
            starts[data.offsets[:-1]] = knots.offsets[:-1]

        def column(*shape: int, blank: float = 0) -> np.ndarray:
            return np.full((capacity(count), *shape), blank, working_dtype())

        def at_samples(given: dict[str, np.ndarray], blank: float) -> np.ndarray:
            edges = offsets_of(np.array([data.observed[name][0].size for name in measured]))
            table, rows = (
                column(edges[-1], blank=blank),
                slice(count) if starts is None else knot_of_row,
            )
            for name, first, end in zip(measured, edges, edges[1:], strict=False):
                if name in given:
                    table[rows, first:end] = given[name].reshape(len(data.t), -1)
            return table

        inputs = [timeline.input(name) for name in sorted(data.inputs)]
        with np.errstate(over="ignore"):
            table = Knots(
                column(),
                column(),
                at_samples(data.observed, np.nan),
                column(len(inputs), 4),
                at_samples(data.sigma, np.nan) if data.sigma else None,
                at_samples(data.censored, 0) if data.censored else None,
                column(len(inputs)) if any(x.reading is not None for x in inputs) else None,
                column(len(inputs), 2) if timeline.lagged else None,
                column(len(data.events), blank=np.nan) if data.events else None,
            )
            table.time[:count], table.interval[:count] = knots.t, knots.intervals
            for index, (pieces, reading, shift) in enumerate(inputs):
                table.inputs[:count, index] = pieces
                if table.readings is not None:
                    table.readings[:count, index] = pieces[:, 0] if reading is None else reading
                if table.shifts is not None and shift is not None:
                    table.shifts[:count, index] = shift
            if table.amounts is not None:
                table.amounts[timeline.event_knots] = timeline.amounts
        streamed = DeviceData(table, None, knot_of_row, starts)
        return streamed.uploaded() if resident else streamed

    def uploaded(self) -> "DeviceData":
        device = upload(self.host)
        host = self.host if on_accelerator() else jax.tree.map(np.asarray, device)  # Views.
        return replace(self, host=host, device=device)

    def within(self, rows: Rows, all_rows: int) -> "DeviceData":
        """This table, made of some `rows` of a larger dataset, with that dataset's numbering."""
        numbers = np.zeros((2, all_rows), int)
        own = np.arange(len(rows))
        numbers[:, rows] = _looked_up(self.knot_of_row, own), _looked_up(self.start_of_row, own)
        return replace(self, knot_of_row=numbers[0], start_of_row=numbers[1])

    def excerpt(self, windows: Windows, target: np.ndarray | None = None) -> "DeviceData":
        """Only what these windows need, on the device. `target` replaces their measurements."""
        first, last = self.span(windows)
        rows = row_ranges(first, last + 1)
        size = max(len(rows), min(len(self.host.time), 2**16))  # One size serves most excerpts.
        rows = np.resize(rows, capacity(size))
        table = jax.tree.map(lambda whole: whole[rows], self.host)
        ranges = _looked_up(self.start_of_row, windows.first), offsets_of(last + 1 - first)[:-1]
        excerpt = replace(self, host=table, ranges=ranges)
        if target is not None:
            at_samples = excerpt.position(windows.rows)
            table.target[at_samples] = np.where(np.isnan(table.target[at_samples]), np.nan, target)
            if table.censored is not None:
                table.censored[:] = 0
        return excerpt.uploaded()

    def position(self, rows: Rows) -> Rows:
        """Where these rows of the dataset lie in the table."""
        return self._placed(_looked_up(self.knot_of_row, rows))

    def span(self, windows: Windows) -> tuple[Rows, Rows]:
        """The positions of each window's first and last knot. Windows may overlap."""
        first = _looked_up(self.start_of_row, windows.first)
        placed = self._placed(first)
        return placed, placed + _looked_up(self.knot_of_row, windows.end - 1) - first

    def inputs_at(self, rows: Rows) -> Float[np.ndarray, "row input"]:
        readings = self.host.inputs[..., 0] if self.host.readings is None else self.host.readings
        return readings[self.position(rows)].astype(np.float64)

    def _placed(self, knots: Rows) -> Rows:
        first, placed = self.ranges
        within = np.searchsorted(first, knots, "right") - 1
        return knots - first[within] + placed[within]


def capacity(knots: int) -> int:
    """Tables come in few sizes, since the code that reads one is compiled for its size."""
    bits = max((knots - 1).bit_length(), 12)
    if bits <= 18:
        return 1 << bits + bits % 2
    return -(-knots >> bits - 5) << bits - 5


def _looked_up(knot_of_row: Rows | None, rows: Rows) -> Rows:
    return rows if knot_of_row is None else knot_of_row[rows]
