"""Many starting points as one batch, each on its own copy of a small sample of the data.

Every physical parameter becomes a per-series one. So the fit's own kernels give each start's normal
equations, and Levenberg-Marquardt moves all starts together.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from workbench.data.dataset import Dataset
from workbench.runtime.fields import with_fields
from workbench.ude.fitting.objective import Objective, Resolution
from workbench.ude.fitting.passes import Simulation, linearise, simulate
from workbench.ude.fitting.problem import Problem, trace_for
from workbench.ude.fitting.schur import Reduced
from workbench.ude.fitting.unknowns import Point, Unknowns
from workbench.ude.fitting.values import Values
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE
from workbench.ude.param import Param

Members = Int[np.ndarray, " member"]
Parameters = Float[np.ndarray, "member parameter"]

_LONGEST_STEP, _FIRST_DAMPING = 2.0, 0.1
_LEAST_GAIN, _RUNAWAY_DAMPING = 1e-5, 1e5


class Refined(NamedTuple):
    values: Parameters
    loss: Float[np.ndarray, " member"]
    states: Float[np.ndarray, "member window state"]
    flat: Bool[np.ndarray, "member parameter"]
    """Whether the equations have no derivative in a parameter."""

    def only(self, members: Any) -> "Refined":
        return Refined(*(part[members] for part in self))


class Population:
    def __init__(
        self, fitting: Objective, guess: Values, sample: np.ndarray, rows: int, size: int
    ) -> None:
        """There is room for `size` members, each on the first `rows` of the series `sample`."""
        model = _with_own_parameters(fitting.unknowns.model_at(guess.shared))
        self.sample: Dataset = fitting.problem.data[sample].window(0, rows)
        data = self.sample[np.tile(np.arange(len(sample)), size)]
        problem = Problem.of(
            trace_for(model, data), data, fitting.problem.weighing, {}, like=fitting.problem
        )
        unknowns = Unknowns.of(model)
        self._guess = Values.first(fitting)._replace(guess=np.tile(guess.guess[sample], (size, 1)))
        self._shared = unknowns.shared.values_in(model)
        self.objective = Objective(problem, unknowns, problem.first_misfit, fitting.lanes)
        self.group = unknowns.per_series

    def configure(self, state_scale: np.ndarray, scale: np.ndarray, resolution: Resolution) -> None:
        unknowns = self.objective.unknowns
        unknowns = unknowns.scaled(state_scale, scale, unknowns.shared.scale)
        self.objective = self.objective._replace(unknowns=unknowns, resolution=resolution)

    def cut(self, length: int) -> Windows:
        """One member's windows."""
        return Windows.cut(self.sample, np.arange(len(self.sample)), length)

    def simulate(self, windows: Windows, values: Parameters, states: Any = None) -> Simulation:
        """Without `states`, each window starts from the measurements."""
        members, problem = np.arange(len(values))[:, None], self.objective.problem
        series = (members * len(self.sample) + windows.series).ravel()
        first, end = (
            (members * len(self.sample.t) + x).ravel() for x in (windows.first, windows.end)
        )
        starts = self._guess.states_at(problem, first) if states is None else np.vstack(states)
        point = Point(self._shared, values.repeat(len(self.sample), axis=0), starts)
        return simulate(self.objective, Windows(series, first, end, windows.length, False), point)

    def loss(self, simulation: Simulation, members: int) -> np.ndarray:
        cost, count = (
            x.reshape(members, -1).sum(axis=1) for x in (simulation.cost, simulation.count)
        )
        return cost / count.clip(min=1)

    def refined(
        self, windows: Windows, values: Parameters, states: Any, free: Any, iterations: int
    ) -> Refined:
        """Steps are relative to each value, so that they cross decades. Only `free` ones move."""
        count, values = len(values), values.copy()
        here = self.simulate(windows, values, states)
        loss, states = (
            self.loss(here, count),
            here.point.starts.reshape(count, len(windows), -1).copy(),
        )
        damping, flat = np.full(count, _FIRST_DAMPING), np.zeros(values.shape, bool)
        active, free = np.flatnonzero(np.isfinite(loss)), np.broadcast_to(free, values.shape)
        for _ in range(iterations):
            if not len(active):
                break
            here = self.simulate(windows, values[active], states[active])
            *trial, flat[active] = self._step(here, values[active], damping[active], free[active])
            found = self.loss(self.simulate(windows, *trial), len(active))
            won, gain = found < loss[active], 1 - found / loss[active].clip(min=1e-300)
            values[active[won]], states[active[won]] = (part[won] for part in trial)
            loss[active[won]] = found[won]
            damping[active] *= np.where(won, 0.2, 8)
            settled = (np.abs(gain) < _LEAST_GAIN) & (damping[active] < 1e-4)
            active = active[~settled & (damping[active] < _RUNAWAY_DAMPING)]
        return Refined(values, loss, states, flat)

    def moved(self, values: Parameters, step: Parameters) -> Parameters:
        """By the factor exp(step), or less near zero for a value that may change its sign."""
        group, width = self.group, self._width(values)
        aim = width * np.sinh(np.arcsinh(values / width) + step)
        return group.moved(values, (aim - values) / group.scale)

    def _width(self, values: Parameters) -> Parameters:
        signed = (self.group.lower < 0) & (self.group.upper > 0)
        least = 1e-3 * self.objective.unknowns.per_series.scale
        return (
            np.where(signed, np.maximum(0.3 * np.abs(values), least), 1e-6 * np.abs(values))
            + 1e-100
        )

    def _step(
        self, here: Simulation, values: Parameters, damping: np.ndarray, free: np.ndarray
    ) -> tuple[Parameters, np.ndarray, np.ndarray]:
        """The next values and initial states, and which parameters have no derivative."""
        (count, size), unknowns = values.shape, self.objective.unknowns
        linear = linearise(here, ())
        reduced = Reduced(linear, damping.clip(max=1e3).repeat(len(here.windows) // count) / 100)
        rows = reduced.series_rows.reshape(count, -1, size, size + 1).sum(axis=1)
        unit = np.hypot(values, self._width(values)) / unknowns.per_series.scale * free
        cost = here.cost.reshape(count, -1).sum(axis=1) + 1e-30
        matrix = rows[..., :size] * unit[:, None] * unit[..., None]
        diagonal = (damping * cost)[:, None] + 1e-6 * np.einsum("mii->mi", np.abs(matrix))
        matrix += diagonal[..., None] * np.eye(size)
        step = -np.linalg.solve(matrix, (rows[..., -1] * unit)[..., None])[..., 0]
        step *= _LONGEST_STEP / np.abs(step).max(axis=1, keepdims=True).clip(min=_LONGEST_STEP)
        moved = np.where(free, self.moved(values, step), values)
        change = ((moved - values) / unknowns.per_series.scale).repeat(len(self.sample), axis=0)
        starts = here.point.starts + reduced.state_step(change) * unknowns.state_scale
        effect = np.einsum("wii->wi", linear.local[..., :-1])[:, -size:].reshape(count, -1, size)
        return moved, starts.reshape(count, -1, starts.shape[1]), ~effect.any(axis=1)


def _with_own_parameters(model: UDE) -> UDE:
    """Priors are left to the fit that follows, which knows the noise to weigh them against."""

    def own(part: Any) -> Any:
        return with_fields(part, per_series=True, prior=None) if isinstance(part, Param) else part

    return jax.tree.map(own, model, is_leaf=lambda part: isinstance(part, Param))
