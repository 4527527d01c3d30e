"""Take an object apart into named parts, and make one like it from other parts."""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import equinox as eqx
import jax

from workbench.runtime.errors import WorkbenchError


class Parts(NamedTuple):
    named: dict[str, Any]
    rebuild: Callable[[dict[str, Any]], Any]


def parts_of(value: Any) -> Parts | None:
    """None for what has no parts, such as a function."""
    if isinstance(value, slice | range):
        ends = {"start": value.start, "stop": value.stop, "step": value.step}
        return Parts(ends, lambda new: type(value)(new["start"], new["stop"], new["step"]))
    if isinstance(value, functools.partial):
        bound = {"func": value.func, "args": value.args, "keywords": value.keywords}
        return _unless_same(
            value, bound, lambda x: type(value)(x["func"], *x["args"], **x["keywords"])
        )
    if isinstance(value, eqx.nn.State):
        return _state_parts(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return Parts(value._asdict(), lambda named: assembled(type(value), named))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        if isinstance(value, eqx.nn.StateIndex):
            names.remove("marker")  # It must go on matching the template's state.
        named = {name: getattr(value, name) for name in names if hasattr(value, name)}
        return Parts(named, lambda named: _filled(copy.copy(value), named))
    children, structure = jax.tree.flatten_with_path(value, lambda part: part is not value)
    if value is None or (children and not children[0][0]):
        return _attribute_parts(value)
    named = {jax.tree_util.keystr(path, simple=True): child for path, child in children}
    return Parts(named, lambda new: jax.tree.unflatten(structure, [new[name] for name in named]))


def assembled(kind: Any, named: dict[str, Any]) -> Any:
    """A named tuple or dataclass with these fields, made without running its own code."""
    return kind(**named) if issubclass(kind, tuple) else _filled(object.__new__(kind), named)


def name_of(code: Any) -> str:
    return str(getattr(code, "__name__", type(code).__name__))


def _attribute_parts(value: Any) -> Parts | None:
    """An object that JAX cannot see into may still hold numbers, as a scaler does."""
    if hasattr(value, "__name__") or hasattr(value, "__array__") or isinstance(value, Enum):
        return None
    named = {
        name: part
        for name, part in getattr(value, "__dict__", {}).items()
        if all(eqx.is_array_like(x) or isinstance(x, str) for x in jax.tree.leaves(part))
    }
    return _unless_same(value, named, lambda new: _filled(copy.copy(value), new)) if named else None


def _unless_same(value: Any, named: dict[str, Any], rebuild: Callable[[Any], Any]) -> Parts:
    """JAX compares these by identity, so a needless copy would be compiled anew."""
    return Parts(named, lambda new: value if eqx.tree_equal(new, named) else rebuild(new))


def _filled(value: Any, named: dict[str, Any]) -> Any:
    for name, part in named.items():
        object.__setattr__(value, name, part)
    return value


def _state_parts(state: eqx.nn.State) -> Parts:
    values, markers = state.tree_flatten()
    if not all(isinstance(marker, str) for marker in markers):
        raise WorkbenchError(
            "This State's entries have no names to save them by. Make the model and its state "
            "with eqx.nn.make_with_state."
        )
    names = [re.sub(r"^\w*\.?", "", marker) for marker in markers]  # Without the model's class.
    return Parts(
        dict(zip(names, values, strict=True)),
        lambda new: eqx.nn.State.tree_unflatten(markers, [new[name] for name in names]),
    )
