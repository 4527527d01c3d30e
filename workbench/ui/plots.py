"""Figures of solutions and fits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from workbench.data.dataset import Dataset
from workbench.runtime.errors import WorkbenchError, suggest
from workbench.ude.model import UDE, networks
from workbench.ude.predict import predict
from workbench.ude.solution import Solution
from workbench.ui.figures import new_figure, plain

_SERIES_SHOWN, _SERIES_SAMPLED, _POINTS_SHOWN = 4, 200, 6000


def plot_solution(
    solution: Solution, data: Dataset | None, warmup: int | None, series: Any
) -> Figure:
    count = len(solution.t)
    chosen = np.arange(min(count, _SERIES_SHOWN)) if series is None else np.atleast_1d(series)
    if (
        not len(chosen)
        or chosen.dtype.kind not in "iu"
        or not np.all((-count <= chosen) & (chosen < count))
    ):
        raise WorkbenchError(f"series must be positions below {count:,}, got {series!r}.")
    quantities = solution.y | solution.observed
    figure, axes = new_figure(
        len(quantities), len(chosen), (max(2.6, 6 / len(chosen)), 1.9), sharex="col", sharey="row"
    )
    for column, index in zip(axes.T, chosen % count, strict=True):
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
            if warmup:
                ax.axvspan(
                    t[0], t[:warmup][-1], color="C1", alpha=0.2, linewidth=0, label="warm-up"
                )
    for ax, name in zip(axes[:, 0], quantities, strict=True):
        ax.set_ylabel(plain(name))
    if data is not None:
        entries = {line.get_label(): line for ax in axes[:, 0] for line in [*ax.lines, *ax.patches]}
        figure.legend(entries.values(), entries, loc="outside upper right", ncols=3, frameon=False)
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


def plot_term(model: UDE, term: str, data: Dataset, truth: Callable[..., Any] | None) -> Figure:
    """Only where the data went, since elsewhere a network is a guess."""
    if term not in networks(model):
        raise WorkbenchError(
            f"{term!r} is not a Neural of this model. {suggest(term, networks(model))}"
        )
    network = model.params[term]
    if any(network.input_shapes):
        raise WorkbenchError(
            f"{term!r} reads a whole array state, which has no axis to plot it on."
        )
    inputs = _visited(model, data, network.inputs)
    values = {"learned": network(*inputs)} | ({} if truth is None else {"true": truth(*inputs)})
    shape = np.shape(values["learned"])
    if np.shape(values.get("true", values["learned"])) != shape:
        raise WorkbenchError(f"truth must return shape {shape}, got {np.shape(values['true'])}.")
    values = {label: np.reshape(value, (shape[0], -1)) for label, value in values.items()}
    names, outputs = [plain(name) for name in network.inputs], network.outputs or 1
    titles = [plain(term) + (f"[{i}]" if network.outputs else "") for i in range(outputs)]

    if len(inputs) == 2:
        figure, axes = new_figure(
            outputs, 1 if truth is None else 3, (3.6, 3), sharex=True, sharey=True
        )
        for output, row in enumerate(axes):
            _maps(
                row,
                inputs,
                {label: value[:, output] for label, value in values.items()},
                titles[output],
            )
            row[0].set_ylabel(names[1])
        for ax in axes[-1]:
            ax.set_xlabel(names[0])
        return figure
    figure, axes = new_figure(
        outputs, len(inputs), (max(3, 5 / len(inputs)), 3), sharex="col", sharey="row"
    )
    for (output, column), ax in np.ndenumerate(axes):
        order = np.argsort(inputs[column])
        for (label, value), line in zip(values.items(), ("-", "--"), strict=False):
            style = line if len(inputs) == 1 else "."
            ax.plot(inputs[column][order], value[order, output], style, markersize=2, label=label)
        ax.set(xlabel=names[column], ylabel="" if column else titles[output])
    axes[0, 0].legend(frameon=False)
    return figure


def _maps(axes: Any, inputs: list[np.ndarray], values: dict[str, np.ndarray], title: str) -> None:
    def draw(ax: Any, label: str, value: np.ndarray, limit: float, colours: str) -> Any:
        ax.set_title(label, fontsize=10)
        return ax.scatter(
            *inputs, c=value, s=6, linewidths=0, cmap=colours, vmin=-limit, vmax=limit
        )

    limit = max(np.abs(value).max() for value in values.values())
    for ax, (label, value) in zip(axes, values.items(), strict=False):
        points = draw(ax, f"{title}, {label}", value, limit, "coolwarm")
    ax.figure.colorbar(points, ax=ax)
    if "true" in values:
        error = values["learned"] - values["true"]
        points = draw(axes[2], "learned − true", error, np.abs(error).max(), "coolwarm")
        ax.figure.colorbar(points, ax=axes[2])


def _visited(model: UDE, data: Dataset, names: tuple[str, ...]) -> list[np.ndarray]:
    """The named quantities at a random few of the points that the model passes through."""
    rng = np.random.default_rng(0)
    data = data[np.sort(rng.permutation(len(data))[:_SERIES_SAMPLED])]
    known = {"t": data.t} | data.inputs
    known |= {name: values.repeat(data.lengths) for name, values in data.constants.items()}
    path = predict(model, data).y
    known |= {name: np.concatenate(list(path[name])) for name in model.states}
    columns = np.broadcast_arrays(*(known[name].reshape(len(data.t), -1) for name in names))
    points = np.stack(columns, axis=-1).reshape(-1, len(names))
    return list(rng.permutation(points[np.isfinite(points).all(axis=1)])[:_POINTS_SHOWN].T)
