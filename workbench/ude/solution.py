"""What `solve` and `predict` return."""

from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import numpy as np

from workbench.data.dataset import Dataset
from workbench.runtime.display import Summary, counted
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.tracers import is_traced

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Ending(IntEnum):
    OK = 0
    NOT_FINITE = 1
    OUT_OF_STEPS = 2
    UNRESOLVED = 3


_REASONS = {
    Ending.NOT_FINITE: "the solution stopped being finite. Look for a blow-up, or for a square "
    "root, logarithm or division whose argument reaches zero.",
    Ending.OUT_OF_STEPS: "the solver ran out of steps. If the solution does not blow up there, "
    "raise max_steps, loosen rtol or, for a stiff problem, pass solver=diffrax.Kvaerno5().",
    Ending.UNRESOLVED: "ever smaller steps gave different answers. The equations may be chaotic "
    "or stiff: predict a shorter window, or use solve with an implicit solver.",
}


class Failure(NamedTuple):
    series: int
    """Its position in the batch."""
    time: float
    """The last sample time that it reached."""
    reason: str


class Solution(eqx.Module):
    """Simulated series. A series that failed is NaN from there on.

    `t` and each entry of `y` are `(series, sample, ...)`, or a list of arrays for ragged data.
    """

    t: Any
    y: dict[str, Any]
    """The states, and each observed quantity that has a name of its own."""
    observed: dict[str, Any]
    _ending: Any
    _reached: Any
    _data: Dataset | None = None
    _rmse: dict[str, float] | None = None
    _warmup: int | None = None

    @property
    def ok(self) -> Any:
        """For each series, whether it was solved to its end."""
        return self._ending == int(Ending.OK)

    @property
    def failures(self) -> list[Failure]:
        if is_traced(self._ending):
            raise WorkbenchError("Under jit or vmap, use .ok, or return the solution first.")
        ending, reached = np.ravel(self._ending), np.ravel(self._reached)
        times = self.t if isinstance(self.t, list) else np.reshape(self.t, (len(ending), -1))
        return [
            Failure(int(i), float(times[i][max(reached[i] - 1, 0)]), _REASONS[Ending(ending[i])])
            for i in np.flatnonzero(ending)
        ]

    @property
    def rmse(self) -> dict[str, float]:
        """The error of each measured quantity, in its own units. Infinite if a series failed."""
        if self._rmse is None:
            raise WorkbenchError("solve has no measurements to compare with. Use predict.")
        return self._rmse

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

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()
