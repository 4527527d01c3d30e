"""Split the bytes of a text file into cells."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from workbench.data.reading.rows import Row, Splitter, is_data
from workbench.runtime.errors import DataError

# A comma may also be a decimal mark, and a space part of a name, so they come last.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_BYTES_SNIFFED = 2**18
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def splitters(path: Path, content: bytes) -> tuple[dict[str, Splitter], str]:
    """A way to read the rows for each separator that may be the file's, and its encoding."""
    encoding, content = _encoding(path, content), content.removesuffix(b"\x1a")
    present = [x for x in SEPARATORS if x.encode() in content[:_BYTES_SNIFFED]]
    # In a file of one column, a comma is a decimal mark and a space is part of a date.
    candidates = dict.fromkeys(["\t", *present])
    return {x: partial(_records, path, content, encoding, x) for x in candidates}, encoding


def _records(path: Path, content: bytes, encoding: str, separator: str) -> Iterator[Row]:
    lines: Iterable[str] = io.TextIOWrapper(io.BytesIO(content), encoding, newline="")
    if separator == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            line = reader.line_num
            if line > start and any(map(_swallows_rows, cells)):
                raise csv.Error("a quoted cell runs on over rows of numbers")
            yield start, cells
            start = line + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {start}: {error}. Close its quote.") from None


def _encoding(path: Path, content: bytes) -> str:
    marked = [encoding for bom, encoding in _BOMS.items() if content.startswith(bom)]
    head = content[:400]
    if not marked and b"\0" in head:
        marked = [
            f"utf-16-{order}"
            for order, zeros in (("le", head[1::2]), ("be", head[::2]))
            if zeros.count(0) > 0.9 * len(zeros)
        ]
    for encoding in marked[:1] or (["utf-8-sig", "cp1252"] if b"\0" not in head else []):
        try:
            content.decode(encoding)
        except UnicodeDecodeError:
            continue
        return encoding
    raise DataError(
        f"{path} is not a text table, nor an Excel, Parquet, MATLAB or NumPy file. Load it with "
        "pandas, and pass the DataFrame."
    )


def _swallows_rows(cell: str) -> bool:
    return any(
        is_data(re.split(r"[,;|\s]+", line)) for line in cell.splitlines()[1:] if len(line) > 2
    )
