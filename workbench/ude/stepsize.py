"""Step-size control that needs no absolute tolerance, and so no knowledge of the units."""

from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp

# A state that has decayed below this share of its peak is no longer followed in relative terms.
_NEGLIGIBLE = 1e-3
_UNIT_TOLERANCE = diffrax.PIDController(rtol=0.0, atol=1.0)


class UnitFreeController(diffrax.AbstractAdaptiveStepSizeController):
    """Holds each state's error to `rtol` of its own size, down to what rounding allows."""

    rtol: Any
    atol: Any
    """Read only by an implicit solver's root finder."""
    slope_noise: jax.Array
    """How far rounding the states moves each derivative."""
    span: jax.Array
    norm: Callable[..., Any]

    @staticmethod
    def around(
        slope: Callable[[jax.Array], jax.Array], y0: jax.Array, span: jax.Array, rtol: Any
    ) -> "UnitFreeController":
        size = jnp.abs(y0)
        nudge = 2 * jnp.finfo(y0.dtype).eps * jnp.cos(2.0 * jnp.arange(y0.size))
        here, nudged = jax.vmap(slope)(jnp.stack([y0, y0 * (1 + nudge)]))
        noise = jnp.nan_to_num(jnp.abs(nudged - here), posinf=0)
        typical = jnp.where(size > 0, size, jnp.where(size.max() > 0, size.max(), 1))
        atol, noise, span = jax.lax.stop_gradient((rtol * _NEGLIGIBLE * typical, noise, span))
        return UnitFreeController(
            rtol=rtol, atol=atol, norm=_UNIT_TOLERANCE.norm, slope_noise=noise, span=span
        )

    def wrap(self, direction: Any) -> "UnitFreeController":
        return self

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, *rest: Any) -> Any:
        end, inner = _UNIT_TOLERANCE.init(terms, t0, t1, y0, *rest)
        return end, (inner, jax.lax.stop_gradient(jnp.abs(y0)))

    def adapt_step_size(
        self, t0: Any, t1: Any, y0: Any, y1: Any, args: Any, error: Any, order: Any, state: Any
    ) -> Any:
        inner, peak = state
        before, after, error, step, now = jax.lax.stop_gradient((y0, y1, error, t1 - t0, t1))
        after = jnp.where(jnp.isfinite(after), after, before)
        size = jnp.maximum(jnp.abs(before), jnp.abs(after))
        precision = jnp.finfo(y0.dtype)
        # A state that leaves zero has no size yet. No step can do better than the clock's tick.
        tick = precision.eps * (now + _NEGLIGIBLE * self.span)
        blur = jnp.abs(after - before) * (tick / step) + self.slope_noise * step
        tolerance = self.rtol * (size + _NEGLIGIBLE * peak) + blur + precision.tiny
        keep, start, end, jump, inner, result = _UNIT_TOLERANCE.adapt_step_size(
            t0, t1, before, after, args, error / tolerance, order, inner
        )
        peak = jnp.where(keep, jnp.maximum(peak, size), peak)
        return keep, start, end, jump, (inner, peak), result
