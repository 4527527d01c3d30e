"""Profile likelihood: hold one parameter at other values, and fit all the rest again."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import scipy.interpolate
import scipy.special

from workbench.runtime.display import Summarised, Summary
from workbench.runtime.errors import WorkbenchError, suggest
from workbench.runtime.events import warn
from workbench.ude.equations import slices
from workbench.ude.fitting.gauss_newton import GaussNewton
from workbench.ude.fitting.method import Request, Tolerance
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.step_size import refine
from workbench.ude.fitting.unknowns import Kind
from workbench.ude.fitting.values import Values
from workbench.ude.fitting.windows import Windows
from workbench.ude.uncertainty.covariance import Covariance

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Points lie about this many standard deviations apart, and reach the level of the second.
_SPACING, _HIGHEST_LEVEL = 0.4, 0.999
_MOST_POINTS, _MOST_STEPS = 60, 40
_FAR = 1e6
"""A side is open if the parameter can go this many times its size."""


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Summarised):
    name: str
    values: np.ndarray
    deviance: np.ndarray
    """At each value, the rise in the sum of squared residuals, in units of the noise's variance."""
    freedom: float
    ends: tuple[float, float]
    """How far the parameter could go on each side, where the profile stays low."""

    def threshold(self, level: float) -> float:
        """The deviance at the ends of an interval. For a linear model, that is Student's."""
        if not 0 < level <= _HIGHEST_LEVEL:
            raise WorkbenchError(
                f"level must be above 0 and at most {_HIGHEST_LEVEL}, got {level!r}."
            )
        return float(scipy.special.stdtrit(self.freedom, (1 + level) / 2) ** 2)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """`(low, high)`. A side on which the data set no limit is infinite, or the bound."""
        limit, root = np.sqrt(self.threshold(level)), np.sqrt(self.deviance)
        best, inside = int(root.argmin()), np.flatnonzero(root <= limit)
        signed = np.sign(np.arange(len(root)) - best) * root  # It is straight for a linear model.
        curve = scipy.interpolate.PchipInterpolator(self.values, signed)
        crossings = curve.solve(-limit, extrapolate=False), curve.solve(limit, extrapolate=False)
        low = self.ends[0] if inside[0] == 0 else crossings[0].min()
        high = self.ends[1] if inside[-1] == len(root) - 1 else crossings[1].max()
        return float(low), float(high)

    def plot(self, level: float = 0.95) -> "Figure":
        from workbench.plots.losses import plot_profile

        return plot_profile(self.name, self.values, self.deviance, level, self.threshold(level))

    def _summary(self) -> Summary:
        rows = [(f"{x:.0%}", "{:.6g} to {:.6g}".format(*self.interval(x))) for x in (0.68, 0.95)]
        return Summary(f"Profile of {self.name}", rows)


def profile_of(
    name: str, objective: Objective, values: Values, windows: Windows, covariance: Covariance
) -> Profile:
    group, problem, misfit = objective.unknowns.shared, objective.problem, objective.misfit
    labels = np.array(group.labels())
    if name not in (known := labels[group.mask(Kind.PHYSICS)].tolist()):
        raise WorkbenchError(
            f"{name!r} is not a trained number that all series share. {suggest(name, known)}"
        )
    # Weighed by the noise, each residual has the same variance, whatever the fit's weights were.
    noise = np.empty_like(misfit.noise)
    for quantity, place in slices(problem.measured).items():
        noise[place] = covariance.noise[quantity]
    level = np.sqrt(np.mean((misfit.weight * noise) ** 2))
    threshold = (
        None if misfit.threshold is None else misfit.threshold * level / noise / misfit.weight
    )
    misfit = replace(misfit, weight=level / noise, threshold=threshold)
    index, variance = int(np.argmax(labels == name)), (level * covariance.widening) ** 2
    walk = _Walk(objective._replace(misfit=misfit), windows, index, variance)
    values, least = walk.minimised(values, held=False)
    empty = Profile(
        name, np.empty(0), np.empty(0), covariance.freedom, (group.lower[index], group.upper[index])
    )
    size = max(abs(values.shared[index]), group.scale[index])
    step = min(_SPACING * np.linalg.norm(covariance.factor[index]), 0.1 * size)
    top = least + empty.threshold(_HIGHEST_LEVEL)
    points = {values.shared[index]: least}
    for sign in (-1, 1):
        points |= dict(walk.outward(values, least, top, sign * step, _FAR * size))
    at, cost = np.array(sorted(points.items())).T
    if cost.min() < least - 1:
        warn(f"The profile found a better fit, at {name} = {at[cost.argmin()]:.6g}. Start there.")
    return replace(empty, values=at, deviance=cost - cost.min())


@dataclass(frozen=True)
class _Walk:
    objective: Objective
    windows: Windows
    index: int
    variance: float

    def minimised(self, values: Values, held: bool) -> tuple[Values, float]:
        """Also gives the cost, in units of the noise's variance."""
        slots, windows = self.objective.unknowns.shared.slots, self.windows
        objective, _ = refine(self.objective, values, windows[:128], slots)
        method = GaussNewton(slots, sets_penalty=not held)
        state = method.init(values, (np.arange(len(values.shared)) != self.index) | (not held))
        tolerance = Tolerance(0, 1e-4 * self.variance / objective.population)
        for step in range(_MOST_STEPS):
            request = Request(windows, not step, tolerance)
            values, state, found, verdict = method.step(objective, values, state, request)
            if verdict:
                break
        mean = found.loss + objective.prior(values.shared, values.penalty).cost.sum()
        return values, mean * found.measured / self.variance if found.all_solved else np.inf

    def outward(
        self, values: Values, least: float, top: float, step: float, far: float
    ) -> Iterator[tuple[float, float]]:
        """Each point starts on the line through the last two, and steps follow the slope."""
        group, index = self.objective.unknowns.shared, self.index
        origin, height, drift = values.shared[index], 0.0, np.zeros(len(group))
        drift[index] = 1
        for _ in range(_MOST_POINTS):
            moved = group.moved(values.shared, step * drift / group.unit(values.shared))
            went = moved[index] - values.shared[index]
            if (
                abs(went) < 1e-6 * min(abs(step), group.scale[index])
                or abs(moved[index] - origin) > far
            ):
                return
            there, cost = self.minimised(values._replace(shared=moved), held=True)
            rise = np.sqrt(max(cost - least, 0)) - height
            if rise > 3 * _SPACING * max(height, 1) and abs(went) > 1e-6 * abs(origin):
                step = went / 3
                continue
            yield moved[index], min(cost, 1e12 + top)
            if cost > top:
                return
            drift, values = (there.shared - values.shared) / went, there
            height, step = height + rise, went * _SPACING * max(height, 1) / max(rise, _SPACING / 3)
