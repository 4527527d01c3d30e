"""Decide whether a fit should search for another start, and begin it again from a better one."""

import math

import numpy as np

from workbench.ude.fitting import start
from workbench.ude.fitting.diagnosis import Residuals, on_plateau, residuals_of
from workbench.ude.fitting.method import Status
from workbench.ude.fitting.passes import linearise, simulate
from workbench.ude.fitting.plan import Plan
from workbench.ude.fitting.sampling import FEW_SERIES
from workbench.ude.fitting.search import Found, Search, searched_size
from workbench.ude.fitting.state import FitState
from workbench.ude.fitting.unknowns import Kind
from workbench.ude.fitting.values import Values

MOST_SEARCHES = 3
_CLEARLY_BETTER = 0.9
_ROWS_JUDGED = 2**14
# The first is in steps of any size, and the others in explicit steps from sample to sample.
_CRAWL, _SEARCH_COST, _IMPLICIT_COST = 150, 600, 8


def can_search(plan: Plan, state: FitState) -> bool:
    wanted = plan.options.starts != 1 and state.searches < MOST_SEARCHES
    return wanted and searched_size(plan.model) > 0


def examined(plan: Plan, state: FitState) -> tuple[list[Residuals], dict[str, float]]:
    """On a sample: each quantity's residuals, and the parameters that lie on a plateau."""
    windows = plan.sampler.first(min(FEW_SERIES, plan.sampler.sizes[0]), state.stage.length)
    windows = windows[: max(_ROWS_JUDGED // windows.length, 1)]
    here = simulate(state.objective, windows, state.values.at(plan.problem, windows))
    residuals, slots = residuals_of(here), plan.method.slots
    if not slots and any(x.bad for x in residuals):  # Only then is it worth compiling.
        slots = plan.choice.dense
    physical = any(slot.kind == Kind.PHYSICS for slot in slots)
    return residuals, on_plateau(linearise(here, slots), plan.first[1].shared) if physical else {}


def is_doubtful(plan: Plan, state: FitState) -> bool:
    stalled = state.leg is None and state.status == Status.STALLED
    if stalled and plan.noisy:  # Its steps have failed, and would fail from another start too.
        return False
    residuals, flat = examined(plan, state)
    if plan.problem.hidden and state.is_chaotic:
        # A search can follow a hidden state only from the start of a series, and chaos soon loses
        # it. The search would take any fair fit for a poor one.
        return any(x.poor for x in residuals)
    if not state.objective.unknowns.shared.mask(Kind.PHYSICS).all():
        # A network may leave a faint pattern wherever it ends, and fitting it again is dear.
        return any(x.bad for x in residuals)
    return bool(stalled or state.score.failed or flat or any(x.patterned for x in residuals))


def may_have_wrong_sign(plan: Plan, state: FitState) -> bool:
    """A new network can drive a hidden state the wrong way, with the physics making up for it.

    No small step leads from there to the right sign, since the way is through a dead state.
    """
    may_retry = plan.options.starts == "auto" and not (state.mirrored or plan.noisy)
    if not (may_retry and plan.new_networks and plan.problem.hidden and is_doubtful(plan, state)):
        return False
    return any(x.visible for x in examined(plan, state)[0])


def is_crawling(plan: Plan, state: FitState) -> bool:
    """Whether Gauss-Newton has spent what a search costs, and still gets nowhere."""
    leg, resolution = state.leg, state.objective.resolution
    physical = state.objective.unknowns.shared.mask(Kind.PHYSICS).all()
    if leg is None or plan.noisy or not (plan.method.slots and physical):
        return False
    if leg.steps == _CRAWL:
        return is_doubtful(plan, state)
    cost = resolution.parts * (_IMPLICIT_COST if resolution.implicit else 1)
    due = leg.steps == math.ceil(_SEARCH_COST / cost)
    bad = due and (state.score.failed or any(x.bad for x in examined(plan, state)[0]))
    return bool(bad) and is_doubtful(plan, state)


def better_start(plan: Plan, state: FitState) -> tuple[FitState, Values | None]:
    """The state with a record of the search, and the values to begin again from, if any."""
    objective, problem = state.objective, plan.problem
    fitted = bool(state.history) and not plan.new_networks
    # With a new network silent, the one to beat is where the user's guess leads.
    present = (objective, state.values) if fitted else plan.first
    longest = state.stage.length if state.is_chaotic else plan.longest
    rng, found = np.random.default_rng([plan.options.seed, state.searches]), list[Found]()
    improves = False
    for implicit in (False, True):
        if not (search := Search(plan, implicit, longest, rng)).is_affordable:
            break
        found.append(latest := search.run(*present, held=fitted))
        reference = latest.reference if state.history else np.inf
        if fitted and not (np.isfinite(reference) or state.score.failed):  # It needs finer steps.
            reference = state.score.loss
        # Each process has searched its own series, and all follow the first.
        better = min(x.loss for x in found) < _CLEARLY_BETTER * reference
        improves, finite = map(bool, problem.team.each([better, np.isfinite(latest.loss)])[0])
        if improves or (finite and not objective.resolution.implicit):
            break
    if not found:
        return state._replace(searches=MOST_SEARCHES), None
    best = min(found, key=lambda x: x.loss)
    values = best.values._replace(shared=problem.team.each(best.values.shared)[0])
    again = improves and plan.options.starts == "auto"
    searches = state.searches + 1 if again else MOST_SEARCHES
    return state._replace(searches=searches, starts=best.table), values if improves else None


def begun_again(plan: Plan, state: FitState, fresh: FitState, values: Values) -> FitState:
    """`fresh`, from `values`. It keeps the fit so far as its rival."""
    objective, _ = start.measure_with_positive_networks_sized(
        fresh.objective._replace(lanes=state.objective.lanes), values, plan.rows, plan.pace
    )
    return fresh._replace(
        objective=objective,
        values=values,
        history=state.history,
        candidate=state.candidate,
        searches=state.searches,
        starts=state.starts,
        mirrored=state.mirrored,
        rival=state._replace(starts=None) if state.history else None,
    )


def better_of_two(state: FitState) -> FitState:
    """The present fit, or its rival from an earlier start if that did better."""
    if (rival := state.rival) is None:
        return state
    comparable = state.stage == rival.stage
    finished = state.leg is None and not state.agenda
    if (comparable or finished) and state.score.beats(rival.score):
        return state._replace(rival=None)
    kept = {name: getattr(state, name) for name in ("history", "candidate", "starts", "mirrored")}
    return rival._replace(**kept, searches=MOST_SEARCHES)
