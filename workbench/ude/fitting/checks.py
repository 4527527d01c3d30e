"""Refuse a fit that cannot work, before any training."""

from typing import Any

import numpy as np

from workbench.data.dataset import Dataset
from workbench.runtime.devices import ENABLE_FLOAT64, working_dtype
from workbench.runtime.errors import DataError, WorkbenchError, listing
from workbench.ude.fitting.problem import Problem


def require_dataset(role: str, data: Any) -> Dataset:
    if not isinstance(data, Dataset):
        raise DataError(
            f"{role} must be a Dataset, got {type(data).__name__}. "
            "Make one with read_table or Dataset.from_arrays."
        )
    return data


def check_data(data: Dataset, validate: Dataset | None) -> None:
    require_dataset("data", data)
    for name, values in data.observed.items():
        if np.isnan(values).all():
            raise DataError(f"{name!r} has no measured value. Leave it out of observed.")
    if data.lengths.max() < 2:
        raise DataError("Each series has one sample, so no change shows. Check the series column.")
    if validate is None:
        return
    require_dataset("validate", validate)
    for role in ("observed", "inputs", "constants"):
        if names := getattr(data, role).keys() ^ getattr(validate, role).keys():
            raise DataError(
                f"validate needs the same {role} as data. They differ at {listing(names)}."
            )
    if all(np.isnan(values).all() for values in validate.observed.values()):
        raise DataError("validate has no measured value.")


def check_resolution(problem: Problem) -> list[str]:
    """Returns a warning if rounding is a sizeable part of what the data do."""
    if problem.resolution < 1e-3:
        return []
    return [
        f"A measured quantity varies so little beside its size that {working_dtype()} resolves its "
        f"spread to only {problem.resolution:.1%}. Subtract the offset, or turn on float64 with "
        f"{ENABLE_FLOAT64}."
    ]


def check_parameters(problem: Problem) -> list[str]:
    """Returns a warning if some are never used."""
    unknowns, unused = problem.unknowns, problem.trace.unused
    trained = {slot.name for slot in unknowns.shared.slots + unknowns.per_series.slots}
    never_used = f"equations never use {listing(unused)}"
    if not trained - set(unused):
        why = f"the {never_used}" if trained else "every parameter is fixed"
        raise WorkbenchError(
            f"There is nothing to fit: {why}. Wrap a number in Param(...) or add a Neural(...), "
            "and read it as p.name. To estimate only initial states, use predict."
        )
    return [
        f"The {never_used}. Read it as p.{name}, or remove it from params." for name in unused[:1]
    ]
