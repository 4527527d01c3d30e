"""Figures of solutions and fits."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from workbench.data.dataset import Dataset
from workbench.runtime.errors import WorkbenchError
from workbench.ude.solution import Solution
from workbench.ui.figures import BAND, BAND_REACH, new_figure, plain

_SERIES_SHOWN, _SERIES_POOLED, _LAGS = 4, 200, 30


def plot_solution(
    solution: Solution, data: Dataset | None, warmup: int | None, series: Any
) -> Figure:
    chosen = _chosen(solution, series)
    quantities = solution.y | solution.observed
    figure, axes = new_figure(
        len(quantities), len(chosen), (max(2.6, 6 / len(chosen)), 1.9), sharex="col", sharey="row"
    )
    for column, index in zip(axes.T, chosen, strict=True):
        t = np.asarray(solution.t[index])
        failed = "" if solution.ok[index] else " (failed)"
        column[0].set_title(
            plain(f"series {index if data is None else data.ids[index]}{failed}"), fontsize=10
        )
        column[-1].set_xlabel("t")
        for ax, (name, values) in zip(column, quantities.items(), strict=True):
            if data is not None and name in data.observed:
                measured = data.observed[name][data.offsets[index] : data.offsets[index + 1]]
                ax.plot(
                    t,
                    measured.reshape(len(t), -1),
                    ".",
                    color="0.45",
                    markersize=3,
                    label="measured",
                )
            ax.plot(
                t,
                np.reshape(values[index], (len(t), -1)),
                color="C0",
                linewidth=1.2,
                label="predicted",
            )
            if solution._stderr is not None and np.ndim(values[index]) == 1:
                reach = BAND_REACH * solution.stderr[name][index]
                ax.fill_between(t, values[index] - reach, values[index] + reach, **BAND)
            if warmup:
                ax.axvspan(
                    t[0], t[:warmup][-1], color="C1", alpha=0.2, linewidth=0, label="warm-up"
                )
    for ax, name in zip(axes[:, 0], quantities, strict=True):
        ax.set_ylabel(plain(name))
    if data is not None:
        entries = {
            line.get_label(): line
            for ax in axes[:, 0]
            for line in [*ax.lines, *ax.collections, *ax.patches]
        }
        figure.legend(entries.values(), entries, loc="outside upper right", ncols=4, frameon=False)
    return figure


def plot_history(history: pd.DataFrame) -> Figure:
    figure, [[ax]] = new_figure(1, 1, (6.5, 2.8))
    ax.semilogy(history["seconds"], history["loss"], label="training")
    held_out = history.dropna(subset="held_out")
    if len(held_out):
        ax.semilogy(held_out["seconds"], held_out["held_out"], label="held-out")
    ax.set(xlabel="time (s)", ylabel="loss", xlim=(0, None))
    ax.legend(frameon=False)
    return figure


def plot_residuals(solution: Solution, data: Dataset, warmup: int | None, series: Any) -> Figure:
    """A good model leaves noise: no pattern in time, a bell, and no memory of its past."""
    figure, axes = new_figure(len(data.observed), 3, (3.2, 2.3), width_ratios=(2, 1, 1.3))
    everything = range(len(data)) if series is None else _chosen(solution, series)
    for (in_time, by_size, by_lag), (name, measured) in zip(
        axes, data.observed.items(), strict=True
    ):
        residuals = {}
        for index in everything[:_SERIES_POOLED]:
            rows = slice(data.offsets[index], data.offsets[index + 1])
            residual = measured[rows] - solution.observed[name][index]
            residuals[index] = residual.reshape(len(residual), -1)[warmup:]
        for index in _chosen(solution, series):
            in_time.plot(solution.t[index][warmup:], residuals[index], ".", markersize=2)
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


def _chosen(solution: Solution, series: Any) -> np.ndarray:
    count = len(solution.t)
    chosen = np.arange(min(count, _SERIES_SHOWN)) if series is None else np.atleast_1d(series)
    if (
        not len(chosen)
        or chosen.dtype.kind not in "iu"
        or not np.all((-count <= chosen) & (chosen < count))
    ):
        raise WorkbenchError(f"series must be positions below {count:,}, got {series!r}.")
    return chosen[:_SERIES_POOLED] % count
