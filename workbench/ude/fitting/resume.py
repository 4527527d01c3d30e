"""Everything in a fit that changes from step to step, for its checkpoint."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from workbench.data.dataset import Dataset
from workbench.runtime.compilation import program_digest
from workbench.runtime.devices import working_dtype
from workbench.runtime.events import warn
from workbench.runtime.optimisers import Descent, Lbfgs
from workbench.runtime.storage.checkpoint import Checkpoint, digest_of
from workbench.ude.fitting.descent import Leg
from workbench.ude.fitting.gradient_methods import Slope
from workbench.ude.fitting.held_out import Candidate
from workbench.ude.fitting.kernels import Path
from workbench.ude.fitting.method import Score, Status, Tolerance
from workbench.ude.fitting.problem import Point, Problem
from workbench.ude.fitting.record import Record
from workbench.ude.fitting.schedule import Stage, Undo
from workbench.ude.fitting.sweep import Sweep
from workbench.ude.fitting.windows import Windows
from workbench.ude.neural import with_fields
from workbench.ude.result import Fit

# These classes, and the attributes in `_parts`, are stored by name. A change needs a migration.
_IN_STATE = (Candidate, Leg, Path, Point, Score, Slope, Stage, Sweep, Tolerance, Undo, Windows)
_TYPES: dict[str, type] = {kind.__name__: kind for kind in (Dataset, Fit, *_IN_STATE)}
_OF_PROBLEM = ("states", "estimated", "per_series", "level", "implicit", "most_lanes")


def checkpoint_for(
    path: Any, problem: Problem, validate: Dataset | None, options: Mapping[str, Any]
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
    identity = {
        "another kind of job": "fit",
        "another precision": working_dtype().name,
        "other data": _data_digest(problem.data),
        "other held-out data": _data_digest(validate),
        "another model, or other starting values": digest_of(numbers, _TYPES),
        **{f"another {name}": str(value) for name, value in options.items()},
    }
    return Checkpoint(path, identity, code, _TYPES)


def capture(record: Record, copied: bool = False) -> dict[str, Any]:
    """Unless `copied`, its arrays are the fit's own, and it must be written at once."""
    state: dict[str, Any] = {
        label: {name: _saved(getattr(part, name)) for name in names}
        for label, (part, names) in _parts(record).items()
    }
    state["record"]["_history"] = record.table()
    if copied:
        state = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, state)
    return state | {"model": record.schedule.problem.unknowns.adopted}


def restore(record: Record, state: dict[str, Any]) -> None:
    problem, method = record.schedule.problem, record.choice.method
    allowed = problem.most_lanes
    problem.unknowns.adopt(state["model"])
    method.begin(state["method"]["_trained"])
    state["record"]["_history"] = state["record"]["_history"].to_dict("records")
    state["descent"]["status"] = Status(state["descent"]["status"])
    for label, (part, _) in _parts(record).items():
        for name, saved in state[label].items():
            if isinstance(present := getattr(part, name, None), Descent | Lbfgs):
                present.restore(saved)
            elif isinstance(present, np.random.Generator):
                present.bit_generator.state = saved
            else:
                setattr(part, name, saved)
    if problem.most_lanes > allowed:
        problem.most_lanes = allowed
        warn("There is less memory than before, so sums are cut and rounded differently from here.")


def _parts(record: Record) -> dict[str, tuple[Any, Any]]:
    """Each object, and the names of what changes in it."""
    schedule, method, held_out = record.schedule, record.choice.method, record.held_out
    problem, unknowns = schedule.problem, schedule.problem.unknowns
    parts = {
        "problem": (problem, _OF_PROBLEM),
        "unknowns": (unknowns, ("values", "state_scale")),
        "shared": (unknowns.shared, ("scale",)),
        "per_series": (unknowns.per_series, ("scale",)),
        "method": (
            method,
            [name for name in vars(method) if name not in {"_problem", "_optimiser"}],
        ),
        "sampler": (schedule.sampler, ("_rng", "_waiting")),
        "descent": (schedule.descent, ("score", "series_loss", "status", "_best", "_leg")),
        "schedule": (schedule, ("stage", "notes", "_agenda", "_opened", "_undo")),
        "record": (record, ("_notes", "_history")),
    }
    return parts | ({"held_out": (held_out, ("best",))} if held_out else {})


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
