"""The covariance of a fit's parameters.

With weights that are not the inverse of the noise, it is the sandwich `A⁻¹ B A⁻¹`: `A` is JᵀJ as
it was minimised, and `B` is JᵀJ with each quantity's rows multiplied by the size of its residuals.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from workbench.data.dataset import Dataset
from workbench.runtime.devices import thread_count, working_dtype
from workbench.runtime.errors import WorkbenchError, listing
from workbench.runtime.memory import Budget
from workbench.runtime.team import Team
from workbench.ude.equations import slices
from workbench.ude.fitting import evidence
from workbench.ude.fitting.misfit import Misfit, Weighing
from workbench.ude.fitting.normal_equations import Reduced, summed_product
from workbench.ude.fitting.own_unknowns import estimate, estimate_new
from workbench.ude.fitting.problem import Point, Problem
from workbench.ude.fitting.sweep import Derivatives, Sweep, sweep
from workbench.ude.fitting.unknowns import Kind, Unknowns
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE
from workbench.ude.uncertainty.covariance import Covariance
from workbench.ude.uncertainty.pinning import Pinning, floored_inverse_root, lost_in_rounding

MOST_PARAMETERS = 4000
_NOISE_FREE_LOSS = 1e-8
_MOST_UNDERSTATEMENT = 1.3


@dataclass(frozen=True)
class Evidence:
    """The data and the estimates behind a fit. It is kept beside the result, and never saved."""

    data: Dataset
    weighing: Weighing
    misfit: Misfit
    team: Team
    windows: Windows
    point: Point
    estimated: np.ndarray
    scales: tuple[np.ndarray, ...]
    steps: tuple[int, bool, int]
    shortest: int
    x64: bool
    gathers: bool = False

    @staticmethod
    def of(problem: Problem, windows: Windows, shortest: int) -> "Evidence":
        unknowns = problem.unknowns
        return Evidence(
            problem.data,
            problem.weighing,
            problem.misfit,
            problem.team,
            replace(windows),  # Without the rows that it has cached.
            problem.point(windows),
            problem.estimated[windows.first],
            (unknowns.state_scale, unknowns.per_series.scale, unknowns.shared.scale),
            (problem.level, problem.implicit, problem.most_lanes),
            shortest,
            working_dtype() == np.float64,
        )

    def covariance(self, model: UDE) -> Covariance:
        with jax.enable_x64(self.x64):
            unknowns, windows = Unknowns(model), replace(self.windows)
            _require_room(unknowns, windows)
            unknowns.state_scale, unknowns.per_series.scale, unknowns.shared.scale = self.scales
            problem = Problem(unknowns, self.data, self.weighing, self.team)
            problem.level, problem.implicit, problem.most_lanes = self.steps
            problem.misfit = self.misfit
            problem.keep(windows, self.point._replace(shared=unknowns.values))
            problem.estimated[windows.first] = self.estimated
            # Minibatches leave most series with an old estimate, or none.
            estimate_new(problem, windows, self.shortest)
            estimate(problem, windows, windows.length, iterations=6)
            return _Estimation(problem, windows).covariance(self.gathers)


def refusal(unknowns: Unknowns) -> str | None:
    if len(unknowns.shared) <= MOST_PARAMETERS:
        return None
    return (
        f"Error bars need a matrix of all {len(unknowns.shared):,} parameters, and the limit is "
        f"{MOST_PARAMETERS:,}. Use a smaller network, or fit several seeds and take their spread."
    )


def _require_room(unknowns: Unknowns, windows: Windows) -> None:
    if reason := refusal(unknowns):
        raise WorkbenchError(reason)
    columns = unknowns.own_count + len(unknowns.shared) + 1
    rows = 2 * working_dtype().itemsize * len(windows) * unknowns.own_count * columns
    Budget.now().require(
        8 * (10 + thread_count()) * columns**2 + rows,
        f"Estimating the errors of {len(unknowns.shared):,} parameters",
        "Fit fewer series, or a smaller network.",
    )


class _Estimation:
    def __init__(self, problem: Problem, windows: Windows) -> None:
        self.problem, self.windows, self.point = problem, windows, problem.point(windows)
        self.group = problem.unknowns.shared
        self.misfit = misfit = problem.misfit
        plain = self._sweep(1.0, Derivatives.NONE)
        if not plain.any_solved:
            raise WorkbenchError("Every series blows up under this model, so it has no error bars.")
        self.rows = plain.solved.repeat(windows.lengths)
        self.curvature, self.scatter = self._influence(plain)
        self.here = self._sweep(np.sqrt(self.curvature))
        self.reduced = Reduced(problem, windows, self.point, self.here, 0.0)
        self.pinning = Pinning(self.group, self.reduced.matrix, self.here)
        fitted = plain if misfit.threshold is None else self._sweep(None, Derivatives.NONE)
        self.loss, self.correlation = fitted.loss, evidence.correlation(problem, windows, fitted)
        self.prior = self._prior(fitted)

    def covariance(self, gathers: bool) -> Covariance:
        problem, size, matrix = self.problem, self.pinning.size, self.reduced.matrix
        root = floored_inverse_root((matrix + np.diag(self.prior)) / np.outer(size, size))
        root /= size[:, None]
        inflation = self._inflation(float(np.sum(root * (matrix @ root))))
        level = self.scatter / self.curvature * inflation
        if (
            level.max() <= 1.02 * level.min()
        ):  # The weights suit the noise, so B is a multiple of A.
            meat, series_meat = level.mean() * matrix, None
        else:
            meat, series_meat = self._meat(self._sweep(np.sqrt(self.scatter * inflation)))
        inner = root.T @ (meat + np.diag(level.mean() * self.prior)) @ root
        values, vectors = np.linalg.eigh(inner)
        # Rounding hides a loose direction from B, but its errors are no smaller for that.
        factor = root @ (vectors * np.sqrt(np.maximum(values, level.min())))
        errors = np.linalg.norm(factor, axis=1) * self.group.scale
        stderr = self.group.by_name(np.where(self.pinning.loose, np.inf, errors))
        each = self._per_series(factor, root, level.mean(), series_meat)
        each = problem.team.gather(each) if gathers else each
        loose = problem.unknowns.per_series.by_name(np.isinf(each))
        noise = np.sqrt(self.scatter * inflation) / self.curvature / self.misfit.weight
        return Covariance(
            factor * self.group.scale[:, None],
            {name: x if x.ndim else float(x) for name, x in stderr.items()}
            | problem.unknowns.per_series.by_name(each),
            {name: float(noise[place.start]) for name, place in slices(problem.measured).items()},
            problem.weighing.log,
            problem.weighing.robust,
            (*self.pinning.warnings(), *self._warnings(root, errors, loose)),
        )

    def _sweep(self, factor: Any, derivatives: Derivatives = Derivatives.ALL) -> Sweep:
        """By least squares with the weights times `factor`, or as the fit was if that is None."""
        misfit = self.misfit
        if factor is not None:
            misfit = replace(misfit, weight=misfit.weight * factor, threshold=None)
        self.problem.misfit = misfit
        return sweep(self.problem, self.windows, self.point, derivatives)

    def _influence(self, plain: Sweep) -> tuple[np.ndarray, np.ndarray]:
        """For each column, the loss's mean curvature and mean squared slope, both over two."""
        problem, threshold = self.problem, self.misfit.threshold
        curvature, scatter = np.ones((2, len(self.misfit.weight)))
        known = ~np.isnan(problem.target[self.windows.rows[self.rows]])
        for place in slices(problem.measured).values():
            residual = plain.path.residual[self.rows, place][known[:, place]].astype(np.float64)
            squared = (
                0 * residual if threshold is None else (residual / threshold[place.start]) ** 2
            )
            curvature[place] = max(
                problem.team.moments((1 - squared) / (1 + squared) ** 2).mean, 0.1
            )
            scatter[place] = max(problem.team.moments(residual / (1 + squared)).rms ** 2, 1e-60)
        return curvature, scatter

    def _prior(self, fitted: Sweep) -> np.ndarray:
        """The penalty as curvature. It is found by the same rule, whatever the method was."""
        weights = self.group.mask(Kind.NETWORK)
        if not weights.any():
            return np.zeros(len(weights))
        strain = (self.point.shared - self.problem.unknowns.anchor)[weights]
        matrix = self.reduced.matrix[np.ix_(weights, weights)]
        penalty = evidence.penalty(matrix, strain @ strain, fitted, self.correlation)
        return weights * penalty * fitted.measured

    def _inflation(self, determined: float) -> float:
        """Residuals are smaller than the noise, since every fitted number takes up some of it."""
        problem, windows, solved = self.problem, self.windows, self.here.solved
        states = np.einsum("wii->wi", self.here.own_rows[:, :, : self.here.own_rows.shape[1]])
        states = (states[:, : self.point.starts.shape[1]] > 0).sum(axis=1)
        own = np.bincount(windows.owner, states * solved) + self.point.per_series.shape[1]
        own = np.minimum(own, np.bincount(windows.owner, self.here.count * solved))
        free = self.here.measured - determined - problem.team.sum(own.sum())
        if free < 0.5:
            raise WorkbenchError(
                f"The fit has as many unknowns as its {self.here.measured:,} measured values, so "
                "the noise cannot be estimated. Measure more, or fix some parameters or states."
            )
        return self.here.measured / free

    def _meat(self, scattered: Sweep) -> tuple[np.ndarray, np.ndarray]:
        """`B` for the shared parameters and for each series' own, as A eliminates the rest."""
        own, q = scattered.own_rows.shape[1], self.point.per_series.shape[1]
        change, by_series = (
            np.zeros((len(self.group),) * 2),
            np.zeros((len(self.point.per_series), q, q)),
        )
        for part in self.reduced.parts():
            to_series, to_shared = self.reduced.response(part)
            square, cross = scattered.own_rows[part, :, :own], scattered.own_rows[part, :, own:-1]
            half = summed_product(to_shared, cross + square @ to_shared / 2)
            change += half + half.T
            np.add.at(by_series, self.windows.owner[part], to_series.mT @ square @ to_series)
        return scattered.shared[:-1, :-1] + self.problem.team.sum(change), by_series

    def _per_series(
        self, factor: np.ndarray, root: np.ndarray, level: float, meat: np.ndarray | None
    ) -> np.ndarray:
        """NaN for a series that the fit left out, and infinite for what it cannot pin down."""
        problem, windows, inverse = self.problem, self.windows, self.reduced.series_inverse
        errors, n = np.full(problem.per_series.shape, np.nan), self.point.starts.shape[1]
        if not errors.size:
            return errors
        own = level * inverse if meat is None else inverse @ meat @ inverse
        variance, unit = np.einsum("sii->si", own).copy(), np.einsum("sii->si", inverse).copy()
        response = self.reduced.series_response[..., :-1]
        variance += ((response @ factor) ** 2).sum(axis=-1)
        unit += ((response @ root) ** 2).sum(axis=-1)
        effect = np.zeros_like(unit)
        np.add.at(
            effect,
            windows.owner,
            np.einsum("wii->wi", self.here.own_rows[:, n:, n : n + unit.shape[1]]),
        )
        with np.errstate(divide="ignore"):
            loose = (effect == 0) | lost_in_rounding(1 / (unit * effect))
        found = np.sqrt(variance) * problem.unknowns.per_series.scale
        errors[windows.distinct_series] = np.where(loose, np.inf, found)
        return errors

    def _warnings(self, root: np.ndarray, errors: np.ndarray, loose: dict[str, Any]) -> list[str]:
        group, values, messages = self.group, self.point.shared, []
        labels, pinned = np.array(group.labels()), group.mask(Kind.PHYSICS) & ~self.pinning.loose
        if names := [name for name, mask in loose.items() if mask.any()]:
            messages.append(f"The data cannot pin down {listing(names)} in some or all series.")
        near = pinned & (np.minimum(values - group.lower, group.upper - values) < errors)
        if near.any():
            messages.append(
                f"{listing(labels[near])} lies within a standard error of a bound, so its "
                "interval is not symmetric."
            )
        if self.loss < _NOISE_FREE_LOSS:  # What is left is the integration's error.
            return messages
        too_narrow = np.sqrt((1 + self.correlation) / (1 - self.correlation))
        if too_narrow > _MOST_UNDERSTATEMENT and self.correlation > 3 / np.sqrt(self.here.measured):
            messages.append(
                f"The residuals are correlated in time ({self.correlation:.2f} from one sample to "
                f"the next), so the error bars are too narrow, by a factor of {too_narrow:.1f} or "
                "more. The model misses something, or the noise is filtered."
            )
        if self.misfit.threshold is None and not near.any():
            pull = self.reduced.gradient + self.prior * (values - self.problem.unknowns.anchor)
            short = pinned & (np.abs(root @ (root.T @ pull)) * group.scale > errors)
            if short.any():
                messages.append(
                    f"The fit ended over a standard error from the best {listing(labels[short])}. "
                    'Fit its model again with method="gauss-newton" and all series.'
                )
        return messages
