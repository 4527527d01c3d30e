"""The network on a sample of the data: where it goes, and how well it does."""

from dataclasses import replace

import numpy as np

from workbench.data.dataset import Dataset
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.memory import Budget
from workbench.ude.equations import slices, split
from workbench.ude.fitting.free_run import estimate_starts
from workbench.ude.fitting.misfit import Weighing
from workbench.ude.fitting.probe import arguments_at
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sweep import Derivatives, Sweep, sweep
from workbench.ude.fitting.unknowns import Unknowns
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
            2e8 + 8 * 40 * len(data.t) * len(Unknowns(model).state_scale),
            "Searching for a formula",
        )
        self.problem = problem = Problem(Unknowns(model), data, weighing)
        windows = Windows.cut(problem.data, np.arange(len(data)), min(window, _LONGEST_WINDOW))
        estimate_starts(problem, windows, None)
        solved = self._sweep(windows).solved
        if not solved.any():
            raise WorkbenchError("The fitted model blows up on these data, so it shows no term.")
        self.windows = windows[np.flatnonzero(solved)]
        self.weights = sum(x.size for x in self.network.weights + self.network.biases)
        self.weighing = weighing if weighing.noise else self._by_noise(weighing)
        self.result = self._sweep(self.windows)

    def visited(self) -> tuple[np.ndarray, np.ndarray]:
        """The network's inputs and outputs at some of the points on its paths."""
        problem, network = self.problem, self.network
        t, _, u, _ = arguments_at(problem, self.windows.rows)
        known = {"t": t} | dict(zip(problem.trace.equations.signals, u.T, strict=True))
        known |= split(self.result.path.states, problem.state_shapes)
        inputs = [known[name].reshape(len(t), -1) for name in network.inputs]
        if network.pointwise:
            inputs = [x.reshape(-1, 1) for x in np.broadcast_arrays(*inputs)]
        chosen = np.random.default_rng(0).permutation(len(inputs[0]))[:_POINTS]
        shaped = [
            x[chosen].reshape(-1, *shape)
            for x, shape in zip(inputs, network.input_shapes, strict=True)
        ]
        return np.hstack(inputs)[chosen], np.reshape(network(*shaped), (len(chosen), -1))

    def _sweep(self, windows: Windows) -> Sweep:
        return sweep(self.problem, windows, self.problem.point(windows), Derivatives.NONE)

    def _by_noise(self, weighing: Weighing) -> Weighing:
        """Weigh each quantity by the noise in it, as far as there are data enough to show that."""
        problem, result = self.problem, self._sweep(self.windows)
        trust, weight = (
            result.measured / (result.measured + 4 * self.weights),
            problem.misfit.weight.copy(),
        )
        for place in slices(problem.measured).values():
            residual = result.path.residual[:, place]
            weight[place] /= (
                max(problem.team.moments(residual[residual != 0]).rms, _LEAST_NOISE) ** trust
            )
        factor = weight / problem.misfit.weight
        factor /= np.sqrt(np.mean(factor**2))
        threshold = problem.misfit.threshold
        problem.misfit = replace(
            problem.misfit,
            weight=problem.misfit.weight * factor,
            threshold=None if threshold is None else threshold * factor,
        )
        places = slices(problem.measured)
        return weighing._replace(noise={name: 1 / weight[x.start] for name, x in places.items()})


def _sample(data: Dataset) -> Dataset:
    order = np.random.default_rng(0).permutation(len(data))
    enough = np.searchsorted(np.cumsum(data.lengths[order]), _SAMPLES) + 1
    data = data[np.sort(order[: max(enough, _FEWEST_SERIES)])]
    longest = max(2 * _SAMPLES // len(data), _LONGEST_WINDOW)
    return data.window(0, longest) if len(data.t) > 2 * _SAMPLES else data
