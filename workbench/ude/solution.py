"""What `solve` and `predict` return."""

from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import numpy as np

from workbench.data.dataset import Dataset
from workbench.runtime.display import Summarised, Summary, counted
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.tracers import is_traced

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Ending(IntEnum):
    OK = 0
    NOT_FINITE = 1
    OUT_OF_STEPS = 2
    UNRESOLVED = 3
    BLOWN_UP = 4
    STIFF = 5
    TOO_QUICK = 6


_REASONS = {
    Ending.NOT_FINITE: "the solution stopped being finite. Look for NaN in its start, for a "
    "blow-up, or for a square root, logarithm or division whose argument reaches zero. Guard "
    "that, as in jnp.sqrt(jnp.maximum(y.x, 1e-12)).",
    Ending.OUT_OF_STEPS: "the solver ran out of steps. Raise max_steps, loosen rtol or use "
    "float64, and smooth any jump in the equations that the solution slides along.",
    Ending.UNRESOLVED: "ever smaller steps gave different answers. The equations may be "
    "chaotic: predict a shorter window.",
    Ending.BLOWN_UP: "the solution blew up. End t before that, or check the start and the signs "
    "in the equations. If the true solution is bounded, use float64 or a tighter atol.",
    Ending.TOO_QUICK: "it needs steps that are shorter than the clock's precision there. Look for "
    "a division by zero, or use float64 or a looser rtol.",
    Ending.STIFF: "the solver ran out of steps, and the problem looks stiff. Pass an implicit "
    "solver, such as solver=diffrax.Kvaerno5().",
}


class Failure(NamedTuple):
    series: int
    """Its position in the batch."""
    time: float
    """How far it got. From `predict`, the last sample time that it reached."""
    reason: str


class Solution(Summarised, eqx.Module):
    """Simulated series. A series that failed is NaN from there on.

    `t` and each entry of `y` are `(series, sample, ...)`, or a list of arrays for ragged data.
    """

    t: Any
    y: dict[str, Any]
    """The states, and each observed quantity that has a name of its own."""
    observed: dict[str, Any]
    _ending: Any
    _lasted: Any
    _data: Dataset | None = None
    _rmse: dict[str, float] | None = None
    _warmup: int | None = None
    _stderr: dict[str, Any] | None = None

    @property
    def ok(self) -> Any:
        """For each series, whether it was solved to its end."""
        return self._ending == int(Ending.OK)

    @property
    def failures(self) -> list[Failure]:
        if is_traced(self._ending):
            raise WorkbenchError("Under jit or vmap, use .ok, or return the solution first.")
        ending, lasted = np.ravel(self._ending), np.ravel(self._lasted)
        if isinstance(self.t, list):
            starts = np.stack([np.asarray(times)[..., 0] for times in self.t], axis=-1).ravel()
        else:
            starts = np.asarray(self.t)[..., 0].ravel()
        return [
            Failure(int(i), float(starts[i]) + float(lasted[i]), _REASONS[Ending(ending[i])])
            for i in np.flatnonzero(ending)
        ]

    @property
    def rmse(self) -> dict[str, float]:
        """The error of each measured quantity, in its own units. Infinite if a series failed."""
        if self._rmse is None:
            raise WorkbenchError("solve has no measurements to compare with. Use predict.")
        return self._rmse

    @property
    def stderr(self) -> dict[str, Any]:
        """The standard error of each predicted quantity, without the noise of measuring it."""
        if self._stderr is None:
            raise WorkbenchError("Only a fit knows its errors. Call predict(fit, data).")
        return self._stderr

    def plot_residuals(self, series: Any = None) -> "Figure":
        """Draw what the measurements differ by: in time, by size, and against their own past."""
        from workbench.ui.plots import plot_residuals

        if self._data is None:
            raise WorkbenchError("solve has no measurements to compare with. Use predict.")
        return plot_residuals(self, self._data, self._warmup, series)

    def plot(self, series: Any = None) -> "Figure":
        """Draw the series at these positions, by default the first few, and any measurements."""
        from workbench.ui.plots import plot_solution

        return plot_solution(self, self._data, self._warmup, series)

    def _summary(self) -> Summary:
        rows = [("quantities", ", ".join(self.y))]
        if is_traced(self._ending):
            return Summary("Solution (traced)", rows)
        scope = f"after {counted(self._warmup, 'warm-up sample')}" if self._warmup else "in-sample"
        scope = "no warm-up" if self._warmup == 0 else scope
        for name, error in (self._rmse or {}).items():
            rows.append((f"RMSE {name}", f"{error:.4g} ({scope})"))
        failures = self.failures
        rows += [(f"series {i}", f"after t = {time:.6g}, {why}") for i, time, why in failures[:3]]
        outcome = f"{len(failures):,} failed" if failures else "all solved"
        return Summary(f"Solution: {np.size(self._ending):,} series, {outcome}", rows)
