"""Choose the integration step by halving it, with code that is already compiled."""

from typing import NamedTuple

import numpy as np

from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sweep import Derivatives, sweep
from workbench.ude.fitting.unknowns import Kind
from workbench.ude.fitting.windows import Windows

FINEST_LEVEL = 10
# A jump in the equations makes the error fall slowly. Past this level, a small one will do.
_PATIENT_LEVEL = 5
# An implicit step costs about as much as this many halvings of an explicit one.
STIFF_LEVEL = 5
_SMALL_ERROR = 1e-3
# Physics alone would turn the steps' error into biased parameters. A network takes most of it up.
_SHARE_OF_RESIDUAL, _SHARE_WITH_NETWORK, _PATIENT_SHARE = 3e-3, 1e-2, 9e-2
_ROUNDING_ERRORS = 10
_LOOK_AHEAD = (3, 6, 9)


def good_enough(error: np.ndarray | float, tolerance: float, level: int) -> np.ndarray:
    """`error` is the change that halving the step makes, relative to the data's spread."""
    floor = _SMALL_ERROR if level >= _PATIENT_LEVEL else 1e-8
    return np.less_equal(error, max(tolerance, floor))


def refine(problem: Problem, windows: Windows, derivatives: Derivatives) -> bool:
    """Raise the problem's level until the step hardly matters. False if no level is enough.

    It turns to implicit steps if they do better. `derivatives` is `OWN` or `ALL`, whichever is
    compiled.
    """
    may_switch = not problem.implicit
    while True:
        check = _halving(problem, windows, derivatives)
        sound = check.stable and not check.failed
        settled = check.accurate and (
            sound or not _finer_steps_help(problem, windows[~check.solved], derivatives)
        )
        if may_switch and not sound and (settled or problem.level >= STIFF_LEVEL):
            may_switch = False
            if _turn_implicit(problem, windows, derivatives, check):
                continue
        if settled or problem.level == FINEST_LEVEL:
            return settled
        problem.level += 1


class _Check(NamedTuple):
    solved: np.ndarray
    failed: int
    stable: bool
    accurate: bool
    error: float


def _halving(problem: Problem, windows: Windows, derivatives: Derivatives) -> _Check:
    point, team = problem.point(windows), problem.team
    coarse = sweep(problem, windows, point, Derivatives.NONE)
    fine = sweep(problem, windows, point, Derivatives.NONE, halved=True)
    solved = coarse.solved & fine.solved
    rows = solved.repeat(windows.lengths)
    change = coarse.path.residual[rows].astype(np.float64) - fine.path.residual[rows]
    # A window far from its data is judged by its own size.
    size = np.maximum(fine.window_loss, 1).repeat(windows.lengths)[rows]
    error = np.sqrt(team.sum(((change**2).sum(axis=1) / size).sum()) / fine.measured)
    share = _SHARE_OF_RESIDUAL
    if problem.level >= _PATIENT_LEVEL:
        share = _PATIENT_SHARE
    elif problem.unknowns.shared.mask(Kind.NETWORK).any():
        share = _SHARE_WITH_NETWORK
    tolerance = max(share * min(np.sqrt(fine.loss), 1), _ROUNDING_ERRORS * problem.resolution)
    accurate, stable = bool(good_enough(error, tolerance, problem.level)), True
    # A fit can hide an unstable step by starting that window at rest, but not in derivatives.
    if accurate or problem.level >= STIFF_LEVEL or problem.implicit:
        coarse = sweep(problem, windows, point, derivatives)
        solved &= coarse.solved
        if team.any((coarse.amplification > 10).any()):
            fine = sweep(problem, windows, point, derivatives, halved=True)
            solved &= fine.solved
            stable = not team.any(
                (coarse.amplification > 10 * fine.amplification + 1)[solved].any()
            )
    return _Check(solved, int(team.sum((~solved).sum())), stable, stable and accurate, error)


def _turn_implicit(
    problem: Problem, windows: Windows, derivatives: Derivatives, explicit: _Check
) -> bool:
    """Go on with implicit steps if a few per sample solve what the explicit ones did not."""
    level, problem.implicit = problem.level, True
    for problem.level in range(STIFF_LEVEL):
        check = _halving(problem, windows, derivatives)
        agrees = check.accurate or (check.stable and check.error < _SMALL_ERROR)
        if agrees and check.failed <= explicit.failed - explicit.stable:
            return True
    problem.level, problem.implicit = level, False
    return False


def _finer_steps_help(problem: Problem, failed: Windows, derivatives: Derivatives) -> bool:
    """Tell a step that is too long to be stable from a solution that really blows up."""
    some = failed[np.argsort(failed.lengths, kind="stable")[: failed.lanes]]
    some = some[np.argsort(some.first)]
    level = problem.level
    try:
        for finer in sorted({min(level + extra, FINEST_LEVEL) for extra in _LOOK_AHEAD} - {level}):
            problem.level = finer
            if sweep(problem, some, problem.point(some), derivatives).any_solved:
                return True
        return False
    finally:
        problem.level = level
