"""Tell a file's format by its content, and open it with the library made for that."""

import datetime
import gzip
import io
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.data.reading import delimited
from workbench.data.reading.columns import Arrays, Table, Wanted, from_arrays, from_rows, of_frame
from workbench.data.reading.rows import Row, Rows, folded
from workbench.runtime.errors import DataError, WorkbenchError, listing, suggest
from workbench.runtime.memory import Budget

# The memory that reading takes, for each byte of the file.
_EXPANSION = {"text": 6, "NumPy": 6, "MATLAB": 10, "Parquet": 10, "gzip": 30, "Excel": 60}
_SIGNATURES = {
    b"\x93NUMPY": "NumPy",
    b"MATLAB ": "MATLAB",
    b"PAR1": "Parquet",
    b"\x1f\x8b": "gzip",
    b"\xd0\xcf\x11\xe0": "Excel",
}
_UNCHECKED_BYTES = 2**20
_WIDEST_MATRIX = 4096


class Sheet(NamedTuple):
    rows: Rows
    source: str
    unit: str
    notes: list[str]


def table_in(path: Path, wanted: Wanted) -> Table:
    found = opened(path, wanted)
    if isinstance(found, Arrays):
        return from_arrays(found, wanted)
    table = from_rows(found.rows, found.source, found.unit, wanted)
    return table._replace(notes=found.notes + table.notes)


def opened(path: Path, wanted: Wanted) -> Sheet | Arrays:
    try:
        kind, size = _kind(path), path.stat().st_size
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    if wanted.sheet is not None and kind != "Excel":
        raise DataError(f"sheet is for Excel files, and {path} is not one.")
    if size > _UNCHECKED_BYTES:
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
    return "MATLAB" if path.suffix.lower() == ".mat" and b"\0" in head[:4] else kind


def _text(path: Path, wanted: Wanted, unpack: Callable[[bytes], bytes] = bytes) -> Sheet:
    splitters, encoding = delimited.splitters(path, unpack(path.read_bytes()))
    rows = Rows(f"{path}, line", splitters, wanted.names, wanted.positions)
    notes = [f"cells between {delimited.SEPARATORS[rows.separator]}"] * (rows.width > 1)
    return Sheet(rows, str(path), "line", notes + [encoding] * (encoding != "utf-8-sig"))


def _excel(path: Path, wanted: Wanted) -> Sheet:
    from python_calamine import CalamineWorkbook

    book = CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes()))
    names, chosen = book.sheet_names, wanted.sheet
    if isinstance(chosen, str):
        names = [x for x in names if x == chosen] or [
            x for x in names if folded(x) == folded(chosen)
        ]
    elif chosen is not None:
        names = [names[chosen]] if -len(names) <= chosen < len(names) else []
    if not names:
        raise DataError(f"{path} has no sheet {chosen!r}. {suggest(chosen, book.sheet_names)}")
    sheets = {}
    for name in names:
        grid, source = (
            book.get_sheet_by_name(name).to_python(skip_empty_area=False),
            f"{path}, sheet {name!r}",
        )
        splitter = partial(_as_text, grid, wanted.decimal or ".")
        rows = Rows(f"{source}, row", {"": splitter}, wanted.names, wanted.positions)
        sheets[name] = Sheet(rows, source, "row", [f"sheet {name!r}"])
    merit = {name: (x.rows.merit[0], bool(x.rows.sample)) for name, x in sheets.items()}
    best = [name for name in sheets if merit[name] == max(merit.values())]
    if len(best) > 1 and merit[best[0]] == (len(set(map(folded, wanted.names))), True):
        raise DataError(
            f"{path} has such a table in the sheets {listing(best)}. Choose one with sheet=."
        )
    return sheets[best[0]]


def _as_text(grid: list[list[Any]], decimal: str) -> Iterator[Row]:
    """So a sheet meets the same rules as a text file. No digit is lost."""

    def text(cell: Any) -> str:
        if isinstance(cell, datetime.timedelta):
            hours, seconds = divmod(cell.total_seconds(), 3600)
            return f"{hours:.0f}:{seconds // 60:02.0f}:{seconds % 60:09.6f}"
        if isinstance(cell, bool | int | float):
            return repr(float(cell)).removesuffix(".0").replace(".", decimal)
        return str(cell)

    return ((number, list(map(text, row))) for number, row in enumerate(grid, 1))


def _parquet(path: Path, wanted: Wanted) -> Arrays:
    return of_frame(pd.read_parquet(path), str(path))


def _matlab(path: Path, wanted: Wanted) -> Arrays:
    from pymatreader import read_mat

    return _of_variables(path, {k: x for k, x in read_mat(path).items() if not k.startswith("__")})


def _numpy(path: Path, wanted: Wanted) -> Arrays:
    loaded = np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
    return _of_variables(path, {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded))


def _of_variables(path: Path, variables: Mapping[str, Any]) -> Arrays:
    columns = dict(_flattened("", variables))
    leaves = [name.rpartition(".")[2] for name in columns]
    # A field of a struct also goes by its own name, unless another has that too.
    short = {
        leaf: values
        for leaf, values in zip(leaves, columns.values(), strict=True)
        if leaves.count(leaf) == 1 and leaf not in columns
    }
    arrays = [*columns.values(), *short.values()]
    return Arrays(str(path), [*columns, *short], arrays.__getitem__, len(columns))


def _flattened(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    fields: Any = (
        value if isinstance(value, Mapping) else getattr(getattr(value, "dtype", 0), "names", 0)
    )
    if fields:
        for field in fields:
            yield from _flattened(".".join(filter(None, [name, field])), value[field])
        return
    array = np.squeeze(value if isinstance(value, np.ndarray) else np.array(value, object))
    array = array.astype(
        str if array.dtype.kind == "S" else array.dtype.newbyteorder("="), copy=False
    )
    if array.ndim < 2:
        yield name or "[0]", np.atleast_1d(array)
    elif array.ndim == 2:
        yield from ((f"{name}[{i}]", x) for i, x in enumerate(array.T[:_WIDEST_MATRIX]))


_READERS: dict[str, Callable[[Path, Wanted], Sheet | Arrays]] = {
    "text": _text,
    "gzip": partial(_text, unpack=gzip.decompress),
    "Excel": _excel,
    "Parquet": _parquet,
    "MATLAB": _matlab,
    "NumPy": _numpy,
}
