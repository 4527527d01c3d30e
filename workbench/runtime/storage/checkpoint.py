"""Save a job's state with its result so far, so that the same call can resume."""

import hashlib
import json
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax

from workbench.runtime.errors import CorruptFileError, FileError, NewerFileError, WorkbenchError
from workbench.runtime.events import warn
from workbench.runtime.memory import MemoryLimit
from workbench.runtime.storage import container, disk
from workbench.runtime.storage.decoder import Decoder
from workbench.runtime.storage.encoder import Encoder
from workbench.runtime.team import ALONE, Team

_LONGEST_WAIT_SECONDS = 60
# Saving takes at most one part in this many of a job's time.
_WORK_PER_SAVE = 10


class Checkpoint:
    def __init__(
        self,
        path: Any,
        identity: Mapping[str, str],
        code: Mapping[str, Sequence[str]],
        types: Mapping[str, type],
        team: Team = ALONE,
        either: Collection[str] = (),
    ) -> None:
        """`identity` maps a phrase, such as "other data", to what must be the same on resuming.

        `code` is the same for traced functions, with any of several digests. The first is written.
        `types` are the classes in the state.
        Of the phrases in `either`, those that the file has too are compared, and one must be.
        """
        self._team, self._either = team, either
        self.path, self._types = disk.as_path(path), types
        self._identity, self._code = dict(identity), dict(code)
        if self.path.is_dir():
            raise FileError(f"checkpoint is the folder {self.path}. Name a file in it.")
        self._previous = self.path.with_stem(f"{self.path.stem}.previous")
        self._began = self._next = time.perf_counter()
        self._written = False

    @property
    def due(self) -> bool:
        return self._team.leads and time.perf_counter() >= self._next

    def resume(self, like: Any = None, memory_limit: MemoryLimit = None) -> Any:
        """The saved state, or None if there is no file."""
        state = self._resumed(like, memory_limit) if self._team.leads else None
        self._team.each(0)  # The others wait, since a damaged file may just have been replaced.
        self._team.require_same(
            str(self.path.exists()),
            f"Only some processes see {self.path}. Keep it on a file system that all share.",
        )
        return state if self._team.leads else self._resumed(like, memory_limit)

    def _resumed(self, like: Any, memory_limit: MemoryLimit) -> Any:
        if not self.path.exists():
            return None
        try:
            return self._read(self.path, like, memory_limit)
        except CorruptFileError as damage:
            if isinstance(damage, NewerFileError) or not self._previous.exists():
                raise CorruptFileError(f"{damage} {_UNTOUCHED}") from None
            try:
                state = self._read(self._previous, like, memory_limit)
            except WorkbenchError as second:
                raise CorruptFileError(f"{damage} The one before is no help: {second}") from None
            aside = self.path.with_name(f"{self.path.name}.damaged")
            disk.duplicate(self.path, aside)
            disk.duplicate(self._previous, self.path)
            warn(
                f"{damage} It is kept as {aside.name}. The job goes on from {self._previous.name}."
            )
            return state

    def write(self, result: Any, state: Any) -> None:
        if not self._team.leads:
            return
        started, encoder, apart = time.perf_counter(), Encoder(self._types), Encoder(self._types)
        contents = {
            "value": encoder.node(result),
            "identity": self._identity | {phrase: x[0] for phrase, x in self._code.items()},
            "jax": jax.__version__,
            "resume": apart.node(state, "resume"),
        }
        try:
            if self.path.exists():
                disk.duplicate(self.path, self._previous)
            container.write(self.path, encoder.tensors | apart.tensors, contents)
            self._written = True
        except FileError as error:
            if not self._written:  # Fail at the first save, not after an hour.
                raise
            warn(f"{error} The job goes on, without this checkpoint.")
        now = time.perf_counter()
        wait = min(max(now - self._began, 1) / 2, _LONGEST_WAIT_SECONDS)
        self._next = now + max(wait, _WORK_PER_SAVE * (now - started))

    def _read(self, path: Any, like: Any, memory_limit: MemoryLimit) -> Any:
        tensors, contents = container.read(path, memory_limit)
        if "resume" not in (contents or {}):
            raise WorkbenchError(f"{path} is a saved file, but not a checkpoint. {_UNTOUCHED}")
        comparable = contents["jax"] == jax.__version__
        absent = set(self._either) - contents["identity"].keys()
        accepted = {phrase: [x] for phrase, x in self._identity.items()}
        for phrase, (expected, *others) in (accepted | (self._code if comparable else {})).items():
            if phrase in absent and absent != set(self._either):
                continue
            if (found := contents["identity"].get(phrase)) not in (expected, *others):
                values = f" ({found}, not {expected})" * (len(expected) < 64 and found is not None)
                raise WorkbenchError(f"{path} is a checkpoint for {phrase}{values}. {_UNTOUCHED}")
        if not comparable:
            warn(
                f"{path} was made with JAX {contents['jax']}, which traces functions differently. "
                "The job goes on, but a change to your functions would go unnoticed."
            )
        return Decoder(path, tensors, self._types, like).value(contents["resume"])


def digest_of(value: Any, types: Mapping[str, type]) -> str:
    encoder = Encoder(types)
    digest = hashlib.sha256(json.dumps(encoder.node(value)).encode())
    for tensor in encoder.tensors.values():
        digest.update(str((tensor.dtype, tensor.shape)).encode())
        for block in container.blocks(tensor):
            digest.update(block)
    return digest.hexdigest()


_UNTOUCHED = "It is untouched. To start afresh, name another checkpoint or delete that file."
