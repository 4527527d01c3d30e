"""Minimise any JAX function by L-BFGS, as a job."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from workbench.runtime.background import in_background
from workbench.runtime.devices import working_epsilon
from workbench.runtime.display import Summary, counted
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.lbfgs import Lbfgs, Point, State, dot
from workbench.runtime.progress import Job, Progress, Stop
from workbench.runtime.user_code import explained


@dataclass(frozen=True, eq=False, repr=False)
class Minimum:
    position: Any
    loss: float
    steps: int
    status: str
    """One of "converged", "stalled", "out of steps" and "stopped"."""

    def __repr__(self) -> str:
        position = jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), self.position)
        rows = [("position", str(position)[:200]), ("loss", f"{self.loss:.6g}")]
        return Summary(f"Minimum: {self.status} after {counted(self.steps, 'step')}", rows).text()


def minimise_job(loss: Callable[[Any], Any], start: Any, max_steps: int) -> Job[Minimum]:
    began, method = time.perf_counter(), Lbfgs(memory=10)
    first, as_tree = ravel_pytree(
        jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(float)), start)
    )
    value_and_grad = jax.jit(jax.value_and_grad(lambda position: loss(as_tree(position))))

    def point_at(position: jax.Array) -> Point:
        value, gradient = value_and_grad(position)
        return Point(position, float(value), gradient)

    def move(here: Point, direction: jax.Array, length: float) -> Point:
        return point_at(here.position + length * direction)

    def progress() -> Progress:
        seconds = time.perf_counter() - began
        return Progress(steps, here.value, seconds, "lbfgs", model=as_tree(here.position))

    def begin() -> tuple[State, float]:
        point = explained("The loss", "It must give one number.", point_at, first)
        if not np.isfinite([point.value, slope := _slope(point)]).all():
            raise WorkbenchError(f"The loss or its gradient is not finite at the start, {start!r}.")
        return method.init(point), slope

    status, steps, here = "out of steps", 0, Point(first, math.nan, None)
    try:
        state, first_slope = yield from in_background(begin, progress)
        here = state.point
        yield progress()
        while steps < max_steps:
            after, _ = yield from in_background(partial(method.step, state, move), progress)
            if after.point.value < here.value - 8 * working_epsilon() * abs(here.value):
                state, here, steps = after, after.point, steps + 1
                yield progress()
            elif state.learned:  # Retry by steepest descent, without the pairs.
                state = method.init(here)
            else:
                flat = _slope(here) <= working_epsilon() ** (1 / 3) * first_slope
                status = "converged" if flat else "stalled"
                break
    except Stop:
        status = "stopped"
    return Minimum(as_tree(here.position), here.value, steps, status)


def _slope(point: Point) -> float:
    return dot(point.gradient, point.gradient) ** 0.5
