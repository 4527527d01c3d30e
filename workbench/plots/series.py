"""Figures of simulated series, and of their residuals."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from workbench.data.dataset import Dataset
from workbench.plots.figures import BAND, new_figure, plain

_LAGS = 30
_MARKS = {0: (".", 4, "measured"), -1: ("v", 4, "below the limit"), 1: ("^", 4, "above the limit")}


class SeriesPlot(NamedTuple):
    """What one column of the figure shows."""

    title: str
    t: np.ndarray
    paths: dict[str, np.ndarray]
    bands: dict[str, list[np.ndarray]]
    """The lower and upper edges, for each quantity that has errors."""
    data: Dataset | None
    """This one series' measurements."""


def plot_series(columns: list[SeriesPlot], warmup: int | None) -> Figure:
    names, size = list(columns[0].paths), (max(2.6, 6 / len(columns)), 1.9)
    figure, axes = new_figure(len(names), len(columns), size, sharex="col", sharey="row")
    for column, (title, t, paths, bands, data) in zip(axes.T, columns, strict=True):
        column[0].set_title(plain(title), fontsize=10)
        column[-1].set_xlabel("t")
        for ax, (name, path) in zip(column, paths.items(), strict=True):
            if data is not None:
                _draw_data(ax, data, name, warmup)
            ax.plot(t, path.reshape(len(t), -1), color="C0", linewidth=1.2, label="predicted")
            if name in bands and path.ndim == 1:
                ax.fill_between(t, *bands[name], **BAND)
    for ax, name in zip(axes[:, 0], names, strict=True):
        ax.set_ylabel(plain(name))
    if columns[0].data is not None:
        entries = {
            line.get_label(): line
            for ax in axes[:, 0]
            for line in [*ax.lines, *ax.collections, *ax.patches]
        }
        figure.legend(entries.values(), entries, loc="outside upper right", ncols=4, frameon=False)
    return figure


def _draw_data(ax: Any, data: Dataset, name: str, warmup: int | None) -> None:
    """One series. An arrowhead points from a detection limit to where the truth lies."""
    if name in data.observed:
        measured = data.observed[name].reshape(len(data.t), -1)
        sides = data.censored.get(name, np.zeros(1)).reshape(-1, 1)
        for side, (marker, size, label) in _MARKS.items():
            if (sides == side).any():
                shown = np.where(sides == side, measured, np.nan)
                ax.plot(data.t, shown, marker, color="0.45", markersize=size, label=label)
    if warmup:
        ax.axvspan(
            data.t[0], data.t[:warmup][-1], color="C1", alpha=0.2, linewidth=0, label="warm-up"
        )


def plot_residuals(
    data: Dataset, predicted: dict[str, Any], warmup: int | None, shown: Any, pool: Any
) -> Figure:
    """Residuals against time, their histogram and their autocorrelation.

    The first is of the series at the positions `shown`, and the others of those in `pool`.
    """
    figure, axes = new_figure(len(data.observed), 3, (3.2, 2.3), width_ratios=(2, 1, 1.3))
    for (in_time, by_size, by_lag), (name, measured) in zip(
        axes, data.observed.items(), strict=True
    ):
        residuals = {}
        for index in pool:
            rows = slice(data.offsets[index], data.offsets[index + 1])
            residual = measured[rows] - predicted[name][index]
            if name in data.censored:
                residual[data.censored[name][rows] != 0] = np.nan
            residuals[index] = residual.reshape(len(residual), -1)[warmup:]
            if index in shown:
                in_time.plot(data.t[rows][warmup:], residuals[index], ".", markersize=2)
        pooled = np.concatenate(list(residuals.values()))
        by_size.hist(pooled[np.isfinite(pooled)], bins=40, orientation="horizontal", color="0.55")
        by_size.sharey(in_time)
        by_size.tick_params(labelleft=False)
        lags = np.arange(1, min(_LAGS, data.lengths.max() - 1) + 1)
        products = [sum(np.nansum(x[lag:] * x[:-lag]) for x in residuals.values()) for lag in lags]
        by_lag.bar(lags, np.array(products) / (np.nansum(pooled**2) or 1), width=0.6)
        chance = 2 / np.sqrt(max(np.isfinite(pooled).sum(), 1))
        by_lag.axhspan(-chance, chance, color="C1", alpha=0.3, linewidth=0, label="chance")
        in_time.set(xlabel="t", ylabel=f"{plain(name)}, measured − predicted")
        by_size.set_xlabel("samples")
        by_lag.set(xlabel="lag (samples)", ylabel="correlation", ylim=(-1, 1))
    axes[0, 2].legend(frameon=False, loc="lower right")
    return figure
