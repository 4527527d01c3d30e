"""The covariance of a fit's parameters.

With weights that are not the inverse of the noise, it is the sandwich `A⁻¹ B A⁻¹`: `A` is JᵀJ as
it was minimised, and `B` is JᵀJ with each quantity's rows multiplied by the size of its residuals.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import scipy.special

from workbench.data.dataset import Dataset
from workbench.runtime.devices import on_accelerator, thread_count, working_dtype
from workbench.runtime.errors import WorkbenchError, listing
from workbench.runtime.memory import Budget, Bytes
from workbench.runtime.team import Team
from workbench.ude.equations import slices
from workbench.ude.fitting import penalty
from workbench.ude.fitting.footprint import Passes
from workbench.ude.fitting.local import estimate, estimate_new
from workbench.ude.fitting.misfit import Weighing
from workbench.ude.fitting.noise import with_estimated_noise
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.passes import (
    Linearisation,
    Simulation,
    in_parts,
    linearise,
    paths,
    simulate,
)
from workbench.ude.fitting.problem import Problem, trace_for
from workbench.ude.fitting.schur import Reduced, summed_product
from workbench.ude.fitting.unknowns import Kind, Unknowns
from workbench.ude.fitting.values import Values
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE
from workbench.ude.uncertainty.covariance import Covariance
from workbench.ude.uncertainty.likelihood import log_likelihood
from workbench.ude.uncertainty.pinning import (
    Pinning,
    by_data_alone,
    floored_inverse_root,
    lost_in_rounding,
)

MOST_PARAMETERS = 4000
_NOISE_FREE_LOSS = 1e-8
_MOST_UNDERSTATEMENT = 1.3


@dataclass(frozen=True)
class Evidence:
    """The data and the estimates behind a fit. It is kept beside the result, and never saved."""

    data: Dataset
    weighing: Weighing
    team: Team
    objective: tuple[Any, ...]
    """Its fields after the problem, so that a result holds no device memory."""
    values: Values
    windows: Windows
    shortest: int
    gathers: bool
    x64: bool

    @staticmethod
    def of(
        objective: Objective, values: Values, windows: Windows, shortest: int, gathers: bool
    ) -> "Evidence":
        problem, x64 = objective.problem, working_dtype() == np.float64
        known = problem.data, problem.weighing, problem.team, objective[1:]
        return Evidence(*known, values, windows, shortest, gathers, x64)

    def covariance(self, model: UDE) -> Covariance:
        with self.opened(model) as (objective, values):
            return _Estimation(objective, values, self.windows).covariance(self.gathers)

    @contextmanager
    def opened(self, model: UDE) -> Iterator[tuple[Objective, Values]]:
        """With the data on the device again, and every local unknown settled."""
        with jax.enable_x64(self.x64):
            unknowns, windows, budget = self.objective[0], self.windows, Budget.now()
            _require_room(budget, unknowns, windows)
            passes = Passes(self.data, trace_for(model, self.data), unknowns)
            problem = Problem.of(
                passes.traced, self.data, self.weighing, {}, self.team, passes.stay_on(budget)
            )
            objective = Objective(problem, *self.objective)
            objective = objective._replace(
                lanes=min(objective.lanes, passes.useful_lanes(len(unknowns.shared)))
            )
            try:
                # Minibatches leave most series with an old estimate, or none.
                values = estimate_new(objective, self.values, windows, self.shortest)
                values = estimate(objective, values, windows, windows.length, iterations=6)
                yield with_estimated_noise(objective, values, windows, 1e-6) or objective, values
            finally:
                problem.cache.clear()


def refusal(unknowns: Unknowns) -> str | None:
    if len(unknowns.shared) <= MOST_PARAMETERS:
        return None
    return (
        f"Error bars need a matrix of all {len(unknowns.shared):,} parameters, and the limit is "
        f"{MOST_PARAMETERS:,}. Use a smaller network, or fit several seeds and take their spread."
    )


def _require_room(budget: Budget, unknowns: Unknowns, windows: Windows) -> None:
    if reason := refusal(unknowns):
        raise WorkbenchError(reason)
    columns = unknowns.local_count + len(unknowns.shared) + 1
    rows = 2 * working_dtype().itemsize * len(windows) * unknowns.local_count * columns
    budget.require(
        Bytes(8 * (10 + thread_count()) * columns**2 + rows, rows * on_accelerator()),
        f"Estimating the errors of {len(unknowns.shared):,} parameters",
        "Fit fewer series, or a smaller network.",
    )


def _series_variance(reduced: Reduced, own: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Of each series' parameters: their `own`, and what the shared ones pass on to them."""
    passed_on = reduced.series_response[..., :-1] @ factor
    return np.einsum("sii->si", own) + (passed_on**2).sum(axis=-1)


