"""Fit the misfit to the noise, for the losses that depend on its size."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from workbench.runtime.team import Team
from workbench.ude.equations import slices, split
from workbench.ude.fitting.misfit import THRESHOLD_IN_SIGMAS
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.passes import Simulation, paths, simulate
from workbench.ude.fitting.values import Values
from workbench.ude.fitting.windows import Windows

_LEAST_THRESHOLD, _MOST_TIGHTENING = 1000, 10


def with_suited_threshold(
    objective: Objective, values: Values, windows: Windows
) -> Objective | None:
    """With a robust loss's threshold fitted to the noise. None if it suits the noise as it is."""
    problem, old = objective.problem, objective.misfit.threshold
    if old is None:
        return None
    simulation = simulate(objective, windows, values.at(problem, windows))
    residual = paths(simulation).residual[simulation.solved.repeat(windows.lengths)]
    least = _LEAST_THRESHOLD * problem.resolution
    suited = objective.misfit.threshold_for(residual, problem.measured, least, problem.team)
    # It only ever falls, so this cannot go round in circles.
    threshold = np.clip(suited, old / _MOST_TIGHTENING, old)
    if not (threshold < 0.85 * old).any():
        return None
    return objective._replace(misfit=replace(objective.misfit, threshold=threshold))


def with_estimated_noise(
    objective: Objective, values: Values, windows: Windows, tolerance: float
) -> Objective | None:
    """With the most likely noise level, which detection limits and priors are weighed against.

    None if nothing needs it, or if it changes by less than the share `tolerance`.
    """
    problem, misfit, data = objective.problem, objective.misfit, objective.problem.data
    if misfit.has_sigma.all() or not (problem.team.any(data.censored) or objective.has_priors):
        return None
    simulation = simulate(objective, windows, values.at(problem, windows))
    noise, places = misfit.noise.copy(), slices(problem.measured)
    for name, (error, side, _, _, column) in errors_of(simulation).items():
        if name in data.sigma:
            continue
        least = _LEAST_THRESHOLD * problem.resolution / misfit.weight[column]
        if misfit.threshold is None:
            noise[places[name]] = (
                most_likely_noise(error, side, least, problem.team) or noise[column]
            )
        else:
            noise[places[name]] = (
                misfit.threshold[column] / THRESHOLD_IN_SIGMAS / misfit.weight[column]
            )
    if (np.abs(np.log(noise / misfit.noise)) < tolerance).all():
        return None
    return objective._replace(misfit=replace(misfit, noise=noise))


class Errors(NamedTuple):
    """At each measured value of one quantity. With `log`, error and sigma are of its logarithm."""

    error: np.ndarray
    side: np.ndarray
    sigma: np.ndarray
    target: np.ndarray
    column: int


def errors_of(simulation: Simulation) -> dict[str, Errors]:
    problem, windows, found = simulation.objective.problem, simulation.windows, {}
    data, solved = problem.data, simulation.solved.repeat(windows.lengths)
    rows, predicted = (
        windows.rows[solved],
        split(paths(simulation).observed[solved], problem.observed),
    )
    for name, place in slices(problem.measured).items():
        known = ~np.isnan(data.observed[name][rows])
        target, side, sigma = (
            part[name][rows][known] if name in part else np.zeros(known.sum())
            for part in (data.observed, data.censored, data.sigma)
        )
        error = predicted[name][known] - target
        if name in problem.weighing.log:
            error, sigma = np.log1p((error / target).clip(min=1e-6 - 1)), sigma / target
        found[name] = Errors(error, side, sigma, target, place.start)
    return found


def most_likely_noise(
    error: np.ndarray, sides: np.ndarray, least: float, team: Team
) -> float | None:
    """Tobit's estimate, which without limits is the RMS. None if only limits were measured."""
    count, squares = team.sum(np.array([np.sum(sides == 0), np.sum(error[sides == 0] ** 2)]))
    beyond = (error * sides)[sides != 0]

    def slope(log_sigma: float) -> float:
        """Of the log likelihood."""
        z = beyond * np.exp(-log_sigma)
        hazard = np.sqrt(2 / np.pi) / scipy.special.erfcx(-z / np.sqrt(2))
        return float(squares * np.exp(-2 * log_sigma) - count - team.sum(np.sum(z * hazard)))

    if not count:
        return None
    if slope(np.log(least)) <= 0:
        return least
    most = np.sqrt(squares + team.sum(np.sum(beyond**2))) * (2 + team.sum(len(beyond)))
    return float(np.exp(scipy.optimize.brentq(slope, np.log(least), np.log(most))))
