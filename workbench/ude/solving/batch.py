"""Check the arguments of `solve`, and line them up as a batch."""

from typing import Any, NamedTuple, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from workbench.data.arrays import named
from workbench.data.dataset import offsets_of
from workbench.data.interpolation import checked_kinds, guess_kind, pieces
from workbench.runtime.devices import working_dtype, working_epsilon
from workbench.runtime.errors import DataError, WorkbenchError, listing, suggest
from workbench.runtime.events import warn
from workbench.runtime.tracers import is_traced
from workbench.ude.model import UDE, Shape
from workbench.ude.param import real_array

_BLURRED_SHARE = 1e-3


class Signal(eqx.Module):
    knots: Any
    values: Any
    """One at each knot. If the series differ in length, each knot's cubic piece instead."""
    kind: str = eqx.field(static=True)


class Member(eqx.Module):
    """One series, or with a leading axis all of them. Its times count from `origin`."""

    origin: Any
    elapsed: Any
    y0: dict[str, Any]
    inputs: list[Signal]
    constants: list[Any]


class Samples(NamedTuple):
    array: Any
    """`(series or 1, sample)`. A short series repeats its last entry."""
    lengths: np.ndarray | None
    """None if all are alike."""


def gather_members(
    model: UDE, y0: Any, t: Any, inputs: Any, constants: Any, interpolation: Any
) -> tuple[Member, Samples, list[str]]:
    """The batch, its times, and the names of its inputs and constants."""
    y0, inputs = named("y0", y0), named("inputs", inputs)
    constants = named("constants", constants)
    for name in y0.keys() - model.states.keys():
        raise DataError(f"y0 names {name!r}, not a state. {suggest(name, model.states)}")
    if missing := [name for name in model.states if name not in y0 and name not in model.initial]:
        raise DataError(f"y0 has no value for {listing(missing)}. Give one for each state.")
    if twice := inputs.keys() & constants.keys():
        raise DataError(f"{listing(twice)} is both an input and a constant. Give it one role.")

    batch = _Batch()
    times, lengths = batch.samples(t, "t")
    if not is_traced(times):
        steps = np.diff(times)
        if not ((steps >= 0).all(axis=1) | (steps <= 0).all(axis=1)).all():
            raise DataError("t must be sorted, forward or backward.")
    kinds = model.interpolation | checked_kinds(interpolation, inputs)
    # An origin that moved with t[0] would carry the jumps of the inputs along with it.
    origin = jax.lax.stop_gradient(times[:, :1]) if is_traced(times) else times[:, :1]
    members = Member(
        origin[:, 0],
        times - origin,
        {
            name: batch.values(value, model.states[name], f"y0[{name!r}]")
            for name, value in y0.items()
        },
        [
            _signal(batch, name, pair, kinds.get(name), times, origin)
            for name, pair in inputs.items()
        ],
        [batch.values(value, (), f"constant {name!r}") for name, value in constants.items()],
    )
    return members, Samples(times, lengths), [*inputs, *constants]


class _Batch:
    """Gives each array a leading axis of series, and checks that all agree on its length."""

    def __init__(self) -> None:
        self._longest: tuple[int, str] | None = None

    def values(self, value: Any, shape: Shape, what: str) -> Any:
        array = real_array(value, what)
        if array.shape in {(), shape}:
            array = array * np.ones((1, *shape))
        if array.shape[1:] != shape:
            raise DataError(
                f"{what} has shape {array.shape}. It needs the shape {shape}, or that with a "
                "leading axis of series."
            )
        return self._counted(array, what)

    def samples(self, value: Any, what: str) -> Samples:
        array, lengths = _padded(value, what)
        if array.ndim not in {1, 2} or not array.size:
            raise DataError(
                f"{what} must be (sample,), (series, sample) or a list with an array for each "
                f"series, got the shape {array.shape}."
            )
        if not is_traced(array) and not np.isfinite(array).all():
            raise DataError(f"{what} holds NaN or infinity. Leave those samples out.")
        return Samples(self._counted(array.reshape(-1, array.shape[-1]), what), lengths)

    def _counted(self, array: Any, what: str) -> Any:
        if not len(array):
            raise DataError(f"{what} has no series.")
        if len(array) > 1:
            count, source = self._longest = self._longest or (len(array), what)
            if len(array) != count:
                raise DataError(
                    f"{what} has {len(array)} series, but {source} has {count}. "
                    "Give each one value, or one per series."
                )
        return array


