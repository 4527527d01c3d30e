"""The weight and the harmonics that a study integrates: the user's own, or an example."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from workbench.runtime.errors import WorkbenchError
from workbench.sphere.harmonics import first
from workbench.sphere.kernel import Kernel

INDEXINGS: dict[str, Callable[[int], tuple[Any, Any]]] = {
    "l = 1..D, m = 0": lambda count: (np.arange(1, count + 1), 0),
    "l = ⌊√(i − 1)⌋, m = 0": lambda count: (first(count)[0], 0),
    "the first D of all (l, m)": first,
}


def example_weight(theta: Any, phi: Any, t: Any = 1.5) -> Any:
    return jnp.exp(t * jnp.cos(theta))


class Integrand:
    """`options` are `Kernel`'s `legs`, `conjugate` and `real`."""

    def __init__(self, weight: Any = None, l: Any = None, m: Any = None, **options: Any) -> None:
        if l is None and m is not None:
            raise WorkbenchError("m needs l: give the degree of each harmonic too.")
        self.weight: Any = example_weight if weight is None else weight
        self.options = {name: x for name, x in options.items() if x is not None}
        checked = Kernel(0 if l is None else l, 0 if m is None else m, **self.options)
        self._own = None if l is None else checked
        self.count = None if l is None else max(checked.shape)
        """How many harmonics the user gave."""
        self.t, self.is_factory = _parameter_of(self.weight)
        """The first value of t, or None if the weight has no t."""

    def at(self, t: Any) -> Any:
        """The weight as `Kernel` takes it."""
        if self.t is None:
            return self.weight
        return self.weight(t) if self.is_factory else partial(self.weight, t=t)

    def harmonics(self, count: int, indexing: str) -> tuple[Any, Any]:
        """The first `count` degrees and orders, on each leg if they differ between legs."""
        if self._own is None:
            return INDEXINGS[indexing](count)
        l, m = self._own.l, self._own.m
        if isinstance(l, tuple):
            return [x[:count].tolist() for x in l], [x[:count].tolist() for x in m]
        return l[:count], m[:count]


def _parameter_of(weight: Any) -> tuple[float | None, bool]:
    """The first t, and whether the form is `weight(t)(theta, phi)` or `weight(theta, phi, t)`."""
    with suppress(Exception):  # Kernel says what is wrong with any other weight.
        parameters = inspect.signature(weight).parameters
        if "t" in list(parameters)[1:]:
            given = parameters["t"].default
            return 1.5 if given is inspect.Parameter.empty else float(given), False
        if callable(weight(1.5)):
            return 1.5, True
    return None, False
