"""Write a run as the plain Python that repeats it."""

import numbers
import os
from collections.abc import Mapping
from typing import Any

from IPython.core.getipython import get_ipython

_WIDTH = 88


class Source(str):
    """Text that is code already."""


def source_of(value: Any, role: str) -> Source:
    """A literal if it has one, else its name in the notebook, else the name of its `role`."""
    if isinstance(value, Source):
        return value
    if (literal := _literal(value)) is not None:
        return Source(literal)
    shell = get_ipython()
    known = dict(shell.user_ns if shell else {})
    names = (name for name, x in known.items() if x is value and not name.startswith("_"))
    return Source(next(names, role))


def call(function: str, /, *arguments: str, **options: Any) -> Source:
    parts = [*arguments, *(f"{name}={source_of(x, name)}" for name, x in options.items())]
    if len(line := f"{function}({', '.join(parts)})") <= _WIDTH:
        return Source(line)
    lines = "".join(f"\n{part}," for part in parts).replace("\n", "\n    ")
    return Source(f"{function}({lines}\n)")


def stopping(step: int | None) -> tuple[str, dict[str, Source]]:
    """The lines and the option that end a job where Stop ended it."""
    if step is None:
        return "", {}
    lines = (
        f"def stop(progress):\n    if progress.step >= {step}:\n        raise StopIteration\n\n\n"
    )
    return lines, {"callback": Source("stop")}


def _literal(value: Any) -> str | None:
    if value is None or isinstance(value, str | bool):
        return repr(value)
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, numbers.Real):
        return repr(int(value) if isinstance(value, numbers.Integral) else float(value))
    if isinstance(value, Mapping):
        pairs = [(_literal(key), _literal(item)) for key, item in value.items()]
        return (
            "{" + ", ".join(f"{a}: {b}" for a, b in pairs) + "}" if all(map(all, pairs)) else None
        )
    if (
        type(value) in {list, tuple}
        and len(value) <= 20
        and all(items := list(map(_literal, value)))
    ):
        return f"[{', '.join(map(str, items))}]"
    return None
