"""Refit formulas on the trajectories, and let their Gauss-Newton matrix propose the next ones.

That matrix has a column for every term of the library, used or not. So linear algebra alone says
roughly what any other subset would gain, whether it drops, swaps or adds terms.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.ude.discovery.library import Library
from workbench.ude.discovery.reference import Reference
from workbench.ude.discovery.subsets import Regression
from workbench.ude.equations import split
from workbench.ude.fitting.diagnosis import Residuals, residuals_of
from workbench.ude.fitting.gauss_newton import GaussNewton
from workbench.ude.fitting.method import Request, Tolerance
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.passes import Simulation, linearise, paths, simulate
from workbench.ude.fitting.penalty import autocorrelation
from workbench.ude.fitting.schur import Reduced
from workbench.ude.fitting.step_size import PATIENT_LEVEL
from workbench.ude.fitting.unknowns import Kind, Point
from workbench.ude.model import UDE, with_params

# Below this, a smaller loss reflects the solver and not the physics.
LEAST_LOSS = 1e-8
_ROUNDS, _MOST_STEPS = 6, 30
_TOLERANCE = Tolerance(1e-5, 1e-3 * LEAST_LOSS)
_WORTH_A_TRY = 10

Chosen = frozenset[int]


class Trial(NamedTuple):
    chosen: Chosen
    point: Point
    loss: float
    correlation: float
    rmse: dict[str, float]
    residuals: Sequence[Residuals] = ()


class Search:
    def __init__(
        self,
        model: UDE,
        term: str,
        reference: Reference,
        library: Library,
        most: int,
        sparsity: float,
    ) -> None:
        self._term, self._library, self._most, self._sparsity = term, library, most, sparsity
        self._windows, self._values, theirs = (
            reference.windows,
            reference.values,
            reference.objective,
        )
        whole = library.formula(range(len(library.terms)), library.imitation())
        ours = Objective.of(
            with_params(model, {term: whole}), theirs.problem.data, theirs.problem.weighing
        )
        shared, (*local_scales, their_scale) = ours.unknowns.shared, theirs.unknowns.scales
        known, scale = (
            {slot.name: slot.place for slot in theirs.unknowns.shared.slots},
            shared.scale.copy(),
        )
        for slot in shared.slots:
            if slot.name == term:
                self._place = slot.place
            elif slot.kind == Kind.PHYSICS:
                scale[slot.place] = their_scale[known[slot.name]]
        unknowns = ours.unknowns.scaled(local_scales[0], local_scales[1], scale)
        self._objective = theirs._replace(problem=ours.problem, unknowns=unknowns)
        self._physics = shared.mask(Kind.PHYSICS)
        self._physics[self._place] = False
        self._start = reference.result.point._replace(shared=shared.values_in(unknowns.model))
        self.network = self._trial(frozenset(), self._start, reference.result)
        self._measured = reference.result.measured
        self.trials: dict[Chosen, Trial] = {}

    def run(self) -> Iterator[Trial]:
        library = self._library
        yield self._refit(frozenset(), self._with(self._start, library.regressed([])))
        for beam in library.regression.best(library.term_of, library.output_of, self._most):
            start = self._with(self._start, library.regressed(beam[0].columns))
            yield self._refit(frozenset(library.term_of[list(beam[0].columns)].tolist()), start)
            if not self._is_small(len(beam[0].columns)):
                break
        around, explored = self._start, set()
        for _ in range(_ROUNDS):
            for chosen, start in self._proposals(around):
                yield self._refit(chosen, start)
            best = self.ranked()[0]
            if (best.chosen, round(math.log(best.loss + LEAST_LOSS), 2)) in explored:
                return
            explored.add((best.chosen, round(math.log(best.loss + LEAST_LOSS), 2)))
            values = library.with_spare_guesses(best.chosen, best.point.shared[self._place])
            around = self._with(best.point, values)

    def ranked(self) -> list[Trial]:
        return sorted(self.trials.values(), key=lambda trial: self.score(trial.chosen, trial.loss))

    @property
    def independent_values(self) -> float:
        """By the residuals of the closest fit, which show the noise best."""
        correlation = min([self.network, *self.trials.values()], key=lambda x: x.loss).correlation
        return max(self._measured * (1 - correlation) / (1 + correlation), min(self._measured, 20))

    def score(self, chosen: Chosen, loss: float) -> float:
        """Extended BIC, which also charges for how many subsets could have been picked."""
        values, numbers = self.independent_values, len(self._library.places(chosen))
        subsets = math.comb(len(self._library.terms), len(chosen))
        size = numbers * math.log(values) + 2 * math.log(subsets)
        return values * math.log(loss + LEAST_LOSS) + self._sparsity * size

    def model(self, trial: Trial) -> UDE:
        model = self._objective.unknowns.model_at(trial.point.shared)
        formula = self._library.formula(trial.chosen, trial.point.shared[self._place])
        return with_params(model, {self._term: formula})

    def _is_small(self, terms: int) -> bool:
        """Whether one more term than this is worth a refit."""
        return terms < len(self.ranked()[0].chosen) + 2

    def _with(self, point: Point, values: np.ndarray) -> Point:
        shared = point.shared.copy()
        shared[self._place] = values
        return point._replace(shared=shared)

    def _proposals(self, around: Point) -> Iterator[tuple[Chosen, Point]]:
        objective, library = self._scaled_for(around), self._library
        scale, slots = objective.unknowns.shared.scale, objective.unknowns.shared.slots
        linear = linearise(simulate(objective, self._windows, around), slots)
        if not (here := linear.simulation).any_solved:
            return
        reduced = Reduced(linear, 0.0)
        columns = self._place.start + np.array([term.place for term in library.terms])
        term, output, present = (
            np.full(len(scale), -1),
            np.zeros(len(scale), int),
            np.zeros(len(scale)),
        )
        term[columns], output[columns] = np.arange(len(columns)), [x.output for x in library.terms]
        present[columns] = around.shared[columns] / scale[columns]
        # To first order, the coefficients are regressed on J × their present values − the residual.
        cross = reduced.matrix @ present - reduced.gradient
        total = present @ (cross - reduced.gradient) + here.totals.cost - reduced.local_gain
        gram = np.block([[reduced.matrix, cross[:, None]], [cross, total]])
        regression = Regression(gram, np.flatnonzero(self._physics).tolist())
        for beam in regression.best(term, output, self._most):
            options = [(frozenset(term[list(x.columns)].tolist()), x) for x in beam]
            options.sort(key=lambda x: self.score(x[0], x[1].cost / here.measured))
            for rank, (chosen, subset) in enumerate(options[:3]):
                best, loss = self.ranked()[0], subset.cost / here.measured
                promising = (
                    self.score(chosen, loss) < self.score(best.chosen, best.loss) + _WORTH_A_TRY
                )
                # A term with a rough inner constant can do far better than it promises.
                wanted = promising or (rank < 2 and len(chosen) <= len(best.chosen))
                if wanted and (chosen not in self.trials or loss < 0.9 * self.trials[chosen].loss):
                    shared, kept = around.shared.copy(), list(subset.columns)
                    shared[columns], shared[kept] = 0, regression.coefficients(kept) * scale[kept]
                    yield chosen, around._replace(shared=shared)
            if (
                not self._is_small(len(beam[0].columns))
                and beam[0].cost / here.measured > 0.8 * self.ranked()[0].loss
            ):
                return

    def _scaled_for(self, point: Point) -> Objective:
        """The size of each term's numbers follows their values."""
        states, per_series, shared = self._objective.unknowns.scales
        shared = shared.copy()
        shared[self._place] = self._library.scales(point.shared[self._place])
        return self._objective._replace(
            unknowns=self._objective.unknowns.scaled(states, per_series, shared)
        )

    def _refit(self, chosen: Chosen, start: Point) -> Trial:
        objective, windows, trained = self._scaled_for(start), self._windows, self._physics.copy()
        trained[self._place][self._library.places(chosen)] = True
        if any(self._library.terms[index].candidate.jumps for index in chosen):
            # The steps suit a smooth network. Their error at a jump would count against it.
            objective = objective.resolved(level=max(objective.resolution.level, PATIENT_LEVEL))
        method, values = (
            GaussNewton(objective.unknowns.shared.slots),
            self._values.keeping(windows, start),
        )
        state, losses = method.init(values, trained), [np.inf] * 3
        for step in range(_MOST_STEPS):
            request = Request(windows, not step, _TOLERANCE)
            values, state, result, verdict = method.step(objective, values, state, request)
            losses.append(result.loss)
            # What falls slowly, far above the best, will not catch up.
            least = min((trial.loss for trial in self.trials.values()), default=self.network.loss)
            hopeless = losses[-1] > max(2 * min(least, self.network.loss), 0.97 * losses[-4])
            if hopeless or verdict:
                break
        trial = self._trial(chosen, result.point, result)
        if chosen not in self.trials or trial.loss < self.trials[chosen].loss:
            self.trials[chosen] = trial
        return trial

    def _trial(self, chosen: Chosen, point: Point, result: Simulation) -> Trial:
        problem = result.objective.problem
        rmse = dict.fromkeys(problem.measured, np.inf)
        if not (result.all_solved and self._library.is_allowed(chosen, point.shared[self._place])):
            return Trial(chosen, point, np.inf, 0.0, rmse)
        observed, rows = split(paths(result).observed, problem.observed), self._windows.rows
        for name in problem.measured:
            error = observed[name] - problem.data.observed[name][rows]
            if name in problem.data.censored:
                error[problem.data.censored[name][rows] != 0] = np.nan
            rmse[name] = problem.team.moments(error[~np.isnan(error)]).rms
        return Trial(
            chosen, point, result.loss, autocorrelation(result), rmse, residuals_of(result)
        )
