"""Change the learning rate or the batch size while a fit runs."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from workbench.runtime.errors import (
    MemoryLimitError,
    WorkbenchError,
    positive_number,
    suggest,
    whole_number,
)
from workbench.runtime.events import warn
from workbench.ude.fitting.choice import DESCENT_BATCH
from workbench.ude.fitting.gradient_methods import OptaxDescent
from workbench.ude.fitting.record import Record

Changes: TypeAlias = Mapping[int, Mapping[str, Any]]
CHANGEABLE = ("batch_size", "learning_rate")


def check_changes(changes: Any, method: Any) -> None:
    if not isinstance(changes, Mapping) or not all(
        isinstance(x, Mapping) for x in changes.values()
    ):
        raise WorkbenchError(
            'changes must map a step to options, as in {200: {"batch_size": 256}}; '
            f"got {changes!r}."
        )
    for step, options in changes.items():
        whole_number("Each step in changes", step)
        for name in options.keys() - CHANGEABLE:
            raise WorkbenchError(
                f"{name!r} cannot change during a fit. {suggest(name, CHANGEABLE)}"
            )
        if options.get("batch_size") is not None:
            whole_number("batch_size", options["batch_size"])
        if "learning_rate" in options:
            positive_number("learning_rate", options["learning_rate"])
            if method != "adam":
                raise WorkbenchError(
                    'learning_rate is for method="adam". Set that, or leave it out.'
                )


def apply(change: Mapping[str, Any], record: Record, require_room: Callable[[], Any]) -> None:
    """A batch that would not fit in memory is declined, and the fit goes on."""
    schedule, method, sampler = record.schedule, record.choice.method, record.schedule.sampler
    if isinstance(method, OptaxDescent) and "learning_rate" in change:
        method.set_rate(change["learning_rate"])
    if "batch_size" not in change:
        return
    asked, samples = sampler.asked, (sampler.minibatches, sampler.sizes)
    sampler.resize(change["batch_size"] or (None if method.monotone else DESCENT_BATCH))
    refusal = ""
    try:
        require_room()
    except MemoryLimitError as error:
        refusal = str(error)
    if schedule.problem.team.any(refusal):
        sampler.resize(asked)
        warn(f"The batch size stays as it was. {refusal}")
    elif (sampler.minibatches, sampler.sizes) != samples:
        schedule.resample()
