"""The live panel, with the controls of a fit."""

from typing import Any

import numpy as np

from workbench.data.dataset import Dataset
from workbench.runtime.errors import WorkbenchError, positive_number, suggest, whole_number
from workbench.runtime.progress import Job
from workbench.ude.fit import default_options, fit_job
from workbench.ude.fitting.checks import require_dataset
from workbench.ude.fitting.choice import LEARNING_RATE, METHODS
from workbench.ude.model import UDE, networks, require_model, with_params
from workbench.ude.neural import rebuilt
from workbench.ude.result import Fit
from workbench.ui.controls import ROUND_NUMBERS, menu, slider
from workbench.ui.panel import Panel

_LEARNING_RATES = [number / 1e4 for number in ROUND_NUMBERS[:12]]
_WIDTHS = (2, 4, 8, 16, 32, 50, 64, 128, 256)


def fit_panel(model: UDE, data: Dataset, **options: Any) -> Panel:
    """Fit in the background, with live loss and memory. `await` the panel for its `Fit`.

    `options` are those of `fit`, without `callback` and `progress`. They set where the controls
    start. Choosing another width gives each network new, untrained weights.
    """
    require_model(model)
    require_dataset("data", data)
    known = list(default_options())
    for name in options.keys() - known:
        raise WorkbenchError(f"fit_panel has no option {name!r}. {suggest(name, known)}")
    first_method, first_batch = options.pop("method", "auto"), options.pop("batch_size", None)
    first_rate = positive_number(
        "learning_rate", options.pop("learning_rate", None) or LEARNING_RATE
    )
    batches = [2**power for power in range(2, 11) if 2**power < len(data)]
    controls = {
        "series": slider("Series", [n for n in ROUND_NUMBERS if n < len(data)], len(data)),
        "batch_size": slider(
            "Minibatch", [None, *batches], first_batch and whole_number("batch_size", first_batch)
        ),
        "method": menu("Method", METHODS, first_method),
        "learning_rate": slider("Learning rate", _LEARNING_RATES, first_rate),
    }
    widths = [network.width for network in networks(model).values() if network.depth]
    if widths:
        controls["width"] = slider("Network width", _WIDTHS, max(widths))

    def enable_learning_rate(_: Any = None) -> None:
        controls["learning_rate"].disabled = controls["method"].value != "adam"

    controls["method"].observe(enable_learning_rate, "value")
    enable_learning_rate()
    order = np.random.default_rng(0).permutation(len(data))

    def job(
        series: int,
        batch_size: int | None,
        method: Any,
        learning_rate: float,
        width: int | None = None,
    ) -> Job[Fit]:
        return fit_job(
            model if width in {None, max(widths, default=None)} else _with_width(model, width or 0),
            data if series == len(data) else data[order < series],
            method=method,
            batch_size=batch_size,
            learning_rate=learning_rate if method == "adam" else None,
            **options,
        )

    return Panel(job, controls)


def _with_width(model: UDE, width: int) -> UDE:
    resized = {name: rebuilt(net, net.input_shapes, width) for name, net in networks(model).items()}
    return with_params(model, resized)
