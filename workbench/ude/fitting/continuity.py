"""Tie each window's end to the start of the next, so that a state keeps its information.

A tie is one more residual for each state: its gap, times a weight. Without ties, a window could
start a battery at any charge, although the equations fix it. The weights follow the gaps. So they
grow stiff where the equations hold, and stay slack where a force was not measured.
"""

from collections.abc import Callable, Sequence

import numpy as np
import scipy.linalg
from jaxtyping import Float

from workbench.ude.equations import slices
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.passes import Linearisation, Simulation

Blocks = Float[np.ndarray, "window state column"]

# A gap of one state's size costs at most as much as that error would in this many windows.
_STIFFEST = 100
_FASTEST_CHANGE, _KEPT_SHARE = 3, 0.1


def tied(objective: Objective) -> Objective:
    """With ties on the hidden states. At first, each counts like one measurement of its state."""
    weights, problem = 1 / objective.unknowns.state_scale, objective.problem
    for name in problem.measured_states:
        weights[slices(problem.model.states)[name]] = 0
    return objective._replace(ties=tuple(weights.tolist()) if weights.any() else None)


def reweighted(here: Simulation) -> tuple[float, ...]:
    """Weights with which the gaps are as large as the other residuals."""
    objective, old = here.objective, np.array(here.objective.ties)
    count, *squares = here.team.sum(np.append(len(here.gaps), (here.gaps**2).sum(axis=0)))
    if not count:
        return tuple(old.tolist())
    problem, scale = objective.problem, objective.unknowns.state_scale
    loss = max((here.totals.cost - old**2 @ squares) / here.measured, problem.resolution**2)
    # A state is exact only to rounding, which a stiff tie must not magnify beyond the noise.
    rounding = 10 * problem.resolution * scale
    suited = np.sqrt(loss / (np.array(squares) / count + rounding**2))
    suited = np.minimum(suited, np.sqrt(_STIFFEST * here.windows.length) / scale)
    return tuple(np.clip(suited, old / _FASTEST_CHANGE, old * _FASTEST_CHANGE).tolist())


def treads_water(losses: Sequence[float], gains: Sequence[float]) -> bool:
    """Whether new weights have taken back what the last steps gained, with `losses` around them.

    If the data leave the scale of a hidden state open, steps would close its gaps for ever by
    shrinking it.
    """
    moved = len(set(losses)) > len(gains)
    return moved and abs(losses[-1] - losses[0]) < _KEPT_SHARE * sum(gains) < np.inf


def with_ties(here: Linearisation, blocks: Blocks) -> tuple[Linearisation, Callable]:
    """`here` with the ties' rows added, and what solves for the windows' initial states.

    `blocks` is the states' own part of JᵀJ, without ties. They make it block tridiagonal.
    """
    simulation, (count, n, _), local = here.simulation, blocks.shape, here.local.shape[1]
    assert here.ends is not None
    before, weights = simulation.junctions, np.array(simulation.objective.ties)
    after, by_next = before + 1, -weights * simulation.objective.unknowns.state_scale
    ties = here.ends[before] * weights[:, None]
    ties[..., -1] = simulation.gaps * weights
    own, next_rows = ties[..., :local].mT @ ties, by_next[:, None] * ties

    rows, blocks = here.host_rows().astype(np.float64), blocks.copy()
    rows[before] += own
    rows[after, :n, n:] += next_rows[..., n:]
    blocks[before] += own[:, :n, :n]
    blocks[after] += np.diag(by_next**2)
    columns = np.concatenate([blocks, np.zeros((count, 2 * n, n))], axis=1)
    columns[before, n : 2 * n] = next_rows[..., :n]
    band = columns[:, np.arange(2 * n)[:, None] + np.arange(n), np.arange(n)]
    factor = scipy.linalg.cholesky_banded(band.swapaxes(0, 1).reshape(2 * n, -1), lower=True)

    def solve(right: Blocks) -> Blocks:
        flat = right.reshape(count * n, right.shape[-1])
        return scipy.linalg.cho_solve_banded((factor, True), flat).reshape(right.shape)

    shared = ties[..., local:].reshape(-1, len(here.gram))
    small = np.concatenate([rows[..., :local], rows[..., -1:]], axis=-1)
    # Only the ties' part, which has yet to be summed over the processes.
    return here._replace(gram=shared.T @ shared, local=small, rows=[(slice(None), rows)]), solve
