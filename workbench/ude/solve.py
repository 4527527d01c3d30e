"""Solve a model from given initial states, for a batch of series at once."""

from collections.abc import Mapping
from typing import Any

import diffrax
import jax.numpy as jnp
import numpy as np

from workbench.runtime.errors import whole_number
from workbench.runtime.memory import Budget, MemoryLimit
from workbench.runtime.tracers import being_compiled, is_traced
from workbench.ude.model import UDE, require_model
from workbench.ude.neural import with_fields
from workbench.ude.solution import Solution
from workbench.ude.solving.batch import Samples, gather_members
from workbench.ude.solving.ensemble import Results, solve_compiled, solve_eagerly
from workbench.ude.solving.footprint import devices_for, footprint_of
from workbench.ude.solving.options import checked_options
from workbench.ude.tracing import check_time_precision, trace


def solve(
    model: UDE,
    y0: Mapping[str, Any],
    t: Any,
    *,
    inputs: Mapping[str, tuple[Any, Any]] | None = None,
    constants: Mapping[str, Any] | None = None,
    interpolation: Mapping[str, str] | str | None = None,
    solver: diffrax.AbstractSolver | None = None,
    adjoint: diffrax.AbstractAdjoint | None = None,
    rtol: float | None = None,
    atol: float | Mapping[str, float] | None = None,
    max_steps: int | None = None,
    chunk_size: int | None = None,
    memory_limit: MemoryLimit = None,
) -> Solution:
    """Integrate from `y0` at `t[0]`, with adaptive steps. Works under `jit`, `grad` and `vmap`.

    A member that fails is marked in `.ok`, and harms no other's values or derivatives.

    Args:
        y0: For each state, a number or a `(series,)` array. The model's `initial` sets the rest.
        t: `(sample,)`, `(series, sample)`, or a list with an array for each series.
        inputs: Each a pair `(times, values)`, in the shapes allowed for `t`.
        constants: Each a number or a `(series,)` array.
        solver: A Diffrax solver, by default `Tsit5()`.
        adjoint: How Diffrax differentiates. Forward mode needs `diffrax.ForwardMode()`.
        rtol: By default 1e-6 in float32 and 1e-8 in float64.
        atol: A number or a dict by state. By default it follows each state's own size.
        chunk_size: How many members are solved side by side on a device.
        memory_limit: The most memory to add, such as "2GB". By default, what is free.

    >>> decay = UDE(lambda t, y, u, p: {"x": -y.x}, ["x"])
    >>> print(f"{solve(decay, {'x': [1, 2]}, [0, 1]).y['x'][1, -1]:.4f}")
    0.7358
    """
    require_model(model)
    budget = Budget.now(memory_limit)
    members, samples, signals = gather_members(model, y0, t, inputs, constants, interpolation)
    rules = {name: rule for name, rule in model.initial.items() if name not in y0}
    found, times = trace(with_fields(model, initial=rules), signals), samples.array
    if (
        found.equations.reads_time
        and not is_traced(times)
        and (span := np.ptp(times, axis=1).max())
    ):
        steps = np.abs(np.diff(times))
        step = float(np.median(steps[steps > 0]))
        check_time_precision(found.equations, np.abs(times).max(), span, step)

    options = checked_options(model, members, solver, adjoint, rtol, atol, max_steps)
    devices = devices_for(members)
    footprint = footprint_of(found, members, options, len(devices))
    compiled = found.traced or is_traced((members, options)) or being_compiled()
    wanted = None if chunk_size is None else whole_number("chunk_size", chunk_size)
    chunk = footprint.chunk(budget, wanted, compiled)
    if compiled:
        results = solve_compiled(
            found.equations, options, members, chunk, devices, footprint, budget.limit
        )
    else:
        results = solve_eagerly(found, options, members, chunk, devices)
    return _solution(model, samples, results)


def _solution(model: UDE, samples: Samples, results: Results) -> Solution:
    def by_series(array: Any) -> Any:
        if samples.lengths is None:
            return array
        rows = array if is_traced(array) else np.asarray(array)
        return [rows[series, :length] for series, length in enumerate(samples.lengths)]

    shape = len(results.ending), samples.array.shape[1]
    times = (jnp if is_traced(samples.array) else np).broadcast_to(samples.array, shape)
    states = {name: by_series(results.states[name]) for name in model.states}  # jit sorts keys.
    observed = {name: by_series(values) for name, values in results.observed.items()} or states
    return Solution(
        by_series(times), states | observed | states, observed, results.ending, results.lasted
    )
