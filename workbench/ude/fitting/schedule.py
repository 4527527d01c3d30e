"""The order of a fit: physics before networks, short windows before long, few series before all."""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from workbench.ude.fitting import scales, start
from workbench.ude.fitting.descent import Descent, Step, Steps
from workbench.ude.fitting.method import Method, Status, Tolerance
from workbench.ude.fitting.own_unknowns import WINDOW_GROWTH, estimate_new, growing_lengths
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sampling import FEW_SERIES, WATCHED_SERIES, Sampler
from workbench.ude.fitting.step_size import FINEST_LEVEL, refine
from workbench.ude.fitting.sweep import Sweep, sweep
from workbench.ude.fitting.unknowns import Kind
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import networks

_ROUGH, _GROWING = Tolerance(1e-2, 1e-8), Tolerance(1e-3, 1e-9)
_FINAL_WITH_NETWORK, _FINAL = Tolerance(1e-4, 1e-10), Tolerance(1e-9)
_MOST_ROUGH_CHECKS = 100
# With hidden states, a network on the shortest windows can learn dynamics that blow up later.
_HIDDEN_WINDOW_FACTOR = 8
_FAIR_PHYSICS = 0.05
_CHAOTIC_AMPLIFICATION = 300
_EASING_ROUNDS = 3


class Stage(NamedTuple):
    length: int
    trains_networks: bool
    optional: bool = False
    """Skipped if the physics alone has done well."""


