"""Signs of a false minimum: residuals that are not noise, a plateau, and starts that disagree."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.special

from workbench.ude.equations import slices
from workbench.ude.fitting.passes import Linearisation, Simulation, paths
from workbench.ude.fitting.unknowns import Kind, Vector

# All of these are mean squares. The first two are shares of the data's variance.
_NO_BETTER, _POOR, _VISIBLE, _NEGLIGIBLE = 0.9, 0.25, 1e-3, 1e-6
_FAR_ABOVE_NOISE = 25
_FEW_VALUES, _SURE = 20, 2.5
_FLAT, _AGREEMENT = 1e-4, 0.01


class Residuals(NamedTuple):
    """Those of one measured quantity."""

    name: str
    share: float
    """Their mean square, over the variance of the data."""
    excess: float
    """Their mean square, over that of the noise: `sigma`, or else their scatter between samples."""
    values: int
    """How many values show that noise."""

    @property
    def poor(self) -> bool:
        return self.share > _POOR

    @property
    def patterned(self) -> bool:
        """Whether a better minimum may exist. Few values cannot rule that out."""
        if self.values < _FEW_VALUES:
            return self.share > 10 * _VISIBLE
        return self.poor or (self._exceed_noise and self.share > _NEGLIGIBLE)

    @property
    def misfit(self) -> bool:
        return self.bad or self.visible

    @property
    def visible(self) -> bool:
        """Whether any plot would show that the model is off."""
        return self._exceed_noise and self.share > 10 * _VISIBLE

    @property
    def _exceed_noise(self) -> bool:
        return self.excess > 2 and 1 - 1 / self.excess > _SURE / np.sqrt(max(self.values, 1))

    @property
    def bad(self) -> bool:
        freedom = max(self.values / 2, 1)  # Neighbouring differences share their samples.
        least = self.excess * scipy.special.chdtri(freedom, 0.95) / freedom
        return self.share > _NO_BETTER or (self.share > _VISIBLE and least > _FAR_ABOVE_NOISE)

    def __str__(self) -> str:
        if self.share > _NO_BETTER:
            return f"The fit of {self.name!r} is no better than its mean"
        return f"The error in {self.name!r} is {np.sqrt(self.excess):.0f} times the data's noise"


def residuals_of(simulation: Simulation) -> list[Residuals]:
    problem, windows, team = simulation.objective.problem, simulation.windows, simulation.team
    misfit, found = simulation.objective.misfit, []
    residual = paths(simulation).residual.astype(np.float64)
    window = np.arange(len(windows)).repeat(windows.lengths)
    for name, place in slices(problem.measured).items():
        sums = np.zeros(4)
        for column in residual[:, place].T:
            known = simulation.solved[window] & (column != 0)  # Zero is a gap.
            # A second difference leaves the noise, and next to nothing of a smooth error.
            bends = np.diff(column[known], 2)[window[known][2:] == window[known][:-2]]
            sums += np.sum(column[known] ** 2), known.sum(), np.sum(bends**2) / 6, len(bends)
        squares, count, scatter, bent = team.sum(sums)
        weight, mean = misfit.weight[place.start], squares / max(count, 1)
        noise = scatter / bent if bent else np.inf
        if misfit.has_sigma[place.start]:
            noise, bent = (weight * misfit.noise[place.start]) ** 2, count
        share = mean / (weight * misfit.spread[place.start]) ** 2
        found.append(Residuals(name, share, mean / max(noise, 1e-300), int(bent)))
    return found


def agreeing(losses: np.ndarray) -> np.ndarray:
    return np.isfinite(losses) & (losses <= (1 + _AGREEMENT) * losses.min())


def starts_table(losses: np.ndarray, values: np.ndarray, labels: list[str]) -> pd.DataFrame:
    ends = {"loss": losses, "agrees": agreeing(losses)}
    names = [f"p.{label}" if label in ends else label for label in labels]
    return pd.DataFrame(ends | dict(zip(names, values.T, strict=True)))


def on_plateau(here: Linearisation, guess: Vector) -> dict[str, float]:
    """The physical parameters that could double with the cost hardly noticing, and their effect."""
    simulation = here.simulation
    group, values = simulation.objective.unknowns.shared, simulation.point.shared
    effect = np.full(len(group), np.inf)
    effect[here.parameters] = np.diag(here.gram)[:-1]
    size = np.where(guess == 0, 1, np.maximum(np.abs(values), np.abs(guess)) / group.scale)
    flat = group.mask(Kind.PHYSICS) & (effect * size**2 <= _FLAT * simulation.totals.cost)
    unused = simulation.objective.problem.trace.unused
    pairs = zip(np.array(group.labels())[flat].tolist(), effect[flat], strict=True)
    return {label: x for label, x in pairs if label.partition("[")[0] not in unused}
