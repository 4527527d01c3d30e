"""Choose the integration step from its local error, with code that is already compiled.

Windows are cut into short pieces that start on their path, and each piece is integrated again with
half the step. So chaos, which drives whole paths apart at any step, is not taken for error.
"""

from typing import NamedTuple

import numpy as np

from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.passes import Simulation, linearise, paths, simulate
from workbench.ude.fitting.unknowns import Kind, Point, Slot
from workbench.ude.fitting.values import Values
from workbench.ude.fitting.windows import Windows

FINEST_LEVEL = 10
# A jump in the equations makes the error fall slowly. Past this level, a small one will do.
PATIENT_LEVEL = 5
# An implicit step costs about as much as this many halvings of an explicit one.
STIFF_LEVEL = 5
_SMALL_ERROR = 1e-3
# Physics alone would turn the steps' error into biased parameters. A network takes most of it up.
_SHARE_OF_RESIDUAL, _SHARE_WITH_NETWORK, _PATIENT_SHARE = 3e-3, 1e-2, 9e-2
_ROUNDING_ERRORS = 10
_LOOK_AHEAD = (3, 6, 9)
_PIECE = 32


class _Check(NamedTuple):
    failed: tuple[Windows, Point]
    """The first piece that failed in each window."""
    failures: int
    stable: bool
    accurate: bool
    error: float


def good_enough(error: np.ndarray | float, tolerance: float, level: int) -> np.ndarray:
    """`error` is the change that halving the step makes, relative to the data's spread."""
    floor = _SMALL_ERROR if level >= PATIENT_LEVEL else 1e-8
    return np.less_equal(error, max(tolerance, floor))


def refine(
    objective: Objective, values: Values, windows: Windows, slots: tuple[Slot, ...]
) -> tuple[Objective, bool]:
    """Raise the level until the step hardly matters, and say whether any level is enough.

    It turns to implicit steps if they do better. `slots` are those of a JᵀJ that is compiled.
    """
    point = values.at(objective.problem, windows)
    may_switch = not (objective.resolution.implicit or objective.solver)
    while True:
        check, level = _check(objective, windows, point, slots), objective.resolution.level
        sound = check.stable and not check.failures
        settled = check.accurate and (sound or not _finer_steps_help(objective, check, slots))
        if may_switch and not sound and (settled or level >= STIFF_LEVEL):
            may_switch = False
            if implicit := _implicit(objective, windows, point, slots, check):
                objective = implicit
                continue
        if settled or level == FINEST_LEVEL:
            return objective, settled
        objective = objective.resolved(level=level + 1)


def _check(objective: Objective, windows: Windows, point: Point, slots: tuple[Slot, ...]) -> _Check:
    objective = objective._replace(ties=None)
    problem, level, halved = (
        objective.problem,
        objective.resolution.level,
        objective.resolved(halved=True),
    )
    whole = simulate(objective, windows, point)
    pieces, start, parent = _pieces(whole)
    coarse, fine = (simulate(each, pieces, start) for each in (objective, halved))
    share = _SHARE_OF_RESIDUAL
    if level >= PATIENT_LEVEL:
        share = _PATIENT_SHARE
    elif objective.unknowns.shared.mask(Kind.NETWORK).any():
        share = _SHARE_WITH_NETWORK
    tolerance = max(share * min(np.sqrt(fine.loss), 1), _ROUNDING_ERRORS * problem.resolution)
    # The local errors of a window add up, unless its whole path shows that the system damps them.
    error = _difference(coarse, fine, np.bincount(parent)[parent])
    if not good_enough(error, tolerance, level) and fine.totals.windows > whole.totals.windows:
        finer = simulate(halved, windows, point)
        error = min(
            error, _difference(whole, finer, 1) if whole.all_solved and finer.all_solved else error
        )
    accurate, stable, solved = (
        bool(good_enough(error, tolerance, level)),
        True,
        coarse.solved & fine.solved,
    )

    # A fit can hide an unstable step by starting that window at rest, but not in derivatives.
    if accurate or level >= STIFF_LEVEL or objective.resolution.implicit:
        linear = linearise(coarse, slots)
        solved &= linear.simulation.solved
        if problem.team.any(((amplification := linear.amplification) > 10).any()):
            linear = linearise(fine, slots)
            solved &= linear.simulation.solved
            stable = not problem.team.any(
                (amplification > 10 * linear.amplification + 1)[solved].any()
            )
    failed = np.flatnonzero(~solved)
    failed = failed[np.unique(parent[failed], return_index=True)[1]]
    failures = int(problem.team.sum(len(failed)))
    return _Check(pieces.select(failed, start), failures, stable, stable and accurate, error)


def _pieces(whole: Simulation) -> tuple[Windows, Point, np.ndarray]:
    """Those that start where the path is still finite, their starts, and each one's window."""
    windows, point = whole.windows, whole.point
    pieces = windows.recut(_PIECE)
    parent = np.searchsorted(windows.first, pieces.first, "right") - 1
    into, starts = pieces.first - windows.first[parent], point.starts[parent]
    if later := np.flatnonzero(into).tolist():
        starts[later] = paths(whole).states[(windows.offsets[parent] + into)[later]]
    kept = np.isfinite(starts).all(axis=1) | (into == 0)
    return *pieces.select(kept, point._replace(starts=starts)), parent[kept]


def _difference(coarse: Simulation, fine: Simulation, factor: np.ndarray | int) -> float:
    """The RMS change in the residuals, with each window's multiplied by `factor`."""
    lengths = coarse.windows.lengths
    rows = (coarse.solved & fine.solved).repeat(lengths)
    change = paths(coarse).residual[rows].astype(np.float64) - paths(fine).residual[rows]
    # A window far from its data is judged by its own size.
    weight = (factor**2 / np.maximum(fine.window_loss, 1)).repeat(lengths)[rows]
    return float(np.sqrt(fine.team.sum(((change**2).sum(axis=1) * weight).sum()) / fine.measured))


def _implicit(
    objective: Objective, windows: Windows, point: Point, slots: tuple[Slot, ...], explicit: _Check
) -> Objective | None:
    """With implicit steps, if a few for each sample solve what the explicit ones did not."""
    for level in range(STIFF_LEVEL):
        tried = objective.resolved(level=level, implicit=True)
        check = _check(tried, windows, point, slots)
        agrees = check.accurate or (check.stable and check.error < _SMALL_ERROR)
        if agrees and check.failures <= explicit.failures - explicit.stable:
            return tried
    return None


def _finer_steps_help(objective: Objective, check: _Check, slots: tuple[Slot, ...]) -> bool:
    """Tell a step that is too long to be stable from a solution that really blows up."""
    failed, point = check.failed
    some, level = failed.select(slice(_PIECE), point), objective.resolution.level
    for finer in sorted(
        {min(max(level, 0) + extra, FINEST_LEVEL) for extra in _LOOK_AHEAD} - {level}
    ):
        if linearise(simulate(objective.resolved(level=finer), *some), slots).simulation.any_solved:
            return True
    return False