class _Estimation:
    def __init__(self, objective: Objective, values: Values, windows: Windows) -> None:
        self.objective, self.problem, self.windows = objective, objective.problem, windows
        self.point, self.misfit = values.at(self.problem, windows), objective.misfit
        self.group = objective.unknowns.shared
        plain = self._simulate(1.0)
        if not plain.any_solved:
            raise WorkbenchError("Every series blows up under this model, so it has no error bars.")
        self.curvature, self.scatter = self._influence(plain)
        self.linear = self._linearise(np.sqrt(self.curvature))
        self.here, self.reduced = self.linear.simulation, Reduced(self.linear, 0.0)
        given = objective.prior(self.point.shared, 0.0).curvature * self.here.measured
        self.by_data = by_data_alone(self.linear)
        self.pinning = Pinning(self.group, self.by_data.matrix, self.linear.gram, given)
        fitted = (
            plain if self.misfit.threshold is None else simulate(objective, windows, self.point)
        )
        self.loss, self.correlation = fitted.loss, penalty.autocorrelation(fitted)
        self.widening, self.fitted = self._widening(), fitted
        # The penalty is found by the same rule, whatever the method was.
        self.is_weight, found = self.group.mask(Kind.NETWORK), 0.0
        if self.is_weight.any():
            found = penalty.by_evidence(self.linear, self.reduced.matrix, fitted=fitted)
        prior = objective.prior(self.point.shared, found)
        self.pull, self.prior = prior.gradient * fitted.measured, prior.curvature * fitted.measured

    def covariance(self, gathers: bool) -> Covariance:
        problem, matrix, root = self.problem, self.reduced.matrix, self._inverse_root(self.reduced)
        free = self._freedom(float(np.sum(root * (matrix @ root))))
        variance, doubts = self._variance(free)
        noise = np.sqrt(variance) / self.curvature / self.misfit.weight
        variance = variance * self.widening**2
        level = variance / self.curvature
        if (
            level.max() <= 1.02 * level.min()
        ):  # The weights suit the noise, so B is a multiple of A.
            meat, series_meat = level.mean() * matrix, None
        else:
            meat, series_meat = self._meat(self._linearise(np.sqrt(variance)))
        prior_level = np.where(self.is_weight, level.mean(), self.misfit.variance)
        inner = root.T @ (meat + np.diag(prior_level * self.prior)) @ root
        values, vectors = np.linalg.eigh(inner)
        # Rounding hides a loose direction from B, but its errors are no smaller for that.
        floor = prior_level[self.prior > 0].min(initial=level.min())
        factor = root @ (vectors * np.sqrt(np.maximum(values, floor)))
        errors = np.linalg.norm(factor, axis=1) * self.group.scale
        stderr = self.group.by_name(np.where(self.pinning.loose, np.inf, errors))
        each = self._per_series(factor, level.mean(), series_meat)
        each = problem.team.gather(each) if gathers else each
        loose = self.objective.unknowns.per_series.by_name(np.isinf(each))
        logarithm, levels = log_likelihood(self.fitted)
        return Covariance(
            factor * self.group.unit(self.point.shared)[:, None],
            {name: x if x.ndim else float(x) for name, x in stderr.items()}
            | self.objective.unknowns.per_series.by_name(each),
            {name: float(noise[place.start]) for name, place in slices(problem.measured).items()},
            problem.weighing.log,
            problem.weighing.robust,
            (*self.pinning.warnings(), *doubts, *self._warnings(root, errors, loose)),
            np.inf if self.misfit.has_sigma.all() else free,
            self.widening,
            (logarithm, self.here.measured - free + levels, self.here.measured),
        )

    def _inverse_root(self, reduced: Reduced) -> np.ndarray:
        size, matrix = self.pinning.size, reduced.matrix + np.diag(self.prior)
        return floored_inverse_root(matrix / np.outer(size, size)) / size[:, None]

    def _widening(self) -> float:
        """That of a mean along a series, if the residuals are first-order autoregressive."""
        chance = 3 / np.sqrt(self.here.measured)
        if self.loss < _NOISE_FREE_LOSS or self.correlation < chance:
            return 1.0
        lags = np.arange(1, length := min(self.problem.longest, 10_000))
        return float(np.sqrt(1 + 2 * np.sum((1 - lags / length) * self.correlation**lags)))

    def _simulate(self, factor: Any) -> Simulation:
        """By least squares, with the weights times `factor`."""
        misfit = replace(self.misfit, weight=self.misfit.weight * factor, threshold=None)
        return simulate(self.objective._replace(misfit=misfit), self.windows, self.point)

    def _linearise(self, factor: Any) -> Linearisation:
        return linearise(self._simulate(factor), self.group.slots)

    def _influence(self, plain: Simulation) -> tuple[np.ndarray, np.ndarray]:
        """For each column, the loss's mean curvature and mean squared slope, both over two."""
        problem, threshold = self.problem, self.misfit.threshold
        curvature, scatter = np.ones((2, len(self.misfit.weight)))
        solved = plain.solved.repeat(self.windows.lengths)
        known = ~np.isnan(problem.typical_at(self.windows.rows[solved]))
        residuals = paths(plain).residual[solved]
        for place in slices(problem.measured).values():
            residual = residuals[:, place][known[:, place]].astype(np.float64)
            squared = (
                0 * residual if threshold is None else (residual / threshold[place.start]) ** 2
            )
            curvature[place] = max(
                problem.team.moments((1 - squared) / (1 + squared) ** 2).mean, 0.1
            )
            scatter[place] = max(problem.team.moments(residual / (1 + squared)).rms ** 2, 1e-60)
        return curvature, scatter

    def _freedom(self, determined: float) -> float:
        """The measured values, less the fitted numbers, each of which takes up some noise."""
        problem, windows, solved = self.problem, self.windows, self.here.solved
        states = np.einsum("wii->wi", self.linear.local[..., :-1])
        states = (states[:, : self.point.starts.shape[1]] > 0).sum(axis=1)
        # A prior takes over a part of each parameter that has one.
        curvature = self.objective.series_prior(windows, self.point).curvature.max(0, initial=0)
        own = np.bincount(windows.owner, states * solved)
        own += (1 - curvature * np.einsum("sii->si", self.reduced.series_inverse)).sum(axis=1)
        own = np.minimum(own, np.bincount(windows.owner, self.here.count * solved))
        free = self.here.measured - determined - problem.team.sum(own.sum())
        if free < 0.5 and not self.misfit.has_sigma.all():
            raise WorkbenchError(
                f"The fit has as many unknowns as its {self.here.measured:,} measured values, so "
                "the noise cannot be estimated. Measure more, or fix some parameters or states."
            )
        return free

    def _variance(self, free: float) -> tuple[np.ndarray, list[str]]:
        """Of each column's residuals, and a warning where they belie the data's `sigma`."""
        problem, misfit, doubts = self.problem, self.misfit, list[str]()
        inflation, stated = self.here.measured / max(free, 0.5), (misfit.weight * misfit.noise) ** 2
        variance = self.scatter * inflation
        if misfit.threshold is not None:
            return variance, doubts
        for name, place in slices(problem.measured).items():
            if name in problem.data.sigma:
                ratio, variance[place] = (variance / stated)[place.start], stated[place]
                if (
                    ratio > _MOST_UNDERSTATEMENT**2
                    and scipy.special.chdtrc(free, ratio * free) < 1e-3
                ):
                    doubts.append(
                        f"The residuals of {name!r} are {np.sqrt(ratio):.2g} times its sigma, "
                        "which the error bars take as true. The model misses something, or sigma "
                        "is too small."
                    )
            elif problem.team.any(name in problem.data.censored):
                variance[place] = stated[place] * inflation
        return variance, doubts

    def _meat(self, scattered: Linearisation) -> tuple[np.ndarray, np.ndarray]:
        """`B` for the shared parameters and for each series' own, as A eliminates the rest."""
        reduced, owner, (series, q) = self.reduced, self.windows.owner, self.point.per_series.shape
        n, other = self.point.starts.shape[1], scattered.host_rows()
        follows = -reduced.solve(reduced.linear.host_rows()[:, :n, n:-1])
        change, by_series = np.zeros_like(reduced.matrix), np.zeros((series, q, q))
        for part in in_parts(other):
            # How these windows' local unknowns follow their series' parameters, and the shared.
            states = follows[part]
            to_series = np.hstack(
                [states[..., :q], np.broadcast_to(np.eye(q), (len(states), q, q))]
            )
            to_shared = np.pad(states[..., q:], ((0, 0), (0, q), (0, 0)))
            to_shared -= to_series @ reduced.series_response[owner[part], :, :-1]
            square, cross = other[part, :, : n + q], other[part, :, n + q : -1]
            half = summed_product(to_shared, cross + square @ to_shared / 2)
            change += half + half.T
            np.add.at(by_series, owner[part], to_series.mT @ square @ to_series)
        return scattered.gram[:-1, :-1] + self.problem.team.sum(change), by_series

    def _per_series(self, factor: np.ndarray, level: float, meat: np.ndarray | None) -> np.ndarray:
        """NaN for a series that the fit left out, and infinite for what it cannot pin down."""
        windows, inverse, n = self.windows, self.reduced.series_inverse, self.point.starts.shape[1]
        errors = np.full((len(self.problem.data), self.point.per_series.shape[1]), np.nan)
        if not errors.size:
            return errors
        own = level * inverse if meat is None else inverse @ meat @ inverse
        variance = _series_variance(self.reduced, own, factor)
        by_data = self.by_data
        unit = _series_variance(by_data, by_data.series_inverse, self._inverse_root(by_data))
        effect = np.zeros_like(unit)
        np.add.at(
            effect,
            windows.owner,
            np.einsum("wii->wi", self.linear.local[:, n:, n:-1]),
        )
        np.add.at(effect, windows.owner, self.objective.series_prior(windows, self.point).curvature)
        with np.errstate(divide="ignore"):
            loose = (effect == 0) | lost_in_rounding(1 / (unit * effect))
        found = np.sqrt(variance) * self.objective.unknowns.per_series.scale
        errors[windows.distinct_series] = np.where(loose, np.inf, found)
        return errors

    def _warnings(self, root: np.ndarray, errors: np.ndarray, loose: dict[str, Any]) -> list[str]:
        group, values, messages = self.group, self.point.shared, []
        pinned = group.mask(Kind.PHYSICS) & ~self.pinning.loose
        if names := [name for name, mask in loose.items() if mask.any()]:
            messages.append(f"The data cannot pin down {listing(names)} in some or all series.")
        near = pinned & (np.minimum(values - group.lower, group.upper - values) < errors)
        if near.any():
            messages.append(
                f"{listing(group.described(near))} lies within a standard error of a bound, so its "
                "interval is not symmetric."
            )
        if self.loss < _NOISE_FREE_LOSS:  # What is left is the integration's error.
            return messages
        if self.widening > _MOST_UNDERSTATEMENT:
            messages.append(
                f"The residuals are correlated in time ({self.correlation:.2f} from one sample to "
                f"the next), so the error bars were widened by a factor of {self.widening:.1f}. "
                "That allows for filtered noise, but not for something that the model misses."
            )
        if self.misfit.threshold is None and not near.any():
            pull = self.reduced.gradient + self.pull
            short = pinned & (np.abs(root @ (root.T @ pull)) * group.scale > errors)
            if short.any():
                messages.append(
                    "The fit ended over a standard error from the best "
                    f"{listing(group.described(short))}. Fit its model again, on all series and "
                    "with no limit on the steps."
                )
        return messages
