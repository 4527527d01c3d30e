"""Check and trace the user's `reduce`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from workbench.runtime.devices import working_dtype
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.user_code import explained
from workbench.ude.equations import Names
from workbench.ude.solving.batch import Samples
from workbench.ude.solving.opened import Opened
from workbench.ude.tracing import Trace

_HOW_CALLED = "It is called as reduce(t, y) for one member, whose samples lie along the first axis."


def opened_reduce(reduce: Any, found: Trace, samples: Samples) -> Opened:
    if samples.lengths is not None:
        raise WorkbenchError(
            "reduce needs as many times in every series. Give t one length, or solve the series of "
            "each length apart."
        )

    def summary(t: jax.Array, paths: dict[str, jax.Array]) -> dict[str, jax.Array]:
        y = Names("y", paths, lambda _: "In reduce, y holds the states and what is observed.")
        values = reduce(t, y)
        if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
            raise WorkbenchError(
                'reduce must return a dict by name, like {"peak": y.x.max()}; got '
                f"{type(values).__name__}."
            )
        return {name: jnp.asarray(value) for name, value in values.items()}

    def like(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((samples.array.shape[1], *shape), working_dtype())

    shapes = found.observed | found.equations.model.states
    with jax.default_matmul_precision("highest"):
        return Opened(
            lambda *arguments: explained("reduce", _HOW_CALLED, summary, *arguments),
            like(),
            {name: like(*shape) for name, shape in shapes.items()},
            lasting=True,
        )
