"""The order of a fit: physics before networks, short windows before long, few series before all.

What is left to do is a tuple of tasks in the state. Each is a function from a state to a state,
which may start a leg of steps and put more tasks first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.ude.fitting import restart, scales, start
from workbench.ude.fitting.descent import advance, review, start_leg
from workbench.ude.fitting.horizon import forgets_its_start, is_sensitive
from workbench.ude.fitting.local import estimate_new, guided_starts, with_better_starts
from workbench.ude.fitting.method import Score, Status, Tolerance
from workbench.ude.fitting.noise import with_estimated_noise, with_suited_threshold
from workbench.ude.fitting.passes import Simulation, paths, simulate
from workbench.ude.fitting.plan import Plan
from workbench.ude.fitting.polish import polished
from workbench.ude.fitting.sampling import FEW_SERIES, WATCHED_SERIES
from workbench.ude.fitting.state import FitState, Stage
from workbench.ude.fitting.step_size import FINEST_LEVEL, refine
from workbench.ude.fitting.unknowns import Kind
from workbench.ude.fitting.windows import CPU_LANES, Windows

_ROUGH, _GROWING = Tolerance(1e-2, 1e-8), Tolerance(1e-3, 1e-9)
_FINAL_IF_RUGGED, _FINAL = Tolerance(1e-4, 1e-10), Tolerance(1e-9)
_FAIR_PHYSICS, _AS_GOOD = 0.05, 0.02
_EASING_ROUNDS = 3
_ROWS_CHECKED, _LONG_WINDOW = 2**13, 2048
# Noisy steps of full length would undo what Gauss-Newton has found.
_RATE_AFTER_WARM_UP = 1 / 32


def first_state(plan: Plan) -> FitState:
    agenda = (*map(Enter, range(len(plan.stages))), Grow(0))
    unseen = np.full(len(plan.problem.data), np.nan)
    return FitState(*plan.first, plan.stages[0], agenda, unseen, plan.choice.warms_up)


def next_step(plan: Plan, state: FitState, clock: Callable[[], float]) -> FitState:
    """The state after one more step. If the fit is over instead, it has no leg."""
    try:
        return _next_step(plan, state, clock)
    except start.NotFiniteError:
        if state.rival:
            return _next_step(plan, restart.better_of_two(state), clock)
        if not restart.can_search(plan, state):
            raise
        state, values = restart.better_start(plan, state)
        if values is None:
            raise
    return next_step(plan, restart.begun_again(plan, state, first_state(plan), values), clock)


def _next_step(plan: Plan, state: FitState, clock: Callable[[], float]) -> FitState:
    state = review(in_force(plan, state), state)
    if not state.history:
        start.check_start(state.objective, state.values)
        if plan.options.starts != "auto" and restart.can_search(plan, state):
            state = _searched(plan, state)
    elif restart.can_search(plan, state) and restart.is_crawling(plan, state):
        state = _searched(plan, restart.better_of_two(state))
    while state.leg is None and state.agenda:
        state = next_stage(plan, state)
        if state.leg is None and not state.agenda:
            state = _reconsidered(plan, polished(plan, state, _final_tolerance(state)))
    return state if state.leg is None else advance(in_force(plan, state), state, clock)


def _reconsidered(plan: Plan, state: FitState) -> FitState:
    state = restart.better_of_two(state)
    if restart.can_search(plan, state) and restart.is_doubtful(plan, state):
        state = _searched(plan, state)
    if not state.agenda and restart.may_have_wrong_sign(plan, state):
        state = state._replace(mirrored=True)
        return restart.begun_again(plan, state, first_state(plan), plan.first[1])
    return state


def _searched(plan: Plan, state: FitState) -> FitState:
    state, values = restart.better_start(plan, state)
    return state if values is None else restart.begun_again(plan, state, first_state(plan), values)


def next_stage(plan: Plan, state: FitState) -> FitState:
    task, *rest = state.agenda
    state = state._replace(agenda=tuple(rest))
    return task.run(plan if isinstance(task, EndWarmUp) else in_force(plan, state), state)


def in_force(plan: Plan, state: FitState) -> Plan:
    return plan.warm_up if state.warming_up else plan


def windows_still_grow(state: FitState) -> bool:
    return Grow(0) in state.agenda


def reopened(state: FitState, still_growing: bool) -> FitState:
    """Begin the present stage again, since the samples or the processes are now others."""
    agenda = (Reopen(still_growing),)
    return state._replace(agenda=agenda, leg=None, best=None, undo=None, waiting=state.waiting[:0])


def undo_attempt(state: FitState) -> FitState:
    """Go back to where an attempt on longer windows began, if one is under way."""
    if state.undo is None:
        return state
    return state._replace(score=state.undo[0], values=state.undo[1], undo=None, best=None)


@dataclass(frozen=True)
class Enter:
    """Move on to a stage."""

    stage: int

    def run(self, plan: Plan, state: FitState) -> FitState:
        stage, before = plan.stages[self.stage], state.stage
        if stage.optional and not before.trains_networks and state.score.loss < _FAIR_PHYSICS:
            return state
        opened = state.optimiser is not None
        if opened and before.trains_networks == stage.trains_networks:
            state = _with_new_optimiser(plan, state, stage) if plan.noisy else state
            return _then(state, Lengthen(self.stage, _EASING_ROUNDS))
        objective, values = state.objective, state.values
        if stage.trains_networks and plan.new_networks:
            objective, values = start.start_new_networks(
                objective, values, plan.new_networks, plan.rows, plan.pace, state.mirrored
            )
        level = 0 if objective.resolution.implicit else plan.first[0].resolution.level
        state = state._replace(objective=objective.resolved(level=level), values=values)
        return _open(plan, _with_new_optimiser(plan, state, stage), self.stage)


@dataclass(frozen=True)
class Reopen:
    """Go on from the shared parameters and the stage alone."""

    still_growing: bool

    def run(self, plan: Plan, state: FitState) -> FitState:
        state = _with_new_optimiser(plan, state, state.stage)
        if self.still_growing:
            # The stages may be others now. Go on from the last that has been reached.
            reached = state.stage.trains_networks, state.stage.length
            index = max(sum((x.trains_networks, x.length) <= reached for x in plan.stages) - 1, 0)
            later = (*map(Enter, range(index + 1, len(plan.stages))), Grow(0))
            return _open(plan, state._replace(agenda=later), index)
        state, windows = _sample(plan, state, plan.sampler.sizes[0])
        forgets = windows.length < plan.longest and forgets_its_start(_simulate(state, windows))
        return _then(state._replace(forgets=forgets), Grow(0))


@dataclass(frozen=True)
class Lengthen:
    """Prepare for the longer windows of a stage."""

    stage: int
    rounds: int

    def run(self, plan: Plan, state: FitState) -> FitState:
        if not self.rounds:
            return _open(plan, state, self.stage)
        score, length = state.score, plan.stages[self.stage].length
        longer = _simulate(state, plan.sample(length))
        # A few long windows cannot be shared among lanes and cores.
        slow = length >= _LONG_WINDOW and longer.totals.windows < CPU_LANES
        as_good = state.stage.trains_networks and not score.beats(Score.of(longer), _AS_GOOD)
        if (
            slow
            and as_good
            and forgets_its_start(_simulate(state, plan.sample(state.stage.length)))
        ):
            return state._replace(forgets=True, agenda=(Grow(0),))
        if longer.loss > 10 * score.loss and is_sensitive(longer, plan.method.slots):
            # Growth from a small state is sensitive too, but can be fitted. So try.
            state = _then(state._replace(undo=(score, state.values)), Judge(self.stage))
            return _roughly(plan, state, longer.windows)
        # A few windows that run away would outweigh all others, and undo what has been learned.
        loss = longer.window_loss
        runaway = loss > max(1, 10 * score.loss, 10 * longer.team.median(loss.clip(max=1e30)))
        if not longer.team.any(runaway.any()) or plan.sampler.minibatches:
            return _open(plan, state, self.stage)
        windows = longer.windows.recut(np.where(runaway, state.stage.length, length))
        return _roughly(plan, _then(state, Lengthen(self.stage, self.rounds - 1)), windows)


@dataclass(frozen=True)
class Judge:
    """Keep an attempt on longer windows, or take the system for chaotic and undo it."""

    stage: int

    def run(self, plan: Plan, state: FitState) -> FitState:
        assert state.undo is not None
        before = state.undo[0]
        if state.score.beats(Score(before.failed, 10 * before.loss)):
            return _open(plan, state._replace(undo=None), self.stage)
        ends_growth = plan.stages[self.stage].trains_networks
        return undo_attempt(state)._replace(agenda=(Grow(0),) if ends_growth else state.agenda)


@dataclass(frozen=True)
class KeepPaths:
    """The next windows start from these paths. Older estimates are out of date."""

    windows: Windows

    def run(self, plan: Plan, state: FitState) -> FitState:
        state = _guided(state, self.windows)
        found, objective = _simulate(state, self.windows), state.objective
        windows, table, states = self.windows, plan.problem.device_data, paths(found).states
        # What is kept for a series' first row is its start, which may be before that sample.
        earlier = table.span(windows)[0] < table.position(windows.first)
        states[windows.offsets[:-1][earlier]] = found.point.starts[earlier]
        solved = found.solved.repeat(windows.lengths)
        values = state.values._replace(current=np.zeros_like(state.values.current))
        values = values.with_states(windows.rows[solved], states[solved])
        if plan.problem.hidden:
            objective, _ = scales.measure(objective, values, plan.rows, plan.pace)
        return state._replace(objective=objective, values=values)


@dataclass(frozen=True)
class Grow:
    """Fit the sample of one of the sampler's sizes, now that windows have their final length."""

    size: int

    def run(self, plan: Plan, state: FitState) -> FitState:
        window, sizes = state.stage.length, plan.sampler.sizes
        if window < plan.longest and not (state.forgets or state.warnings):
            chaos = (
                "The solution is so sensitive to its initial state that windows stayed at "
                f"{window} samples. Expect long predictions to drift, as chaotic ones do, and "
                f"score the model with predict(horizon={window})."
            )
            state = state._replace(warnings=(chaos,))
        state, windows = _sample(plan, state, sizes[self.size])
        if self.size == len(sizes) - 1 and not state.warming_up:
            return _converge(plan, state, windows)
        following = Grow(self.size + 1) if self.size + 1 < len(sizes) else EndWarmUp()
        return start_leg(plan, _then(state, following), windows, _GROWING, plan.rough_steps)


