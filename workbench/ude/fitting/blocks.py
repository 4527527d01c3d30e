"""Gather a block from the table of data: a fixed number of steps of some windows, in lanes.

Only this kernel sees the size of the data, and it sees no equations. So the costly kernels are
compiled once for any number of series, any lengths and any sample times.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from workbench.data.interpolation import restricted
from workbench.runtime.compilation import flattened, split_jit
from workbench.ude.fitting import misfit, runge_kutta
from workbench.ude.fitting.device_data import Knots
from workbench.ude.fitting.objective import Lane, Step
from workbench.ude.fitting.runge_kutta import Tableau

Cursor = Int[Array, "lane column"]
"""A window's first and last knot, its steps done, whether it opens its series, whether its last
knot is the next window's, and the resolution's stride and parts. Then come the bits of its start,
per-series parameters and constants."""
COUNTERS = 7
States = Float[Array, "lane state"]
AtSamples = Float[Array, "step lane output quantity"]


class Layout(NamedTuple):
    """What sets the shapes of a block."""

    steps: int
    outputs: int
    states: int
    per_series: int
    tableau: Tableau


class Block(NamedTuple):
    lanes: Lane
    steps: Step
    """Each array has the leading axes `(step, lane)`."""
    measurements: misfit.Measurements
    used: Int[Array, " device"]
    """How many of the steps some lane needs."""


BLOCK_AXES = Block(0, 1, 1, 0)  # type: ignore[arg-type]


@split_jit((None, 0), (BLOCK_AXES, 0, 0))
def gather(layout: Layout, knots: Knots, cursor: Cursor) -> tuple[Block, States, Cursor]:
    """The block at `cursor`, the windows' initial states, and the cursor of the next block."""
    first, last, done, opens, reaches, stride, parts = cursor[:, :COUNTERS].astype(np.int32).T
    numbers = jax.lax.bitcast_convert_type(cursor[:, COUNTERS:], knots.time.dtype)
    number = done + np.arange(layout.steps, dtype=np.int32)[:, None]
    part, knot = jax.lax.rem(number, parts[None]), first + jax.lax.div(number, parts[None]) * stride
    offset = np.arange(layout.outputs, dtype=np.int32)
    passed, within = knot[..., None] + offset, offset < stride[:, None]
    read = jnp.minimum(passed, last[:, None])
    take = partial(jnp.take, axis=0, mode="clip")

    share = 1 / parts.astype(numbers.dtype)
    widths = jnp.where(within & (passed < last[:, None]), take(knots.interval, read), 0)
    elapsed = (widths[..., None, :] * (offset[:, None] > offset)).sum(axis=-1)
    span, fraction = widths.sum(axis=-1), part * share
    time = take(knots.time, read[..., 0]) + fraction * span
    (b,) = runge_kutta.arrays(numbers.dtype, layout.tableau.b)
    weights = jnp.broadcast_to(b, (*knot.shape, 1, len(b)))
    if layout.outputs > 1:
        reached = (elapsed[..., 1:] / jnp.where(span > 0, span, 1)[..., None]).ravel()
        dense = jax.vmap(flattened(layout.tableau.dense_weights))(reached)
        weights = jnp.concatenate([dense.reshape(*knot.shape, -1, len(b)), weights], axis=2)
    inputs = take(knots.inputs, read[..., 0])
    if inputs.size:
        inputs = restricted(inputs, fraction[..., None], share[:, None])
    is_sample = within & (passed <= (last - reaches)[:, None]) & (part == 0)[..., None]
    opens_knot = is_sample[..., 0]

    def at_samples(column: Any) -> Any:
        return (
            None if column is None else jnp.where(is_sample[..., None], take(column, read), np.nan)
        )

    def at_knot(column: Any, blank: float) -> Any:
        if column is None:
            return None
        return jnp.where(
            opens_knot[(..., *[None] * (column.ndim - 1))], take(column, read[..., 0]), blank
        )

    # Readings are taken everywhere, since a blank could lead the equations out of their domain.
    readings = None if knots.readings is None else take(knots.readings, read[..., 0])
    extras = readings, at_knot(knots.shifts, 0), at_knot(knots.amounts, np.nan)
    needed = jax.lax.div((last - first) * parts, stride) + 1 - done

    edges = layout.states, layout.states + layout.per_series
    start, per_series, constants = jnp.split(numbers, edges, axis=1)
    block = Block(
        Lane(constants, per_series, (opens > 0) & (done == 0)),
        Step(time, span * share, inputs, weights, time[..., None] + elapsed, *extras),
        misfit.Measurements(*map(at_samples, (knots.target, knots.sigma, knots.censored))),
        jnp.clip(needed.max(), 0, layout.steps)[None],
    )
    return block, start, cursor + layout.steps * (np.arange(cursor.shape[1]) == 2)
