"""The options of a fit."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import optax

from workbench.data.dataset import Dataset
from workbench.runtime.errors import WorkbenchError, whole_number
from workbench.runtime.memory import MemoryLimit
from workbench.ude.fitting.changes import Changes, check_changes


@dataclass(frozen=True)
class Options:
    """`fit` says what each means."""

    validate: Dataset | None
    method: str | optax.GradientTransformation
    batch_size: int | None
    resample: bool
    learning_rate: float | None
    window: int | None
    noise: Mapping[str, float] | None
    log: bool | str | Iterable[str]
    robust: bool
    changes: Changes | None
    max_steps: int | None
    seed: int
    seeds: int
    memory_limit: MemoryLimit
    checkpoint: str | os.PathLike[str] | None

    def __post_init__(self) -> None:
        whole_number("seed", self.seed, least=0)
        whole_number("seeds, the number of fits,", self.seeds)
        for name, least in (("window", 2), ("max_steps", 1), ("batch_size", 1)):
            if (value := getattr(self, name)) is not None:
                whole_number(name, value, least)
        if self.changes is not None:
            check_changes(self.changes, self.method)
        if self.batch_size is None and not self.resample:
            raise WorkbenchError("resample=False keeps a sample of a fixed size. Give batch_size.")
