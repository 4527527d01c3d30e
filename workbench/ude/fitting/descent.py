"""Take steps on one sample until they stop paying: `advance` takes one, and `review` judges."""

from collections.abc import Callable

import numpy as np

from workbench.ude.fitting import penalty
from workbench.ude.fitting.continuity import reweighted, treads_water
from workbench.ude.fitting.gradient_methods import LimitedMemoryBfgs, downhill_gain
from workbench.ude.fitting.local import estimate_new, settle
from workbench.ude.fitting.method import Request, Score, Status, Tolerance
from workbench.ude.fitting.passes import linearise, simulate
from workbench.ude.fitting.plan import Plan
from workbench.ude.fitting.schur import Reduced
from workbench.ude.fitting.start import NotFiniteError
from workbench.ude.fitting.state import Best, Candidate, FitState, Leg, Row
from workbench.ude.fitting.unknowns import Kind, Vector
from workbench.ude.fitting.windows import Windows

# Noisy steps cannot resolve a finer change than this share of the loss.
_PLATEAU = 2e-3
_MUCH_LEFT = 0.3
_LEAST_RATE, _LEAST_ROUGH_RATE = 1 / 200, 1 / 3
_ROUGH_BATCH_WINDOWS, _ROUGH_WATCHED_WINDOWS = 64, 256
_NOTABLE_CHANGE_OF_PENALTY = 0.1


def start_leg(
    plan: Plan, state: FitState, windows: Windows, tolerance: Tolerance, limit: int | None
) -> FitState:
    watched = windows
    if plan.noisy:
        if limit is not None:
            rng = state.rng(plan.options.seed, purpose=0)
            watched = plan.sampler.thinned(windows, _ROUGH_WATCHED_WINDOWS, rng)
        state = _watch(state, watched)
        state = state._replace(best=Best(state.score, state.values.shared, watched))
    milestone = _penalised(state, state.score, state.values.shared)
    return state._replace(leg=Leg(windows, watched, tolerance, limit, milestone))


def advance(plan: Plan, state: FitState, clock: Callable[[], float]) -> FitState:
    """One step of the method, and its row of the history."""
    leg, team = state.leg, plan.problem.team
    assert leg is not None
    request = Request(leg.sample, leg.fresh, leg.tolerance)
    if plan.noisy:
        state, batch = _next_batch(plan, state, leg)
        request = Request(batch, True, None, leg.rate, plan.sampler.population)
    values, optimiser, found, verdict = plan.method.step(
        state.objective, state.values, state.optimiser, request
    )
    if not found.any_solved and team.all(np.isnan(state.series_loss).all()):
        raise NotFiniteError(
            "With the starting values, every series or its derivative stops being finite "
            f"within {leg.sample.length} samples. Check the signs and sizes in params, keep the "
            "arguments of roots and logarithms above zero, or pass a shorter window."
        )
    windows, score, series_loss = request.windows, Score.of(found), state.series_loss.copy()
    cost, count = (np.bincount(windows.owner, part) for part in (found.cost, found.count))
    series_loss[windows.distinct_series] = cost / count.clip(min=1)
    objective = state.objective
    if objective.ties and found.any_solved and not verdict:
        objective = objective._replace(ties=reweighted(found))
        losses = [*(row.loss for row in state.history[-2:]), score.loss]
        tied = team.any(len(found.junctions) > 0) and optimiser.moved and leg.steps > 1
        verdict = Status.CONVERGED if tied and treads_water(losses, optimiser.gains) else None
    state = state._replace(
        objective=objective,
        values=values,
        optimiser=optimiser,
        leg=leg._replace(steps=leg.steps + 1, fresh=False, verdict=verdict),
        score=state.score if plan.noisy else score,
        series_loss=series_loss,
    )
    step, held_out = len(state.history) + 1, None
    if plan.held_out and (step - 1) % plan.method.steps_per_check == 0:
        state, (_, held_out) = check_held_out(plan, state, step, score)
    series = plan.sampler.batch_size if plan.noisy else _series_in(plan, windows)
    row = Row(step, clock(), score.loss, held_out, series, windows.length, score.failed)
    return state._replace(history=(*state.history, row))


def review(plan: Plan, state: FitState) -> FitState:
    """End the leg if more steps on it are pointless."""
    if (leg := state.leg) is None or not leg.steps:
        return state
    checks, between = divmod(leg.steps, plan.method.steps_per_check)
    if plan.noisy and not between:
        state = _look_for_plateau(plan, state, leg)
    assert state.leg is not None
    # Gauss-Newton sets the penalty at every step. For the others, a JᵀJ is dear.
    if not plan.method.slots:
        if plan.noisy:
            due = (checks, between) == (1, 0) or state.leg.rate != leg.rate
        else:
            due = leg.verdict == Status.CONVERGED or (not between and checks.bit_count() == 1)
        state = _with_new_penalty(plan, state, state.leg) if due else state
    assert state.leg is not None
    if not (status := state.leg.verdict) and leg.steps != leg.limit:
        return state
    state = state._replace(leg=None, status=status or Status.OUT_OF_STEPS)
    return _watch(keep_best(state), leg.sample) if plan.noisy else state


def keep_best(state: FitState) -> FitState:
    """Go back to the best model of a noisy descent, if the last one is clearly worse."""
    if (best := state.best) is None:
        return state
    state = _watch(state._replace(best=None), best.windows)
    if _beats_present(state, best, _PLATEAU):
        return _watch(
            state._replace(values=state.values._replace(shared=best.shared)), best.windows
        )
    return state


