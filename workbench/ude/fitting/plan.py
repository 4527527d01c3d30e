"""Set a fit up: everything that its options and data settle before the first step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from workbench.data.dataset import Dataset
from workbench.data.shares import share_of
from workbench.runtime.errors import MemoryLimitError
from workbench.runtime.events import warn
from workbench.runtime.memory import Budget
from workbench.runtime.team import Team
from workbench.ude.fitting import checks, scales, start
from workbench.ude.fitting.continuity import tied
from workbench.ude.fitting.footprint import FitFootprint
from workbench.ude.fitting.gauss_newton import GaussNewton
from workbench.ude.fitting.held_out import HeldOut
from workbench.ude.fitting.local import WINDOW_GROWTH, growing_lengths
from workbench.ude.fitting.method import Method
from workbench.ude.fitting.misfit import checked_weighing
from workbench.ude.fitting.objective import COARSEST_LEVEL, Objective, Resolution
from workbench.ude.fitting.options import Choice, Options, choose
from workbench.ude.fitting.passes import compile_meanwhile
from workbench.ude.fitting.problem import Problem, trace_for
from workbench.ude.fitting.runge_kutta import Tableau
from workbench.ude.fitting.sampling import FEW_SERIES, SHORTEST_STRETCH, Sampler
from workbench.ude.fitting.state import Stage
from workbench.ude.fitting.timeline import Rows
from workbench.ude.fitting.unknowns import Kind, Unknowns
from workbench.ude.fitting.values import Values
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE, networks
from workbench.ude.neural import Neural

_MOST_ROUGH_CHECKS = 100
# With hidden states, a network on the shortest windows can learn dynamics that blow up later.
_HIDDEN_WINDOW_FACTOR = 8
# Each length of step is compiled, and on fewer samples that costs more than long steps save.
_FEWEST_FOR_LONG_STEPS = 2**15
_STRETCH_IN_LAGS = 64


@dataclass(frozen=True, eq=False)
class Plan:
    model: UDE
    """As the user gave it."""
    options: Options
    choice: Choice
    sampler: Sampler
    first: tuple[Objective, Values]
    shortest: int
    pace: scales.Pace
    rows: Rows
    """Those of the first sample, on which sizes are judged."""
    held_out: HeldOut | None
    without_effect: tuple[str, ...]
    """Parameters in which the equations have no derivative at the start."""
    gathers: bool
    """Whether every process was given all series, and so gets all per-series parameters."""
    warnings: tuple[str, ...]
    footprint: FitFootprint

    @staticmethod
    def of(model: UDE, data: Dataset, options: Options, team: Team) -> "Plan":
        checks.check_data(model, data, validate := options.validate)
        doubts = checks.check_timing(model, data)
        weighing = checked_weighing(options.noise, options.log, options.robust, data)
        solver = None if options.solver is None else Tableau.of(options.solver)
        data, pool, gathers = share_of(data, team)
        traced, unknowns = trace_for(model, data), Unknowns.of(start.silenced(model))
        warnings = doubts + checks.check_parameters(unknowns, traced)
        series, samples = map(int, pool.sum([len(data), len(data.t)]))
        choice = choose(options, unknowns, series, samples)
        footprint = FitFootprint(Budget.now(options.memory_limit), data, traced, unknowns, options)
        choice, lanes, resident = footprint.fitted(choice, team)
        problem = Problem.of(traced, data, weighing, model.interpolation, pool, resident)
        warnings += checks.check_resolution(problem)

        implicit = bool(solver and solver.implicit)
        smooth = not (data.inputs or data.events)
        long_steps = samples >= _FEWEST_FOR_LONG_STEPS and smooth
        level = COARSEST_LEVEL if long_steps and (not solver or solver.interpolation) else 0
        pace, resolution = scales.pace_of(problem), Resolution(level, implicit)
        sampler = _sampler(problem, options, choice, unknowns, pace)
        objective = Objective(
            problem, unknowns, problem.first_misfit, lanes, resolution, solver, sampler.population
        )
        opening = _warm_up(options, choice) if choice.warms_up else choice
        early = _sampler(problem, options, opening, unknowns, pace) if choice.warms_up else sampler
        rows = early.first(early.sizes[0], _stretch(pace)).rows
        shortest = scales.shortest_window(problem, pace, rows)
        windows = early.first(early.sizes[0], min(options.window or shortest, problem.longest))
        compile_meanwhile(
            objective, windows, Values.first(objective).at(problem, windows), opening.method.slots
        )

        values = start.first_values(objective, rows)
        objective, natural = start.measure_with_positive_networks_sized(
            objective, values, rows, pace
        )
        without_effect = tuple(name for name, size in natural.items() if np.isinf(size).all())
        objective, held_out = tied(objective) if _can_tie(choice, sampler) else objective, None
        if validate is not None:
            checked_weighing(options.noise, weighing.log, options.robust, validate)
            validate, pool, _ = share_of(validate, team)
            other = Problem.of(
                traced, validate, weighing, problem.data.interpolation, pool, resident, problem
            )
            held_out = HeldOut.of(objective, other, shortest, options.window, options.seed)
        return Plan(
            *(model, options, choice, sampler, (objective, values), shortest, pace, rows, held_out),
            *(without_effect, gathers, tuple(warnings), footprint),
        )

    @property
    def problem(self) -> Problem:
        return self.sampler.problem

    @property
    def method(self) -> Method:
        return self.choice.method

    @property
    def noisy(self) -> bool:
        """Whether progress must be judged on a watched sample, and not step by step."""
        return self.sampler.minibatches or not self.method.monotone

    @property
    def longest(self) -> int:
        """The length that windows may grow to before the sample grows."""
        if self.sampler.stretches is not None:
            return self.sampler.stretches.length
        return min(self.options.window or self.problem.longest, self.problem.longest)

    @property
    def new_networks(self) -> dict[str, Neural]:
        return {name: net for name, net in networks(self.model).items() if not net.trained}

    @cached_property
    def warm_up(self) -> "Plan":
        """The plan while Gauss-Newton fits those parameters that it can afford."""
        choice = _warm_up(self.options, self.choice)
        return replace(self, choice=choice, sampler=self._sampler(self.options, choice))

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        """Physics before networks, and short windows before long ones."""
        objective, shortest, longest = self.first[0], self.shortest, self.longest
        is_weight = objective.unknowns.shared.mask(Kind.NETWORK)

        def ladder(first: int, last: int, trains_networks: bool) -> list[Stage]:
            lengths = (
                [longest] if self.options.window else growing_lengths(first, min(last, longest))
            )
            return [Stage(length, trains_networks) for length in lengths]

        has_physics = not is_weight.all() or not objective.starts_are_measured
        physics, rest = (
            ladder(shortest, WINDOW_GROWTH * shortest, False),
            ladder(shortest, longest, True),
        )
        if is_weight.any() and (self.problem.hidden or not self.new_networks):
            long = ladder(shortest * _HIDDEN_WINDOW_FACTOR, longest, True)
            short = [x._replace(optional=True) for x in rest if x.length < long[0].length]
            rest = short + long if self.new_networks else long
        return tuple(physics + rest if self.new_networks and has_physics else rest)

    @property
    def rough_steps(self) -> int:
        """For each leg but the last. However few steps are allowed, half are left for that one."""
        share = self.choice.max_steps // (2 * (len(self.stages) + len(self.sampler.sizes) - 1))
        return int(np.clip(share, 1, _MOST_ROUGH_CHECKS * self.method.steps_per_check))

    def sample(self, length: int) -> Windows:
        """The series that the early stages use."""
        return self.sampler.first(self.sampler.sizes[0], length)

    def empty_caches(self) -> None:
        for problem in (self.problem, *([self.held_out.problem] if self.held_out else [])):
            problem.cache.clear()

    def changed(self, change: Mapping[str, Any]) -> "Plan":
        """With another learning rate or batch size. A batch that would not fit is declined."""
        options, unknowns = (
            replace(self.options, **change, resample=True),
            self.first[0].unknowns,
        )
        series, team = self.problem.all_series, self.problem.team
        choice = choose(options, unknowns, series, int(team.sum(len(self.problem.data.t))))
        choice, refusal = (
            choice._replace(warms_up=self.choice.warms_up, notes=self.choice.notes),
            "",
        )
        try:
            self.footprint._replace(options=options).require(choice, self.first[0].lanes)
        except MemoryLimitError as error:
            refusal = str(error)
        if "batch_size" in change and team.any(refusal):
            warn(f"The batch size stays as it was. {refusal}")
            return self.changed({name: x for name, x in change.items() if name != "batch_size"})
        options = replace(options, resample=self.options.resample or options.batch_size is None)
        return replace(self, options=options, choice=choice, sampler=self._sampler(options, choice))

    def _sampler(self, options: Options, choice: Choice) -> Sampler:
        return _sampler(self.problem, options, choice, self.first[0].unknowns, self.pace)


def _warm_up(options: Options, choice: Choice) -> Choice:
    method = GaussNewton(choice.dense)
    return choice._replace(name="gauss-newton", method=method, batch_size=options.batch_size)


def _sampler(
    problem: Problem, options: Options, choice: Choice, unknowns: Unknowns, pace: scales.Pace
) -> Sampler:
    parameters = sum(slot.size for slot in choice.method.slots) or len(unknowns.shared)
    sampler = Sampler.of(problem, choice.batch_size, options.resample, options.seed, parameters)
    is_long = problem.all_series < FEW_SERIES and problem.longest > WINDOW_GROWTH * _stretch(pace)
    if is_long and _can_tie(choice, sampler) and not options.window:
        return sampler.in_stretches(_stretch(pace), options.seed, parameters)
    return sampler


def _stretch(pace: scales.Pace) -> int:
    return max(SHORTEST_STRETCH, _STRETCH_IN_LAGS * pace.lag)


def _can_tie(choice: Choice, sampler: Sampler) -> bool:
    """Ties join all the windows of a series, which only a step on all of them can honour."""
    return bool(choice.method.slots) and not (sampler.minibatches or choice.warms_up)
