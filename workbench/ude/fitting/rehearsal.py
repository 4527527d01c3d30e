"""Try a costly Gauss-Newton step on a few windows first, and bend it to follow the valley.

A network's loss has long curved valleys. A straight step leaves them, so it must be short, and on
many series each step is dear. But how far the residuals stray from their linear model does not
depend on the noise in the data. A small part of the sample shows it, and shows how to undo it.
"""

from collections.abc import Callable

import numpy as np

from workbench.data.dataset import row_ranges
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sweep import Derivatives, Sweep, sweep
from workbench.ude.fitting.windows import Windows

FEWEST_WINDOWS = 512
_FEWEST_REHEARSED, _STRIDE = 64, 32
_SMALL_SHARE = 0.05
_CORRECTIONS = 2


def rehearse(
    problem: Problem,
    windows: Windows,
    here: Sweep,
    step: np.ndarray,
    allowed: float,
    solve: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray | None:
    """A step that strays by a mean square under `allowed`, or None if it must be shorter.

    `solve` gives the damped step for a matrix JᵀJ whose last column is Jᵀr.
    """
    stride = min(int(here.totals.windows) // _FEWEST_REHEARSED, _STRIDE)
    before, _ = problem.team.span(here.solved.sum())
    chosen = np.flatnonzero(here.solved)[-before % stride :: stride]
    some, shared = windows[chosen], problem.unknowns.shared
    point = problem.point(some)

    def after(step: np.ndarray, derivatives: Derivatives, aim: np.ndarray | None = None) -> Sweep:
        moved = point._replace(shared=shared.moved(point.shared, step))
        return sweep(problem, some, moved, derivatives, aim=aim)

    step = (shared.moved(point.shared, step) - point.shared) / shared.scale
    start = here.path.residual[row_ranges(windows.offsets[chosen], windows.offsets[chosen + 1])]
    aim = (
        start + (after(_SMALL_SHARE * step, Derivatives.NONE).path.residual - start) / _SMALL_SHARE
    )
    strayed = np.inf
    for corrections_left in range(_CORRECTIONS, -1, -1):
        result = after(step, Derivatives.NONE, aim)
        if not result.all_solved or result.loss >= strayed:
            break
        if (strayed := result.loss) < allowed:
            return step
        if corrections_left:
            result = after(step, Derivatives.ALL, aim)
            step = step + solve(result.shared / result.measured)
    return None
