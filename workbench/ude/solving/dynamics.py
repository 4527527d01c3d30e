"""One member's equations, as Diffrax sees them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from workbench.data import interpolation
from workbench.ude.equations import Equations, join, size_of
from workbench.ude.model import Shape
from workbench.ude.solving.batch import Member, Signal


class Opened(eqx.Module):
    """A function, with every array that it closes over as a leaf.

    A custom derivative sees only leaves, and users' equations may close over traced values.
    """

    arrays: list[jax.Array]
    program: Jaxpr = eqx.field(static=True)
    outputs: Any = eqx.field(static=True)

    def __init__(self, function: Callable[..., Any], *like: jax.Array) -> None:
        closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*like)
        self.arrays = [jnp.asarray(array) for array in closed.consts]
        self.program, self.outputs = closed.jaxpr, jax.tree.structure(shapes)

    def __call__(self, *args: jax.Array) -> Any:
        evaluate = jaxpr_as_fun(ClosedJaxpr(self.program, self.arrays))
        return jax.tree.unflatten(self.outputs, evaluate(*args))


class Functions(eqx.Module):
    """The model's functions of `(t, y, u)`."""

    slope: Opened
    start: Opened
    observe: Opened | None
    """None if the states are what is observed."""
    states: tuple[tuple[str, Shape], ...] = eqx.field(static=True)
    reads_time: bool = eqx.field(static=True)

    def __init__(self, equations: Equations) -> None:
        model = equations.model
        like = jnp.zeros(()), jnp.zeros(size_of(model.states)), jnp.zeros(len(equations.signals))
        self.slope, self.start = Opened(equations.slope, *like), Opened(equations.start, *like)
        self.observe = None if model.observe is None else Opened(equations.observe, *like)
        self.states, self.reads_time = tuple(model.states.items()), equations.reads_time


class Curve(eqx.Module):
    knots: jax.Array
    widths: jax.Array
    pieces: jax.Array

    def __init__(self, signal: Signal) -> None:
        self.knots, self.pieces = signal.knots, signal.values
        if signal.values.ndim == 1:
            self.pieces = interpolation.pieces(self.knots[None], self.pieces[None], signal.kind)[0]
        widths = jnp.diff(self.knots, append=self.knots[-1:])
        self.widths = jnp.where(widths > 0, widths, 1)

    def __call__(self, elapsed: jax.Array, within: jax.Array) -> jax.Array:
        """The piece that holds at the time `within`, at the time `elapsed`."""
        interval = jnp.maximum(jnp.searchsorted(self.knots, within, side="right") - 1, 0)
        fraction = (elapsed - self.knots[interval]) / self.widths[interval]
        return interpolation.evaluate(self.pieces[interval], fraction)


class Dynamics(eqx.Module):
    """Its clock runs forward from zero, whichever way the member's times go."""

    functions: Functions
    origin: jax.Array
    direction: jax.Array
    end: jax.Array
    curves: list[Curve]
    constants: list[jax.Array]

    def __init__(self, functions: Functions, member: Member) -> None:
        self.functions, self.origin, self.constants = functions, member.origin, member.constants
        self.direction = jnp.where(member.elapsed[-1] < 0, -1, 1).astype(float)
        self.end = jax.lax.stop_gradient(jnp.abs(member.elapsed[-1]))
        self.curves = [Curve(signal) for signal in member.inputs]

    def start(self, member: Member) -> jax.Array:
        y = join(member.y0.get(name, jnp.zeros(shape)) for name, shape in self.functions.states)
        return self.functions.start(*self.arguments(self.direction * member.elapsed[0], y))

    def slope(self, clock: Any, y: jax.Array) -> jax.Array:
        # A jump at either end of the span lies outside it.
        precision = jnp.finfo(y.dtype)
        inside = jnp.clip(clock, precision.tiny, self.end * (1 - precision.eps))
        return self.direction * self.functions.slope(*self.arguments(clock, y, inside))

    def arguments(self, clock: Any, y: jax.Array, within: Any = None) -> tuple[jax.Array, ...]:
        elapsed, within = self.direction * clock, clock if within is None else within
        inputs = [curve(elapsed, self.direction * within) for curve in self.curves]
        return self.origin + elapsed, y, jnp.array([*inputs, *self.constants], y.dtype)


def plain_slope(clock: Any, y: jax.Array, args: tuple[Dynamics, jax.Array]) -> jax.Array:
    return args[0].slope(clock, y)


@eqx.filter_custom_jvp
def guarded_slope(clock: Any, y: jax.Array, args: tuple[Dynamics, jax.Array]) -> jax.Array:
    """A trial step may leave the equations' domain and be rejected. It must not leave 0 × NaN."""
    return plain_slope(clock, y, args)


@guarded_slope.def_jvp
def _guarded_derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    clock, y, (dynamics, y0) = primals
    value = guarded_slope(*primals)
    sound = jnp.isfinite(value).all() & jnp.isfinite(y).all()
    safe = jnp.where(sound, clock, 0), jnp.where(sound, y, y0), (dynamics, y0)
    change = eqx.filter_jvp(plain_slope, safe, tangents)[1]
    return value, jnp.zeros_like(value) if change is None else jnp.where(sound, change, 0)
