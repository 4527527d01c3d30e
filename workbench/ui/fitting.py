"""The live panel, with the controls of a fit."""

from collections.abc import Collection
from typing import Any

import numpy as np

from workbench.data.dataset import Dataset
from workbench.runtime.errors import WorkbenchError, positive_number, suggest, whole_number
from workbench.runtime.progress import Job
from workbench.ude.fit import default_options, fit_job
from workbench.ude.fitting.changes import CHANGEABLE
from workbench.ude.fitting.checks import require_dataset
from workbench.ude.fitting.choice import LEARNING_RATE, METHODS
from workbench.ude.model import UDE, networks, require_model
from workbench.ude.neural import Neural
from workbench.ude.param import Param
from workbench.ude.result import Fit
from workbench.ui.controls import ROUND_NUMBERS, menu, slider
from workbench.ui.panel import Panel
from workbench.ui.runs import LiveChanges, Run
from workbench.ui.scripts import Source, call, source_of, stopping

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
    window = options.pop("window", None)
    lengths = [2**power for power in range(2, 14) if 2**power < data.lengths.max()]
    controls["window"] = slider(
        "Window",
        [None, *lengths, max(int(data.lengths.max()), 2)],
        window and whole_number("window", window, 2),
    )
    widths = [network.width for network in networks(model).values() if network.depth]
    if widths:
        controls["width"] = slider("Network width", _WIDTHS, max(widths))

    def enable_learning_rate(_: Any = None) -> None:
        controls["learning_rate"].disabled = controls["method"].value != "adam"

    controls["method"].observe(enable_learning_rate, "value")
    enable_learning_rate()
    order, planned = (
        np.random.default_rng(0).permutation(len(data)),
        options.pop("changes", None) or {},
    )
    given = {name: source_of(value, name) for name, value in options.items()}
    model_name, data_name = source_of(model, "model"), source_of(data, "data")

    def resized(width: int | None) -> dict[str, dict[str, Any]]:
        wanted = width not in {None, max(widths, default=None)}
        return {
            name: _settings(network) | {"width": width}
            for name, network in networks(model).items()
            if wanted and network.depth and network.width != width
        }

    def chosen(
        method: Any, learning_rate: float, batch_size: Any, window: Any, **_: Any
    ) -> dict[str, Any]:
        values = {"method": method, "batch_size": batch_size, "window": window}
        return values | {"learning_rate": learning_rate if method == "adam" else None}

    def job(series: int, changes: LiveChanges, width: int | None = None, **values: Any) -> Job[Fit]:
        new = {name: Neural(*model.params[name].inputs, **x) for name, x in resized(width).items()}
        changes.update(planned)
        return fit_job(
            _with_networks(model, new) if new else model,
            data if series == len(data) else data[order < series],
            changes=changes,
            **chosen(**values) | options,
        )

    def script(run: Run) -> str:
        series, (lines, stop) = run.settings["series"], stopping(run.stopped_at)
        names = [model_name, data_name]
        if series < len(data):
            names[1] = Source("some")
            drawn = f"np.random.default_rng(0).permutation({len(data)})"
            lines += f"some = {data_name}[{drawn} < {series}]\n"
        if new := resized(run.settings.get("width")):
            names[0] = Source("resized")
            lines += _resizing(model, model_name, new)
        values = chosen(**run.settings) | {"changes": dict(run.changes) or None}
        values = {name: x for name, x in values.items() if x is not None and x != "auto"}
        imports = "import numpy as np\n" * (series < len(data)) + "import workbench as wb\n\n"
        return f"{imports}{lines}fit = {call('wb.fit', *names, **values | given | stop)}"

    def live(settings: dict[str, Any]) -> Collection[str]:
        if options.get("seeds", 1) > 1:  # Each seed counts its own steps.
            return ()
        return CHANGEABLE if settings["method"] == "adam" else ["batch_size"]

    return Panel(job, controls, summary=_summary, script=script, live=live)


def _summary(fit: Fit) -> dict[str, Any]:
    trained = {name for name, x in fit.model.params.items() if isinstance(x, Param)}
    numbers = {
        f"p.{name}": x for name, x in fit.params.items() if name in trained and isinstance(x, float)
    }
    return (
        {"loss": fit.loss} | ({} if fit.held_out is None else {"held out": fit.held_out}) | numbers
    )


def _settings(network: Neural) -> dict[str, Any]:
    """What it was made with, beside its inputs."""
    names = "depth", "outputs", "activation", "positive", "pointwise", "seed"
    scale = network.scale.tolist() if network.scale_given else None
    return {name: getattr(network, name) for name in names} | {"scale": scale}


def _with_networks(model: UDE, new: dict[str, Neural]) -> UDE:
    return UDE(
        model.rhs, model.states, model.params | new, observe=model.observe, initial=model.initial
    )


def _resizing(model: UDE, name: str, new: dict[str, dict[str, Any]]) -> str:
    lines, usual = f"params = dict({name}.params)\n", _settings(Neural("x"))
    for term, settings in new.items():
        settings = {key: x for key, x in settings.items() if key == "width" or x != usual[key]}
        if "activation" in settings:
            settings["activation"] = Source(f"params[{term!r}].activation")
        network = call("wb.Neural", *map(repr, model.params[term].inputs), **settings)
        lines += f"params[{term!r}] = {network}\n"
    kept = {key: Source(f"{name}.{key}") for key in ("observe", "initial") if getattr(model, key)}
    return f"{lines}resized = {call('wb.UDE', f'{name}.rhs', f'{name}.states', 'params', **kept)}\n"
