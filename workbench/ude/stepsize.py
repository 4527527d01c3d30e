"""Step-size control that needs no knowledge of the units, and keeps gradients right at rest."""

from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp

# A state that has decayed below this share of its peak is no longer followed in relative terms.
_NEGLIGIBLE = 1e-3
_UNIT_TOLERANCE = diffrax.PIDController(rtol=0.0, atol=1.0)


class Controller(diffrax.AbstractAdaptiveStepSizeController):
    """Holds each state's error to `rtol` of its own size, down to what rounding allows."""

    rtol: Any
    atol: Any
    norm: Callable[..., Any]
    atol_given: bool
    """If not, only an implicit solver's root finder reads `atol`."""
    slope_noise: jax.Array
    """How far rounding the states moves each derivative."""
    span: jax.Array
    longest_at_rest: jax.Array
    """A state at rest shows no error, so its derivatives would be stepped over unchecked."""

    def wrap(self, direction: Any) -> "Controller":
        return self

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, dt0: Any, *rest: Any) -> Any:
        dt0 = jnp.minimum(dt0, self.longest_at_rest)
        end, inner = _UNIT_TOLERANCE.init(terms, t0, t1, y0, dt0, *rest)
        return end, (inner, jax.lax.stop_gradient(jnp.abs(y0)))

    def adapt_step_size(
        self, t0: Any, t1: Any, y0: Any, y1: Any, args: Any, error: Any, order: Any, state: Any
    ) -> Any:
        inner, peak = state
        before, after, error, step, now = jax.lax.stop_gradient((y0, y1, error, t1 - t0, t1))
        at_rest = jnp.any((after == before) & (error == 0))
        after = jnp.where(jnp.isfinite(after), after, before)
        size = jnp.maximum(jnp.abs(before), jnp.abs(after))
        absolute = self.atol
        if not self.atol_given:
            precision = jnp.finfo(y0.dtype)
            # A state that leaves zero has no size yet. No step can beat the clock's own tick.
            tick = precision.eps * (now + _NEGLIGIBLE * self.span)
            blur = jnp.abs(after - before) * (tick / step) + self.slope_noise * step
            absolute = self.rtol * _NEGLIGIBLE * peak + blur + precision.tiny
        keep, start, end, jump, inner, result = _UNIT_TOLERANCE.adapt_step_size(
            t0, t1, before, after, args, error / (self.rtol * size + absolute), order, inner
        )
        end = jnp.where(at_rest, jnp.minimum(end, start + self.longest_at_rest), end)
        peak = jnp.where(keep, jnp.maximum(peak, size), peak)
        return keep, start, end, jump, (inner, peak), result


def controller_for(
    slope: Callable[[jax.Array], jax.Array],
    y0: jax.Array,
    span: jax.Array,
    solver: diffrax.AbstractSolver,
    rtol: jax.Array,
    atol: jax.Array | None,
) -> Controller:
    """`slope` is the derivative at the first time, as a function of the states."""
    size, mixed_signs = jnp.abs(y0), jnp.cos(2.0 * jnp.arange(y0.size))
    here, pull = jax.vjp(slope, y0)
    nudged = slope(y0 * (1 + 2 * jnp.finfo(y0.dtype).eps * mixed_signs))
    typical = jnp.where(size > 0, size, jnp.where(size.max() > 0, size.max(), 1))
    longest = 4 * rtol**0.2 / _quickest_rate(lambda vector: pull(vector)[0], mixed_signs)
    if isinstance(solver, diffrax.AbstractImplicitSolver):  # It is stable at any step.
        longest = jnp.maximum(longest, span / 1000)
    numbers = {
        "rtol": rtol,
        "atol": rtol * _NEGLIGIBLE * typical if atol is None else atol,
        "slope_noise": jnp.nan_to_num(jnp.abs(nudged - here), posinf=0),
        "span": span,
        "longest_at_rest": jnp.where(longest > 0, longest, jnp.inf),
    }
    return Controller(
        norm=_UNIT_TOLERANCE.norm, atol_given=atol is not None, **jax.lax.stop_gradient(numbers)
    )


def _quickest_rate(jacobian: Callable[[jax.Array], jax.Array], vector: jax.Array) -> jax.Array:
    """The largest eigenvalue's size, by power iteration."""

    def iterate(vector: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        image = jax.lax.stop_gradient(jacobian(vector))
        growth = jnp.abs(image).max()
        return image / growth, jnp.log(growth)

    # An oscillator swaps two states at each turn, and an even count of turns cancels their units.
    return jnp.exp(jax.lax.scan(iterate, vector, length=6)[1][2:].mean())
