"""How a prediction and a measurement make a residual: weights, logarithms and outliers."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from workbench.data.dataset import Dataset
from workbench.runtime.errors import (
    DataError,
    WorkbenchError,
    flag,
    listing,
    positive_number,
    suggest,
)
from workbench.runtime.team import Team
from workbench.ude.equations import slices
from workbench.ude.model import Shape

# With this threshold, Cauchy's loss keeps 95% of least squares' efficiency on Gaussian noise.
_THRESHOLD_IN_SIGMAS = 2.385
_SIGMAS_PER_MEDIAN = 1.4826
# Below this share of the measurement, the logarithm is continued so that zero is no wall.
_LEAST_RATIO = 1e-6


class Weighing(NamedTuple):
    """What the user asked for."""

    noise: Mapping[str, float] | None = None
    log: tuple[str, ...] = ()
    robust: bool = False


@dataclass(frozen=True)
class Misfit:
    """Each array has an entry for each measured column."""

    weight: np.ndarray
    logarithmic: np.ndarray
    threshold: np.ndarray | None
    """The residual beyond which a value counts less and less."""

    def residuals(self, predicted: np.ndarray, target: np.ndarray) -> tuple[Any, Any]:
        """The residuals, and their derivatives in the predictions. Both are zero in a gap."""
        residual, slope = predicted - target, np.ones_like(target)
        if self.logarithmic.any():
            measured = target[:, self.logarithmic]
            ratio = predicted[:, self.logarithmic] / measured
            above, below = np.maximum(ratio, _LEAST_RATIO), np.minimum(ratio / _LEAST_RATIO - 1, 0)
            residual[:, self.logarithmic] = np.log(above) + np.arcsinh(below)
            slope[:, self.logarithmic] = 1 / (measured * above * np.hypot(1, below))
        residual, slope = residual * self.weight, slope * self.weight
        if self.threshold is not None:
            squared = np.maximum((residual / self.threshold) ** 2, 1e-30)
            shrink = np.sqrt(np.log1p(squared) / squared)
            residual, slope = residual * shrink, slope / ((1 + squared) * shrink)
        gaps = np.isnan(target)
        return np.where(gaps, 0, residual), np.where(gaps, 0, slope)

    def reweighed(
        self, residual: np.ndarray, measured: Mapping[str, Shape], least: float, team: Team
    ) -> "Misfit":
        """With the threshold that suits the noise in these residuals of its own."""
        assert self.threshold is not None
        threshold = self.threshold.copy()
        for place in slices(measured).values():
            values, old = np.abs(residual[:, place]), threshold[place.start]
            median = old * np.sqrt(np.expm1(min(team.median(values[values != 0]) / old, 5) ** 2))
            threshold[place] = max(_THRESHOLD_IN_SIGMAS * _SIGMAS_PER_MEDIAN * median, least)
        return replace(self, threshold=threshold)


def checked_weighing(noise: Any, log: Any, robust: Any, data: Dataset) -> Weighing:
    names = data.observed.keys()
    if noise is not None:
        if not isinstance(noise, Mapping):
            example = dict.fromkeys(names, 0.1)
            raise WorkbenchError(f"noise must be a dict such as {example}, got {noise!r}.")
        _require_measured("noise", noise, names)
        if missing := [name for name in names if name not in noise]:
            raise WorkbenchError(f"noise has no level for {listing(missing)}. Give one for each.")
        noise = {name: positive_number(f"noise[{name!r}]", noise[name]) for name in sorted(names)}
    if isinstance(log, bool | np.bool_ | None):
        log = names if log else ()
    if not isinstance(log, Iterable):
        raise WorkbenchError(f"log must be True, False or a list of names, got {log!r}.")
    log = [log] if isinstance(log, str) else list(log)
    _require_measured("log", log, names)
    for name in log:
        if len(rows := np.nonzero(data.observed[name] <= 0)[0]):
            series = data.ids[np.searchsorted(data.offsets, rows[0], "right") - 1]
            raise DataError(
                f"{name!r} has no logarithm at t = {data.t[rows[0]]:.12g} in series {series}, "
                "where it is zero or less. Blank such values, or leave it out of log."
            )
    return Weighing(noise, tuple(sorted(set(log))), flag("robust", robust))


def misfit_for(
    weighing: Weighing, typical: np.ndarray, measured: Mapping[str, Shape], team: Team
) -> tuple[Misfit, np.ndarray]:
    """Also gives each column's spread. Weights are scaled so that the mean has a loss of 1."""
    spread, compared, noise = np.ones((3, typical.shape[1]))
    logarithmic = np.zeros(typical.shape[1], bool)
    for name, place in slices(measured).items():
        values = typical[:, place]
        values = values[~np.isnan(values)]
        found = team.moments(values)
        spread[place] = compared[place] = (
            found.std if found.std > 1e-12 * found.rms else found.rms or 1
        )
        if name in weighing.log:
            logarithmic[place], compared[place] = True, max(team.moments(np.log(values)).std, 1e-6)
        noise[place] = weighing.noise[name] if weighing.noise else compared[place]
    if logarithmic.any() and not weighing.noise:  # Logarithms have no units, so they weigh alike.
        noise[logarithmic] = np.sqrt(np.mean(compared[logarithmic] ** 2))
    weight = 1 / noise / np.sqrt(np.mean((compared / noise) ** 2))
    return Misfit(weight, logarithmic, weight * compared if weighing.robust else None), spread


def despiked(target: np.ndarray, data: Dataset) -> np.ndarray:
    """The median of each value and up to four neighbours, for first guesses and sizes."""
    result = target.copy()
    for column in result.T:
        rows = np.flatnonzero(~np.isnan(column))
        series = np.searchsorted(data.offsets, rows, "right")
        first, end = (np.searchsorted(series, series, side) for side in ("left", "right"))
        left = np.maximum(np.minimum(np.arange(len(rows)) - 2, end - 5), first)
        near = np.minimum(left[:, None] + np.arange(5), end[:, None] - 1)
        column[rows] = np.median(column[rows][near], axis=1)
    return result


def _require_measured(option: str, given: Iterable[Any], names: Collection[str]) -> None:
    for name in given:
        if name not in names:
            raise WorkbenchError(
                f"{option} names {name!r}, which is not measured. {suggest(name, names)}"
            )
