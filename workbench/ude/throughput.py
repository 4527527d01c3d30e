"""Solve an ensemble, and time it against its size on each device."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from workbench.runtime.display import Summarised, Summary, byte_size, counted
from workbench.runtime.memory import measured
from workbench.runtime.progress import Job, Progress, Stop
from workbench.ude.model import UDE
from workbench.ude.solution import Solution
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
    solution: Solution
    timings: list[Timing] = field(default_factory=list)
    """The whole ensemble on the default device comes first."""
    status: str = "done"

    def _summary(self) -> Summary:
        device, members, seconds, compiling, added = self.timings[0]
        failures = self.solution.failures
        rows = [
            ("time", f"{seconds:.3f} s on {device}, and {compiling:.1f} s to compile"),
            ("throughput", f"{members / seconds:,.0f} members a second"),
            ("memory", f"{byte_size(added)} added by the second call"),
            *((f"member {i}", f"at t = {time:.4g}, {why}") for i, time, why in failures[:1]),
        ]
        return Summary(f"{counted(members, 'member')}, {len(failures):,} failed", rows)


def throughput_job(
    model: UDE, y0: Mapping[str, Any], t: Any, members: int, **options: Any
) -> Job[Throughput]:
    """The ensemble is the first `members` of the starts in `y0`."""

    def timed(device: Any, count: int) -> tuple[Solution, Timing]:
        starts = {
            name: value[:count] if np.ndim(value) > len(model.states.get(name, ())) else value
            for name, value in y0.items()
        }

        def once() -> tuple[Solution, float]:
            start = time.perf_counter()
            with jax.default_device(device):
                solution = jax.block_until_ready(solve(model, starts, t, **options))
            return solution, time.perf_counter() - start

        first = once()[1]
        (solution, seconds), added = measured(once)
        return solution, Timing(device.device_kind, count, seconds, max(first - seconds, 0), added)

    began, devices = time.perf_counter(), _one_of_each_kind()
    solution, timing = timed(devices[0], members)
    result = Throughput(solution, [timing])
    sizes = [_GROWTH**power for power in range(8) if _GROWTH**power < members] + [members]
    try:
        for device in devices:
            for count in sizes[:-1] if device is devices[0] else sizes:
                activity = f"timing {counted(count, 'member')} on {device.device_kind}"
                yield Progress(len(result.timings), math.nan, time.perf_counter() - began, activity)
                result.timings.append(timed(device, count)[1])
    except Stop:
        result.status = "stopped"
    return result


def _one_of_each_kind() -> list[Any]:
    devices = [*jax.local_devices(), *jax.local_devices(backend="cpu")]
    return [*{device.device_kind: device for device in devices[::-1]}.values()][::-1]
