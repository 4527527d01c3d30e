"""Take an object apart into named parts, and make one like it from other parts."""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax

from workbench.runtime.errors import WorkbenchError


class Parts(NamedTuple):
    named: dict[str, Any]
    rebuild: Callable[[dict[str, Any]], Any]


def parts_of(value: Any) -> Parts | None:
    """None for what has no parts that JAX can see, such as a function."""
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
        return None
    named = {jax.tree_util.keystr(path, simple=True): child for path, child in children}
    return Parts(named, lambda new: jax.tree.unflatten(structure, [new[name] for name in named]))


def assembled(kind: Any, named: dict[str, Any]) -> Any:
    """A named tuple or dataclass with these fields, made without running its own code."""
    return kind(**named) if issubclass(kind, tuple) else _filled(object.__new__(kind), named)


def name_of(code: Any) -> str:
    while isinstance(code, functools.partial):
        code = code.func
    return str(getattr(code, "__name__", type(code).__name__))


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
