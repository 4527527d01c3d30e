"""Look for a better minimum of the physical parameters, from many starting points."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench.ude.fitting import scales
from workbench.ude.fitting.diagnosis import agreeing, residuals_of, starts_table
from workbench.ude.fitting.objective import Objective, Resolution
from workbench.ude.fitting.plan import Plan
from workbench.ude.fitting.population import Parameters, Population, Refined
from workbench.ude.fitting.step_size import STIFF_LEVEL
from workbench.ude.fitting.unknowns import Vector
from workbench.ude.fitting.values import Values
from workbench.ude.model import UDE, labelled
from workbench.ude.param import Param

_ROWS, _MOST_SERIES = 512, 64
# A generation has as many starts as this much work allows, each the best of a few that are drawn.
_WORK, _FEWEST_STARTS, _MOST_STARTS, _SCREENED = 4e6, 16, 256, 4
_GENERATIONS, _ENOUGH_AGREE = 4, 3
# The share of the starts that is left in each round, and its steps.
_FIRST_STEPS, _ROUNDS = 5, ((1 / 3, 8), (1 / 10, 15), (1 / 32, 40))
_DECADES, _SCANNED = 3.5, 32
_EXPLICIT_STEPS, _IMPLICIT_STEPS = 128, 48


class Found(NamedTuple):
    values: Values
    """The fit's first values, with the best start's parameters."""
    loss: float
    reference: float
    """The loss that the parameters in hand have on the same sample."""
    table: pd.DataFrame


class Search:
    def __init__(self, plan: Plan, implicit: bool, longest: int, rng: np.random.Generator) -> None:
        (objective, first), data = plan.first, plan.problem.data
        self._plan, self._rng = plan, rng
        measured = rng.permutation(np.flatnonzero(plan.problem.measured_values()))
        sample = np.sort(measured[: np.clip(_ROWS // int(data.lengths.mean()), 2, _MOST_SERIES)])
        lengths = np.minimum(data.lengths[sample], _ROWS)
        length = min(int(lengths.max()), longest)
        steps = (_IMPLICIT_STEPS if implicit else _EXPLICIT_STEPS) / length
        resolution = Resolution(max(math.ceil(math.log2(steps)), 0 if implicit else 1), implicit)
        states, unknowns = len(objective.unknowns.state_scale), searched_size(plan.model)
        work = lengths.sum() * resolution.parts * states * (states + unknowns)
        affordable = _WORK / work / (4 * states if implicit else 1)
        self.is_affordable = plan.problem.team.all(affordable >= 1) or plan.options.starts != "auto"
        usual = int(np.clip(affordable, _FEWEST_STARTS, _MOST_STARTS))
        self._count = usual if plan.options.starts == "auto" else int(plan.options.starts)
        if not self.is_affordable:
            return
        room = max(_SCREENED * self._count, _SCANNED)
        self._batch = batch = Population(objective, first, sample, _ROWS, room)

        self._guess = self._flat(objective, first)
        natural = scales.measure(objective, first, plan.rows, plan.pace)[1]
        sizes = np.concatenate([np.full(x.size, natural[x.name][0]) for x in batch.group.slots])
        size = np.where(self._guess != 0, np.abs(self._guess), np.where(sizes < np.inf, sizes, 1))
        self._sizes = size, np.where((sizes > 0) & (sizes < np.inf), sizes, size)

        self._whole = batch.cut(length)
        # Short stretches have few false minima. A hidden state can only be followed from the start.
        self._short = batch.cut(plan.shortest)
        if plan.problem.hidden:
            self._short = self._whole.shortened(max(length // 3, plan.shortest))
        scale = np.sqrt(self._sizes[0] * self._sizes[1])
        batch.configure(objective.unknowns.state_scale, scale, resolution)

    def run(self, objective: Objective, present: Values, held: bool) -> Found:
        """`present` is refined too, as the one to beat, unless it is `held` as it is."""
        batch, mine = self._batch, self._flat(objective, present)[None]
        reference = float(batch.refined(self._whole, mine, None, not held, 30).loss[0])
        if (
            held
            and (coarse := batch.objective).resolution.implicit == objective.resolution.implicit
        ):
            # Otherwise the same minimum would win, by suiting the error of these coarse steps.
            level = int(np.clip(objective.resolution.level, coarse.resolution.level, STIFF_LEVEL))
            batch.objective = coarse.resolved(level=level)
            reference = min(reference, batch.refined(self._whole, mine, None, False, 30).loss[0])
            batch.objective = coarse
        ends = self._generation(np.vstack([self._guess, mine, self._drawn()]), keep=2)
        for _ in range(_GENERATIONS - 1 if self._plan.options.starts == "auto" else 0):
            if agreeing(ends.loss).sum() >= _ENOUGH_AGREE or self._is_clean(ends):
                break
            drawn = np.vstack([self._drawn()[::2], self._mutated(ends.values[:8])[::2]])
            ends = _ranked(ends, self._generation(drawn, keep=0))
        if np.isfinite(ends.loss[0]) and ends.flat[0].any():
            ends = _ranked(
                self._without_derivatives(ends.only(slice(1))), ends.only(slice(1, None))
            )
        table = starts_table(ends.loss, ends.values, batch.group.labels())
        best = self._as_values(ends.values[0])
        return Found(best, float(ends.loss[0]), reference, table)

    def _generation(self, drawn: Parameters, keep: int) -> Refined:
        """Screen the starts, and refine ever fewer. The first `keep` always pass the screen."""
        batch, count = self._batch, self._count
        loss = batch.loss(batch.simulate(self._short, drawn), len(drawn))
        loss[:keep] = -np.inf
        values = drawn[np.argsort(loss, kind="stable")[:count]]
        # For some systems the short stretches say too little, so half of the starts skip them.
        values[1::2] = batch.refined(self._short, values[1::2], None, True, 8).values
        ends = _ranked(batch.refined(self._whole, values, None, True, _FIRST_STEPS))
        for share, steps in _ROUNDS:
            left = max(round(share * count), 4)
            found = batch.refined(self._whole, ends.values[:left], ends.states[:left], True, steps)
            ends = _ranked(found, ends.only(slice(left, None)))
        return ends

    def _drawn(self) -> Parameters:
        """Around the guess, around the sizes that the data suggest, or all of a wide range."""
        rng, group = self._rng, self._batch.group
        shape = _SCREENED * self._count - 2, len(group)
        by_data = rng.random(shape) < rng.choice([0, 0.5, 1], (shape[0], 1))
        reach = rng.choice([1, 2, _DECADES], (shape[0], 1))
        values = np.where(by_data, *self._sizes[::-1]) * 10 ** (reach * rng.uniform(-1, 1, shape))
        sign = np.where(self._guess < 0, -1, 1) * np.where(rng.random(shape) < 0.1, -1, 1)
        values *= np.where(group.lower >= 0, 1, np.where(group.upper <= 0, -1, sign))
        # Beyond a bound, draw between the bounds, or as far from the only one.
        low, high, share = group.lower, group.upper, rng.random(shape)
        with np.errstate(invalid="ignore", divide="ignore"):
            between = np.where(low > 0, low * (high / low) ** share, low + share * (high - low))
        beside = np.where(np.isfinite(low), low + np.abs(values), high - np.abs(values))
        inside = np.where(np.isfinite(high - low), between, beside)
        return np.where((low < values) & (values < high), values, inside)

    def _mutated(self, parents: Parameters) -> Parameters:
        """The best so far, each with a few of its values moved far."""
        rng, shape = self._rng, (_SCREENED * self._count - 2, parents.shape[1])
        values = parents[rng.integers(len(parents), size=shape[0])]
        values = self._batch.moved(values, rng.normal(0, 0.7, shape))
        return np.where(rng.random(shape) < max(0.25, 1 / shape[1]), self._drawn(), values)

    def _without_derivatives(self, best: Refined) -> Refined:
        """Try ever closer values of such parameters, each time with the others refined."""
        batch, objective = self._batch, self._batch.objective
        # A step in the equations is only placed to within a step of the integrator.
        batch.objective = objective.resolved(level=objective.resolution.level + 3)
        flat = best.flat
        for reach in np.geomspace(1, 1e-3, 7):
            step = reach * self._rng.uniform(-1, 1, (_SCANNED - 1, flat.size)) * flat
            values = np.vstack([best.values, batch.moved(best.values, step)])
            found = batch.refined(
                self._whole, values, best.states.repeat(_SCANNED, axis=0), True, 4
            )
            best = _ranked(found).only(slice(1))
        return best

    def _is_clean(self, ends: Refined) -> bool:
        best = self._batch.simulate(self._whole, ends.values[:1], ends.states[:1])
        return best.all_solved and not any(x.patterned for x in residuals_of(best))

    def _flat(self, objective: Objective, values: Values) -> Vector:
        known = objective.unknowns.shared.by_name(values.shared)
        known |= objective.unknowns.per_series.by_name(np.median(values.per_series, axis=0))
        return np.concatenate([known[slot.name].ravel() for slot in self._batch.group.slots])

    def _as_values(self, flat: Vector) -> Values:
        (objective, first), found = self._plan.first, self._batch.group.by_name(flat)
        shared, per_series = first.shared.copy(), first.per_series.copy()
        for group, values in (
            (objective.unknowns.shared, shared),
            (objective.unknowns.per_series, per_series),
        ):
            for slot in group.slots:
                if slot.name in found:
                    values[..., slot.place] = found[slot.name].ravel()
        return first._replace(shared=shared, per_series=per_series)


def searched_size(model: UDE) -> int:
    return sum(part.value.size for part in labelled(model).values() if isinstance(part, Param))


def _ranked(*parts: Refined) -> Refined:
    joined = Refined(*map(np.concatenate, zip(*parts, strict=True)))
    return joined.only(np.argsort(joined.loss, kind="stable"))
