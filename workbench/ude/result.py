"""What `fit` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench.data.dataset import Dataset
from workbench.runtime.display import Summarised, Summary, counted
from workbench.ude.model import UDE
from workbench.ude.param import show_numbers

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
    """The mean squared residual, in units of each quantity's standard deviation."""
    held_out: float | None
    series_used: int
    history: pd.DataFrame
    """One row per step: step, seconds, loss, held_out, series, window and failed."""
    notes: tuple[str, ...]
    """What was chosen for the user, and every warning."""

    def plot(self) -> "Figure":
        """Draw the loss against time."""
        from workbench.ui.plots import plot_history

        return plot_history(self.history)

    def plot_term(
        self, term: str, data: Dataset, *, truth: Callable[..., Any] | None = None
    ) -> "Figure":
        """Draw a learned term where `data` take it, beside `truth` of the same inputs if given."""
        from workbench.ui.plots import plot_term

        return plot_term(self.model, term, data, truth)

    def _summary(self) -> Summary:
        held_out = "" if self.held_out is None else f", held out {self.held_out:.4g}"
        rows = [
            ("method", f"{self.method}, on {self.series_used:,} series"),
            ("loss", f"{self.loss:.4g}{held_out}"),
            *((name, show_numbers(value)) for name, value in self.params.items()),
            *(("note", note) for note in self.notes),
        ]
        steps, seconds = len(self.history), self.history["seconds"].iloc[-1]
        return Summary(f"Fit: {self.status} after {counted(steps, 'step')}, {seconds:.1f} s", rows)
