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
from workbench.sphere.grid import Angles, Grid, QuadratureErrors
from workbench.sphere.host import frozen, known
from workbench.sphere.rules import Band, GaussLegendre
from workbench.sphere.weight import Weight

_MOVING_JUMP = (
    "The weight has a {what} that moves with what is being differentiated, and autodiff would miss "
    "the strip that it sweeps. If it lies at one theta or one phi, pass edges=[angle] or "
    "phi_edges=[angle], computed from the same variables. Otherwise smooth it, as with "
    "jax.nn.sigmoid or softplus."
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
    """Each check returns 1, which is multiplied into a result so that XLA cannot drop it."""

    grid: Grid
    tolerance: float
    nodes: tuple[int, int]
    fixed: bool
    """Whether the number of nodes was fixed."""

    def on_errors(self, errors: QuadratureErrors, order: int) -> Any:
        subject = "the weight" if not order else f"the weight's derivative of order {order}"
        over = ~(errors.total <= self.tolerance) & errors.finite
        rounded = over & (errors.total <= errors.rounding)
        limited = (
            f"Rounding in {working_dtype()} limits the integral of {subject}: "
            f"{self._estimate(errors)}.{_more_precision()}"
        )
        one = refuse_if(~errors.finite, not_finite(subject))
        if known(rounded) is None:
            one = one * refuse_if(rounded, f"{limited} Or raise the tolerance.")
        elif known(rounded):
            warn(limited)
        in_phi, unresolved = errors.azimuthal > errors.polar, over & ~rounded
        for where, advice in [(in_phi, self._in_phi()), (~in_phi, self._in_theta())]:
            message = f"{advice[0]} do not resolve {subject}: {self._estimate(errors)}. {advice[1]}"
            one = one * refuse_if(unresolved & where, message)
        return one

    def on_derivatives(self, weight: Weight, breaks: Angles, edges: Angles) -> Any:
        """Return 1. Each derivative that is taken of this checks that derivative of the weight."""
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
                weight = bare._replace(captured=arrays)
                exempt = jax.tree.map(lambda x, moves: x if moves else np.empty(0), angles, edges)
                one = one * self._on_order(weight, breaks, active, order, exempt)
            return one, SymbolicZero(jax.typeof(one).to_tangent_aval())

        return watch(*arrays)

    def _on_order(
        self, weight: Weight, breaks: Angles, places: tuple[int, ...], order: int, exempt: Angles
    ) -> Any:
        """Check the step from derivative `order` to the next."""
        moves = self.grid.has_moving_jump(weight, breaks, places, order, exempt, self.tolerance)
        one = refuse_if(moves, _MOVING_JUMP.format(what="kink" if order else "jump"))
        errors = self.grid.errors(weight, breaks, places, order + 1)[-1]
        return one * self.on_errors(errors, order + 1)

    def _estimate(self, errors: QuadratureErrors) -> str:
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
        return f"{self.nodes[0]:,} nodes in theta", more * self.fixed + advice

    def _in_phi(self) -> tuple[str, str]:
        return (
            f"{self.nodes[1]:,} nodes in phi",
            "Raise them with nodes=(in_theta, in_phi). For a kink or an edge, pass its angle in "
            "phi_edges=[...], with 0 if it lies where phi wraps round.",
        )


def refuse_if(condition: Any, message: str) -> Any:
    """Raise if `condition` holds. Otherwise return 1, to multiply into a result."""
    if failed := known(condition):
        raise WorkbenchError(message)
    if failed is None:
        return eqx.error_if(_one(), condition, message, on_error="raise")
    return _one()


def not_finite(subject: str) -> str:
    return (
        f"{subject.capitalize()} is NaN or infinite at some nodes. If it overflows "
        f"{working_dtype()}, give its logarithm and pass log=True."
    )


def _more_precision() -> str:
    return f" Turn on float64 with {ENABLE_FLOAT64}." * (working_dtype() == np.float32)


def _one() -> np.ndarray:
    return np.ones((), working_dtype())
