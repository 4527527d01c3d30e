"""The order of a fit: physics before networks, short windows before long, few series before all."""

from collections.abc import Generator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, TypeAlias

import numpy as np

from workbench.runtime.errors import WorkbenchError
from workbench.ude.fitting import scales, start
from workbench.ude.fitting.gradient_methods import OptaxDescent, downhill_gain
from workbench.ude.fitting.method import Method, Score, Status, Tolerance
from workbench.ude.fitting.monitor import MONITORED_SERIES, training_score
from workbench.ude.fitting.own_unknowns import estimate, growing_lengths
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.step_size import FINEST_LEVEL, refine
from workbench.ude.fitting.sweep import Derivatives, sweep
from workbench.ude.fitting.unknowns import Kind
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import networks

_FIRST_SERIES = 32
_VALUES_PER_UNKNOWN = 16
_SAMPLE_GROWTH = 4
_ROUGH, _ROUGH_CHECKS = Tolerance(1e-2, 1e-8), 30
_GROWING = Tolerance(1e-3, 1e-9)
_FINAL_WITH_NETWORK, _FINAL = Tolerance(1e-4, 1e-10), Tolerance(1e-9)
_PLATEAU = 2e-3
_LEAST_RATE = 1 / 200
# With hidden states, a network on the shortest windows can learn dynamics that blow up later.
_NETWORK_WINDOW_FACTOR = 8
_CHAOTIC_AMPLIFICATION = 300


class Step(NamedTuple):
    score: Score
    series: int
    window: int


Steps: TypeAlias = Generator[Step, None, Status]


@dataclass(frozen=True)
class Sampling:
    batch_size: int | None
    resample: bool
    window: int | None
    seed: int


