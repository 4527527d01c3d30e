"""Minimise any JAX function with Optax's L-BFGS, as a job."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from workbench.runtime.devices import working_epsilon
from workbench.runtime.display import Summary, counted
from workbench.runtime.errors import WorkbenchError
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
    began, optimiser = time.perf_counter(), optax.lbfgs()
    value_and_grad = jax.jit(jax.value_and_grad(loss))

    @jax.jit
    def step(position: Any, state: Any) -> tuple[Any, Any]:
        known = {name: optax.tree.get(state, name) for name in ("value", "grad")}
        change, state = optimiser.update(known["grad"], state, position, value_fn=loss, **known)
        return optax.apply_updates(position, change), state

    position = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(float)), start)
    value, gradient = explained("The loss", "It must give one number.", value_and_grad, position)
    if not np.isfinite([value, first_slope := optax.tree.norm(gradient)]).all():
        raise WorkbenchError(f"The loss or its gradient is not finite at the start, {start!r}.")
    state = optax.tree.set(optimiser.init(position), value=value, grad=gradient)
    state = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), state)  # Weak types would recompile.
    status, steps = "out of steps", 0
    try:
        yield Progress(steps, float(value), time.perf_counter() - began, "lbfgs", model=position)
        while steps < max_steps:
            trial, tried = step(position, state)
            lower = optax.tree.get(tried, "value")
            if not lower < value - 8 * working_epsilon() * abs(value):
                slope = optax.tree.norm(optax.tree.get(state, "grad"))
                flat = slope <= working_epsilon() ** (1 / 3) * first_slope
                status = "converged" if flat else "stalled"
                break
            position, state, value, steps = trial, tried, lower, steps + 1
            seconds = time.perf_counter() - began
            yield Progress(steps, float(value), seconds, "lbfgs", model=position)
    except Stop:
        status = "stopped"
    return Minimum(position, float(value), steps, status)
