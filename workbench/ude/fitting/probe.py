"""Evaluate the equations, and how each unknown moves them, at single rows of the data."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from workbench.runtime.compilation import flattened, split_jit, upload, upload_rows
from workbench.runtime.devices import current_devices, working_dtype
from workbench.ude.equations import join, slices
from workbench.ude.fitting.kernels import Numbers
from workbench.ude.fitting.objective import Dynamics, Lane, Objective
from workbench.ude.fitting.tiles import on_device
from workbench.ude.fitting.timeline import Rows
from workbench.ude.fitting.unknowns import Kind, Slot, Unknowns
from workbench.ude.fitting.values import Values
from workbench.ude.model import networks, with_params
from workbench.ude.neural import with_fields, with_offset

_POINTS = 256


class Probe(NamedTuple):
    start: Float[Any, "point state"]
    slope: Float[Any, "point state"]
    measured: Float[Any, "point measured"]
    slope_effect: Float[Any, "point direction state"]
    measured_effect: Float[Any, "point direction measured"]


def directions(unknowns: Unknowns) -> list[tuple[Slot, np.ndarray]]:
    """A change to each physical parameter, and to each output of each network."""
    slots = unknowns.shared.slots + unknowns.per_series.slots
    physical = [(slot, _signs(slot.shape)) for slot in slots if slot.kind == Kind.PHYSICS]
    output_bias = {slot.name: slot for slot in slots if slot.kind == Kind.NETWORK}  # The last leaf.
    return physical + [
        (slot, unit) for slot in output_bias.values() for unit in np.eye(slot.shape[0])
    ]


def probe(objective: Objective, values: Values, rows: Rows, *, with_effects: bool = False) -> Probe:
    problem, unknowns, dtype = objective.problem, objective.unknowns, working_dtype()
    changes, shapes = directions(unknowns), problem.model.states
    varied = tuple(dict.fromkeys(slot for slot, _ in changes))
    states = len(unknowns.state_scale)
    edges = np.cumsum([states, *(slot.size for slot in varied)])
    tangents = np.zeros((len(shapes) + len(changes), edges[-1]), dtype)
    for index, (name, place) in enumerate(slices(shapes).items()):
        tangents[index, place] = _signs(shapes[name]).ravel()
    for index, (slot, change) in enumerate(changes, len(shapes)):
        tangents[index, edges[varied.index(slot)] :][: slot.size] = change.ravel()

    width = _POINTS * len(current_devices())
    padded = np.zeros(math.ceil(max(len(rows), 1) / width) * width, int)
    padded[: len(rows)] = rows
    opens_series = problem.data.offsets[problem.series_of(padded)] == padded
    with np.errstate(over="ignore"):
        points = np.column_stack([opens_series, *arguments_at(objective, values, padded)]).astype(
            dtype
        )
    dynamics, numbers, _ = on_device(objective, values.shared)
    kernel = _probe((dynamics._replace(tableau=None), varied, states), points.shape[1])  # type: ignore[arg-type]
    tangents = upload(tangents)
    kept = len(Probe._fields) if with_effects else 3
    parts = [
        kernel(numbers, tangents, part)[:kept]
        for part in upload_rows(points.reshape(-1, width, points.shape[1]))
    ]
    found = [np.concatenate(x, dtype=np.float64)[: len(rows)] for x in zip(*parts, strict=True)]
    return Probe(*found, *[np.empty(0)] * (len(Probe._fields) - kept))


def probe_some(objective: Objective, values: Values, rows: Rows) -> Probe:
    """Values and effects at a random few of `rows`."""
    team = objective.problem.team
    chosen = rows[team.draw(np.random.default_rng(0), len(rows), _POINTS)]
    return Probe(*map(team.gather, probe(objective, values, chosen, with_effects=True)))


def arguments_at(objective: Objective, values: Values, rows: Rows) -> tuple[np.ndarray, ...]:
    """Time, states, per-series parameters and signals."""
    problem = objective.problem
    series = problem.series_of(rows)
    u = np.hstack([problem.device_data.inputs_at(rows), problem.constants[series]])
    return problem.data.t[rows], values.states_at(problem, rows), values.per_series[series], u


@split_jit((None, None, 0), 0)
def _probe(
    static: tuple[Dynamics, tuple[Slot, ...], int],
    numbers: Numbers,
    tangents: Float[Array, "direction number"],
    points: Float[Array, "point number"],
) -> Probe:
    dynamics, slots, states = static
    leaves, own = dynamics.leaves(*numbers), sum(slot.size for slot in dynamics.per_series)

    def at_point(point: Array) -> Probe:
        opens_series, t, y, per_series, u = jnp.split(point, np.cumsum([1, 1, states, own]))
        lane = Lane(u, per_series, opens_series[0] > 0)
        equations = dynamics.bound(leaves, lane).equations
        y = jnp.where(lane.opens_series, equations.start(t[0], y, u), y)
        present = [jax.tree.leaves(equations)[slot.leaf] for slot in slots]

        def outputs(change: Array) -> tuple[Array, Array]:
            by_state, *parts = jnp.split(change, np.cumsum([states, *(x.size for x in slots)])[:-1])
            varied = [x + part.reshape(x.shape) for x, part in zip(present, parts, strict=True)]
            moved = dynamics.bound(leaves, lane, list(zip(slots, varied, strict=True))).equations
            shiftable = {name: with_offset(x) for name, x in networks(moved.model).items()}
            moved = with_fields(moved, model=with_params(moved.model, shiftable))
            observed = moved.observe(t[0], y + by_state, u)
            return moved.slope(t[0], y + by_state, u), join(observed[x] for x in dynamics.measured)

        found, push = jax.linearize(flattened(outputs), jnp.zeros(tangents.shape[1]))
        return Probe(y, *found, *jax.vmap(push)(tangents))

    return jax.vmap(flattened(at_point))(points)


def _signs(shape: tuple[int, ...]) -> np.ndarray:
    """Mixed signs, since a uniform change to an array cancels in its differences."""
    return np.random.default_rng(0).choice([-1.0, 1.0], shape)
