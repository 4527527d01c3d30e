"""The values that a learned term's inputs take on a model's paths through some data."""

import numpy as np

from workbench.data.dataset import Dataset
from workbench.runtime.errors import WorkbenchError
from workbench.ude.equations import split
from workbench.ude.fitting.free_run import estimate_starts, run_freely
from workbench.ude.fitting.misfit import Weighing
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE, require_term

_MOST_SERIES = 200


def inputs_visited(model: UDE, term: str, data: Dataset) -> dict[str, np.ndarray]:
    """Each input's value at the samples of some of the series, in one random order."""
    network, rng = require_term(model, term), np.random.default_rng(0)
    if any(network.input_shapes):
        raise WorkbenchError(
            f"{term!r} reads a whole array state, which has no axis to plot it on."
        )
    data = data[np.sort(rng.permutation(len(data))[:_MOST_SERIES])]
    series = Windows.cut(data, np.arange(len(data)), int(data.lengths.max()))
    objective, values = estimate_starts(Objective.of(model, data, Weighing()), series, None)
    known = {"t": data.t} | data.inputs
    known |= {name: x.repeat(data.lengths) for name, x in data.constants.items()}
    path, *_ = run_freely(objective, series, values.at(objective.problem, series))
    known |= split(path, model.states)
    columns = np.broadcast_arrays(*(known[x].reshape(len(data.t), -1) for x in network.inputs))
    points = np.stack(columns, axis=-1).reshape(-1, len(columns))
    points = rng.permutation(points[np.isfinite(points).all(axis=1)])
    if not len(points):
        raise WorkbenchError(
            "The model blows up on these data, so the term has nowhere to be shown."
        )
    return dict(zip(network.inputs, points.T, strict=True))
