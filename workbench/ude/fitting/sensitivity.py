"""What becomes of an error in a window's start. It decides how long windows can usefully be."""

import numpy as np

from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sweep import Derivatives, sweep
from workbench.ude.fitting.windows import Windows

_CHAOTIC_AMPLIFICATION = 300
_NUDGE, _FORGOTTEN = 0.03, 1e-3


def is_sensitive(problem: Problem, windows: Windows, derivatives: Derivatives) -> bool:
    """Whether a typical window amplifies it as chaos would."""
    result = sweep(problem, windows, problem.point(windows), derivatives)
    # A path that stays in range, and still fails, has overflowed in its derivatives.
    in_range = np.abs(result.path.residual).max(axis=1) < 10
    judged = np.logical_and.reduceat(in_range, windows.offsets[:-1])
    judged &= windows.lengths > windows.length / 2
    sensitive = ~result.solved | (result.amplification > _CHAOTIC_AMPLIFICATION)
    return problem.team.moments(sensitive[judged]).mean > 0.5


def forgets_its_start(problem: Problem, windows: Windows) -> bool:
    """Whether it dies out within half a window. Longer windows then hold no more information."""
    point, scale = problem.point(windows), problem.unknowns.state_scale
    nudge = _NUDGE * scale * np.random.default_rng(0).uniform(0.5, 1.5, len(scale))
    plain, nudged = (
        sweep(problem, windows, start, Derivatives.NONE).path.states
        for start in (point, point._replace(starts=point.starts + nudge))
    )
    late = windows.rows - windows.first.repeat(windows.lengths) >= windows.length / 2
    return problem.team.moments((nudged[late] - plain[late]) / nudge).rms < _FORGOTTEN
