"""What becomes of an error in a window's start. It decides how long windows can usefully be."""

import numpy as np

from workbench.ude.fitting.passes import Simulation, linearise, paths, simulate
from workbench.ude.fitting.unknowns import Slot

# Some records of an experiment may be chaotic while others are calm.
_CHAOTIC_AMPLIFICATION, _CHAOTIC_SHARE = 300, 0.2
_NUDGE, _FORGOTTEN = 0.03, 1e-3


def is_sensitive(simulation: Simulation, slots: tuple[Slot, ...]) -> bool:
    """Whether many windows amplify it as chaos would."""
    linear, windows = linearise(simulation, slots), simulation.windows
    # A path that stays in range, and still fails, has overflowed in its derivatives.
    in_range = np.abs(paths(simulation).residual).max(axis=1) < 10
    judged = np.logical_and.reduceat(in_range, windows.offsets[:-1])
    judged &= windows.lengths > windows.length / 2
    sensitive = ~linear.simulation.solved | (linear.amplification > _CHAOTIC_AMPLIFICATION)
    return simulation.team.moments(sensitive[judged]).mean > _CHAOTIC_SHARE


def forgets_its_start(simulation: Simulation) -> bool:
    """Whether it dies out within half a window. Longer windows then hold no more information."""
    objective, windows, point = simulation.objective, simulation.windows, simulation.point
    scale = objective.unknowns.state_scale
    nudge = _NUDGE * scale * np.random.default_rng(0).uniform(0.5, 1.5, len(scale))
    nudged = simulate(objective, windows, point._replace(starts=point.starts + nudge))
    late = windows.rows - windows.first.repeat(windows.lengths) >= windows.length / 2
    change = paths(nudged).states[late] - paths(simulation).states[late]
    return simulation.team.moments(change / nudge).rms < _FORGOTTEN
