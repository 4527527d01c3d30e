"""Tell a file's format by its content, and open it with the library made for that."""

import gzip
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench.data.reading import delimited, excel, labview, variables
from workbench.data.reading.cells import folded
from workbench.data.reading.columns import Arrays, Table, Wanted, from_arrays, from_rows, of_frame
from workbench.data.reading.rows import Rows
from workbench.runtime.errors import DataError, WorkbenchError, listing, suggest
from workbench.runtime.events import warn
from workbench.runtime.memory import Budget

# The memory that reading takes, for each byte of the file. HDF5 is read a dataset at a time.
_EXPANSION = {"text": 6, "NumPy": 6, "MATLAB": 10, "Parquet": 10, "gzip": 30, "Excel": 60}
_SIGNATURES = {
    b"\x93NUMPY": "NumPy",
    b"MATLAB ": "MATLAB",
    b"PAR1": "Parquet",
    b"\x1f\x8b": "gzip",
    b"\xd0\xcf\x11\xe0": "Excel",
}
_UNCHECKED_BYTES = 2**20


class Sheet(NamedTuple):
    rows: Rows
    source: str
    unit: str
    notes: list[str]
    segments: int = 0
    """The number of segments, in a LabVIEW file."""
    shows_errors: bool = True
    """Whether a failed formula can be told from an empty cell."""


def table_in(path: Path, wanted: Wanted) -> Table:
    found = opened(path, wanted)
    if isinstance(found, Arrays):
        return from_arrays(found, wanted)
    table = from_rows(found.rows, found.source, found.unit, wanted)
    if found.segments > 1 and wanted.time is None and not wanted.series:
        warn(
            f"{path} has {found.segments:,} segments, which are read as if no time had passed "
            f"between them. To keep them apart, pass series={labview.SEGMENT!r}."
        )
    for column, (values, _) in () if found.shows_errors else table.numbers.items():
        if len(gaps := np.flatnonzero(np.isnan(values))):
            warn(
                f"{table.locate(gaps[0], column)} is read as not measured, but in this format an "
                "error such as #DIV/0! looks like an empty cell. Save it as .xlsx to be sure."
            )
    return table._replace(notes=found.notes + table.notes)


def opened(path: Path, wanted: Wanted) -> Sheet | Arrays:
    try:
        kind, size = _kind(path), path.stat().st_size
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    if wanted.sheet is not None and kind != "Excel":
        raise DataError(f"sheet is for Excel files, and {path} is not one.")
    if wanted.separator is not None and kind not in {"text", "gzip"}:
        raise DataError(f"separator is for text files, and {path} is not one.")
    if size > _UNCHECKED_BYTES and kind in _EXPANSION:
        Budget.of_host().require(
            _EXPANSION[kind] * size,
            f"Reading {path}",
            "Split it, or save only the columns you need.",
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They concern parts of the file that are not wanted.
            return _READERS[kind](path, wanted)
    except (WorkbenchError, MemoryError):
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise DataError(f"{path} cannot be read as {kind}: {error}") from error


def _kind(path: Path) -> str:
    import h5py

    with path.open("rb") as file:
        head = file.read(128)
    if head.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return "NumPy" if all(x.endswith(".npy") for x in archive.namelist()) else "Excel"
    kind = next((kind for mark, kind in _SIGNATURES.items() if head.startswith(mark)), "text")
    if (
        kind in {"MATLAB", "Parquet"}
        and b"MAT-file" not in head
        and head.isascii()
        and b"\0" not in head
    ):
        return "text"  # A title or a column may begin with those words.
    if kind == "text" and h5py.is_hdf5(path):  # The HDF5 signature may follow a user block.
        return "HDF5"
    return "MATLAB" if path.suffix.lower() == ".mat" and b"\0" in head[:4] else kind


def _text(path: Path, wanted: Wanted, unpack: Callable[[bytes], bytes] = bytes) -> Sheet:
    text, encoding = delimited.decoded(path, unpack(path.read_bytes()))
    splitters = delimited.splitters(path, text, wanted.separator or labview.separator_of(text))
    notes = [encoding] * (encoding != "utf-8")
    if (segments := labview.segments_in(text)) > 1:
        splitters = {x: partial(labview.joined, split) for x, split in splitters.items()}
        notes.append(f"{segments:,} segments")
    rows = Rows(f"{path}, line", splitters, wanted.names, wanted.positions, wanted.words)
    notes = [f"cells between {delimited.SEPARATORS[rows.separator]}"] * (rows.width > 1) + notes
    return Sheet(rows, str(path), "line", notes, segments)


def _excel(path: Path, wanted: Wanted) -> Sheet:
    book = excel.Workbook(path.read_bytes())
    names, chosen = book.names, wanted.sheet
    if isinstance(chosen, str):
        names = [x for x in names if x == chosen] or [
            x for x in names if folded(x) == folded(chosen)
        ]
    elif chosen is not None:
        names = [names[chosen]] if -len(names) <= chosen < len(names) else []
    if not names:
        raise DataError(f"{path} has no sheet {chosen!r}. {suggest(chosen, book.names)}")
    sheets = {}
    for name in names:
        source, splitter = f"{path}, sheet {name!r}", book.splitter(name, wanted.decimal or ".")
        rows = Rows(f"{source}, row", {"": splitter}, wanted.names, wanted.positions, wanted.words)
        sheets[name] = Sheet(rows, source, "row", [f"sheet {name!r}"], 0, book.shows_errors)
    merit = {name: (x.rows.merit[0], bool(x.rows.sample)) for name, x in sheets.items()}
    best = [name for name in sheets if merit[name] == max(merit.values())]
    if len(best) > 1 and merit[best[0]] == (len(set(map(folded, wanted.names))), True):
        raise DataError(
            f"{path} has such a table in the sheets {listing(best)}. Choose one with sheet=."
        )
    return sheets[best[0]]


def _parquet(path: Path, wanted: Wanted) -> Arrays:
    return of_frame(pd.read_parquet(path), str(path))


_READERS: dict[str, Callable[[Path, Wanted], Sheet | Arrays]] = {
    "text": _text,
    "gzip": partial(_text, unpack=gzip.decompress),
    "Excel": _excel,
    "Parquet": _parquet,
    "MATLAB": lambda path, _: variables.of_matlab(path),
    "NumPy": lambda path, _: variables.of_numpy(path),
    "HDF5": lambda path, _: variables.of_hdf5(path),
}
