"""The order of a fit: physics before networks, short windows before long, few series before all."""

from typing import Any, NamedTuple

import numpy as np

from workbench.ude.fitting import scales, start
from workbench.ude.fitting.descent import Descent, Step
from workbench.ude.fitting.method import Method, Score, Status, Tolerance
from workbench.ude.fitting.own_unknowns import WINDOW_GROWTH, estimate_new, growing_lengths, reweigh
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sampling import FEW_SERIES, WATCHED_SERIES, Sampler
from workbench.ude.fitting.sensitivity import forgets_its_start, is_sensitive
from workbench.ude.fitting.step_size import FINEST_LEVEL, refine
from workbench.ude.fitting.sweep import Derivatives, compile_meanwhile, sweep
from workbench.ude.fitting.unknowns import Kind
from workbench.ude.fitting.windows import LANES, Windows
from workbench.ude.model import networks

_ROUGH, _GROWING = Tolerance(1e-2, 1e-8), Tolerance(1e-3, 1e-9)
_FINAL_WITH_NETWORK, _FINAL = Tolerance(1e-4, 1e-10), Tolerance(1e-9)
_MOST_ROUGH_CHECKS = 100
# With hidden states, a network on the shortest windows can learn dynamics that blow up later.
_HIDDEN_WINDOW_FACTOR = 8
_FAIR_PHYSICS = 0.05
_EASING_ROUNDS = 3
_ROWS_CHECKED, _LONG_WINDOW = 2**13, 2048


class Stage(NamedTuple):
    length: int
    trains_networks: bool
    optional: bool = False
    """Skipped if the physics alone has done well."""


class Undo(NamedTuple):
    score: Score
    values: np.ndarray
    states: np.ndarray
    per_series: np.ndarray
    estimated: np.ndarray


