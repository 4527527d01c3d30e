"""A model laid against a dataset: what is compared with what, and each series' own unknowns."""

from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from workbench.data.dataset import Dataset
from workbench.runtime.compilation import Flat
from workbench.runtime.devices import working_dtype, working_epsilon
from workbench.runtime.errors import DataError, suggest
from workbench.runtime.team import ALONE, Team
from workbench.ude.equations import size_of, slices
from workbench.ude.fitting.misfit import Misfit, Weighing, despiked, misfit_for
from workbench.ude.fitting.system import System
from workbench.ude.fitting.unknowns import Unknowns, is_real_array
from workbench.ude.fitting.windows import Grid, Windows, widest_tile
from workbench.ude.model import UDE
from workbench.ude.tracing import check_time_precision, trace


class Point(NamedTuple):
    """A value for every unknown of some windows, in the user's units."""

    shared: np.ndarray
    per_series: np.ndarray
    starts: np.ndarray


class Problem:
    """`data` is this process's share of the series. Sizes and weights are those of all shares."""

    def __init__(
        self,
        unknowns: Unknowns,
        data: Dataset,
        weighing: Weighing = Weighing(),  # noqa: B008
        team: Team = ALONE,
        like: "Problem | None" = None,
    ) -> None:
        """Held-out data are weighted and interpolated `like` the training data."""
        self.unknowns, self.weighing, self.team = unknowns, weighing, team
        model = unknowns.snapshot()
        self.state_shapes = model.states
        self.given, data = (
            data,
            _interpolated_as(data, like.data.interpolation if like else model.interpolation),
        )
        self.data: Dataset = data
        self.first_series, self.all_series = team.span(len(data))
        self.longest = int(team.max(data.lengths.max()))
        self.trace = trace(model, [*sorted(data.inputs), *sorted(data.constants)])
        self.measured = _measured_shapes(data, self.trace.observed, model)
        self.target = np.hstack(
            [data.observed[name].reshape(len(data.t), -1) for name in self.measured]
        )
        self.typical = despiked(self.target, data) if weighing.robust else self.target
        """The target without its outliers."""
        self.misfit: Misfit
        self.spread: np.ndarray
        self.misfit, self.spread = (
            (like.misfit, like.spread)
            if like
            else misfit_for(weighing, self.typical, self.measured, team)
        )
        largest = team.max([np.fmax.reduce(np.abs(x), initial=0) for x in self.typical.T])
        largest = np.where(self.misfit.logarithmic, 1, largest) * self.misfit.weight
        self.resolution = working_epsilon() * max(largest.max(), 4)
        """The gap between neighbouring floats, as a residual. An offset widens it."""
        self.grid = Grid(data, team)
        self.level = 0
        """How finely the grid is cut."""
        self.implicit = False
        """Whether the equations are too stiff for explicit steps."""
        self.most_lanes = widest_tile()
        """How many windows the memory budget allows in a tile, on each device."""
        self.without_effect: list[str] = []
        """Parameters in which the equations have no derivative at the start."""
        self.compiled: set[object] = set()
        """The kernels that have run at least once."""
        self._keys: dict[tuple[bool, bool], Any] = {}
        self.compiling: Future[None] | None = None
        """A kernel that another thread is compiling."""
        self.remembered: tuple[Any, Any] | None = None
        """A small sweep, after what it depended on. A stage's checks and first step share it."""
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
        known = ~np.isnan(self.target).ravel()
        return np.add.reduceat(known, self.data.offsets[:-1] * self.target.shape[1], dtype=int)

    def own_series(self, positions: np.ndarray) -> np.ndarray:
        """Those of these positions among all series that are in this process's data, sorted."""
        local = np.sort(positions) - self.first_series
        return local[(local >= 0) & (local < len(self.data))]

    def usual_per_series(self) -> np.ndarray:
        return np.array([self.team.median(column) for column in self.per_series.T])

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
        return System(
            jax.tree.unflatten(jax.tree.structure(self.trace.equations), self._leaves(shared)),
            tuple(slot.leaf for slot in unknowns.shared.slots if differentiate_shared),
            tuple(slot.leaf for slot in unknowns.per_series.slots),
            tuple(self.measured),
            self.implicit,
        )

    def flat_system(self, shared: np.ndarray, *, differentiate_shared: bool = True) -> Flat:
        """The same, as kernels take it. Making a module anew costs as much as a short sweep."""
        if (variant := (differentiate_shared, self.implicit)) not in self._keys:
            system = self.system(shared, differentiate_shared=differentiate_shared)
            self._keys[variant] = Flat.of(system).key
        key = self._keys[variant]
        return Flat(
            key, [None if kept else x for x, kept in zip(self._leaves(shared), key[1], strict=True)]
        )

    def _leaves(self, shared: np.ndarray) -> list[Any]:
        leaves, dtype = self.unknowns.shared.scatter(shared, self.unknowns.leaves), working_dtype()
        return [np.asarray(x, dtype) if is_real_array(x) else x for x in leaves]

    def _check_time(self) -> None:
        t, offsets = self.data.t, self.data.offsets
        if self.trace.equations.reads_time and (step := self.grid.usual_interval):
            spans = t[offsets[1:] - 1] - t[offsets[:-1]]
            largest, span = self.team.max([np.abs(t).max(), spans.max()])
            check_time_precision(self.trace.equations, largest, span, step)

    def _measured_states(self) -> np.ndarray:
        states = np.zeros((len(self.target), size_of(self.state_shapes)))
        columns = slices(self.measured)
        for name, place in slices(self.state_shapes).items():
            if name not in self.hidden:
                states[:, place] = _gaps_filled(self.typical[:, columns[name]], self.data)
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