def _signal(batch: _Batch, name: str, pair: Any, kind: str | None, t: Any, origin: Any) -> Signal:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise DataError(f"Input {name!r} must be a pair (times, values).")
    knots, lengths = batch.samples(pair[0], f"The times of input {name!r}")
    values, counts = batch.samples(pair[1], f"The values of input {name!r}")
    sizes = np.broadcast_arrays(
        [knots.shape[1]] if lengths is None else lengths,
        [values.shape[1]] if counts is None else counts,
    )
    for series in np.flatnonzero(sizes[0] != sizes[1])[:1]:
        raise DataError(
            f"Input {name!r} has {sizes[0][series]} times and {sizes[1][series]} values"
            f"{f' in series {series}' * (len(sizes[0]) > 1)}."
        )
    given = np.arange(knots.shape[1]) < sizes[0][:, None]
    if kind is None:
        if is_traced(values):
            raise DataError(
                f"Input {name!r} is traced, so its interpolation cannot be guessed. "
                f'Pass interpolation={{{name!r}: "hold"}}, "linear" or "cubic".'
            )
        series = np.arange(len(values)).repeat(values.shape[1])
        kind = guess_kind(np.where(given, values, np.nan).ravel(), series)
    if not is_traced(knots) and ((np.diff(knots) <= 0) & given[:, 1:]).any():
        raise DataError(f"The times of input {name!r} must increase.")
    if not is_traced((knots, t)):
        slack = 1e-6 * np.ptp(t, axis=1)  # Two ways to compute one time differ by rounding.
        late, early = knots[:, 0] > t.min(axis=1) + slack, knots[:, -1] < t.max(axis=1) - slack
        if late.any() or (early.any() and kind != "hold"):
            raise DataError(
                f"Input {name!r} runs from {knots.min():.12g} to {knots.max():.12g}, which does "
                f"not cover t from {t.min():.12g} to {t.max():.12g} in every series. Extend it; "
                'only an input with the interpolation "hold" may end early.'
            )
    if kind == "hold" and is_traced(knots):
        knots = _jump_times(knots)
    if kind == "hold" and not is_traced((knots, values, t)):
        _check_jumps(name, knots - origin, values, np.ptp(t, axis=1, keepdims=True))
    if lengths is not None:
        values = _ragged_pieces(knots, values, lengths, kind)
    return Signal(knots - origin, values, kind)


def _check_jumps(name: str, elapsed: np.ndarray, values: np.ndarray, span: np.ndarray) -> None:
    late, widths = np.abs(elapsed[:, :-1]), np.diff(elapsed)
    blurred = (working_epsilon() * late > _BLURRED_SHARE * widths) & (late < span)
    if (blurred & (np.diff(values) != 0)).any():
        warn(
            f"Input {name!r} has pulses so short, so long after t[0], that {working_dtype()} blurs "
            f"their length by over {_BLURRED_SHARE:.1%}. Solve in stretches, or use float64."
        )


def _padded(value: Any, what: str) -> Samples:
    rows = isinstance(value, list | tuple) and all(map(np.ndim, value))
    if not rows or len(set(map(len, value))) < 2:
        return Samples(real_array(value, what), None)
    parts, lengths = [real_array(row, what) for row in value], np.array(list(map(len, value)))
    if not lengths.all():
        raise DataError(f"{what} has no samples in series {lengths.argmin()}.")
    within = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    flat = (jnp if is_traced(parts) else np).concatenate(parts)
    return Samples(flat[offsets_of(lengths)[:-1, None] + within], lengths)


def _ragged_pieces(knots: Any, values: Any, lengths: np.ndarray, kind: str) -> Any:
    """Padding would bend a spline, so series of each length are interpolated apart."""
    xp: Any = jnp if is_traced((knots, values)) else np
    groups = []
    for length in np.unique(lengths):
        rows, within = lengths == length, np.minimum(np.arange(knots.shape[1]), length - 1)
        found = pieces(knots[rows, :length], xp.asarray(values[rows, :length]), kind)
        groups.append(found[:, within])
    return xp.concatenate(groups)[np.argsort(np.argsort(lengths, kind="stable"))]


@jax.custom_jvp
def _jump_times(knots: Any) -> Any:
    return knots


@_jump_times.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
    raise WorkbenchError(
        "The times of a held input cannot be differentiated: the solver would see no effect. "
        'Use the interpolation "linear", with a short ramp for each jump.'
    )
