"""Turn an error estimate into a refusal or a warning, at once or from inside compiled code."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from workbench.runtime.devices import ENABLE_FLOAT64, working_dtype, working_epsilon
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.events import warn
from workbench.sphere.grid import Errors, Grid
from workbench.sphere.host import frozen, known
from workbench.sphere.rules import Band, GaussLegendre
from workbench.sphere.weight import Weight

_MOVING_JUMP = (
    "The weight has a {what} that moves with what is being differentiated, and autodiff would miss "
    "the strip that it sweeps. If it lies at a polar angle, pass edges=[angle], computed from the "
    "same variables. Otherwise smooth it, as with jax.nn.sigmoid or softplus."
)


def usable_tolerance(asked: float | None, band: Band) -> float:
    least = working_epsilon() * (16 + 4 * math.sqrt(band.degree))
    if asked is None:
        return max(least, 1e-5 if working_dtype() == np.float32 else 1e-12)
    if asked < least:
        warn(
            f"tolerance={asked:g} is below what {working_dtype()} allows at these degrees, so "
            f"{least:.1g} is used.{_more_precision()}"
        )
    return max(asked, least)


@dataclass(frozen=True)
class Verdict:
    """Its checks give 1, to multiply into a result so that no compiler can drop them."""

    grid: Grid
    tolerance: float
    edges: int
    fixed: bool
    """Whether the count of nodes was not free to grow."""

    def on_errors(self, errors: Errors, order: int) -> Any:
        subject = "the weight" if not order else f"the weight's derivative of order {order}"
        over = ~(errors.total <= self.tolerance)
        rounded = over & (errors.total <= errors.rounding)
        limited = (
            f"Rounding in {working_dtype()} limits the integral of {subject}: "
            f"{self._estimate(errors)}.{_more_precision()}"
        )
        one = _refuse_if(_one(), ~errors.finite, _not_finite(subject))
        if known(rounded) is None:
            one = _refuse_if(one, rounded, f"{limited} Or raise the tolerance.")
        elif known(rounded & errors.finite):
            warn(limited)
        in_phi, unresolved = errors.azimuthal > errors.polar, over & ~rounded
        for where, advice in [(in_phi, self._in_phi()), (~in_phi, self._in_theta())]:
            message = f"{advice[0]} do not resolve {subject}: {self._estimate(errors)}. {advice[1]}"
            one = _refuse_if(one, unresolved & where, message)
        return one

    def on_derivatives(self, weight: Weight, breaks: Any, edges: Any) -> Any:
        """Checks nothing itself. Each time that it is differentiated, it checks that derivative."""
        if not weight.traced or self.tolerance == math.inf:
            return _one()
        return self._watch(weight._replace(captured=()), 0, (), weight.captured, breaks, edges)

    def _watch(self, bare: Weight, order: int, places: tuple[int, ...], *arrays: Any) -> Any:
        watch = jax.custom_jvp(lambda *_: _one())

        @functools.partial(watch.defjvp, symbolic_zeros=True)
        def differentiated(primals: Any, tangents: Any) -> tuple[Any, Any]:
            captured, _, edges = jax.tree.map(lambda x: not isinstance(x, SymbolicZero), tangents)
            active = tuple(sorted({*places, *np.flatnonzero(captured).tolist()}))
            one = self._watch(bare, order + 1, active, *primals)
            if active:
                arrays, breaks, angles = frozen(primals)
                weight, exempt = bare._replace(captured=arrays), angles if edges else np.empty(0)
                one = one * self._on_order(weight, breaks, active, order, exempt)
            return one, SymbolicZero(jax.typeof(one).to_tangent_aval())

        return watch(*arrays)

    def _on_order(
        self, weight: Weight, breaks: Any, places: tuple[int, ...], order: int, exempt: Any
    ) -> Any:
        """Check the step from derivative `order` to the next."""
        moves = self.grid.has_moving_jump(weight, breaks, places, order, exempt, self.tolerance)
        one = _refuse_if(_one(), moves, _MOVING_JUMP.format(what="kink" if order else "jump"))
        errors = self.grid.errors(weight, breaks, places, order + 1)[-1]
        return one * self.on_errors(errors, order + 1)

    def _estimate(self, errors: Errors) -> str:
        try:
            size = f", {float(errors.total):.1g},"
        except jax.errors.ConcretizationTypeError:
            size = ""
        return f"the error estimate{size} is above the tolerance of {self.tolerance:.1g}"

    def _in_theta(self) -> tuple[str, str]:
        advice = "If it is singular or noisy, raise the tolerance."
        if isinstance(self.grid.rule, GaussLegendre):
            advice = 'For a kink or an edge, use rule="adaptive", or pass its angle in edges=[...].'
        more = (
            "The count is fixed by nodes=, or by jit. Raise nodes; outside jit and without it, "
            "kernel.quadrature(weight) finds the count. "
        )
        return f"{self.grid.nodes(self.edges):,} nodes in theta", more * self.fixed + advice

    def _in_phi(self) -> tuple[str, str]:
        return (
            f"{self.grid.azimuths:,} nodes in phi",
            "Raise them with nodes=(in_theta, in_phi). They are evenly spaced, so a kink or an "
            "edge in phi needs a higher tolerance, or smoothing.",
        )


def _refuse_if(one: Any, condition: Any, message: str) -> Any:
    failed = known(condition)
    if failed:
        raise WorkbenchError(message)
    return eqx.error_if(one, condition, message, on_error="raise") if failed is None else one


def _not_finite(subject: str) -> str:
    return (
        f"{subject.capitalize()} is NaN or infinite at some nodes. If it overflows "
        f"{working_dtype()}, give its logarithm and pass log=True."
    )


def _more_precision() -> str:
    return f" Turn on float64 with {ENABLE_FLOAT64}." * (working_dtype() == np.float32)


def _one() -> np.ndarray:
    return np.ones((), working_dtype())
