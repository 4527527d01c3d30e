"""Noisy steps end near a minimum at best. Gauss-Newton finishes them, at about their own cost."""

import numpy as np

from workbench.ude.fitting.gauss_newton import GaussNewton
from workbench.ude.fitting.gradient_methods import OptaxDescent
from workbench.ude.fitting.local import estimate_new
from workbench.ude.fitting.method import Request, Score, Status, Tolerance
from workbench.ude.fitting.plan import Plan
from workbench.ude.fitting.state import FitState

_GRADIENTS_PER_STEP, _FEWEST_STEPS, _MOST_STEPS = 5, 4, 150
_STILL_FALLING = Tolerance(1e-2, 1e-8)


def polished(plan: Plan, state: FitState, tolerance: Tolerance) -> FitState:
    """On all series, if memory allows. A loss that is still falling at the end has stalled."""
    if not isinstance(plan.method, OptaxDescent) or state.status != Status.CONVERGED:
        return state
    objective, method = state.objective, GaussNewton(plan.choice.dense)
    fits = plan.footprint.fits_all_series(plan.choice, objective.lanes)
    if not (method.slots and plan.problem.team.all(fits)):
        return state
    windows = plan.sampler.first(None, state.stage.length)
    values = estimate_new(objective, state.values, windows, plan.shortest)
    optimiser = method.init(values, np.ones(len(values.shared), bool))
    epochs = sum(row.series for row in state.history) // len(plan.sampler.order)
    for step in range(np.clip(epochs // _GRADIENTS_PER_STEP, _FEWEST_STEPS, _MOST_STEPS)):
        request = Request(windows, not step, tolerance)
        values, optimiser, found, verdict = method.step(objective, values, optimiser, request)
        if verdict:
            break
    falling = _STILL_FALLING.at(objective, found.loss) < optimiser.gains[-1] < np.inf
    status = verdict or (Status.STALLED if falling else Status.CONVERGED)
    return state._replace(values=values, score=Score.of(found), status=status)
