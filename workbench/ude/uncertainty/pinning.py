"""Find the physical parameters that the data cannot pin down."""

import numpy as np

from workbench.runtime.errors import listing
from workbench.ude.fitting.passes import Linearisation
from workbench.ude.fitting.schur import Reduced, least_damping
from workbench.ude.fitting.unknowns import Group, Kind

_ROUNDING_MARGIN = 20
# A network that can mimic all but this share of a parameter's effect leaves it to the penalty.
_LEAST_UNMIMICKED = 1e-3


def lost_in_rounding(information: np.ndarray) -> np.ndarray:
    """`information` is the share of a parameter's squared effect that nothing else can have."""
    return information < _ROUNDING_MARGIN * least_damping()


def floored_inverse_root(matrix: np.ndarray) -> np.ndarray:
    """`R` such that `R Rᵀ` inverts a matrix whose entries are up to one, rounding aside."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors / np.sqrt(np.maximum(values, least_damping()))


def by_data_alone(here: Linearisation) -> Reduced:
    """Without the curvature of ties and bounds, which would pass for information.

    Ties seem to pin a hidden state's scale, only because their gaps grow with it.
    """
    return Reduced(here._replace(ends=None), 0.0, bounded=False)


class Pinning:
    """The penalty is left out here: it would pin any parameter, but not by the data."""

    def __init__(
        self, group: Group, matrix: np.ndarray, gram: np.ndarray, prior: np.ndarray
    ) -> None:
        """`matrix` is the JᵀJ in `gram`, with the local unknowns eliminated `by_data_alone`.

        `prior` is the curvature of the priors that the user gave.
        """
        self._group, physical = group, group.mask(Kind.PHYSICS)
        matrix, effect = matrix + np.diag(prior), np.diag(gram)[:-1] + prior
        if not physical.all():  # Weights share a scale, and some have no effect yet.
            effect[~physical] = np.maximum(effect[~physical], effect[~physical].mean())
        self.size = np.sqrt(np.where(effect > 0, effect, 1))
        """Dividing by it brings the entries of the matrix to at most one."""
        scaled = matrix / np.outer(self.size, self.size)
        alone, jointly = np.ones((2, len(group)))
        alone[physical] = _information(scaled[np.ix_(physical, physical)])
        jointly[physical] = _information(scaled)[physical]
        self._tied = lost_in_rounding(alone)
        self._mimicked = (
            lost_in_rounding(jointly) | (jointly < _LEAST_UNMIMICKED * alone)
        ) & ~self._tied
        self.loose = self._tied | self._mimicked

    def warnings(self, reported: list[str] | None = None) -> list[str]:
        labels, described = self._group.labels(), self._group.described
        unreported = np.array([x.partition("[")[0] not in (reported or []) for x in labels], bool)
        causes = [
            (self._tied, "other parameters or initial states can undo any change. Fix one of them"),
            (
                self._mimicked,
                "a network can do the same job. Fix it, or narrow the network's inputs",
            ),
        ]
        return [
            f"The data cannot pin down {listing(described(mask & unreported))}: {cause}."
            for mask, cause in causes
            if (mask & unreported).any()
        ]


def _information(matrix: np.ndarray) -> np.ndarray:
    return 1 / (floored_inverse_root(matrix) ** 2).sum(axis=1)
