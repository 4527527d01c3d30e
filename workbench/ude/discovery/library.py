"""Every candidate for every output in one formula, so that all subsets share one compilation."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from workbench.ude.discovery.candidates import Candidate, renumbered
from workbench.ude.discovery.subsets import Regression
from workbench.ude.formula import Formula, Tree
from workbench.ude.neural import Neural, required_signs


class Term(NamedTuple):
    output: int
    candidate: Candidate
    place: int
    """Of its coefficient among the values. Its constants follow."""

    @property
    def constants(self) -> slice:
        return slice(self.place + 1, self.place + 1 + self.candidate.constants)

    @property
    def places(self) -> range:
        return range(self.place, self.constants.stop)


class Library:
    """It also holds the regression of the network's values on every guess of every term."""

    def __init__(
        self, network: Neural, candidates: list[Candidate], points: np.ndarray, values: np.ndarray
    ) -> None:
        """The network has the `values`, `(point, output)`, at the `points`."""
        self._network, self._points, self.terms, self.size = network, points, [], 0
        for output in range(values.shape[1]):
            for candidate in candidates:
                self.terms.append(Term(output, candidate, self.size))
                self.size += 1 + candidate.constants
        self._guesses = [guess for term in self.terms for guess in term.candidate.guesses]
        counts = [len(term.candidate.guesses) for term in self.terms]
        self.term_of = np.repeat(np.arange(len(self.terms)), counts)
        self.output_of = np.array([self.terms[index].output for index in self.term_of])

        columns = np.array([x.at(points, guess) for x in candidates for guess in x.guesses])
        weight = 1 / network.scale**2  # An output that is all but silent should count for little.
        cross = ((columns @ values) * weight).T.reshape(-1, 1)
        total = (values**2).sum(axis=0) @ weight
        gram = np.kron(np.diag(weight), columns @ columns.T)
        self.regression = Regression(np.block([[gram, cross], [cross.T, total]]))

    def formula(self, chosen: Iterable[int], values: np.ndarray) -> Formula:
        """Of these terms alone. `values` are the whole library's."""
        network, kept = self._network, list[float]()
        sums: list[list[Tree]] = [[] for _ in network.scale]
        for term in (self.terms[index] for index in sorted(chosen)):
            factor = renumbered(term.candidate.tree, len(kept) + 1)
            sums[term.output].append(("Mul", ("value", len(kept)), factor))
            kept += list(values[term.places])
        trees = tuple(("Add", *parts) if parts else ("number", 0) for parts in sums)
        return Formula(np.array(kept), trees, network.inputs, network.input_shapes, network.outputs)

    def is_allowed(self, chosen: Iterable[int], values: np.ndarray) -> bool:
        """Whether the formula is monotone where the network is, between the visited points."""
        terms, points = [self.terms[index] for index in chosen], self._points

        def at(points: np.ndarray) -> np.ndarray:
            sums = np.zeros((len(self._network.scale), len(points)))
            for x in terms:
                sums[x.output] += values[x.place] * x.candidate.at(points, values[x.constants])
            return sums

        here, signs = at(points), required_signs(self._network)[0].ravel()
        rounding = 1e-6 * np.abs(here).max(axis=1, keepdims=True)
        for column in np.flatnonzero(signs):
            moved, ends = points.copy(), (points[:, column].min(), points[:, column].max())
            moved[:, column] = np.clip(moved[:, column] + signs[column] * np.ptp(ends) / 100, *ends)
            if (at(moved) < here - rounding).any():
                return False
        return True

    def regressed(self, columns: Iterable[int], ridge: float = 1e-12) -> np.ndarray:
        """The library's values that these columns of the regression stand for."""
        columns = list(columns)
        values = self._guessed(columns)
        for column, coefficient in zip(
            columns, self.regression.coefficients(columns, ridge), strict=True
        ):
            term = self.terms[self.term_of[column]]
            values[term.places] = coefficient, *self._guesses[column]
        return values

    def imitation(self) -> np.ndarray:
        """Values with which all terms together follow the network closely."""
        return self.regressed(self._best_guesses([]), ridge=1e-7)

    def with_spare_guesses(self, chosen: Iterable[int], values: np.ndarray) -> np.ndarray:
        """The other terms get the constants at which they would add most to these."""
        chosen = sorted(chosen)
        nearest = []
        for index in chosen:
            columns, constants = (
                np.flatnonzero(self.term_of == index),
                values[self.terms[index].constants],
            )
            gaps = [
                np.sum(
                    np.abs(self._guesses[c] - constants)
                    / (np.abs(self._guesses[c]) + np.abs(constants))
                )
                for c in columns
            ]
            nearest.append(columns[np.argmin(gaps)])
        result, places = self._guessed(nearest), self.places(chosen)
        result[places] = values[places]
        return result

    def places(self, chosen: Iterable[int]) -> list[int]:
        return [place for index in chosen for place in self.terms[index].places]

    def scales(self, values: np.ndarray) -> np.ndarray:
        """A coefficient's is the one that gives its term the network's own scale."""
        scales = np.abs(values) + 1e-300
        for term in self.terms:
            size = np.sqrt(np.mean(term.candidate.at(self._points, values[term.constants]) ** 2))
            scales[term.place] = self._network.scale[term.output] / (size if size > 0 else 1)
        return scales

    def _best_guesses(self, given: list[int]) -> list[int]:
        order = np.lexsort((self.regression.costs_with_one_more(given), self.term_of))
        return list(order[np.searchsorted(self.term_of, np.arange(len(self.terms)))])

    def _guessed(self, given: list[int]) -> np.ndarray:
        values = np.zeros(self.size)
        for term, column in zip(self.terms, self._best_guesses(given), strict=True):
            values[term.constants] = self._guesses[column]
        return values
