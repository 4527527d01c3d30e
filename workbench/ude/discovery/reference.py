"""The network on a sample of the data: where it goes, and how well it does."""

from dataclasses import replace

import numpy as np

from workbench.data.dataset import Dataset
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.memory import Budget
from workbench.ude.equations import size_of, slices, split
from workbench.ude.fitting.free_run import estimate_starts
from workbench.ude.fitting.misfit import Weighing
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.passes import Simulation, paths, simulate
from workbench.ude.fitting.probe import arguments_at
from workbench.ude.fitting.step_size import refine
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE

_SAMPLES, _FEWEST_SERIES, _POINTS = 12_000, 16, 4000
_LONGEST_WINDOW = 1024
_LEAST_NOISE = 1e-4


class Reference:
    def __init__(
        self, model: UDE, term: str, data: Dataset, weighing: Weighing, window: int
    ) -> None:
        self.network, data = model.params[term], _sample(data)
        Budget.now().require(
            2e8 + 8 * 40 * len(data.t) * size_of(model.states), "Searching for a formula"
        )
        windows = Windows.cut(data, np.arange(len(data)), min(window, _LONGEST_WINDOW))
        self.objective, self.values = estimate_starts(
            Objective.of(model, data, weighing), windows, None
        )
        self.objective, _ = refine(self.objective, self.values, windows, ())
        if not (solved := self._simulate(windows).solved).any():
            raise WorkbenchError("The fitted model blows up on these data, so it shows no term.")
        self.windows = windows[solved]
        self.weights = sum(x.size for x in self.network.weights + self.network.biases)
        self.weighing = weighing if weighing.noise or data.sigma else self._by_noise(weighing)
        self.result = self._simulate(self.windows)

    def visited(self) -> tuple[np.ndarray, np.ndarray]:
        """The network's inputs and outputs at some of the points on its paths."""
        problem, network = self.objective.problem, self.network
        t, _, _, u = arguments_at(self.objective, self.values, self.windows.rows)
        known = {"t": t} | dict(zip(problem.trace.equations.signals, u.T, strict=True))
        known |= split(paths(self.result).states, problem.model.states)
        inputs = [known[name].reshape(len(t), -1) for name in network.inputs]
        if network.pointwise:
            inputs = [x.reshape(-1, 1) for x in np.broadcast_arrays(*inputs)]
        chosen = np.random.default_rng(0).permutation(len(inputs[0]))[:_POINTS]
        shaped = [
            x[chosen].reshape(-1, *shape)
            for x, shape in zip(inputs, network.input_shapes, strict=True)
        ]
        return np.hstack(inputs)[chosen], np.reshape(network(*shaped), (len(chosen), -1))

    def _simulate(self, windows: Windows) -> Simulation:
        return simulate(self.objective, windows, self.values.at(self.objective.problem, windows))

    def _by_noise(self, weighing: Weighing) -> Weighing:
        """Weigh each quantity by the noise in it, as far as there are data enough to show that."""
        problem, misfit, result = (
            self.objective.problem,
            self.objective.misfit,
            self._simulate(self.windows),
        )
        trust = result.measured / (result.measured + 4 * self.weights)
        weight, residuals = misfit.weight.copy(), paths(result).residual
        for place in slices(problem.measured).values():
            residual = residuals[:, place]
            weight[place] /= (
                max(problem.team.moments(residual[residual != 0]).rms, _LEAST_NOISE) ** trust
            )
        factor = weight / misfit.weight
        factor /= np.sqrt(np.mean(factor**2))
        threshold = None if misfit.threshold is None else misfit.threshold * factor
        misfit = replace(misfit, weight=misfit.weight * factor, threshold=threshold)
        self.objective = self.objective._replace(misfit=misfit)
        places = slices(problem.measured)
        return weighing._replace(noise={name: 1 / weight[x.start] for name, x in places.items()})


def _sample(data: Dataset) -> Dataset:
    order = np.random.default_rng(0).permutation(len(data))
    enough = np.searchsorted(np.cumsum(data.lengths[order]), _SAMPLES) + 1
    data = data[np.sort(order[: max(enough, _FEWEST_SERIES)])]
    longest = max(2 * _SAMPLES // len(data), _LONGEST_WINDOW)
    return data.window(0, longest) if len(data.t) > 2 * _SAMPLES else data
