"""The sheets of an Excel or OpenDocument file, as rows of text."""

import datetime
import io
import math
import re
import zipfile
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import pandas as pd
from python_calamine import CalamineWorkbook

from workbench.data.reading.rows import Row

_Time = datetime.date | datetime.time | datetime.timedelta

# Calamine gives an error such as #DIV/0! as an empty cell, so such cells are first marked as text.
_ERROR_AS_TEXT = {
    re.compile(rb"""(<(?:\w+:)?c\s[^<>]*?\bt=["'])e(?=["'])"""): rb"\1str",
    re.compile(rb'(?: office:string-value="")? calcext:value-type="error"'): b"",
}
_DAY = 86_400
_DIGITS_KEPT = 15


class Workbook:
    def __init__(self, content: bytes) -> None:
        self._content, self.shows_errors = content, False
        if zipfile.is_zipfile(io.BytesIO(content)):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                self.shows_errors = "xl/workbook.bin" not in archive.namelist()
            content = _edited(content, _with_errors_as_text)
        self._book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        self.names = self._book.sheet_names

    def splitter(self, name: str, decimal: str) -> Callable[[], Iterator[Row]]:
        """Give the sheet as rows of text at full precision, for the text parser to read."""
        grid = self._book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        stored = grid
        if any(isinstance(cell, _Time) for row in grid for cell in row):
            stored = self._unformatted.get_sheet_by_name(name).to_python(skip_empty_area=False)

        def rows() -> Iterator[Row]:
            for number, pair in enumerate(zip(grid, stored, strict=True), 1):
                yield number, [_text(*cell, decimal) for cell in zip(*pair, strict=False)]

        return rows

    @cached_property
    def _unformatted(self) -> CalamineWorkbook:
        """The workbook without styles, whose times Calamine does not round to a millisecond."""
        if not zipfile.is_zipfile(io.BytesIO(self._content)):
            return self._book

        def edit(name: str, part: bytes) -> bytes | None:
            return None if name.startswith("xl/styles.") else _with_errors_as_text(name, part)

        return CalamineWorkbook.from_filelike(io.BytesIO(_edited(self._content, edit)))


def _with_errors_as_text(name: str, part: bytes) -> bytes:
    if name.endswith(".xml") and re.search(rb"""["']e(rror)?["']""", part):
        for pattern, replacement in _ERROR_AS_TEXT.items():
            part = pattern.sub(replacement, part)
    return part


def _edited(content: bytes, edit: Callable[[str, bytes], bytes | None]) -> bytes:
    """A zip archive with each part replaced by `edit(name, part)`, or left out for None."""
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(out := io.BytesIO(), "w") as new,
    ):
        for name in old.namelist():
            if (part := edit(name, old.read(name))) is not None:
                new.writestr(name, part, zipfile.ZIP_DEFLATED, compresslevel=1)
    return out.getvalue()


def _text(cell: Any, stored: Any, decimal: str) -> str:
    if isinstance(cell, bool | int | float):
        return repr(float(cell)).removesuffix(".0").replace(".", decimal)
    if isinstance(cell, _Time) and isinstance(stored, int | float) and stored > 0:
        # Digits beyond Excel's precision are floating-point rounding, and not part of the time.
        digits = min(_DIGITS_KEPT - 6 - math.floor(math.log10(stored)), 9)
        seconds = round((stored % 1 if isinstance(cell, datetime.date) else stored) * _DAY, digits)
        if seconds != round(seconds, 3):
            if not isinstance(cell, datetime.date):
                return _clock(seconds, 9)
            time = pd.Timedelta(round(seconds * 1e9))
            return str((pd.Timestamp(cell) - time).round("D") + time)
    return _clock(cell.total_seconds(), 6) if isinstance(cell, datetime.timedelta) else str(cell)


def _clock(seconds: float, digits: int) -> str:
    hours, seconds = divmod(seconds, 3600)
    return f"{hours:.0f}:{seconds // 60:02.0f}:{seconds % 60:0{digits + 3}.{digits}f}"
