"""The user's weight, traced once into a pure function of the angles and of what it closes over."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun, subjaxprs

from workbench.runtime.devices import working_dtype
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.user_code import explained
from workbench.sphere.host import frozen, namespace

_HOW_CALLED = "It is called with one theta and one phi, both scalars."


class Weight(NamedTuple):
    program: Jaxpr
    captured: tuple[Any, ...]
    """The arrays that it closes over."""
    log: bool
    reads_phi: bool

    @property
    def traced(self) -> tuple[int, ...]:
        """The indices in `captured` of the arrays that may be differentiated."""
        return tuple(
            place
            for place, array in enumerate(self.captured)
            if isinstance(array, jax.core.Tracer) and jnp.issubdtype(array.dtype, jnp.inexact)
        )

    @property
    def numbers_per_point(self) -> int:
        """Roughly how many numbers it needs for one point, as set by a network's widest layer."""
        return 2 + 2 * _largest_vector(self.program)

    def frozen(self) -> "Weight":
        return self._replace(captured=frozen(self.captured))

    def log_scale(self, theta: Any, phi: Any) -> Any:
        return finite_peak(self.frozen()._raw(*frozen((theta, phi)))) if self.log else np.zeros(())

    def values(self, theta: Any, phi: Any, log_scale: Any) -> jax.Array:
        """On the grid of all `theta` by all `phi`."""
        raw = self._raw(theta, phi)
        return jnp.exp(raw - log_scale) if self.log else raw

    def nudged(self, places: Sequence[int], distance: float) -> "Weight":
        steps = zip(places, self._direction(places), strict=True)
        moved = [
            namespace(step).add(self.captured[place], distance * step) for place, step in steps
        ]
        return self._with(places, moved)

    def derivatives(
        self, places: Sequence[int], order: int, theta: Any, phi: Any, log_scale: Any
    ) -> list[jax.Array]:
        """The values, and their derivatives up to `order` along one direction of those arrays."""
        direction = self._direction(places)

        def up_to(order: int, *arrays: Any) -> list[jax.Array]:
            if not order:
                return [self._with(places, arrays).values(theta, phi, log_scale)]
            lower, slopes = jax.jvp(functools.partial(up_to, order - 1), arrays, direction)
            return [*lower, slopes[-1]]

        return up_to(order, *(self.captured[place] for place in places))

    def _raw(self, theta: Any, phi: Any) -> jax.Array:
        point = jaxpr_as_fun(ClosedJaxpr(self.program, self.captured))
        xp, shape = namespace(theta, phi), (*theta.shape, len(phi))
        angles = (xp.broadcast_to(x, shape).ravel() for x in (theta[..., None], phi))
        [values] = jax.vmap(point)(*(x.astype(working_dtype()) for x in angles))
        return values.reshape(shape)

    def _with(self, places: Sequence[int], arrays: Sequence[Any]) -> "Weight":
        changed = dict(enumerate(self.captured)) | dict(zip(places, arrays, strict=True))
        return self._replace(captured=tuple(changed.values()))

    def _direction(self, places: Sequence[int]) -> tuple[Any, ...]:
        """A fixed, generic tangent, in which each number moves in proportion to its size."""
        rng, steps = np.random.default_rng(0), []
        for place in places:
            xp = namespace(self.captured[place])
            array = xp.asarray(self.captured[place], jnp.result_type(self.captured[place]))
            random = rng.uniform(0.5, 1, array.shape) * rng.choice([-1, 1], array.shape)
            steps.append(xp.asarray(random * xp.where(array == 0, 1, array), array.dtype))
        return tuple(steps)


def finite_peak(logarithms: Any) -> Any:
    xp = namespace(logarithms)
    peak = xp.where(xp.isfinite(logarithms), xp.real(logarithms), -np.inf).max()
    return xp.where(xp.isfinite(peak), peak, 0)


def trace_weight(function: Callable[..., Any], log: bool) -> Weight:
    angles = 2 if _takes_phi(function) else 1

    def at_one_point(theta: jax.Array, phi: jax.Array) -> jax.Array:
        try:
            value = explained("The weight", _HOW_CALLED, function, *(theta, phi)[:angles])
        except WorkbenchError as error:
            try:  # It may have been written for vectors of angles.
                value = function(*(theta[None], phi[None])[:angles])
            except Exception:
                raise error from error.__cause__
        if not isinstance(value, jax.Array | np.ndarray | np.number | complex | float | int):
            raise WorkbenchError(f"The weight must return a number, and returned {value!r}.")
        if np.size(value) != 1:
            raise WorkbenchError(
                f"The weight must return one number, and returned the shape {np.shape(value)}. "
                f"{_HOW_CALLED} For several weights, use jax.vmap."
            )
        return jnp.asarray(value, complex if jnp.iscomplexobj(value) else float).reshape(())

    angle = jax.ShapeDtypeStruct((), working_dtype())
    traced = jax.make_jaxpr(at_one_point)(angle, angle)
    return Weight(traced.jaxpr, tuple(traced.consts), log, angles == 2 and _reads_phi(traced))


def _reads_phi(program: ClosedJaxpr) -> bool:
    """`vmap` over φ refuses `out_axes=None` for a result that depends on it."""
    theta, phi = (jax.ShapeDtypeStruct(shape, working_dtype()) for shape in [(), (2,)])
    try:
        jax.eval_shape(jax.vmap(jaxpr_as_fun(program), (None, 0), out_axes=None), theta, phi)
    except ValueError:
        return True
    return False


def _takes_phi(function: Callable[..., Any]) -> bool:
    """In `lambda theta, t=1.5`, the second argument is not an angle."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        return True
    if any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters):
        return True
    return any(
        second.kind < second.VAR_POSITIONAL
        and (second.default is second.empty or second.name in {"phi", "φ"})
        for second in parameters[1:2]
    )


def _largest_vector(program: Jaxpr) -> int:
    # A matrix is most likely a network's weights, which all points share.
    shapes = [getattr(var.aval, "shape", ()) for step in program.eqns for var in step.outvars]
    sizes = [math.prod(shape) for shape in shapes if sum(n > 1 for n in shape) <= 1]
    return max([1, *sizes, *map(_largest_vector, subjaxprs(program))])
