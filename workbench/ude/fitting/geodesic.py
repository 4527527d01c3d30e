"""Geodesic acceleration: try a costly step on a few windows, and bend it to follow the valley.

A network's loss has long curved valleys. A straight step leaves them, so it must be short, and on
many series each step is dear. But how far the paths stray from their linear model does not depend
on the noise in the data. A small part of the sample shows it, and shows how to undo it.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.passes import Linearisation, Simulation, linearise, paths, simulate
from workbench.ude.fitting.problem import columns_of
from workbench.ude.fitting.unknowns import Slot, Vector

MANY_WINDOWS = 512
_FEWEST_TRIED, _STRIDE = 64, 32
_SMALL_SHARE = 0.05
_CORRECTIONS = 2


def accelerated(
    here: Simulation,
    slots: tuple[Slot, ...],
    step: Vector,
    allowed: float,
    correction: Callable[[Linearisation], Vector],
) -> Vector | None:
    """A step that strays by a mean square under `allowed`, or None if it must be shorter.

    `correction` gives the damped step for a linearisation.
    """
    objective, count = here.objective._replace(ties=None), int(here.totals.windows)
    problem, shared = objective.problem, objective.unknowns.shared
    if problem.trains_lags or np.isfinite(objective.unknowns.per_series.sd).any():
        return step  # The trials below would not be fitted to their made-up data alone.
    stride = min(count // _FEWEST_TRIED, _STRIDE)
    before, _ = here.team.span(here.solved.sum())
    some, point = here.windows.select(
        np.flatnonzero(here.solved)[-before % stride :: stride], here.point
    )

    def after(step: Vector, objective: Objective) -> Simulation:
        return simulate(objective, some, point._replace(shared=shared.moved(point.shared, step)))

    step = shared.position(shared.moved(point.shared, step)) - shared.position(point.shared)
    start, nearby = (paths(after(x * step, objective)).observed for x in (0, _SMALL_SHARE))
    # The trials are fitted to made-up data: where the paths would go if they were linear.
    aim = (start + (nearby - start) / _SMALL_SHARE)[
        :, columns_of(problem.measured, problem.observed)
    ]
    made_up = problem.device_data.excerpt(some, aim)
    cache = {"constants": problem.cache["constants"]}
    aimed = objective._replace(problem=replace(problem, device_data=made_up, cache=cache))
    strayed = np.inf
    for corrections_left in range(_CORRECTIONS, -1, -1):
        result = after(step, aimed)
        if not result.all_solved or result.loss >= strayed:
            break
        if (strayed := result.loss) < allowed:
            return step
        if corrections_left:
            step = step + correction(linearise(result, slots))
    return None