class Schedule:
    def __init__(
        self, problem: Problem, method: Method, sampler: Sampler, window: int | None, max_steps: int
    ) -> None:
        self.problem, self._method, self._sampler = problem, method, sampler
        data, model = problem.data, problem.unknowns.snapshot()
        self._new_networks = {name: net for name, net in networks(model).items() if not net.trained}
        self._size = sampler.sizes[0]
        self._rows = sampler.first(self._size, len(data.t)).rows
        self._pace = start.prepare(problem, self._rows)
        self.shortest = scales.shortest_window(problem, self._pace, self._rows)
        self._longest = min(window or len(data.t), int(data.lengths.max()))
        self._stages = self._plan(grow=window is None)
        self.stage = self._stages[0]
        # However few steps the user allows, half of them are left for the last stage.
        share = max_steps // (2 * (len(self._stages) + len(sampler.sizes) - 1))
        self._rough_steps = int(np.clip(share, 1, _MOST_ROUGH_CHECKS * method.steps_per_check))
        self.descent = Descent(problem, method, sampler, self.shortest)
        self.notes: list[str] = []

    @property
    def window(self) -> int:
        return self.stage.length

    def steps(self) -> Steps:
        problem, before = self.problem, None
        is_weight = problem.unknowns.shared.mask(Kind.NETWORK)
        for stage in self._stages:
            if (
                stage.optional
                and not self.stage.trains_networks
                and self.descent.score.loss < _FAIR_PHYSICS
            ):
                continue
            same_unknowns = before is not None and before.trains_networks == stage.trains_networks
            if not same_unknowns and stage.trains_networks and self._new_networks:
                start.start_new_networks(problem, self._new_networks, self._rows, self._pace)
            if not same_unknowns or self.descent.noisy:
                self._method.begin(~is_weight | stage.trains_networks)
            if same_unknowns and not (yield from self._lengthen(stage.length)):
                if stage.trains_networks:
                    break
                continue
            self.stage = before = stage
            windows = self._sample(self._size)
            if not same_unknowns:
                problem.level = 0
            refine(problem, self._sampler.first(FEW_SERIES, self.window), self._method.derivatives)
            if stage is not self._stages[-1]:
                yield from self._roughly(windows)
        if self.window < self._longest:
            self.notes.append(
                "The solution is so sensitive to its initial state that windows stayed at "
                f"{self.window} samples. Expect long predictions to drift, as chaotic ones do."
            )
        return (yield from self._finally(_FINAL_WITH_NETWORK if is_weight.any() else _FINAL))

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

    def _lengthen(self, length: int) -> Generator[Step, None, bool]:
        """Prepare for longer windows, or return false if they would be useless."""
        problem, windows = self.problem, self._sampler.first(self._size, length)
        for _ in range(_EASING_ROUNDS):
            result = sweep(
                problem,
                windows,
                problem.point(windows),
                self._method.derivatives,
            )
            if result.loss > 10 * self.descent.score.loss and _is_sensitive(result, windows):
                return (yield from self._attempt(windows))
            # A few windows that run away would outweigh all others, and undo what has been learned.
            loss = result.window_loss
            runaway = loss > max(
                1, 10 * self.descent.score.loss, 10 * np.median(loss.clip(max=1e30))
            )
            if not runaway.any() or self._sampler.minibatches:
                break
            yield from self._roughly(windows.recut(np.where(runaway, self.window, length)))
        return True

    def _attempt(self, windows: Windows) -> Generator[Step, None, bool]:
        """Growth from a small state is sensitive too, but can be fitted. Undo it all if not."""
        problem, score, worked = self.problem, self.descent.score, False
        before = problem.unknowns.values, problem.states.copy(), problem.per_series.copy()
        estimated = problem.estimated.copy()
        try:
            yield from self._roughly(windows)
            worked = self.descent.score.beats(score._replace(loss=10 * score.loss))
        finally:  # Also if the fit is stopped meanwhile.
            if not worked:
                self.descent.keep_best()
                problem.unknowns.values, problem.states, problem.per_series = before
                problem.estimated, self.descent.score = estimated, score
        return worked

    def _roughly(self, windows: Windows) -> Generator[Step, None, None]:
        problem = self.problem
        yield from self.descent.run(windows, _ROUGH, self._rough_steps)
        # The next windows start from these paths. Older estimates are out of date.
        result = sweep(problem, windows, problem.point(windows), self._method.derivatives)
        solved = result.solved.repeat(windows.lengths)
        problem.estimated[:] = False
        problem.estimated[windows.rows[solved]] = True
        problem.states[windows.rows[solved]] = result.path.states[solved]
        if problem.hidden:
            scales.measure(problem, self._rows, self._pace)

    def _finally(self, tolerance: Tolerance) -> Steps:
        problem, (*smaller, largest) = self.problem, self._sampler.sizes
        for size in smaller:
            yield from self.descent.run(self._sample(size), _GROWING, self._rough_steps)
        windows = self._sample(largest)
        while True:
            status = yield from self.descent.run(windows, tolerance, None)
            # The fitted equations may be quicker than those that the step was chosen for, and a
            # rare series that is too quick for it is among those that fit worst.
            losses, steps = self.descent.series_loss, (problem.level, problem.implicit)
            worst = np.argsort(-losses)[: min(FEW_SERIES, np.count_nonzero(~np.isnan(losses)))]
            typical = self._sampler.first(WATCHED_SERIES, self.window).series
            checked = Windows.cut(problem.data, np.union1d(typical, worst), self.window)
            if not refine(problem, checked, self._method.derivatives):
                self.notes.append(
                    f"With {2**FINEST_LEVEL:,} integration steps per sample, halving them still "
                    "changed the solution. The equations may be chaotic, which a shorter window "
                    "would mend."
                )
                return Status.STALLED
            if (problem.level, problem.implicit) == steps:
                return status

    def _sample(self, size: int) -> Windows:
        windows = self._sampler.first(size, self.window)
        estimate_new(self.problem, windows, self.shortest)
        return windows


def _is_sensitive(result: Sweep, windows: Windows) -> bool:
    """Whether a typical window amplifies an error in its start as chaos would."""

    # A path that stays in range, and still fails, has overflowed in its derivatives.
    bounded = np.logical_and.reduceat(
        np.abs(result.path.residual).max(axis=1) < 10, windows.offsets[:-1]
    )
    judged = bounded & (windows.lengths > windows.length / 2)
    sensitive = ~result.solved | (result.amplification > _CHAOTIC_AMPLIFICATION)
    return bool(judged.any() and sensitive[judged].mean() > 0.5)
