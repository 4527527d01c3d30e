"""How much the data can tell: their effective number, and the penalty that it calls for."""

import numpy as np

from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sweep import Sweep
from workbench.ude.fitting.windows import Windows

USUAL_LIMIT = 1e-4
# However little a network has to do, its weights may stray about this far.
_LEAST_FREEDOM = 0.1
_MOST_ROWS = 2**16


def correlation(problem: Problem, windows: Windows, result: Sweep) -> float:
    """Between each residual and the next of its series, from 0 to 0.99."""
    before, _ = problem.team.span(windows.offsets[-1])
    some = slice(np.searchsorted(windows.offsets[:-1], _MOST_ROWS - before))
    lengths = windows.lengths[some]
    series, solved = windows.series[some].repeat(lengths), result.solved[some].repeat(lengths)
    sums = np.zeros(2)
    for column in result.path.residual[: len(series)].T:
        known = solved & (column != 0)  # Zero is a gap.
        values, neighbours = column[known].astype(np.float64), np.diff(series[known]) == 0
        sums += (values[1:] * neighbours) @ values[:-1], values @ values
    lagged, total = problem.team.sum(sums)
    return float(np.clip(lagged / total, 0, 0.99)) if total else 0.0


def penalty(
    matrix: np.ndarray, size: float, here: Sweep, correlation: float, guess: float = USUAL_LIMIT
) -> float:
    """MacKay's evidence rule. `matrix` is the weights' JᵀJ, and `size` their squared strain."""
    curvatures = np.linalg.eigvalsh(matrix / here.measured)
    curvatures = curvatures[curvatures > max(-2 * curvatures[0], 0)]  # The rest is rounding.
    samples = here.measured * (1 - correlation) / (1 + correlation)
    # Misfit raises the penalty, which keeps the misfit. So only white noise may lift the limit.
    limit = max(USUAL_LIMIT, here.loss * (1 - correlation) / here.measured / _LEAST_FREEDOM**2)
    for _ in range(5):
        determined = (curvatures / (curvatures + guess)).sum()
        free = max(samples - determined, 0.1 * samples)
        guess = np.clip(determined * here.loss / free / max(size, 1e-30), 1e-30, limit)
    return guess
