"""The sum of four harmonics in a field exp(t cos θ), with its derivative, error and cost."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from workbench.runtime.display import Summarised, Summary, byte_size
from workbench.runtime.memory import MemoryLimit, measured
from workbench.runtime.progress import Job, Progress, Stop
from workbench.sphere.harmonics import first
from workbench.sphere.kernel import Kernel

INDEXINGS: dict[str, Callable[[int], tuple[Any, Any]]] = {
    "l = 1..D, m = 0": lambda count: (np.arange(1, count + 1), 0),
    "l = ⌊√(i − 1)⌋, m = 0": lambda count: (first(count)[0], 0),
    "the first D of all (l, m)": first,
}
_SHARES_OF_NODES = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1)
_LARGEST_SLICE = 256


class Setting(NamedTuple):
    harmonics: int
    nodes: int | None
    t: float
    indexing: str
    rule: str
    dense: bool
    memory_limit: MemoryLimit = None

    def kernel(self) -> Kernel:
        return Kernel(
            *INDEXINGS[self.indexing](self.harmonics),
            nodes=self.nodes,
            rule=self.rule,
            tolerance=math.inf if self.nodes else None,  # A coarse rule is there to be seen.
            memory_limit=self.memory_limit,
        )

    def estimate(self) -> int:
        return self.kernel().memory("tensor" if self.dense else "sum", derivatives=1)


class Error(NamedTuple):
    nodes: int
    estimate: float
    actual: float
    """Of the sum, relative to that with automatic Gauss-Legendre nodes."""


@dataclass(repr=False)
class Study(Summarised):
    """Its parts are filled in as they are found, so a stopped study lacks the later ones."""

    setting: Setting
    value: float
    derivative: float
    first_seconds: float
    seconds: float = math.nan
    added_bytes: int = 0
    chosen: Error | None = None
    errors: list[Error] = field(default_factory=list)
    slice: np.ndarray | None = None
    """T[:, :, 0, 0]"""
    status: str = "done"

    def _summary(self) -> Summary:
        rows = [("sum", f"{self.value:.15g}"), ("d/dt", f"{self.derivative:.15g}")]
        if self.chosen:
            nodes, estimate, _ = self.chosen
            rows += [
                ("nodes", f"{nodes:,}, with an error estimate of {estimate:.1g}"),
                ("time", f"{self.first_seconds:.2f} s at first, then {self.seconds:.3f} s"),
                ("memory", f"{byte_size(self.added_bytes)} added by the second call"),
            ]
        return Summary(f"D = {self.setting.harmonics:,}, t = {self.setting.t:g}", rows)


def study_job(setting: Setting) -> Job[Study]:
    kernel, began = setting.kernel(), time.perf_counter()

    def total(t: Any) -> jax.Array:
        return kernel.tensor(_field(t)).sum() if setting.dense else kernel.sum(_field(t))

    def timed() -> tuple[float, float, float]:
        start = time.perf_counter()
        value, derivative = map(float, jax.value_and_grad(total)(float(setting.t)))
        return value, derivative, time.perf_counter() - start

    def progress(step: int, activity: str) -> Progress:
        return Progress(step, math.nan, time.perf_counter() - began, activity)

    study, weight = Study(setting, *timed()), _field(setting.t)
    try:
        yield progress(1, "timing a second call")
        (_, _, study.seconds), study.added_bytes = measured(timed)
        exact = float(setting._replace(nodes=None, rule="gauss-legendre").kernel().sum(weight))
        study.chosen = _error(setting, exact)
        enough = _error(setting._replace(nodes=None), exact).nodes
        counts = sorted({math.ceil(share * enough) for share in _SHARES_OF_NODES})
        for step, nodes in enumerate(counts, 2):
            yield progress(step, f"finding the error with {nodes:,} nodes")
            study.errors.append(_error(setting._replace(nodes=nodes), exact))
        yield progress(len(counts) + 2, "taking a slice")
        side = min(setting.harmonics, _LARGEST_SLICE)
        indices = np.moveaxis(np.indices((side, side, 1, 1)), 0, -1)
        study.slice = np.asarray(kernel.entries(weight, indices))[..., 0, 0]
    except Stop:
        study.status = "stopped"
    return study


def _field(t: Any) -> Callable[..., Any]:
    return lambda theta, phi: jnp.exp(t * jnp.cos(theta))


def _error(setting: Setting, exact: float) -> Error:
    kernel, weight = setting.kernel(), _field(setting.t)
    used = kernel.quadrature(weight)
    actual = abs(float(kernel.sum(weight)) / exact - 1)
    return Error(int(np.count_nonzero(used.weights)), float(used.error), actual)
