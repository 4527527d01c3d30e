"""What a fit needs of memory, and the widest tile that the budget allows."""

from typing import NamedTuple

import numpy as np

from workbench.data.dataset import Dataset
from workbench.runtime.devices import current_devices, thread_count, working_dtype
from workbench.runtime.memory import Budget
from workbench.ude.equations import size_of
from workbench.ude.fitting.choice import Choice
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sampling import WATCHED_SERIES, Sampler
from workbench.ude.fitting.tiles import linear_lanes, numbers_per_lane
from workbench.ude.fitting.windows import BLOCK_ROWS, CHUNK_ROWS, LANES, widest_tile
from workbench.ude.model import UDE

_SHORTEST_WINDOW = 8
# Vectors of the parameters' length: values, bounds and scales, and the method's own.
_VECTORS = {"lbfgs": 20 + 2 * 2 * 50}
_USUAL_VECTORS = 24


class Footprint(NamedTuple):
    problem: Problem
    method: str
    first_series: int
    """The sample of the early stages, whose windows are short."""
    last_series: int
    window: int | None

    def bytes(self, lanes: int) -> float:
        shared = len(self.problem.unknowns.shared)
        vectors = 8 * shared * _VECTORS.get(self.method, _USUAL_VECTORS)
        matrices = 8 * (7 + thread_count()) * self._columns**2
        sweeps = max(
            self._sweeps(self.first_series, self.window or _SHORTEST_WINDOW),
            self._sweeps(self.last_series, self.window),
        )
        return vectors + matrices + sweeps + thread_count() * self._tile(lanes)

    @property
    def _columns(self) -> int:
        unknowns = self.problem.unknowns
        return unknowns.own_count + 1 + len(unknowns.shared) * (self.method == "gauss-newton")

    @property
    def path_width(self) -> int:
        problem = self.problem
        return problem.states.shape[1] + size_of(problem.trace.observed) + problem.target.shape[1]

    def _sweeps(self, series: int, window: int | None) -> float:
        """A step holds the paths and each window's rows of JᵀJ, from before it and after."""
        lengths, own = self.problem.data.lengths, self.problem.unknowns.own_count
        series = min(series, len(lengths))
        rows = series * lengths.mean()
        windows = series * (np.ceil(lengths / window).mean() if window else 1)
        numbers = 2.5 * rows * self.path_width + 2 * windows * own * self._columns
        return working_dtype().itemsize * numbers + 8 * (rows + windows * (3 * own**2 + 16))

    def _tile(self, lanes: int) -> float:
        problem, columns = self.problem, self._columns
        states, measured = problem.states.shape[1], problem.target.shape[1]
        linear = numbers_per_lane(problem, columns)
        linear += (2 * CHUNK_ROWS * measured + 4 * problem.unknowns.own_count) * columns
        rows = BLOCK_ROWS * (3 * self.path_width + 5 * states + 12 * measured + 40)
        each = rows + 8 * problem.trace.intermediates
        numbers = linear_lanes(problem, lanes, columns) * linear + lanes * each + 3 * columns**2
        numbers *= len(current_devices())
        return working_dtype().itemsize * numbers


def require_room_for_data(
    budget: Budget, model: UDE, data: Dataset, validate: Dataset | None
) -> None:
    budget.require(
        _beside_data(model, data, validate),
        f"Laying out {len(data.t):,} samples",
        "Use a part of the data, such as data[:1000].",
    )


def lanes_that_fit(
    budget: Budget,
    problem: Problem,
    choice: Choice,
    sampler: Sampler,
    window: int | None,
    validate: Dataset | None,
) -> int:
    fixed = _beside_data(problem.trace.equations.model, problem.data, validate)
    last = max(sampler.sizes[-1], sampler.batch_size if sampler.minibatches else 0)
    if len(problem.unknowns.per_series):  # At the end, every series gets its own estimate.
        fixed += Footprint(problem, "own", 0, len(problem.data), window).bytes(1)
    planned = Footprint(problem, choice.name, sampler.sizes[0], last, window)
    minibatches = planned._replace(first_series=WATCHED_SERIES, last_series=WATCHED_SERIES)
    smaller = {
        f"batch_size={WATCHED_SERIES}": minibatches,
        'method="adam"': minibatches._replace(method="adam"),
    }
    fits = (name for name, other in smaller.items() if fixed + other.bytes(1) <= budget.size)
    return budget.chunk(
        lambda lanes: fixed + planned.bytes(lanes),
        _useful_lanes(problem),
        f"Fitting {len(problem.unknowns.shared):,} parameters to {last:,} series by {choice.name}",
        f"Use {next(fits, 'fewer series or a smaller model')}.",
    )


def lanes_to_predict(budget: Budget, problem: Problem, members: int, bands: bool) -> int:
    data = problem.data
    planned = Footprint(problem, "gauss-newton" if bands else "own", 0, len(data), None)
    # The paths at two step sizes, their difference, and the result.
    copies = 4 + 2 * bands + 4 * (members - 1)
    paths = copies * working_dtype().itemsize * len(data.t) * planned.path_width
    fixed = _beside_data(problem.trace.equations.model, data, None) + paths
    return budget.chunk(
        lambda lanes: fixed + planned.bytes(lanes),
        _useful_lanes(problem),
        f"Predicting {len(data):,} series",
        "Predict them in parts, such as data[:1000].",
    )


def _useful_lanes(problem: Problem) -> int:
    """A tile that is wider than the data can fill would only be padded."""
    blocks = len(problem.data.t) // BLOCK_ROWS // len(current_devices())
    return min(widest_tile(), max(LANES, 1 << blocks.bit_length()))


def _beside_data(model: UDE, data: Dataset, validate: Dataset | None) -> float:
    """The targets, the states, and the grid with its temporaries, at every sample."""
    measured = sum(values[0].size for values in data.observed.values())
    each = measured + size_of(model.states) + 4 * len(data.inputs) + 8
    return 8 * each * (len(data.t) + (len(validate.t) if validate else 0))