@dataclass(frozen=True)
class EndWarmUp:
    """Hand over from Gauss-Newton to the method that trains every parameter."""

    def run(self, plan: Plan, state: FitState) -> FitState:
        state = _with_new_optimiser(plan, state._replace(warming_up=False), state.stage)
        state = _converge(plan, *_sample(plan, state, plan.sampler.sizes[-1]))
        assert state.leg is not None
        return state._replace(leg=state.leg._replace(rate=_RATE_AFTER_WARM_UP))


@dataclass(frozen=True)
class CheckSteps:
    """The fitted equations may be quicker than those that the step was chosen for.

    A rare series that is too quick for it is among those that fit worst.
    """

    windows: Windows

    def run(self, plan: Plan, state: FitState) -> FitState:
        problem, losses, window = plan.problem, state.series_loss, state.stage.length
        worst = np.argsort(-losses)[: min(FEW_SERIES, np.count_nonzero(~np.isnan(losses)))]
        worst = worst[losses[worst] >= np.sort(problem.team.gather(losses[worst]))[-FEW_SERIES:][0]]
        typical = plan.sampler.first(WATCHED_SERIES, window).series
        checked = Windows.cut(problem.data, np.union1d(typical, worst), window)
        if plan.sampler.stretches is not None:
            order = np.argsort(-_simulate(state, checked).window_loss)
            some = order[: _ROWS_CHECKED // window // 2 + 1], _spread(plan, checked, window)
            checked = checked[np.union1d(*some)]
        objective, settled = refine(state.objective, state.values, checked, plan.method.slots)
        finer, state = (
            objective.resolution != state.objective.resolution,
            state._replace(objective=objective),
        )
        if not settled:
            warning = (
                f"With {2**FINEST_LEVEL:,} integration steps per sample, halving them still "
                "changed the solution. The equations may be chaotic, which a shorter window would "
                "mend."
            )
            return state._replace(warnings=(*state.warnings, warning), status=Status.STALLED)
        tighter = with_suited_threshold(objective, state.values, self.windows)
        # The noise need be no more exact than the minimum that it was estimated at.
        rough = plan.noisy or objective.unknowns.shared.mask(Kind.NETWORK).any()
        estimated = with_estimated_noise(
            tighter or objective, state.values, self.windows, 0.1 if rough else 1e-4
        )
        if tighter := estimated or tighter:
            state = state._replace(objective=tighter, candidate=None)  # Its score is outdated.
        return _converge(plan, state, self.windows) if tighter or finer else _joined(plan, state)


def _joined(plan: Plan, state: FitState) -> FitState:
    """Lengthen the windows of a long record, until it fits as well in one piece."""
    problem, length = plan.problem, state.stage.length
    if plan.sampler.stretches is None or not plan.longest <= length < problem.longest:
        return state
    if state.score.failed or forgets_its_start(_simulate(state, plan.sample(length))):
        return state._replace(forgets=True)
    whole = _simulate(state, plan.sampler.first(None, problem.longest))
    if not state.score.beats(Score.of(whole), _AS_GOOD):
        return state._replace(forgets=True)
    longer = _simulate(state, plan.sampler.first(None, 4 * length))
    if longer.loss > 10 * state.score.loss and is_sensitive(longer, plan.method.slots):
        return state
    stage = state.stage._replace(length=min(4 * length, problem.longest))
    return _converge(plan, state._replace(stage=stage), longer.windows)


TASKS = (Enter, Reopen, Lengthen, Judge, KeepPaths, Grow, EndWarmUp, CheckSteps)


def _then(state: FitState, task: Any) -> FitState:
    return state._replace(agenda=(task, *state.agenda))


def _simulate(state: FitState, windows: Windows) -> Simulation:
    return simulate(state.objective, windows, state.values.at(state.objective.problem, windows))


def _with_new_optimiser(plan: Plan, state: FitState, stage: Stage) -> FitState:
    trained = ~state.objective.unknowns.shared.mask(Kind.NETWORK) | stage.trains_networks
    return state._replace(optimiser=plan.method.init(state.values, trained))


def _sample(plan: Plan, state: FitState, size: int) -> tuple[FitState, Windows]:
    """The first `size` series, with estimates of the local unknowns of the new ones."""
    objective, windows = state.objective, plan.sampler.first(size, state.stage.length)
    if not state.values.is_current(windows.first).all():
        state = _guided(state, windows)
    values = estimate_new(objective, state.values, windows, plan.shortest)
    return state._replace(values=values), windows


def _guided(state: FitState, windows: Windows) -> FitState:
    if not (state.objective.ties and windows.follows.any()):
        return state
    arguments = state.objective, state.values, windows
    return state._replace(values=with_better_starts(*arguments, guided_starts(*arguments)))


def _open(plan: Plan, state: FitState, index: int) -> FitState:
    stage = plan.stages[index]
    state, windows = _sample(plan, state._replace(stage=stage), plan.sampler.sizes[0])
    checked = plan.sampler.first(FEW_SERIES, stage.length)
    checked = checked[_spread(plan, checked, stage.length)]
    objective, _ = refine(state.objective, state.values, checked, plan.method.slots)
    state = state._replace(objective=objective)
    return _roughly(plan, state, windows) if index < len(plan.stages) - 1 else state


def _spread(plan: Plan, windows: Windows, length: int) -> np.ndarray:
    """Evenly spaced windows, as many as it takes to judge the integration step."""
    before, count = plan.problem.team.span(len(windows))
    stride = max(count * length // _ROWS_CHECKED, 1)
    return np.arange(-before % stride, len(windows), stride)


def _roughly(plan: Plan, state: FitState, windows: Windows) -> FitState:
    return start_leg(plan, _then(state, KeepPaths(windows)), windows, _ROUGH, plan.rough_steps)


def _converge(plan: Plan, state: FitState, windows: Windows) -> FitState:
    return start_leg(
        plan, _then(state, CheckSteps(windows)), windows, _final_tolerance(state), None
    )


def _final_tolerance(state: FitState) -> Tolerance:
    has_network = state.objective.unknowns.shared.mask(Kind.NETWORK).any()
    return _FINAL_IF_RUGGED if has_network or state.is_chaotic else _FINAL
