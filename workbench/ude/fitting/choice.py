"""Turn the `method` argument into a method."""

from typing import Any, NamedTuple

import optax

from workbench.runtime.errors import WorkbenchError, positive_number, suggest
from workbench.runtime.optimisers import ADAM
from workbench.ude.fitting.gauss_newton import GaussNewton
from workbench.ude.fitting.gradient_methods import LimitedMemoryBfgs, OptaxDescent
from workbench.ude.fitting.method import Method
from workbench.ude.fitting.problem import Problem

METHODS = ("auto", "gauss-newton", "adam", "lbfgs")
LEARNING_RATE = 0.02
DESCENT_BATCH = 64
# A Gauss-Newton step costs unknowns² for each measured value, and states² × unknowns to integrate.
_MOST_UNKNOWNS = 2000
_MOST_SENSITIVITY_WORK = 2e6
_MOST_LBFGS_SAMPLES = 50_000


class Choice(NamedTuple):
    name: str
    method: Method
    batch_size: int | None
    max_steps: int
    notes: list[str]


def choose(
    problem: Problem, method: Any, batch_size: int | None, learning_rate: float | None
) -> Choice:
    is_optax = isinstance(method, optax.GradientTransformation)
    if not is_optax and not (isinstance(method, str) and method in METHODS):
        raise WorkbenchError(
            f"method must be a name or an Optax optimiser such as optax.adam(0.01), got "
            f"{method!r}. {suggest(method, METHODS)}"
        )
    if learning_rate is not None and method != "adam":
        raise WorkbenchError('learning_rate is for method="adam". Set that, or leave it out.')
    if is_optax:
        return Choice(
            "optax", OptaxDescent(problem, method, 1.0), batch_size or DESCENT_BATCH, 50_000, []
        )

    notes = []
    if method == "auto":
        method, reason = _by_size(problem)
        notes.append(f'"auto" picked {method} for {reason}.')
    if method == "adam":
        rate = positive_number(
            "learning_rate", LEARNING_RATE if learning_rate is None else learning_rate
        )
        return Choice(
            method, OptaxDescent(problem, ADAM, rate), batch_size or DESCENT_BATCH, 50_000, notes
        )
    if method == "lbfgs":
        return Choice(method, LimitedMemoryBfgs(problem), batch_size, 10_000, notes)
    return Choice(method, GaussNewton(problem), batch_size, 2000, notes)


def _by_size(problem: Problem) -> tuple[str, str]:
    shared, own = len(problem.unknowns.shared), problem.unknowns.own_count
    states, samples = len(problem.unknowns.state_scale), problem.team.sum(len(problem.data.t))
    reason = f"its size (parameters: {shared:,}, states: {states:,}, samples: {samples:,})"
    if shared <= _MOST_UNKNOWNS and states**2 * (shared + own) <= _MOST_SENSITIVITY_WORK:
        return "gauss-newton", reason
    few = samples <= _MOST_LBFGS_SAMPLES or problem.all_series <= DESCENT_BATCH
    return "lbfgs" if few else "adam", reason
