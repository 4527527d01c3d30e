"""The process group of a `jax.distributed` job, and the sums and samples that it exchanges.

Every process must make the same calls in the same order. Each adds the parts in order of rank, so
all get identical bits and take the same decisions. A single process sends and copies nothing.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from workbench.runtime.errors import TeamError, WorkbenchError
from workbench.runtime.signals import reclaim_sigterm

_FIRST_BYTES, _HEADER_BYTES = 2048, 8
_SIGN = np.uint64(1 << 63)


class Moments(NamedTuple):
    mean: float
    std: float

    @property
    def rms(self) -> float:
        return float(np.hypot(self.mean, self.std))

    @property
    def varies(self) -> bool:
        return self.std > 1e-6 * self.rms


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @staticmethod
    def current() -> "Team":
        """All processes, unless `jax.default_device` ties this one to a device."""
        reclaim_sigterm()  # Every job that may span processes begins here.
        if jax.default_device.value is not None:
            return ALONE
        return Team(jax.process_index(), jax.process_count())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def each(self, value: Any) -> list[np.ndarray]:
        """Gather every process's array. Their shapes may differ."""
        if self.size == 1:
            return [np.asarray(value)]
        message = io.BytesIO()
        np.save(message, value, allow_pickle=False)
        return [np.load(io.BytesIO(part)) for part in self._exchange(message.getvalue())]

    def gather(self, values: Any) -> np.ndarray:
        return values if self.size == 1 else np.concatenate(self.each(values))

    def sum(self, value: Any) -> Any:
        return value if self.size == 1 else np.sum(self.each(value), axis=0)

    def max(self, value: Any) -> Any:
        return value if self.size == 1 else np.max(self.each(value), axis=0)

    def any(self, flag: Any) -> bool:
        return bool(self.max(bool(flag)))

    def all(self, flag: Any) -> bool:
        return not self.any(not flag)

    def span(self, count: int) -> tuple[int, int]:
        """Return the offset of this process's `count` items among everyone's, and the total."""
        counts = list(map(int, self.each(count)))
        return sum(counts[: self.rank]), sum(counts)

    def part(self, count: int) -> slice:
        """This process's share of `count` items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def draw(self, rng: np.random.Generator, count: int, most: int) -> np.ndarray:
        """Draw `most` of all processes' items at random, and return this process's."""
        first, total = self.span(count)
        drawn = rng.permutation(total)[:most] - first
        return drawn[(drawn >= 0) & (drawn < count)]

    def moments(self, values: np.ndarray) -> Moments:
        count, total = self.sum(np.array([values.size, values.sum(dtype=float)]))
        mean = total / max(count, 1)
        squares = self.sum(np.sum((values - mean) ** 2, dtype=float))
        return Moments(float(mean), float(np.sqrt(squares / max(count, 1))))

    def median(self, values: np.ndarray) -> float:
        """The median over all processes, or 0 with no values. Only histograms are sent."""
        if self.size == 1 or not (count := int(self.sum(values.size))):
            return float(np.median(values)) if values.size else 0.0
        return (self._ranked(values, (count - 1) // 2) + self._ranked(values, count // 2)) / 2

    def require_same(self, text: str, problem: str) -> None:
        if len(set(map(str, self.each(text)))) > 1:
            raise WorkbenchError(problem)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise an error in all processes if one has it, so that none waits for ever."""
        try:
            yield
        except TeamError:
            raise
        except BaseException as error:
            if self.size > 1:
                with suppress(TeamError):
                    reason = f"{type(error).__name__}: {error}".encode()
                    self._exchange(reason[: _FIRST_BYTES - _HEADER_BYTES], failed=True)
            raise
        self.each(0)

    def _ranked(self, values: np.ndarray, rank: int) -> float:
        """The value of this rank, by radix selection on integers that sort as the floats do."""
        bits = np.ascontiguousarray(values, np.float64).ravel().view(np.uint64)
        keys, found = np.where(bits & _SIGN, ~bits, bits | _SIGN), 0
        for shift in range(56, -8, -8):
            digits = (keys >> shift & 255).astype(int)
            ends = np.cumsum(self.sum(np.bincount(digits, minlength=256)))
            digit = int(np.searchsorted(ends, rank, "right"))
            rank -= ends[digit - 1] if digit else 0
            keys, found = keys[digits == digit], found << 8 | digit
        key = np.uint64(found)
        return float((key ^ _SIGN if key & _SIGN else ~key).view(np.float64))

    def _exchange(self, message: bytes, failed: bool = False) -> list[bytes]:
        """All-gather messages, padded to a few sizes since each size is compiled."""
        whole = (-len(message) if failed else len(message)).to_bytes(_HEADER_BYTES, signed=True)
        whole += message
        parts = _all_gather(whole, _FIRST_BYTES)
        sizes = [int.from_bytes(part[:_HEADER_BYTES], signed=True) for part in parts]
        for rank, size in enumerate(sizes):
            if size < 0:
                reason = parts[rank][_HEADER_BYTES:][:-size].decode(errors="replace")
                raise TeamError(f"Process {rank} of this job ended with {reason}")
        if (longest := _HEADER_BYTES + max(sizes)) > _FIRST_BYTES:
            parts = _all_gather(whole, 1 << (longest - 1).bit_length())
        return [part[_HEADER_BYTES:][:size] for part, size in zip(parts, sizes, strict=True)]


ALONE = Team()


def _all_gather(message: bytes, size: int) -> list[bytes]:
    padded = np.frombuffer(message[:size].ljust(size, b"\0"), np.uint8)
    try:
        return [part.tobytes() for part in multihost_utils.process_allgather(padded)]
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise TeamError(
            "Another process of this job has ended or cannot be reached. If the job has a "
            "checkpoint, start it again to go on from there."
        ) from error
