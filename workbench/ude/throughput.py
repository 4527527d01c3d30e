"""Solve an ensemble, and time it against its size on each device."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from workbench.runtime.background import in_background
from workbench.runtime.display import Summarised, Summary, byte_size, counted
from workbench.runtime.memory import measured
from workbench.runtime.progress import Job, Progress, Stop
from workbench.ude.model import UDE
from workbench.ude.param import Param
from workbench.ude.solution import Solution, failure_rows
from workbench.ude.solve import solve

_GROWTH = 32


class Timing(NamedTuple):
    device: str
    members: int
    seconds: float
    compile_seconds: float
    """What the first call took beyond the second. Next to none if the code was already there."""
    added_bytes: int


@dataclass(repr=False)
class Throughput(Summarised):
    solution: Solution | None = None
    """None if the job was stopped before the ensemble was solved."""
    timings: list[Timing] = field(default_factory=list)
    """The whole ensemble on the default device comes first."""
    status: str = "done"

    def _summary(self) -> Summary:
        if self.solution is None:
            return Summary("Stopped before the ensemble was solved", [])
        rows = []
        for device, members, seconds, compiling, added in self.timings[:1]:
            rows += [
                ("time", f"{seconds:.3f} s on {device}, and {compiling:.1f} s to compile"),
                ("throughput", f"{members / seconds:,.0f} members a second"),
                ("memory", f"{byte_size(added)} added by the second call"),
            ]
        ok, rows = np.asarray(self.solution.ok), rows + failure_rows(self.solution, "member")
        return Summary(f"{counted(len(ok), 'member')}, {np.sum(~ok):,} failed", rows)


def throughput_job(
    model: UDE, y0: Mapping[str, Any], t: Any, members: int, **options: Any
) -> Job[Throughput]:
    """The ensemble is the first `members` of those in `y0`, `constants` and `params`."""
    given: dict[str, Any] = {"y0": y0} | {
        role: options.pop(role, {}) for role in ("constants", "params")
    }
    varied = varying(model, given)
    began, devices, result = time.perf_counter(), _one_of_each_kind(), Throughput()

    def status(verb: str, device: Any, count: int) -> Progress:
        activity = f"{verb} {counted(count, 'member')} on {device.device_kind}"
        return Progress(len(result.timings), math.nan, time.perf_counter() - began, activity)

    def timed(device: Any, count: int) -> Job[Timing]:
        some: dict[str, Any] = {
            role: {name: x[:count] if (role, name) in varied else x for name, x in values.items()}
            for role, values in given.items()
        }

        def once() -> float:
            start = time.perf_counter()
            with jax.default_device(device):
                solution = jax.block_until_ready(solve(model, t=t, **some, **options))
            result.solution = result.solution or solution
            return time.perf_counter() - start

        first = yield from in_background(once, lambda: status("solving", device, count))
        seconds, added = yield from in_background(
            lambda: measured(once), lambda: status("timing", device, count)
        )
        return Timing(device.device_kind, count, seconds, max(first - seconds, 0), added)

    sizes = [_GROWTH**power for power in range(8) if _GROWTH**power < members] + [members]
    try:
        result.timings.append((yield from timed(devices[0], members)))
        for device in devices:
            for count in sizes[:-1] if device is devices[0] else sizes:
                yield status("timing", device, count)
                result.timings.append((yield from timed(device, count)))
    except Stop:
        result.status = "stopped"
    return result


def varying(model: UDE, given: Mapping[str, Mapping[str, Any]]) -> dict[tuple[str, str], Any]:
    """The values that have an axis of members, by their argument of `solve` and their name."""
    numbers = {name: x.value if isinstance(x, Param) else x for name, x in model.params.items()}
    shapes = {
        "y0": model.states,
        "params": {k: getattr(x, "shape", ()) for k, x in numbers.items()},
    }
    return {
        (role, name): value
        for role, values in given.items()
        for name, value in values.items()
        if np.ndim(value) > len(shapes.get(role, {}).get(name, ()))
    }


def _one_of_each_kind() -> list[Any]:
    devices = [*jax.local_devices(), *jax.local_devices(backend="cpu")]
    return [*{device.device_kind: device for device in devices[::-1]}.values()][::-1]
