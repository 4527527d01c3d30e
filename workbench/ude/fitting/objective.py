"""What every method minimises, and what `predict`, the error bars and `discover` evaluate.

    objective = mean(residual²) + prior

`jump` and `step` carry the states along a window, `residual` compares them with a sample, and
`prior` holds the network weights and the parameters near their means. `Objective` is the host's
view of it, and `Dynamics` is the part that compiled code sees.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from workbench.data.dataset import Dataset
from workbench.data.interpolation import evaluate, restricted
from workbench.runtime.compilation import Flat
from workbench.runtime.team import ALONE, Team
from workbench.ude.equations import Equations, join
from workbench.ude.fitting import runge_kutta
from workbench.ude.fitting.device_data import JITTER
from workbench.ude.fitting.misfit import Misfit, Weighing
from workbench.ude.fitting.problem import Problem, trace_for
from workbench.ude.fitting.runge_kutta import Scalar, Stages, State, Tableau
from workbench.ude.fitting.unknowns import Group, Kind, Point, Slot, Unknowns, Vector
from workbench.ude.fitting.windows import CPU_LANES, Windows
from workbench.ude.model import UDE
from workbench.ude.param import Param

COARSEST_LEVEL = -3


class Resolution(NamedTuple):
    """How the time grid is stepped through."""

    level: int = 0
    """Each level above 0 about halves the step. Each below it adds a knot to the step's span."""
    implicit: bool = False
    halved: bool = False
    """With steps half as long, but the same compiled code, to measure the level's error."""

    @property
    def outputs(self) -> int:
        """How many knots a step has room for."""
        return max(1 - self.level, 1)

    @property
    def stride(self) -> int:
        """How many knots a step passes."""
        return max(self.outputs >> self.halved, 1)

    @property
    def parts(self) -> int:
        """How many steps there are between two knots."""
        if self.level < 0:
            return 1
        return math.ceil(2**self.level / (1 if self.implicit else JITTER)) << self.halved


class Prior(NamedTuple):
    """For each unknown, in units of its scale. The derivatives are those of half the cost."""

    cost: Vector
    gradient: Vector
    curvature: Vector


class Objective(NamedTuple):
    problem: Problem
    unknowns: Unknowns
    misfit: Misfit
    lanes: int
    """How many windows a device takes side by side. It sets the order of the sums."""
    resolution: Resolution = Resolution()
    solver: Tableau | None = None
    """The user's choice. Without one, it follows the resolution."""
    population: int = 1
    """How many measured values the mean stands for. The priors count once against them all."""
    ties: tuple[float, ...] | None = None
    """For each state, the weight of the gap between one window's end and the next one's start."""
    guided: bool = False
    """Whether each measured state is reset to its measurement at every sample."""

    @staticmethod
    def of(
        model: UDE, data: Dataset, weighing: Weighing, lanes: int = CPU_LANES, team: Team = ALONE
    ) -> "Objective":
        """For data that fit on the device."""
        problem = Problem.of(trace_for(model, data), data, weighing, model.interpolation, team)
        return Objective(problem, Unknowns.of(model), problem.first_misfit, lanes)

    @property
    def tableau(self) -> Tableau:
        if self.resolution.level < 0:
            return self.solver or runge_kutta.TSIT5
        if self.solver:
            return self.solver.without_dense_output()
        return runge_kutta.LOBATTO_IIIC if self.resolution.implicit else runge_kutta.RK4

    @property
    def starts_are_measured(self) -> bool:
        """Whether the measurements alone are a good guess of every window's local unknowns."""
        problem = self.problem
        return not (problem.hidden or problem.model.observe or len(self.unknowns.per_series))

    def resolved(self, **changes: Any) -> "Objective":
        return self._replace(resolution=self.resolution._replace(**changes))

    @property
    def has_priors(self) -> bool:
        return bool(np.isfinite([*self.unknowns.shared.sd, *self.unknowns.per_series.sd]).any())

    def strain(self, shared: Vector) -> float:
        """What the penalty multiplies: the squared distance of the weights from their anchor."""
        return float(np.sum(self._deviation(shared)[self.unknowns.shared.mask(Kind.NETWORK)] ** 2))

    def prior(self, shared: Vector, penalty: float) -> Prior:
        """Of the shared parameters, as a part of the objective."""
        group = self.unknowns.shared
        is_weight, curvature = group.mask(Kind.NETWORK), self._precision(group) / self.population
        return _quadratic(np.where(is_weight, penalty, curvature), self._deviation(shared))

    def series_prior(self, windows: Windows, point: Point) -> Prior:
        """Of the per-series parameters, as a part of the cost of each series' first window."""
        group, opens = (
            self.unknowns.per_series,
            windows.first == self.problem.data.offsets[windows.series],
        )
        deviation = (point.per_series[windows.owner] - group.mean) / group.scale
        return _quadratic(opens[:, None] * self._precision(group), deviation)

    def _deviation(self, shared: Vector) -> Vector:
        group = self.unknowns.shared
        centre = np.where(group.mask(Kind.NETWORK), self.unknowns.anchor, group.mean)
        return group.position(shared) - group.position(centre)

    def _precision(self, group: Group) -> Vector:
        return self.misfit.variance * (group.scale / group.sd) ** 2


def _quadratic(curvature: Vector, deviation: Vector) -> Prior:
    return Prior(curvature * deviation**2, curvature * deviation, curvature)


class Lane(NamedTuple):
    """What stays fixed along a window."""

    constants: Float[Array, " constant"]
    per_series: Float[Array, " parameter"]
    opens_series: Bool[Array, ""]
    """Whether this block starts a series, where the model's `initial` applies."""