class Schedule:
    def __init__(
        self, problem: Problem, method: Method, sampling: Sampling, max_steps: int
    ) -> None:
        self.problem, self._method, self._sampling = problem, method, sampling
        data = problem.data
        self._rng = np.random.default_rng(sampling.seed)
        # Series with nothing measured would make an empty sample look like a perfect fit.
        values = problem.measured_values()
        self._order = self._rng.permutation(np.flatnonzero(values))
        size = sampling.batch_size
        self._minibatches = size is not None and sampling.resample and size < len(self._order)
        if size is not None and not self._minibatches:
            self._order = self._order[:size]
        self._watched = self._minibatches or isinstance(method, OptaxDescent)
        needed = _VALUES_PER_UNKNOWN * len(problem.unknowns.shared)
        self._first_size = max(
            _FIRST_SERIES, np.searchsorted(np.cumsum(values[self._order]), needed) + 1
        )
        if size is not None:
            self._first_size = MONITORED_SERIES if self._minibatches else size

        self._new_networks = {
            n: net for n, net in networks(problem.unknowns.snapshot()).items() if not net.trained
        }
        self._rows = self._sample(max(self._first_size, _FIRST_SERIES), len(data.t)).rows
        self.pace = start.prepare(problem, self._rows)
        self.shortest = scales.shortest_window(problem, self.pace, self._rows)
        self.longest = min(sampling.window or len(data.t), int(data.lengths.max()))
        self._stages = self._plan()
        self._rough_steps = max(max_steps // (2 * len(self._stages)), 1)
        self._best: tuple[Score, np.ndarray, Windows] | None = None
        self.notes: list[str] = []
        self.series_used = np.zeros(len(data), bool)
        self.score = Score(0, np.inf)
        """Of the present model, on the latest sample or else on the watched series."""
        self.window = self._stages[0][0]

    def steps(self) -> Steps:
        problem = self.problem
        is_weight = problem.unknowns.shared.mask(Kind.NETWORK)
        trained_before = None
        for index, (length, with_networks) in enumerate(self._stages):
            if with_networks and self._new_networks and not trained_before:
                start.start_new_networks(problem, self._new_networks, self._rows, self.pace)
            elif trained_before is not None and self._too_sensitive(length):
                if with_networks:
                    break
                continue
            self.window = length
            if with_networks != trained_before or self._watched:
                self._method.begin(~is_weight | with_networks)
            trained_before = with_networks
            if index < len(self._stages) - 1:
                yield from self._rough_stage()
        if self.window < self.longest:
            self.notes.append(
                f"The solution is so sensitive to its initial state that windows stayed at "
                f"{self.window} samples. Expect long predictions to drift, as chaotic ones do."
            )
        return (yield from self._final_stage(_FINAL_WITH_NETWORK if is_weight.any() else _FINAL))

    def finish(self) -> None:
        """Minibatch steps are noisy, so go back to the best one if the last is clearly worse."""
        if self._best is not None:
            best, values, windows = self._best
            self.score = training_score(self.problem, windows)
            if best.beats(self.score, _PLATEAU):
                self.score, self.problem.unknowns.values = best, values

    def _plan(self) -> list[tuple[int, bool]]:
        """Each stage's window length, and whether it trains the networks."""
        problem, fixed = self.problem, self._sampling.window is not None
        unknowns = problem.unknowns

        def ladder(first: int, last: int) -> list[int]:
            return (
                [self.longest] if fixed else list(growing_lengths(first, min(last, self.longest)))
            )

        if not networks(unknowns.snapshot()):
            return [(length, True) for length in ladder(self.shortest, self.longest)]
        has_physics = not unknowns.shared.mask(Kind.NETWORK).all() or not problem.has_own_guess
        physics = (
            ladder(self.shortest, 4 * self.shortest) if has_physics and self._new_networks else []
        )
        first = self.shortest * (
            _NETWORK_WINDOW_FACTOR if problem.hidden or not self._new_networks else 1
        )
        return [(n, False) for n in physics] + [(n, True) for n in ladder(first, self.longest)]

    def _rough_stage(self) -> Generator[Step, None, None]:
        problem, windows = self.problem, self._entered(self._first_size)
        limit = min(self._rough_steps, _ROUGH_CHECKS * self._method.steps_per_check)
        yield from self._descend(windows, _ROUGH, limit)
        self.finish()
        # Longer windows start from these paths. Older estimates are out of date.
        result = sweep(problem, windows, problem.point(windows), self._method.derivatives)
        solved = result.solved.repeat(windows.lengths)
        problem.estimated[:] = False
        problem.estimated[windows.rows[solved]] = True
        problem.states[windows.rows[solved]] = result.path.states[solved]
        if problem.hidden:
            scales.measure(problem, self._rows, self.pace)

    def _final_stage(self, tolerance: Tolerance) -> Steps:
        size, total = self._first_size, len(self._order)
        windows = self._entered(size)
        while not self._watched and size < total:
            yield from self._descend(
                windows, _GROWING, _ROUGH_CHECKS * self._method.steps_per_check
            )
            size = size * _SAMPLE_GROWTH if size * _SAMPLE_GROWTH * 2 <= total else total
            windows = self._sample(size, self.window)
            self.estimate_new(windows)
        while True:
            status = yield from self._descend(windows, tolerance, None)
            level = self.problem.level
            # The fitted equations may be quicker than those that the step was chosen for.
            if not refine(
                self.problem, self._sample(MONITORED_SERIES, self.window), self._method.derivatives
            ):
                self.notes.append(_UNRESOLVED)
                return Status.STALLED
            if self.problem.level == level:
                return status

    def _entered(self, size: int) -> Windows:
        """The first sample of a stage, with its states estimated and a step size that suits it."""
        problem, windows = self.problem, self._sample(size, self.window)
        problem.level = max(problem.level - 1, 0)
        self.estimate_new(windows)
        refine(
            problem, self._sample(min(size, _FIRST_SERIES), self.window), self._method.derivatives
        )
        return windows

    def _descend(self, windows: Windows, tolerance: Tolerance, limit: int | None) -> Steps:
        if self._watched:
            return (yield from self._descend_watched(windows, limit))
        self._method.load(windows)
        for _ in count() if limit is None else range(limit):
            self.score = (step := self._step(windows, 1.0)).score
            yield step
            if status := self._method.verdict(tolerance):
                return status
        return Status.OUT_OF_STEPS

    def _descend_watched(self, watched: Windows, limit: int | None) -> Steps:
        """Halve the step length whenever the loss on `watched` stops falling."""
        problem, method, batches = self.problem, self._method, self._batches()
        self.score = milestone = training_score(problem, watched)
        self._best = self.score, problem.unknowns.values, watched
        rate, waited, windows = 1.0, 0, watched
        for number in count(1) if limit is None else range(1, limit + 1):
            if self._minibatches:
                windows = Windows.cut(problem.data, next(batches), self.window)
                self.estimate_new(windows)
            method.load(windows)
            yield self._step(windows, rate)
            if number % method.steps_per_check:
                continue
            self.score = training_score(problem, watched)
            if self.score.beats(self._best[0]):
                self._best = self.score, problem.unknowns.values, watched
            waited += 1
            if self.score.beats(milestone, _PLATEAU if limit is None else _ROUGH.relative):
                milestone, waited = self.score, 0
            elif waited >= (method.patience if limit is None else 2):
                if self._best[0].beats(self.score, 0.5):  # It is diverging, not just noisy.
                    problem.unknowns.values = self._best[1]
                rate, waited = rate / 2, 0
                if rate < (_LEAST_RATE if limit is None else 0.3):
                    self.finish()
                    return self._plateau_status(watched) if limit is None else Status.CONVERGED
        return Status.OUT_OF_STEPS

    def _plateau_status(self, watched: Windows) -> Status:
        left = downhill_gain(
            self.problem, watched, np.ones(len(self.problem.unknowns.shared), bool)
        )
        # Any finite sample offers a little, by chance.
        chance = 10 / np.count_nonzero(~np.isnan(self.problem.target[watched.rows]))
        enough = Tolerance(0.02 + chance * self._minibatches, 1e-6).at(self.score.loss)
        return Status.CONVERGED if left < enough else Status.STALLED

    def _step(self, windows: Windows, rate: float) -> Step:
        score = self._method.step(rate)
        if not self.series_used.any() and not np.isfinite(score.loss):
            raise WorkbenchError(
                "With the starting values, every series blows up or turns to NaN within "
                f"{self.window} samples. Check the signs and sizes in params, guard square roots "
                "and logarithms, or pass a shorter window."
            )
        self.series_used[windows.series] = True
        return Step(score, len(windows.distinct_series), self.window)

    def _batches(self) -> Generator[np.ndarray, None, None]:
        """Pass after pass over the series, each in a new order."""
        size, waiting = self._sampling.batch_size or 0, np.empty(0, int)
        while True:
            if len(waiting) < size:
                shuffled = self._rng.permutation(self._order)
                waiting = np.append(waiting, shuffled[~np.isin(shuffled, waiting)])
            yield np.sort(waiting[:size])
            waiting = waiting[size:]

    def _sample(self, size: int, length: int) -> Windows:
        return Windows.cut(self.problem.data, np.sort(self._order[:size]), length)

    def estimate_new(self, windows: Windows) -> None:
        problem = self.problem
        if not problem.has_own_guess and self.window > self.shortest:
            new = np.isin(windows.series, windows.series[~problem.estimated[windows.first]])
            if new.any():
                estimate(problem, windows[new], self.shortest, iterations=4)

    def _too_sensitive(self, length: int) -> bool:
        """Whether windows of `length` would amplify any error until no gradient is of use."""
        problem, windows = self.problem, self._sample(_FIRST_SERIES, length)
        exact = self._method.derivatives == Derivatives.ALL
        result = sweep(
            problem, windows, problem.point(windows), Derivatives.ALL if exact else Derivatives.OWN
        )
        states = np.arange(problem.states.shape[1])
        amplification = np.sqrt(
            result.own_rows[:, states, states].max(axis=1) / result.count.clip(min=1)
        )
        full = result.solved & (windows.lengths > length / 2)
        sensitive = full.any() and np.median(amplification[full]) > _CHAOTIC_AMPLIFICATION
        return bool(sensitive and result.loss > 10 * self.score.loss)


_UNRESOLVED = (
    f"With {2**FINEST_LEVEL:,} integration steps per sample, the solution still changed when they "
    "were halved. The equations may be stiff or chaotic; for chaos, pass a shorter window."
)
