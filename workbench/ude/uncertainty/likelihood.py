"""The log likelihood of a fit, with every constant."""

import numpy as np
import scipy.special

from workbench.ude.fitting.noise import errors_of, most_likely_noise
from workbench.ude.fitting.passes import Simulation


def log_likelihood(fitted: Simulation) -> tuple[float, int]:
    """Also gives how many noise levels were estimated for it.

    The noise is normal, or Cauchy's for a robust fit, and that of the logarithm with `log`.
    """
    problem, misfit, team = fitted.objective.problem, fitted.objective.misfit, fitted.team
    data, ratios, found = problem.data, problem.weighing.noise, errors_of(fitted)
    estimated = [name for name in found if name not in data.sigma or misfit.threshold is not None]
    # The user's `noise` fixes the ratios between the levels, which leaves one to estimate.
    groups = [estimated] if ratios and estimated else [[name] for name in estimated]
    sigma = {
        name: x.sigma if name in data.sigma else (ratios or {}).get(name, 1.0)
        for name, x in found.items()
    }
    for group in groups if misfit.threshold is None else ():
        errors = np.concatenate([found[name].error / sigma[name] for name in group])
        sides = np.concatenate([found[name].side for name in group])
        level = most_likely_noise(errors, sides, 1e-30, team) or 1.0
        sigma |= {name: level * sigma[name] for name in group}
    total = 0.0
    for name, (error, side, _, target, column) in found.items():
        size = sigma[name]
        if misfit.threshold is None:
            density = -0.5 * (error / size) ** 2 - np.log(np.sqrt(2 * np.pi) * size)
        else:
            size = size / misfit.noise[column] if name in data.sigma else 1.0
            width = size * misfit.threshold[column] / misfit.weight[column]
            density = -np.log(np.pi * width * (1 + (error / width) ** 2))
            size = size * misfit.noise[column]
        if name in problem.weighing.log:
            density -= np.log(target)
        total += np.where(side == 0, density, scipy.special.log_ndtr(side * error / size)).sum()
    return float(team.sum(total)), len(groups)
