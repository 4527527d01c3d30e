"""A model laid against a dataset: what is compared with what, and each series' own unknowns."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from workbench.data.dataset import Dataset
from workbench.runtime.devices import working_dtype, working_epsilon
from workbench.runtime.errors import DataError, suggest
from workbench.ude.equations import size_of, slices
from workbench.ude.fitting.kernels import System
from workbench.ude.fitting.unknowns import Unknowns, is_real_array
from workbench.ude.fitting.windows import LANES, Grid, Windows
from workbench.ude.model import UDE
from workbench.ude.tracing import check_time_precision, trace


class Point(NamedTuple):
    """A value for every unknown of some windows, in the user's units."""

    shared: np.ndarray
    per_series: np.ndarray
    starts: np.ndarray


class Problem:
    """Residuals are differences from `target`, in units of each quantity's `spread`."""

    def __init__(self, unknowns: Unknowns, data: Dataset, like: "Problem | None" = None) -> None:
        """Held-out data are weighted and interpolated `like` the training data."""
        self.unknowns = unknowns
        model = unknowns.snapshot()
        self.state_shapes = model.states
        data = _interpolated_as(data, like.data.interpolation if like else model.interpolation)
        self.data: Dataset = data
        self.trace = trace(model, [*sorted(data.inputs), *sorted(data.constants)])
        self.measured = _measured_shapes(data, self.trace.observed, model)
        self.target = np.hstack(
            [data.observed[name].reshape(len(data.t), -1) for name in self.measured]
        )
        self.spread: np.ndarray = like.spread if like else self._spreads()
        largest = np.fmax.reduce(np.abs(self.target), initial=0)
        self.resolution = working_epsilon() * max(np.max(largest / self.spread), 4)
        """The gap between neighbouring floats, as a residual. An offset widens it."""
        self.grid = Grid(data, self.target, 1 / self.spread)
        self.level = 0
        """How finely the grid is cut."""
        self.implicit = False
        """Whether the equations are too stiff for explicit steps."""
        self.most_lanes = LANES
        """How many windows the memory budget allows in a tile."""
        self.without_effect: list[str] = []
        """Parameters in which the equations have no derivative at the start."""
        self.compiled: set[object] = set()
        """The kernels that have run at least once."""
        self._check_time()
        constants = [data.constants[name] for name in sorted(data.constants)]
        self.constants = np.reshape(constants, (len(constants), len(data))).T
        self.hidden = [
            name for name, shape in model.states.items() if self.measured.get(name) != shape
        ]
        self.set_by_model = list(model.initial)
        self.has_own_guess = not (self.hidden or model.observe or len(unknowns.per_series))
        """Whether the measurements alone are a good start for every series' own unknowns."""

        self.states = self._measured_states()
        """The best guess of the state at every row. Windows start from it."""
        self.estimated = np.zeros(len(data.t), bool)
        self.per_series = np.tile(unknowns.per_series.gather(unknowns.leaves), (len(data), 1))

    def rounding_noise(self, loss: Any) -> Any:
        """How far rounding in the integration moves a mean squared residual."""
        error = max(2 * self.resolution, 1e-12)
        return error * (0.1 * np.sqrt(loss) + error)

    def measured_values(self) -> np.ndarray:
        """How many values each series has."""
        return np.add.reduceat((~np.isnan(self.target)).sum(axis=1), self.data.offsets[:-1])

    def point(self, windows: Windows) -> Point:
        return Point(
            self.unknowns.values,
            self.per_series[windows.distinct_series],
            self.states[windows.first],
        )

    def keep(self, windows: Windows, point: Point) -> None:
        self.unknowns.values = point.shared
        self.per_series[windows.distinct_series] = point.per_series
        self.states[windows.first] = point.starts
        self.estimated[windows.first] = True

    def moved(self, point: Point, step: Point) -> Point:
        """`step` is in units of the unknowns' scales."""
        return Point(
            self.unknowns.shared.moved(point.shared, step.shared),
            self.unknowns.per_series.moved(point.per_series, step.per_series),
            point.starts + step.starts * self.unknowns.state_scale,
        )

    def system(self, shared: np.ndarray, *, differentiate_shared: bool = True) -> System:
        """The equations at the values `shared`."""
        unknowns = self.unknowns
        leaves = unknowns.shared.scatter(shared, unknowns.leaves)
        leaves = [np.asarray(x, working_dtype()) if is_real_array(x) else x for x in leaves]
        return System(
            jax.tree.unflatten(jax.tree.structure(self.trace.equations), leaves),
            tuple(slot.leaf for slot in unknowns.shared.slots if differentiate_shared),
            tuple(slot.leaf for slot in unknowns.per_series.slots),
            tuple(self.measured),
            self.implicit,
        )

    def _spreads(self) -> np.ndarray:
        spread = np.ones(self.target.shape[1])
        for place in slices(self.measured).values():
            values = self.target[:, place]
            if len(values := values[~np.isnan(values)]):
                size = np.abs(values).max()
                varies = values.std() > 1e-12 * size
                spread[place] = values.std() if varies else size or 1.0
        return spread

    def _check_time(self) -> None:
        t, offsets, interval = self.data.t, self.data.offsets, self.grid.interval
        if self.trace.equations.reads_time and interval.any():
            span = (t[offsets[1:] - 1] - t[offsets[:-1]]).max()
            step = float(np.median(interval[interval > 0]))
            check_time_precision(self.trace.equations, np.abs(t).max(), span, step)

    def _measured_states(self) -> np.ndarray:
        states = np.zeros((len(self.target), size_of(self.state_shapes)))
        columns = slices(self.measured)
        for name, place in slices(self.state_shapes).items():
            if name not in self.hidden:
                states[:, place] = _gaps_filled(self.target[:, columns[name]], self.data)
        return states