class Step(NamedTuple):
    """What one step reads of the data."""

    time: Scalar
    length: Scalar
    inputs: Float[Array, "input power"]
    """A cubic in the fraction of the step that has passed."""
    weights: Float[Array, "output stage"]
    sample_times: Float[Array, " output"]
    """Of the step's start, and of each knot that it passes over."""
    readings: Float[Array, " input"] | None
    shifts: Float[Array, "input 2"] | None
    amounts: Float[Array, " event"] | None
    """These three are as in `Knots`."""


class Dynamics(NamedTuple):
    """The structure of the equations, without their numbers. It is a key of compiled code."""

    structure: Any
    shared: tuple[Slot, ...]
    per_series: tuple[Slot, ...]
    measured: tuple[str, ...]
    columns: tuple[int, ...]
    """Where the measured quantities lie among the observed ones."""
    observes: bool
    sets_initial: bool
    jumps: bool
    """Whether there are events or trained lags."""
    tableau: Tableau
    guides: tuple[int, ...] = ()
    """For each state, the measured column that resets it, or -1. Empty if none does."""

    def leaves(self, fixed: list[Any], shared: Float[Array, " parameter"]) -> list[Any]:
        return _with_values(fixed, self.shared, shared)

    def bound(
        self, leaves: list[Any], lane: Lane, varied: Sequence[tuple[Slot, Array]] = ()
    ) -> "Bound":
        """`varied` replaces the leaves that are being differentiated."""
        leaves = _with_values(leaves, self.per_series, lane.per_series)
        for slot, leaf in varied:
            leaves[slot.leaf] = leaf
        return Bound(Flat(self.structure, leaves).tree(), lane, self.tableau)


class Bound(NamedTuple):
    """The equations of one window, with all their numbers."""

    equations: Equations
    lane: Lane
    tableau: Tableau

    def start(self, step: Step, y: State) -> State:
        started = self.equations.start(step.time, y, self._signals(self._readings(step)))
        return jnp.where(self.lane.opens_series, started, y)

    def jump(self, step: Step, y: State) -> State:
        """The states after any event at the step's start."""
        if step.amounts is None:
            return y
        happens = ~jnp.isnan(step.amounts[0])

        def guarded(x: Any) -> Any:  # Where it is not used, the jump may have no derivative.
            return jnp.where(happens, x, jax.lax.stop_gradient(x)) if eqx.is_inexact_array(x) else x

        equations, before, u = jax.tree.map(guarded, (self.equations, y, self._readings(step)))
        return jnp.where(
            happens, equations.jump(step.time, before, self._signals(u), step.amounts), y
        )

    def discontinuity(self, step: Step, y: State) -> State:
        """`jump`, with the derivative in each lag that delays a step of its input."""
        y, after = self.jump(step, y), step.inputs[:, 0]
        for only, delay in self._delays():
            assert step.shifts is not None
            sides = jnp.stack([after - only * step.shifts[:, 0], after])
            slopes = jax.vmap(lambda u: self.equations.slope(step.time, y, self._signals(u)))(sides)  # noqa: B023
            y += delay * jnp.nan_to_num(jax.lax.stop_gradient(slopes[0] - slopes[1]))
        return y

    def slope(self, step: Step, node: Scalar, y: State) -> State:
        t, u = step.time + node * step.length, evaluate(step.inputs, node)
        for only, delay in self._delays():
            rate = restricted(step.inputs, node, 1.0)[:, 1] / jnp.where(
                step.length > 0, step.length, 1
            )
            u -= only * rate * delay
        return self.equations.slope(t, _with_finite_gradient(y), self._signals(u))

    def step(self, step: Step, y: State) -> tuple[Float[Array, "output state"], Stages]:
        slope = partial(self.slope, step)
        return runge_kutta.step(self.tableau, slope, self.jump(step, y), step.length, step.weights)

    def observe(self, names: Sequence[str] | None, step: Step, t: Scalar, y: State) -> Array:
        """The named quantities in one vector. None stands for all of them, sorted."""
        u = self._signals(self._readings(step))  # A step with inputs passes over no knot.
        observed = self.equations.observe(t, _with_finite_gradient(y), u)
        return join(observed[name] for name in names or sorted(observed))

    def _readings(self, step: Step) -> Float[Array, " input"]:
        u = step.inputs[:, 0] if step.readings is None else step.readings
        for only, delay in self._delays():
            assert step.shifts is not None
            u -= only * step.shifts[:, 1] * delay
        return u

    def _delays(self) -> Iterator[tuple[Bool[np.ndarray, " input"], Scalar]]:
        """For each trained lag, its input, and a zero that has the lag's derivative.

        The lag's value is already in the data, which are laid out anew when it changes.
        """
        inputs = self.equations.signals[: len(self.equations.signals) - len(self.lane.constants)]
        for name, lag in self.equations.model.lags.items():
            if isinstance(lag, Param):
                yield np.array(inputs) == name, lag.value - jax.lax.stop_gradient(lag.value)

    def _signals(self, inputs: Float[Array, " input"]) -> Float[Array, " signal"]:
        return jnp.concatenate([inputs, self.lane.constants])


def _with_values(leaves: list[Any], slots: tuple[Slot, ...], values: Array) -> list[Any]:
    leaves = list(leaves)
    for slot in slots:
        leaves[slot.leaf] = jax.lax.slice(values, [slot.start], [slot.place.stop]).reshape(
            slot.shape
        )
    return leaves


@jax.custom_vjp
def _with_finite_gradient(y: State) -> State:
    """`sqrt(maximum(y, 0))` has the derivative 0 × ∞ below zero, where 0 is meant."""
    return y


_with_finite_gradient.defvjp(
    lambda y: (y, None), lambda _, gradient: (jnp.where(jnp.isfinite(gradient), gradient, 0),)
)
