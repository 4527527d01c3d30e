"""How a prediction and a measurement make a residual: weights, logs, limits, outliers."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, Bool, Float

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
from workbench.ude.equations import size_of, slices
from workbench.ude.model import Shape

Measured = Float[Array, "... measured"]

# With this threshold, Cauchy's loss keeps 95% of least squares' efficiency on Gaussian noise.
THRESHOLD_IN_SIGMAS = 2.385
_SIGMAS_PER_MEDIAN = 1.4826
# Below this share of the measurement, the logarithm is continued so that zero is no wall.
_LEAST_RATIO = 1e-6
# This many sigmas on the wrong side of a limit, a series is more exact than a quotient of tails.
_FAR_TAIL = 8


class Weighing(NamedTuple):
    """What the user asked for."""

    noise: Mapping[str, float] | None = None
    log: tuple[str, ...] = ()
    robust: bool = False


@dataclass(frozen=True, eq=False)
class Misfit:
    weight: Float[np.ndarray, " measured"]
    logarithmic: Bool[np.ndarray, " measured"]
    threshold: Float[np.ndarray, " measured"] | None
    """The residual beyond which a value counts less and less."""
    noise: Float[np.ndarray, " measured"]
    """The standard deviation of a typical value, or of its logarithm, as far as it is known."""
    has_sigma: Bool[np.ndarray, " measured"]
    spread: Float[np.ndarray, " measured"]
    """The standard deviation of all the values, or of their logarithms."""

    @property
    def variance(self) -> float:
        """That of a residual."""
        return float(np.mean((self.weight * self.noise) ** 2))

    def arrays(self, dtype: Any) -> tuple[Any, ...]:
        """The last arguments of `residual`, with None for what it does not use."""
        logarithmic = self.logarithmic if self.logarithmic.any() else None
        threshold = None if self.threshold is None else self.threshold.astype(dtype)
        return self.weight.astype(dtype), logarithmic, threshold, self.noise.astype(dtype)

    def threshold_for(
        self, residual: np.ndarray, measured: Mapping[str, Shape], least: float, team: Team
    ) -> Float[np.ndarray, " measured"]:
        """The threshold that suits the noise in these residuals of its own."""
        assert self.threshold is not None
        threshold = self.threshold.copy()
        for place in slices(measured).values():
            values, old = np.abs(residual[:, place]), threshold[place.start]
            median = old * np.sqrt(np.expm1(min(team.median(values[values != 0]) / old, 5) ** 2))
            threshold[place] = max(THRESHOLD_IN_SIGMAS * _SIGMAS_PER_MEDIAN * median, least)
        return threshold


class Measurements(NamedTuple):
    target: Measured
    sigma: Measured | None
    censored: Measured | None
    """-1 where the truth is below the target, and 1 where it is above."""


def residual(
    predicted: Measured,
    data: Measurements,
    weight: Any,
    logarithmic: Any,
    threshold: Any,
    noise: Any,
) -> tuple[Measured, Measured, Measured]:
    """The whitened residuals, their derivatives in the predictions, and their costs.

    All are zero in a gap. The cost is the residual's square, except beyond a detection limit.
    """
    target, level = data.target, weight * noise
    error, slope = predicted - target, jnp.ones_like(target)
    if data.sigma is not None:
        sigma = (
            data.sigma if logarithmic is None else data.sigma / jnp.where(logarithmic, target, 1)
        )
        weight = jnp.where(jnp.isnan(sigma), weight, level / sigma)
    if logarithmic is not None:
        ratio = predicted / target
        above, below = jnp.maximum(ratio, _LEAST_RATIO), jnp.minimum(ratio / _LEAST_RATIO - 1, 0)
        error = jnp.where(logarithmic, jnp.log(above) + jnp.arcsinh(below), error)
        slope = jnp.where(logarithmic, 1 / (target * above * jnp.hypot(1, below)), 1)
    whitened = error, slope = error * weight, slope * weight
    if threshold is not None:
        squared = jnp.maximum((error / threshold) ** 2, 1e-30)
        shrink = jnp.sqrt(jnp.log1p(squared) / squared)
        error, slope = error * shrink, slope / ((1 + squared) * shrink)
    found = error, slope, error**2
    if data.censored is not None:
        pairs = zip(found, _beyond_limit(*whitened, data.censored, level), strict=True)
        found = tuple(jnp.where(data.censored == 0, *pair) for pair in pairs)  # type: ignore[assignment]
    return tuple(jnp.where(jnp.isnan(target), 0, part) for part in found)  # type: ignore[return-value]


def _beyond_limit(error: Array, slope: Array, side: Array, level: Array) -> tuple[Array, ...]:
    """The cost is that of the normal tail. The residual has its gradient and its curvature."""
    z = side * error / level
    near, far = jnp.clip(z, -_FAR_TAIL, _FAR_TAIL), jnp.maximum(-z, _FAR_TAIL)
    hazard = jnp.exp(norm.logpdf(near) - norm.logcdf(near))
    excess = jnp.where(z < -_FAR_TAIL, 1 / (far + 2 / (far + 3 / far)), near + hazard)
    hazard = jnp.where(z < -_FAR_TAIL, far + excess, hazard)
    root = jnp.sqrt(hazard * excess)
    return -side * level * hazard / root, slope * root, -2 * level**2 * norm.logcdf(z)


def checked_weighing(noise: Any, log: Any, robust: Any, data: Dataset) -> Weighing:
    names = data.observed.keys()
    if noise is not None:
        if not isinstance(noise, Mapping):
            example = dict.fromkeys(names, 0.1)
            raise WorkbenchError(f"noise must be a dict such as {example}, got {noise!r}.")
        _require_measured("noise", noise, names)
        if missing := [name for name in names if name not in noise and name not in data.sigma]:
            raise WorkbenchError(f"noise has no level for {listing(missing)}. Give one for each.")
        noise = {name: positive_number(f"noise[{name!r}]", noise[name]) for name in sorted(noise)}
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
    weighing: Weighing,
    typical: Mapping[str, Float[np.ndarray, "row cell"]],
    data: Dataset,
    team: Team,
) -> tuple[Misfit, np.ndarray]:
    """Also gives each column's spread. Weights are scaled so that the mean has a loss of 1."""
    shapes = {name: values.shape[1:] for name, values in typical.items()}
    spread, compared, noise = np.ones((3, size_of(shapes)))
    logarithmic, has_sigma = np.zeros((2, size_of(shapes)), bool)
    for name, place in slices(shapes).items():
        values = typical[name][~np.isnan(typical[name])]
        found = team.moments(values)
        spread[place] = compared[place] = (
            found.std if found.std > 1e-12 * found.rms else found.rms or 1
        )
        if name in weighing.log:
            logarithmic[place], compared[place] = True, max(team.moments(np.log(values)).std, 1e-6)
        noise[place] = (weighing.noise or {}).get(name, compared[place])
        if name in data.sigma:
            precision = (data.observed[name] if name in weighing.log else 1) / data.sigma[name]
            has_sigma[place] = True
            noise[place] = 1 / (team.moments(precision[~np.isnan(precision)]).rms or 1)
    if not weighing.noise:
        if has_sigma.any():  # The rest are taken to be measured about as well.
            noise[~has_sigma] *= np.exp(np.mean(np.log(noise / compared)[has_sigma]))
        if (alike := logarithmic & ~has_sigma).any():  # Logarithms have no units.
            noise[alike] = np.sqrt(np.mean(noise[alike] ** 2))
    weight = 1 / noise / np.sqrt(np.mean((compared / noise) ** 2))
    threshold = weight * compared if weighing.robust else None
    return Misfit(weight, logarithmic, threshold, noise, has_sigma, compared), spread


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
