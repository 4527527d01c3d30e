"""What `fit` returns."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from workbench.data.dataset import Dataset
from workbench.runtime.display import Summarised, Summary, counted
from workbench.runtime.errors import DataError, WorkbenchError, listing
from workbench.runtime.events import warn
from workbench.ude.fitting.checks import require_dataset
from workbench.ude.fitting.misfit import Weighing
from workbench.ude.fitting.unknowns import Kind, Unknowns
from workbench.ude.model import UDE, require_term
from workbench.ude.param import show_numbers
from workbench.ude.uncertainty.bands import term_estimate
from workbench.ude.uncertainty.covariance import Covariance, Estimate
from workbench.ude.uncertainty.estimation import Evidence
from workbench.ude.uncertainty.seeds import median_and_spread

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Summarised):
    """A fitted model, and how it was reached."""

    model: UDE
    params: dict[str, Any]
    """A number or array for each parameter, one per series if it has them, or the network."""
    status: str
    """One of "converged", "stalled", "out of steps" and "stopped"."""
    method: str
    loss: float
    """The mean squared residual of an unbroken simulation. The data's mean has a loss of 1."""
    held_out: float | None
    series_used: int
    history: pd.DataFrame
    """One row per step: step, seconds, loss, held_out, series, window and failed."""
    notes: tuple[str, ...]
    """What was chosen for the user, and every warning."""
    members: tuple["Fit", ...] = ()
    """With `seeds`, each seed's fit. The rest of this result is the best one's."""
    _covariance: Covariance | None = None

    @property
    def stderr(self) -> dict[str, Any]:
        """Each physical parameter's standard error. Infinite if the data cannot pin it down."""
        return covariance_of(self).stderr

    @property
    def noise(self) -> dict[str, float]:
        """Each quantity's noise level, as its residuals show it. With `log`, it is relative."""
        return covariance_of(self).noise

    @property
    def correlation(self) -> pd.DataFrame:
        """Between the errors of the physical parameters that all series share."""
        group = Unknowns(self.model).shared
        physical = group.mask(Kind.PHYSICS)
        rows, labels = covariance_of(self).factor[physical], np.array(group.labels())[physical]
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        return pd.DataFrame(rows @ rows.T, labels, labels)

    def term(self, term: str, /, *args: Any, **kwargs: Any) -> Estimate:
        """A learned term's `.value` and `.stderr` at the given inputs, by position or name.

        With `seeds`, they are the members' median and standard deviation.
        """
        require_term(self.model, term)
        if len(self.members) > 1:
            return median_and_spread(x.model.params[term](*args, **kwargs) for x in self.members)
        return term_estimate(self.model, term, covariance_of(self).factor, args, kwargs)

    def plot(self) -> "Figure":
        """Draw the loss against time."""
        from workbench.ui.plots import plot_history

        return plot_history(self.history)

    def plot_term(
        self, term: str, data: Dataset | None = None, *, truth: Callable[..., Any] | None = None
    ) -> "Figure":
        """Draw a learned term and its errors, beside `truth` of the same inputs if given.

        Where `data` did not take it, the plot is hatched. By default they are the fit's own.
        """
        from workbench.ui.terms import plot_term

        return plot_term(self, term, data_of(self, data, "plot_term"), truth)

    def _before_saving(self) -> None:
        """Its data are not saved, so its error bars are computed now if that costs a mere step."""
        evidence = evidence_of(self)
        if self.method == "gauss-newton" and evidence and evidence.team.size == 1:
            with suppress(WorkbenchError):
                covariance_of(self, quietly=True)

    def _summary(self) -> Summary:
        def shown(name: str, value: Any) -> str:
            error = self._covariance and self._covariance.stderr.get(name)
            return show_numbers(value) + (f" ± {error:.2g}" if isinstance(error, float) else "")

        held_out = "" if self.held_out is None else f", held out {self.held_out:.4g}"
        rows = [
            ("method", f"{self.method}, on {self.series_used:,} series"),
            ("loss", f"{self.loss:.4g}{held_out}"),
            *[("seeds", f"the best of {len(self.members)}")] * bool(self.members),
            *((name, shown(name, value)) for name, value in self.params.items()),
            *(("note", note) for note in self.notes),
        ]
        steps, seconds = len(self.history), self.history["seconds"].iloc[-1]
        return Summary(f"Fit: {self.status} after {counted(steps, 'step')}, {seconds:.1f} s", rows)


def with_evidence(fit: Fit, evidence: Evidence | None) -> Fit:
    """It is no field, so that it is never saved."""
    vars(fit)["_evidence"] = evidence
    return fit


def evidence_of(fit: Fit) -> Evidence | None:
    return vars(fit).get("_evidence")


def covariance_of(fit: Fit, quietly: bool = False) -> Covariance:
    """Computed on first use, when it also gives its warnings."""
    state = vars(fit)
    if fit._covariance is None:
        if (evidence := evidence_of(fit)) is None:
            raise WorkbenchError(
                "This fit was saved without error bars, and a file holds no data to compute them "
                "from. Read .stderr before saving, or fit its model to the data again."
            )
        state["_covariance"] = evidence.covariance(fit.model)
    if not quietly and not state.get("_has_warned"):
        state["_has_warned"] = True
        for message in state["_covariance"].warnings:
            warn(message)
    return state["_covariance"]


def data_of(fit: Fit, data: Dataset | None, caller: str) -> Dataset:
    evidence = evidence_of(fit)
    if data is None and evidence is None:
        raise WorkbenchError(f"A saved fit holds no data. Pass them to {caller} as data=.")
    data = evidence.data if data is None and evidence else data
    return require_dataset("data", data)


def weighing_of(fit: Fit, data: Dataset, *, measured_noise: bool = False) -> Weighing | None:
    """How the fit weighed those of its quantities that `data` measure, if that is known."""
    evidence, found = evidence_of(fit), fit._covariance
    known = found if measured_noise or evidence is None else evidence.weighing
    if known is None:
        return None
    if known.noise and (unknown := data.observed.keys() - known.noise.keys()):
        raise DataError(f"These data measure {listing(unknown)}, which the fit's did not.")
    noise = known.noise and {name: known.noise[name] for name in data.observed}
    return Weighing(noise, tuple(x for x in known.log if x in data.observed), known.robust)
