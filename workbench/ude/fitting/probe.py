"""Evaluate the equations, and how each unknown moves them, at single rows of the data."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from workbench.runtime.compilation import quick_jit
from workbench.runtime.devices import working_dtype
from workbench.ude.equations import join, slices
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.system import System
from workbench.ude.fitting.unknowns import Kind, Slot
from workbench.ude.neural import with_fields

_POINTS = 256


class Probe(NamedTuple):
    """Arrays of `(point, ...)`. An effect is `(point, direction, column)`."""

    start: Any
    slope: Any
    measured: Any
    slope_effect: Any
    measured_effect: Any


def directions(problem: Problem) -> list[tuple[Slot, np.ndarray]]:
    """A change to each physical parameter, and to each output of each network."""
    slots = problem.unknowns.shared.slots + problem.unknowns.per_series.slots
    physical = [(slot, _signs(slot.shape)) for slot in slots if slot.kind == Kind.PHYSICS]
    output_bias = {slot.name: slot for slot in slots if slot.kind == Kind.NETWORK}  # The last leaf.
    return physical + [
        (slot, unit) for slot in output_bias.values() for unit in np.eye(slot.shape[0])
    ]


def probe(problem: Problem, rows: np.ndarray, *, with_effects: bool = False) -> Probe:
    unknowns, places = problem.unknowns, slices(problem.state_shapes)
    changes = directions(problem)
    count, dtype = len(places) + len(changes), working_dtype()
    by_state = np.zeros((count, len(unknowns.state_scale)), dtype)
    by_series = np.zeros((count, len(unknowns.per_series)), dtype)
    by_shared = {
        slot: np.zeros((count, *slot.shape), dtype)
        for slot, _ in changes
        if slot in unknowns.shared.slots
    }
    for index, (name, place) in enumerate(places.items()):
        by_state[index, place] = _signs(problem.state_shapes[name]).ravel()
    for index, (slot, change) in enumerate(changes, len(places)):
        if slot in by_shared:
            by_shared[slot][index] = change
        else:
            by_series[index, slot.place] = change.ravel()
    system = with_fields(
        problem.system(unknowns.values), shared=tuple(slot.leaf for slot in by_shared)
    )
    tangents = by_state, by_series, list(by_shared.values())

    parts, offsets = [], problem.data.offsets
    for chunk in np.split(rows, range(_POINTS, len(rows), _POINTS)):
        padded = np.resize(chunk, _POINTS)
        points = [values.astype(dtype) for values in arguments_at(problem, padded)]
        opens_series = offsets[np.searchsorted(offsets, padded)] == padded
        found = _probe(system, tangents, opens_series, *points)
        parts.append(
            [
                np.asarray(x)[: len(chunk) if with_effects or i < 3 else 0]
                for i, x in enumerate(found)
            ]
        )
    return Probe(*(np.concatenate(part, dtype=np.float64) for part in zip(*parts, strict=True)))


def probe_some(problem: Problem, rows: np.ndarray) -> Probe:
    """Values and effects at a random few of `rows`."""
    chosen = problem.team.draw(np.random.default_rng(0), len(rows), _POINTS)
    return Probe(*map(problem.team.gather, probe(problem, rows[chosen], with_effects=True)))


def arguments_at(problem: Problem, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """Time, states, signals and per-series parameters."""
    series = np.searchsorted(problem.data.offsets, rows, "right") - 1
    u = np.hstack([problem.grid.inputs_at(rows), problem.constants[series]])
    return problem.data.t[rows], problem.states[rows], u, problem.per_series[series]


@quick_jit
def _probe(system: System, tangents: Any, *points: Any) -> Probe:
    shared = system.shared_leaves()

    def at_point(opens_series: Any, t: Any, y: Any, u: Any, per_series: Any) -> Probe:
        def outputs(y: Any, per_series: Any, shared: Any) -> tuple[Any, Any]:
            equations = system.bound(per_series, shared)
            observed = equations.observe(t, y, u)
            return equations.slope(t, y, u), join(observed[name] for name in system.measured)

        y = jnp.where(opens_series, system.bound(per_series, shared).start(t, y, u), y)
        values, push = jax.linearize(outputs, y, per_series, shared)
        return Probe(y, *values, *jax.vmap(push)(*tangents))

    return jax.vmap(at_point)(*points)


def _signs(shape: tuple[int, ...]) -> np.ndarray:
    """Mixed signs, since a uniform change to an array cancels in its differences."""
    return np.random.default_rng(0).choice([-1.0, 1.0], shape)