def check_held_out(
    plan: Plan, state: FitState, step: int, training: Score
) -> tuple[FitState, Score]:
    """Score the present model, and remember it if it is the best so far."""
    assert plan.held_out is not None
    score = plan.held_out.score(state.objective, state.values.shared)
    if state.candidate is None or score.beats(state.candidate.score):
        model = state.objective.unknowns.model_at(state.values.shared)
        state = state._replace(candidate=Candidate(score, training, step, model))
    return state, score


def _next_batch(plan: Plan, state: FitState, leg: Leg) -> tuple[FitState, Windows]:
    windows, sampler, rng = leg.sample, plan.sampler, state.rng(plan.options.seed, purpose=1)
    if sampler.minibatches:
        batch, waiting = sampler.next_batch(state.waiting, rng)
        windows, state = sampler.windows(batch, windows.length), state._replace(waiting=waiting)
    if leg.limit is not None:  # Short windows are many, and a rough step needs only a few.
        windows = sampler.thinned(
            windows, max(_series_in(plan, windows), _ROUGH_BATCH_WINDOWS), rng
        )
    values = estimate_new(state.objective, state.values, windows, plan.shortest)
    return state._replace(values=values), windows


def _series_in(plan: Plan, windows: Windows) -> int:
    return int(plan.problem.team.sum(len(windows.distinct_series)))


def _watch(state: FitState, windows: Windows) -> FitState:
    objective, values = state.objective, state.values
    point = settle(objective, windows, values.at(objective.problem, windows), iterations=2)
    score = Score.of(simulate(objective, windows, point))
    return state._replace(values=values.keeping(windows, point), score=score)


def _penalised(state: FitState, score: Score, shared: Vector) -> Score:
    prior = state.objective.prior(shared, state.values.penalty)
    return score._replace(loss=score.loss + float(prior.cost.sum()))


def _beats_present(state: FitState, best: Best, margin: float) -> bool:
    present = _penalised(state, state.score, state.values.shared)
    return _penalised(state, best.score, best.shared).beats(present, margin)


def _look_for_plateau(plan: Plan, state: FitState, leg: Leg) -> FitState:
    """Halve the step length whenever the objective on the watched sample stops falling."""
    state, milestone, is_last = _watch(state, leg.watched), leg.milestone, leg.limit is None
    best, present = state.best, _penalised(state, state.score, state.values.shared)
    if best is None or not _beats_present(state, best, 0):
        state = state._replace(best=(best := Best(state.score, state.values.shared, leg.watched)))
    fall = max(_PLATEAU * milestone.loss, leg.tolerance.at(state.objective, milestone.loss))
    if present.beats(milestone, fall / milestone.loss if 0 < milestone.loss < np.inf else 0):
        return state._replace(leg=leg._replace(milestone=present, waited=0))
    if leg.waited + 1 < (plan.method.patience if is_last else 2):
        return state._replace(leg=leg._replace(waited=leg.waited + 1))
    if _beats_present(state, best, 0.5):  # It is diverging, not just noisy.
        state = state._replace(values=state.values._replace(shared=best.shared))
    leg = leg._replace(rate=leg.rate / 2, waited=0)
    if not is_last and leg.rate < _LEAST_ROUGH_RATE:
        leg = leg._replace(verdict=Status.CONVERGED)
    elif leg.rate < _LEAST_RATE:
        state = keep_best(state)
        leg = leg._replace(verdict=_plateau_status(plan, state, leg.watched))
    return state._replace(leg=leg)


def _plateau_status(plan: Plan, state: FitState, watched: Windows) -> Status:
    objective, values, loss = state.objective, state.values, state.score.loss
    trained = np.ones(len(values.shared), bool)
    # Any part of the data offers a little gain, by chance.
    count = simulate(objective, watched, values.at(plan.problem, watched)).measured
    chance = plan.sampler.minibatches / count
    if downhill_gain(objective, values, watched, trained) >= Tolerance(0.02 + 10 * chance, 1e-6).at(
        objective, loss
    ):
        return Status.STALLED
    # The gradient alone misses a gain that lies along a narrow valley, so try steps without noise.
    method = plan.method if plan.method.monotone else LimitedMemoryBfgs()
    optimiser, least = method.init(values, trained), loss
    for step in range(6 * method.steps_per_check):
        request = Request(watched, not step, None, population=plan.sampler.population)
        values, optimiser, found, _ = method.step(objective, values, optimiser, request)
        least = min(least, found.loss)
    much = Tolerance(_MUCH_LEFT + len(trained) * chance, 1e-5).at(objective, loss)
    return Status.CONVERGED if loss - least < much else Status.STALLED


def _with_new_penalty(plan: Plan, state: FitState, leg: Leg) -> FitState:
    """By the same rule as Gauss-Newton's, on a sample. A leg goes on if its objective changes."""
    objective, values, slots = state.objective, state.values, plan.choice.dense
    if not (state.stage.trains_networks and objective.unknowns.shared.mask(Kind.NETWORK).any()):
        return state
    windows = leg.watched if plan.noisy else plan.sample(leg.sample.length)
    if not (here := simulate(objective, windows, values.at(plan.problem, windows))).any_solved:
        return state
    population = plan.sampler.population
    new = here.loss / population  # As if each weight's prior had unit variance.
    if leg.limit is None and any(slot.kind == Kind.NETWORK for slot in slots):
        linear = linearise(here, slots)
        new = penalty.by_evidence(linear, Reduced(linear, 0.0).matrix, values.penalty, population)
    change = abs(new - values.penalty)
    effect = change * objective.strain(values.shared)
    if change < _NOTABLE_CHANGE_OF_PENALTY * new or effect < leg.tolerance.at(objective, here.loss):
        return state
    state = state._replace(values=values._replace(penalty=new))
    if plan.noisy and state.best:
        leg = leg._replace(milestone=_penalised(state, state.best.score, state.best.shared))
    return state._replace(leg=leg if plan.noisy else leg._replace(fresh=True, verdict=None))