def _interpolated_as(data: Dataset, kinds: dict[str, str]) -> Dataset:
    remembered = {name: kind for name, kind in kinds.items() if name in data.guessed}
    return replace(data, interpolation=data.interpolation | remembered)


def _measured_shapes(data: Dataset, offered: dict[str, Any], model: UDE) -> dict[str, Any]:
    for name, values in data.observed.items():
        if name not in offered:
            source = "is not a state" if model.observe is None else "observe does not return"
            raise DataError(
                f"The data measure {name!r}, which {source}. {suggest(name, offered)} Rename "
                f"the column with observed={{'name in the model': {name!r}}}, or use observe."
            )
        if values.shape[1:] != offered[name]:
            raise DataError(
                f"A sample of {name!r} has shape {values.shape[1:]} in the data and "
                f"{offered[name]} in the model. Pass arrays as (series, sample, ...)."
            )
    # The states' own order, so that every dataset with these names compiles alike.
    order = model.states if model.observe is None else sorted(offered)
    return {name: offered[name] for name in order if name in data.observed}


def _gaps_filled(values: np.ndarray, data: Dataset) -> np.ndarray:
    """Each gap takes the nearest measurement in its series, or else the mean."""
    missing = np.isnan(values)
    if not missing.any():
        return values
    rows = np.arange(len(values))[:, None]
    first, end = (
        bound.repeat(data.lengths)[:, None] for bound in (data.offsets[:-1], data.offsets[1:])
    )
    before = np.maximum.accumulate(np.where(missing, -1, rows))
    after = np.minimum.accumulate(np.where(missing, len(rows), rows)[::-1])[::-1]
    has_before, has_after = before >= first, after < end
    look_back = has_before & (~has_after | (rows - before <= after - rows))
    nearest = np.take_along_axis(
        values, np.where(look_back, before, after).clip(max=len(rows) - 1), 0
    )
    return np.where(has_before | has_after, nearest, 0 if missing.all() else np.nanmean(values))
