"""Split a delimited text file into columns, keeping each row's line number."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path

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


class DelimitedText:
    """A file's header and data rows. The header is the row with most of the `wanted` names."""

    def __init__(self, path: Path, wanted: Collection[str], positions: Collection[int]) -> None:
        self.path = path
        self._bytes, self._encoding = _read(path)
        self.empty_line: int | None = None
        """The first empty line between data rows, once `rows` has been read."""
        layouts = [self._layout(separator, wanted, positions) for separator in _SEPARATORS]
        _, self.separator, self.header, self._header_line, self.sample = max(
            layouts, key=lambda layout: layout[0]
        )
        if not self.sample and not self.header:
            raise DataError(f"{path} holds no table.")
        self.width = len(self.header) or _usual_width(self.sample)

    def rows(self) -> Iterator[Row]:
        """The data rows, each as wide as the header."""
        width, header, empty = self.width, self.header, None
        records = self._records(self.separator)
        first = self.sample[0][0] if self.sample else float("inf")
        usual = _usual_width(self.sample)
        for line, cells in records:
            if line < first:
                continue
            if len(cells) != width or not cells[0][:1].isdigit():  # Most rows skip these checks.
                if not any(cell.strip() for cell in cells):
                    empty = empty or line
                    continue
                if self._is_comment(cells) or _trimmed(cells) == header:
                    continue
                if len(_trimmed(cells)) > width or len(cells) < min(usual, width):
                    raise DataError(
                        f"{self.path}, line {line}: this row has {len(cells)} cells, and the table "
                        f"has {width} columns. Mend or remove it; quote any cell that holds a "
                        f"{self.separator!r}."
                    )
                cells = (cells + [""] * width)[:width]
            if empty:
                self.empty_line = self.empty_line or empty
            yield line, cells

    def _is_comment(self, cells: list[str]) -> bool:
        # "#N/A" and a series called "#3" begin real rows.
        is_row = len(cells) >= self.width > 1 and _is_data(cells[1:])
        return (
            cells[0].lstrip().startswith(_COMMENT_MARKS) and not is_row and not is_blank(cells[0])
        )

    def _records(self, separator: str) -> Iterator[Row]:
        lines: Iterable[str] = io.TextIOWrapper(io.BytesIO(self._bytes), self._encoding, newline="")
        if separator == " ":
            lines = (line.strip().replace("\t", " ") for line in lines)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        start = 1
        try:
            for cells in reader:
                yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{self.path}, line {start}: {error}. Look for an unclosed quote."
            ) from None

    def _layout(
        self, separator: str, wanted: Collection[str], positions: Collection[int]
    ) -> tuple[tuple[int, ...], str, list[str], int, list[Row]]:
        try:
            rows = [
                row for row in islice(self._records(separator), _LINES_SNIFFED) if _trimmed(row[1])
            ]
        except DataError:
            rows = []
        names = {folded(name) for name in wanted}
        headers = [_as_header(cells) for _, cells in rows]
        found = [len(names & set(map(folded, header))) for header in headers]
        if any(found):
            index = max(range(len(rows)), key=lambda i: (found[i], _leads_data(rows, i)))
            header, body = headers[index], rows[index + 1 :]
        else:
            index = next(
                (i for i, (_, cells) in enumerate(rows) if _is_data(cells, positions)), len(rows)
            )
            header, body = (headers[index - 1] if index else []), rows[index:]
            if not wanted and len(header) != _usual_width([(0, _trimmed(c)) for _, c in body]):
                header = []
        # What comes before the first number is a row of units, a ruler or a remark.
        start = next(
            (
                i
                for i, (_, cells) in enumerate(body)
                if any(map(looks_like_data, cells)) and not _is_remark(cells, len(header))
            ),
            len(body),
        )
        body = body[start:]
        merit = (
            max(found, default=0),
            sum(len(cells) > 1 and _is_data(cells, positions) for _, cells in body),
        )
        return merit, separator, header, index, body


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


def _as_header(cells: list[str]) -> list[str]:
    """NumPy writes its header as a comment."""
    first, *rest = _trimmed(cells)
    if first in _COMMENT_MARKS and rest and len(cells) > 1 and cells[0] == first:
        return [first, *rest]
    return [re.sub(r"^(#|%|//)\s*", "", first), *rest]


def _is_data(cells: list[str], positions: Collection[int] = ()) -> bool:
    if positions:
        cells = [cells[i] if -len(cells) <= i < len(cells) else "?" for i in positions]
    filled = [cell for cell in cells if not is_blank(cell)]
    return bool(filled) and 2 * sum(map(looks_like_data, filled)) > len(filled) - (not positions)


def _is_remark(cells: list[str], width: int) -> bool:
    return (
        cells[0].lstrip().startswith(_COMMENT_MARKS)
        and not is_blank(cells[0])
        and (len(cells) < width or not _is_data(cells[1:]))
    )


def _leads_data(rows: list[Row], index: int) -> bool:
    return index + 1 < len(rows) and _is_data(rows[index + 1][1])


def _usual_width(rows: list[Row]) -> int:
    return Counter(len(cells) for _, cells in rows).most_common(1)[0][0] if rows else 0
