"""Choose the integration step by halving it, with code that is already compiled."""

import numpy as np

from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sweep import Derivatives, sweep
from workbench.ude.fitting.windows import Windows

FINEST_LEVEL = 10
# A jump in the equations makes the error fall slowly. Past this level, a small one will do.
_PATIENT_LEVEL = 5
_SMALL_ERROR = 1e-3
_SHARE_OF_RESIDUAL = 3e-3
_ROUNDING_ERRORS = 10
_LOOK_AHEAD = (3, 6, 9)


def good_enough(error: np.ndarray | float, tolerance: float, level: int) -> np.ndarray:
    """`error` is the change that halving the step makes, relative to the data's spread."""
    floor = _SMALL_ERROR if level >= _PATIENT_LEVEL else 1e-8
    return np.less_equal(error, max(tolerance, floor))


def refine(problem: Problem, windows: Windows, derivatives: Derivatives) -> bool:
    """Raise the problem's level until the step hardly matters. False if no level is enough.

    `derivatives` is `OWN` or `ALL`, whichever is compiled.
    """
    point = problem.point(windows)
    while True:
        coarse = sweep(problem, windows, point, derivatives)
        fine = sweep(problem, windows, point, derivatives, halved=True)
        solved = coarse.solved & fine.solved
        rows = solved.repeat(windows.lengths)
        change = coarse.path.residual[rows].astype(np.float64) - fine.path.residual[rows]
        # A window far from its data is judged by its own size.
        size = np.maximum(fine.window_loss, 1).repeat(windows.lengths)[rows]
        error = np.sqrt(((change**2).sum(axis=1) / size).sum() / fine.measured)
        share = _SHARE_OF_RESIDUAL * (30 if problem.level >= _PATIENT_LEVEL else 1)
        tolerance = max(share * min(np.sqrt(fine.loss), 1), _ROUNDING_ERRORS * problem.resolution)
        # A fit can hide an unstable step by starting that window at rest, but not in derivatives.
        unstable = (coarse.amplification > 10 * fine.amplification + 1)[solved].any()
        accurate = good_enough(error, tolerance, problem.level) and not unstable
        if accurate and (
            solved.all() or not _finer_steps_help(problem, windows[~solved], derivatives)
        ):
            return True
        if problem.level == FINEST_LEVEL:
            return False
        problem.level += 1


def _finer_steps_help(problem: Problem, failed: Windows, derivatives: Derivatives) -> bool:
    """Tell a step that is too long to be stable from a solution that really blows up."""
    some = failed[np.argsort(failed.lengths, kind="stable")[: failed.lanes]]
    some = some[np.argsort(some.first)]
    level = problem.level
    try:
        for finer in sorted({min(level + extra, FINEST_LEVEL) for extra in _LOOK_AHEAD} - {level}):
            problem.level = finer
            if sweep(problem, some, problem.point(some), derivatives).solved.any():
                return True
        return False
    finally:
        problem.level = level
