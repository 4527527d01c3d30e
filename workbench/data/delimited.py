"""Split a delimited text file into columns, keeping each row's line number."""

import codecs
import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import dropwhile, islice
from pathlib import Path
from typing import NamedTuple

from workbench.data.cells import is_blank, looks_like_data
from workbench.runtime.errors import DataError

Row = tuple[int, list[str]]

# A comma may also be a decimal mark, and a space part of a name, so they come last.
_SEPARATORS = ("\t", ";", "|", ",", " ")
_LINES_SNIFFED = 2000
_COMMENT_MARKS = ("#", "%", "//")
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def folded(name: object) -> str:
    """Names match whatever their letter case and stray spaces."""
    return " ".join(str(name).split()).casefold()


class _Layout(NamedTuple):
    """What the start of the file looks like when it is split at `separator`."""

    merit: tuple[int, int]
    separator: str
    header: list[str]
    rows: list[Row]


class DelimitedText:
    """A file's header and data rows.

    The header is the row with most of the wanted `names`. If there are none, the data begin where
    the wanted `positions` hold numbers.
    """

    def __init__(self, path: Path, names: Collection[str], positions: Collection[int]) -> None:
        self._path, self._names, self._positions = path, set(map(folded, names)), positions
        self._bytes, self._encoding = _read(path)
        layout = max(map(self._layout, _SEPARATORS), key=lambda layout: layout.merit)
        self._separator, self.header, self.sample = layout.separator, layout.header, layout.rows
        if not self.sample and not self.header:
            raise DataError(f"{path} holds no table.")
        self.width = len(self.header) or _usual_width(cells for _, cells in self.sample)
        self.empty_line: int | None = None
        """The first empty line between data rows, once `rows` has been read."""

    def rows(self) -> Iterator[Row]:
        """The data rows, each as wide as the header."""
        width, first, empty = self.width, self.sample[0][0], None
        # Some programs leave out the empty cells at the end of every row.
        fewest = min(_usual_width(cells for _, cells in self.sample), width)
        for line, cells in dropwhile(lambda row: row[0] < first, self._records(self._separator)):
            if len(cells) != width or not cells[0][:1].isdigit():  # Most rows skip these checks.
                filled = _trimmed(cells)
                if not filled:
                    empty = empty or line
                if not filled or filled == self.header or _is_comment(cells, width):
                    continue
                if len(filled) > width or len(cells) < fewest:
                    raise DataError(
                        f"{self._path}, line {line}: this row has {len(cells)} cells, and the "
                        f"table has {width} columns. Mend or remove it; quote any cell that holds "
                        f"a {self._separator!r}."
                    )
                cells = (cells + [""] * width)[:width]
            self.empty_line = empty
            yield line, cells

    def _records(self, separator: str) -> Iterator[Row]:
        lines: Iterable[str] = io.TextIOWrapper(io.BytesIO(self._bytes), self._encoding, newline="")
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
            raise DataError(f"{self._path}, line {start}: {error}. Close its quote.") from None

    def _layout(self, separator: str) -> _Layout:
        rows = []
        with contextlib.suppress(DataError):  # With the right separator, `rows` raises it again.
            for row in islice(self._records(separator), _LINES_SNIFFED):
                rows += [row] if _trimmed(row[1]) else []
        headers = [_as_header(cells, separator) for _, cells in rows]
        is_data = [_is_data(cells, self._positions) for _, cells in rows] + [True]
        found = [len(self._names & set(map(folded, header))) for header in headers]
        if any(found):
            above = max(range(len(rows)), key=lambda i: (found[i], is_data[i + 1]))
        else:
            above = is_data.index(True) - 1
        header, body = headers[above] if above >= 0 else [], rows[above + 1 :]
        if not self._names and len(header) != _usual_width(_trimmed(cells) for _, cells in body):
            header = []
        # What comes before the first number is a row of units, a ruler or a remark.
        body = list(dropwhile(lambda row: _is_preamble(row[1], len(header)), body))
        splits = sum(
            len(cells) > 1 and data for (_, cells), data in zip(rows, is_data, strict=False)
        )
        return _Layout((max(found, default=0), splits), separator, header, body)


def _read(path: Path) -> tuple[bytes, str]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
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
        return content.removesuffix(b"\x1a"), encoding
    raise DataError(f"{path} is not a text table. Load it with pandas, and pass the DataFrame.")


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _as_header(cells: list[str], separator: str) -> list[str]:
    """NumPy writes its header as a comment."""
    first, *rest = _trimmed(cells)
    if first in _COMMENT_MARKS:
        return rest if separator == " " else [first, *rest]
    return [re.sub(r"^(#|%|//)\s*", "", first), *rest]


def _is_data(cells: list[str], positions: Collection[int] = ()) -> bool:
    """Whether all of `positions`, or else half of the filled cells, hold numbers or times."""
    if positions:
        cells = [cells[i] if -len(cells) <= i < len(cells) else "?" for i in positions]
    data = [looks_like_data(cell) for cell in cells if not is_blank(cell)]
    return bool(data) and (all(data) if positions else 2 * sum(data) >= len(data))


def _is_comment(cells: list[str], width: int) -> bool:
    # "#N/A" and a series called "#3" begin real rows.
    is_row = is_blank(cells[0]) or (
        len(cells) == width and _is_data(cells[1:]) and cells[0][1:2].isalnum()
    )
    return cells[0].lstrip().startswith(_COMMENT_MARKS) and not is_row


def _is_preamble(cells: list[str], width: int) -> bool:
    says_missing = all(map(is_blank, cells)) and any(cell.strip().isalpha() for cell in cells)
    return _is_comment(cells, width) or not (any(map(looks_like_data, cells)) or says_missing)


def _swallows_rows(cell: str) -> bool:
    return any(
        _is_data(re.split(r"[,;|\s]+", line)) for line in cell.splitlines()[1:] if len(line) > 2
    )


def _usual_width(rows: Iterable[list[str]]) -> int:
    return next((width for width, _ in Counter(map(len, rows)).most_common(1)), 0)