class Schedule:
    """What is left to do is plain data, so a checkpoint can hold it.

    Each task on the agenda names a method, which may start a descent and put more tasks first.
    """

    def __init__(
        self, problem: Problem, method: Method, sampler: Sampler, window: int | None, max_steps: int
    ) -> None:
        self.problem, self._method, self.sampler = problem, method, sampler
        model = problem.unknowns.snapshot()
        self._new_networks = {name: net for name, net in networks(model).items() if not net.trained}

        self._rows = sampler.first(self._size, problem.longest).rows
        self._pace = scales.pace_of(problem)
        self.shortest = scales.shortest_window(problem, self._pace, self._rows)
        self._longest = min(window or problem.longest, problem.longest)
        first = sampler.first(self._size, min(window or self.shortest, self._longest))
        compile_meanwhile(problem, first, method.derivatives)
        start.prepare(problem, self._rows, self._pace)
        self._stages = self._plan(grow=window is None)
        self.stage = self._stages[0]
        # However few steps the user allows, half of them are left for the last stage.
        share = max_steps // (2 * (len(self._stages) + len(sampler.sizes) - 1))
        self._rough_steps = int(np.clip(share, 1, _MOST_ROUGH_CHECKS * method.steps_per_check))
        self.descent = Descent(problem, method, sampler, self.shortest)
        self.notes: list[str] = []
        self._agenda: list[tuple[Any, ...]] = [
            *(("enter", index) for index in range(len(self._stages))),
            ("finish",),
        ]
        self._opened = False
        self._undo: Undo | None = None
        self.forgets = False
        """Whether windows stopped growing because each forgets its start."""

    @property
    def window(self) -> int:
        return self.stage.length

    @property
    def _size(self) -> int:
        """The series that the early stages use."""
        return self.sampler.sizes[0]

    def step(self) -> Step | None:
        """The fit's next step, or None once it is over."""
        while (step := self.descent.step()) is None and self._agenda:
            task, *arguments = self._agenda.pop(0)
            getattr(self, f"_{task}")(*arguments)
        return step

    def outline(self) -> list[tuple[Any, ...]]:
        """An agenda that begins the present stage again, and refers to no series."""
        tasks = [task for task in self._agenda if task[0] in {"enter", "finish", "grow"}]
        later = [("enter", task[1]) for task in self._agenda if task[0] in {"lengthen", "judge"}]
        ending = [] if ("finish",) in tasks else [("converge",)]
        return [("reopen", self._stages.index(self.stage), bool(ending)), *later, *tasks, *ending]

    def follow(self, outline: list[tuple[Any, ...]]) -> None:
        self._agenda = outline

    def resample(self) -> None:
        """Begin the present stage again, since the sampler now gives other samples."""
        if self._opened:
            self.descent.abandon()
            first, *rest = self.outline()
            self._agenda, self._undo = [first, *([("finish",)] if first[2] else rest)], None

    def undo_attempt(self) -> None:
        """Go back to where an attempt on longer windows began, if one is under way."""
        if self._undo is not None:
            self.descent.keep_best()
            problem, (self.descent.score, *kept), self._undo = self.problem, self._undo, None
            problem.unknowns.values, problem.states, problem.per_series, problem.estimated = kept

    def _plan(self, grow: bool) -> list[Stage]:
        problem, longest = self.problem, self._longest
        is_weight = problem.unknowns.shared.mask(Kind.NETWORK)

        def ladder(first: int, last: int, trains_networks: bool) -> list[Stage]:
            lengths = growing_lengths(first, min(last, longest)) if grow else [longest]
            return [Stage(length, trains_networks) for length in lengths]

        has_physics = not is_weight.all() or not problem.has_own_guess
        physics = ladder(self.shortest, WINDOW_GROWTH * self.shortest, False)
        rest = ladder(self.shortest, longest, True)
        if is_weight.any() and (problem.hidden or not self._new_networks):
            long = ladder(self.shortest * _HIDDEN_WINDOW_FACTOR, longest, True)
            short = [
                stage._replace(optional=True) for stage in rest if stage.length < long[0].length
            ]
            rest = short + long if self._new_networks else long
        return physics + rest if self._new_networks and has_physics else rest

    def _then(self, task: str, *arguments: Any) -> None:
        self._agenda.insert(0, (task, *arguments))

    def _enter(self, index: int) -> None:
        problem, stage, before = self.problem, self._stages[index], self.stage
        if (
            stage.optional
            and not before.trains_networks
            and self.descent.score.loss < _FAIR_PHYSICS
        ):
            return
        same_unknowns = self._opened and before.trains_networks == stage.trains_networks
        if not same_unknowns and stage.trains_networks and self._new_networks:
            start.start_new_networks(problem, self._new_networks, self._rows, self._pace)
        if not same_unknowns or self.descent.noisy:
            self._method.begin(~problem.unknowns.shared.mask(Kind.NETWORK) | stage.trains_networks)
        if same_unknowns:
            self._lengthen(index, _EASING_ROUNDS)
        else:
            self._open(index, afresh=True)

    def _open(self, index: int, afresh: bool = False) -> None:
        self.stage, self._opened = self._stages[index], True
        problem, windows = self.problem, self._sample(self._size)
        if afresh:
            problem.level = 0
        checked = self.sampler.first(FEW_SERIES, self.window)
        before, count = problem.team.span(len(checked))
        stride = max(count * self.window // _ROWS_CHECKED, 1)
        refine(
            problem,
            checked[np.arange(-before % stride, len(checked), stride)],
            self._method.derivatives,
        )
        if index < len(self._stages) - 1:
            self._roughly(windows)

    def _reopen(self, index: int, growth_is_over: bool) -> None:
        """Go on from shared parameters alone, as another number of processes must."""
        self.stage, self._opened = self._stages[index], True
        is_weight = self.problem.unknowns.shared.mask(Kind.NETWORK)
        self._method.begin(~is_weight | self.stage.trains_networks)
        if growth_is_over:
            self.forgets = self.window < self._longest and forgets_its_start(
                self.problem, self._sample(self._size)
            )
        else:
            self._open(index)

    def _lengthen(self, index: int, rounds: int) -> None:
        """Prepare for the longer windows of a stage."""
        if not rounds:
            return self._open(index)
        problem, score, length = self.problem, self.descent.score, self._stages[index].length
        windows, team = self.sampler.first(self._size, length), problem.team
        result = sweep(problem, windows, problem.point(windows), Derivatives.NONE)
        # A few long windows cannot be shared among lanes and cores.
        slow = length >= _LONG_WINDOW and result.totals.windows < LANES
        if slow and self.stage.trains_networks and result.loss < 1.02 * score.loss:
            self.forgets = forgets_its_start(problem, self.sampler.first(self._size, self.window))
            if self.forgets:
                self._agenda = [("finish",)]
                return None
        if result.loss > 10 * score.loss and is_sensitive(
            problem, windows, self._method.derivatives
        ):
            # Growth from a small state is sensitive too, but can be fitted. So try.
            own = problem.states, problem.per_series, problem.estimated
            self._undo = Undo(score, problem.unknowns.values, *map(np.copy, own))
            self._then("judge", index, score)
            return self._roughly(windows)
        # A few windows that run away would outweigh all others, and undo what has been learned.
        loss = result.window_loss
        runaway = loss > max(1, 10 * score.loss, 10 * team.median(loss.clip(max=1e30)))
        if not team.any(runaway.any()) or self.sampler.minibatches:
            return self._open(index)
        self._then("lengthen", index, rounds - 1)
        return self._roughly(windows.recut(np.where(runaway, self.window, length)))

    def _judge(self, index: int, before: Score) -> None:
        if self.descent.score.beats(before._replace(loss=10 * before.loss)):
            self._undo = None
            self._open(index)
        else:
            self.undo_attempt()
            if self._stages[index].trains_networks:
                self._agenda = [("finish",)]

    def _roughly(self, windows: Windows) -> None:
        self.descent.start(windows, _ROUGH, self._rough_steps)
        self._then("keep_paths", windows)

    def _keep_paths(self, windows: Windows) -> None:
        """The next windows start from these paths. Older estimates are out of date."""
        problem = self.problem
        result = sweep(problem, windows, problem.point(windows), Derivatives.NONE)
        solved = result.solved.repeat(windows.lengths)
        problem.estimated[:] = False
        problem.estimated[windows.rows[solved]] = True
        problem.states[windows.rows[solved]] = result.path.states[solved]
        if problem.hidden:
            scales.measure(problem, self._rows, self._pace)

    def _finish(self) -> None:
        if self.window < self._longest and not (self.forgets or self.notes):
            self.notes.append(
                "The solution is so sensitive to its initial state that windows stayed at "
                f"{self.window} samples. Expect long predictions to drift, as chaotic ones do."
            )
        self._agenda = [*(("grow", size) for size in self.sampler.sizes[:-1]), ("converge",)]

    def _grow(self, size: int) -> None:
        self.descent.start(self._sample(size), _GROWING, self._rough_steps)

    def _converge(self, windows: Windows | None = None) -> None:
        windows = self._sample(self.sampler.sizes[-1]) if windows is None else windows
        has_network = self.problem.unknowns.shared.mask(Kind.NETWORK).any()
        self.descent.start(windows, _FINAL_WITH_NETWORK if has_network else _FINAL, None)
        self._then("check_steps", windows)

    def _check_steps(self, windows: Windows) -> None:
        """The fitted equations may be quicker than those that the step was chosen for.

        A rare series that is too quick for it is among those that fit worst.
        """
        problem, losses = self.problem, self.descent.series_loss
        steps = problem.level, problem.implicit
        worst = np.argsort(-losses)[: min(FEW_SERIES, np.count_nonzero(~np.isnan(losses)))]
        worst = worst[losses[worst] >= np.sort(problem.team.gather(losses[worst]))[-FEW_SERIES:][0]]
        typical = self.sampler.first(WATCHED_SERIES, self.window).series
        checked = Windows.cut(problem.data, np.union1d(typical, worst), self.window)
        if not refine(problem, checked, self._method.derivatives):
            self.notes.append(
                f"With {2**FINEST_LEVEL:,} integration steps per sample, halving them still "
                "changed the solution. The equations may be chaotic, which a shorter window would "
                "mend."
            )
            self.descent.status = Status.STALLED
        elif reweigh(problem, windows) or (problem.level, problem.implicit) != steps:
            self._converge(windows)

    def _sample(self, size: int) -> Windows:
        windows = self.sampler.first(size, self.window)
        estimate_new(self.problem, windows, self.shortest)
        return windows
