"""How much the data can tell: their effective number, and the penalty that it calls for."""

import numpy as np
from jaxtyping import Float

from workbench.ude.fitting.passes import Linearisation, Simulation, paths, simulate
from workbench.ude.fitting.unknowns import Kind
from workbench.ude.fitting.values import USUAL_PENALTY

# However little a network has to do, its weights may stray about this far.
_LEAST_FREEDOM = 0.1
_MOST_ROWS = 2**13


def autocorrelation(simulation: Simulation) -> float:
    """Between each residual and the next of its series, from 0 to 0.99."""
    windows, team = simulation.windows, simulation.team
    before, _ = team.span(windows.offsets[-1])
    count = np.searchsorted(windows.offsets[:-1], _MOST_ROWS - before)
    solved = simulation.solved[:count]
    if count < len(windows):
        some = windows.select(slice(count), simulation.point)
        simulation = simulate(simulation.objective, *some, alone=True)
    lengths, sums = windows.lengths[:count], np.zeros(2)
    series, solved = windows.series[:count].repeat(lengths), solved.repeat(lengths)
    for column in paths(simulation).residual.T:
        known = solved & (column != 0)  # Zero is a gap.
        values, neighbours = column[known].astype(np.float64), np.diff(series[known]) == 0
        sums += (values[1:] * values[:-1] * neighbours).sum(), (values**2).sum()
    lagged, total = team.sum(sums)
    return float(np.clip(lagged / total, 0, 0.99)) if total else 0.0


def by_evidence(
    here: Linearisation,
    matrix: Float[np.ndarray, "shared shared"],
    guess: float = USUAL_PENALTY,
    population: int | None = None,
    fitted: Simulation | None = None,
) -> float:
    """MacKay's evidence rule. `matrix` is `here`'s JᵀJ, with the local unknowns eliminated.

    The windows may stand for a larger `population` of values. `fitted` gives the residuals, if
    `here` was weighted otherwise.
    """
    fitted = fitted or here.simulation
    is_weight = fitted.objective.unknowns.shared.mask(Kind.NETWORK)[here.parameters]
    curvatures = np.linalg.eigvalsh(matrix[np.ix_(is_weight, is_weight)] / fitted.measured)
    # The rest is rounding.
    curvatures = curvatures[curvatures > -2 * curvatures.min(initial=0)]
    size = max(fitted.objective.strain(fitted.point.shared), 1e-30)
    count, correlation = population or fitted.measured, autocorrelation(fitted)
    samples = count * (1 - correlation) / (1 + correlation)
    # Misfit raises the penalty, which keeps the misfit. So only white noise may lift the limit.
    limit = max(USUAL_PENALTY, fitted.loss * (1 - correlation) / count / _LEAST_FREEDOM**2)
    for _ in range(5):
        determined = (curvatures / (curvatures + guess)).sum()
        free = max(samples - determined, 0.1 * samples)
        guess = np.clip(determined * fitted.loss / free / size, 1e-30, limit)
    return float(guess)
