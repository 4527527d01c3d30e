"""Everything in a fit that changes from step to step, for its checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import optax

from workbench.data.dataset import Dataset
from workbench.data.shares import series_digest
from workbench.runtime.compilation import program_digest
from workbench.runtime.devices import working_dtype
from workbench.runtime.events import warn
from workbench.runtime.optimisers import Descent, Lbfgs
from workbench.runtime.storage.checkpoint import Checkpoint, digest_of
from workbench.runtime.team import Team
from workbench.ude.fitting.descent import Leg
from workbench.ude.fitting.gradient_methods import Slope
from workbench.ude.fitting.held_out import Candidate
from workbench.ude.fitting.method import Score, Status, Tolerance
from workbench.ude.fitting.misfit import Weighing
from workbench.ude.fitting.problem import Point, Problem
from workbench.ude.fitting.record import Record
from workbench.ude.fitting.schedule import Stage, Undo
from workbench.ude.fitting.sweep import Path, Sweep
from workbench.ude.fitting.windows import Windows
from workbench.ude.formula import Formula
from workbench.ude.neural import with_fields
from workbench.ude.result import Fit
from workbench.ude.uncertainty.covariance import Covariance

# These classes, and the attributes in `_parts`, are stored by name. A change needs a migration.
_IN_STATE = (Candidate, Leg, Path, Point, Score, Slope, Stage, Sweep, Tolerance, Undo, Windows)
_IN_RESULT = (Covariance, Fit, Formula)
_TYPES: dict[str, type] = {kind.__name__: kind for kind in (Dataset, *_IN_RESULT, *_IN_STATE)}
_OF_PROBLEM = ("states", "estimated", "per_series", "level", "implicit", "most_lanes")


def checkpoint_for(
    path: Any, problem: Problem, validate: Problem | None, options: Mapping[str, Any], team: Team
) -> Checkpoint:
    """`problem` must be as it was made, before any step."""
    model, method = problem.unknowns.adopted, options["method"]
    code = {
        "another model, with other equations": program_digest(problem.trace.program, portable=True)
    }
    if isinstance(method, optax.GradientTransformation):
        options = {**options, "method": "optax"}
        code["another optimiser"] = _optimiser_digest(method, len(problem.unknowns.shared))
    # The functions' names do not matter, since what they compute is compared.
    numbers = with_fields(model, rhs=None, observe=None)
    data = {
        "other series": "".join(series_digest(x.data, x.team) for x in (problem, validate) if x)
    }
    data["other series"] = digest_of([data["other series"], _names(problem.data)], _TYPES)
    if team.size == 1:  # What each series holds of the state is stored by its position.
        data = {
            "other data": _data_digest(problem.data),
            "other held-out data": _data_digest(validate.given if validate else None),
        } | data
    identity = {
        "another kind of job": "fit",
        "another precision": working_dtype().name,
        **data,
        "another model, or other starting values": digest_of(numbers, _TYPES),
        **{f"another {name}": str(value) for name, value in options.items()},
    }
    if problem.weighing != Weighing():  # Unlike a new phrase, this refuses a plain fit's file too.
        identity["another kind of job"] = f"fit with {problem.weighing}"
    return Checkpoint(path, identity, code, _TYPES, team, either=data)


def require_one_fit(problem: Problem, options: Mapping[str, Any], team: Team) -> None:
    numbers = with_fields(problem.unknowns.adopted, rhs=None, observe=None)
    code = program_digest(problem.trace.program, portable=True)
    team.require_same(
        str((digest_of(numbers, _TYPES), code, options, problem.weighing, working_dtype())),
        "The processes of this job fit different models, or with different options. To fit one "
        "in each process, call fit inside `with jax.default_device(jax.local_devices()[0]):`.",
    )


def capture(record: Record, team: Team, copied: bool = False) -> dict[str, Any]:
    """Unless `copied`, its arrays are the fit's own, and it must be written at once.

    Several processes store only what they share. The rest is estimated again on resuming.
    """
    problem = record.schedule.problem
    state: dict[str, Any] = {
        label: {name: _saved(getattr(part, name)) for name in names}
        for label, (part, names) in _parts(record, whole=team.size == 1).items()
    }
    state["record"]["_history"] = record.table()
    state |= {"outline": record.schedule.outline(), "threshold": problem.misfit.threshold}
    if copied:
        state = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, state)
    return state | {"model": problem.unknowns.adopted}


def restore(record: Record, state: dict[str, Any], team: Team) -> None:
    schedule, whole = record.schedule, team.size == 1 and "descent" in state
    problem, allowed = schedule.problem, schedule.problem.most_lanes
    problem.unknowns.adopt(state["model"])
    problem.misfit = replace(problem.misfit, threshold=state.get("threshold"))
    state["record"]["_history"] = state["record"]["_history"].to_dict("records")
    if whole:
        record.choice.method.begin(state["method"]["_trained"])
        state["descent"]["status"] = Status(state["descent"]["status"])
    for label, (part, names) in _parts(record, whole).items():
        for name in state[label].keys() if whole else names:
            saved = state[label].get(name)
            if isinstance(present := getattr(part, name, None), Descent | Lbfgs):
                present.restore(saved)
            elif isinstance(present, np.random.Generator):
                present.bit_generator.state = saved
            else:
                setattr(part, name, saved)
    if not whole:
        schedule.follow(state["outline"])
    if problem.most_lanes > allowed:
        problem.most_lanes = allowed
        warn("There is less memory than before, so sums are cut and rounded differently from here.")


def _parts(record: Record, whole: bool) -> dict[str, tuple[Any, Any]]:
    """Each object, and the names of what changes in it. Unless `whole`, none refers to a series."""
    schedule, method, held_out = record.schedule, record.choice.method, record.held_out
    problem, unknowns = schedule.problem, schedule.problem.unknowns
    parts: dict[str, tuple[Any, Any]] = {
        "problem": (problem, _OF_PROBLEM if whole else ("level", "implicit")),
        "unknowns": (unknowns, ("values", "state_scale")),
        "shared": (unknowns.shared, ("scale",)),
        "per_series": (unknowns.per_series, ("scale",)),
        "record": (record, ("_notes", "_history")),
    }
    if held_out:
        parts["held_out"] = held_out, ("best",)
    if not whole:
        return parts
    return parts | {
        "method": (method, [x for x in vars(method) if x not in {"_problem", "_optimiser"}]),
        "sampler": (schedule.sampler, ("_rng", "_waiting")),
        "descent": (schedule.descent, ("score", "series_loss", "status", "_best", "_leg")),
        "schedule": (schedule, ("stage", "notes", "forgets", "_agenda", "_opened", "_undo")),
    }


def _names(data: Dataset) -> list[Any]:
    return [sorted(data.observed), sorted(data.constants), sorted(data.interpolation.items())]


def _saved(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.saved() if isinstance(value, Descent | Lbfgs) else value


def _data_digest(data: Dataset | None) -> str:
    if data is None:
        return "none"
    groups: list[Any] = [data.observed, data.inputs, data.constants, data.interpolation]
    return digest_of([data.offsets, data.t, [sorted(group.items()) for group in groups]], _TYPES)


def _optimiser_digest(optimiser: optax.GradientTransformation, size: int) -> str:
    def step(x: jax.Array) -> Any:
        update = optax.with_extra_args_support(optimiser).update
        return update(x, optimiser.init(x), x, value=x.sum(), grad=x)

    try:
        return program_digest(jax.make_jaxpr(step)(np.zeros(size)), portable=True)
    except TypeError:  # The first step refuses it, with the reason.
        return ""
