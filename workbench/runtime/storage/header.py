"""Parse a safetensors header, trusting none of its sizes, and say what is wrong with it."""

import json
import math
import pickletools
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

from workbench.runtime.display import counted

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"{kind}{8 * n}": np.dtype(f"<{kind.lower()}{n}") for kind in "IU" for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": np.dtype(f"<f{n}") for n in (2, 4, 8)},
    "C64": np.dtype("<c8"),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
}
# Valid safetensors dtypes that cannot be loaded, with their bits per value.
_UNSUPPORTED = {"F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8, "F6_E2M3": 6, "F6_E3M2": 6, "F4": 4}
METADATA = "__metadata__"
LONGEST_HEADER = 100_000_000
"""The safetensors library's own limit, in bytes."""

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write. It may hold pickles",
    b"\x93NUMPY": "a NumPy file, as numpy.save and Equinox's own serialiser write",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"version https": "a Git LFS pointer, in place of the real file",
}


class FaultError(Exception):
    """What is wrong with a file, as a clause to follow its name."""


class Entry(NamedTuple):
    code: str
    """The dtype, as the file names it. It may be valid and still not be in `DTYPES`."""
    shape: tuple[int, ...]
    start: int
    """In bytes from the start of the file."""

    @property
    def bits(self) -> int:
        return math.prod(self.shape) * (
            _UNSUPPORTED.get(self.code) or 8 * DTYPES[self.code].itemsize
        )


class Header(NamedTuple):
    metadata: dict[str, str]
    entries: dict[str, Entry]


def parse(file: BinaryIO, size: int) -> Header:
    file.seek(0)
    head = file.read(4096)
    length = int.from_bytes(head[:8], "little")
    if length > size - 8 or not head[8:].lstrip().startswith(b"{"):
        raise FaultError(_what_it_is(head, length, size))
    if length > LONGEST_HEADER:
        raise FaultError(f"claims a header of {length:,} bytes, which no safetensors file has")
    file.seek(8)
    try:
        table = json.loads(file.read(length).decode(), object_pairs_hook=_distinct)
    except (ValueError, RecursionError) as error:
        raise FaultError(f"has a damaged header ({error})") from None
    metadata = table.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(x, str) for x in metadata.values()):
        raise FaultError("has a damaged header (its metadata are not text)")
    entries = {name: _entry(name, item, 8 + length, size) for name, item in table.items()}
    end = 8 + length
    for start, stop in sorted((x.start, x.start + x.bits // 8) for x in entries.values()):
        if start != end:
            raise FaultError("has a damaged header (its tensors overlap or leave a gap)")
        end = stop
    if end != size:
        raise FaultError(f"has {counted(size - end, 'stray byte')} after its last tensor")
    return Header(metadata, entries)


def _entry(name: str, item: Any, base: int, size: int) -> Entry:
    try:
        code, shape, (start, stop) = item["dtype"], tuple(item["shape"]), item["data_offsets"]
        if not all(type(number) is int and number >= 0 for number in (*shape, start, stop)):
            raise ValueError
        if code not in DTYPES and code not in _UNSUPPORTED:
            raise FaultError(f"gives {name!r} the unknown dtype {code!r}")
    except (KeyError, TypeError, ValueError):
        raise FaultError(f"has a damaged header (at {name[:60]!r})") from None
    entry = Entry(code, shape, base + start)
    if entry.bits != 8 * (stop - start) or base + stop > size:
        claimed = entry.bits // 8
        raise FaultError(
            f"is cut short or has a damaged header: {name!r} claims {min(claimed, 10**40):,} "
            f"bytes, and the file has {max(min(size - base, stop) - start, 0):,} for it"
        )
    if len(shape) > 64 or math.prod(filter(None, shape)) >= 2**59:
        raise FaultError(f"gives {name!r} a shape that no array can have")
    return entry


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        raise ValueError("a name appears twice")
    return table


def _what_it_is(head: bytes, length: int, size: int) -> str:
    if head[8:10] == b'{"':
        return (
            f"is cut short or has a damaged header: the header claims {length:,} bytes, and the "
            f"file has {size:,}"
        )
    for magic, kind in _OTHER_FORMATS.items():
        if head.startswith(magic):
            return f"is not a safetensors file. It is {kind}"
    if _is_pickle(head):
        return "is a pickle, which is never loaded here, since loading one can run any code"
    if size < 10:
        return f"is cut short: it has {counted(size, 'byte')}" if size else "is empty"
    return (
        "is not a safetensors file, or its start is damaged: it claims a header of "
        f"{length:,} bytes, and has {size:,} in all"
    )


def _is_pickle(head: bytes) -> bool:
    if head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05" and head[2:3].strip(b"\0"):
        return True
    try:  # The oldest protocols have no signature. This lists their opcodes, and runs none.
        return len(list(islice(pickletools.genops(head), 6))) > 2
    except (ValueError, DeprecationWarning):
        return False
