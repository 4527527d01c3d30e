"""Read cells of text as numbers or times, and refuse those that could mean two things."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd

from workbench.data.arrays import as_float64
from workbench.runtime.errors import DataError

Locate = Callable[[int], str]

_BLANKS = {"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "--", "–", "—"}  # noqa: RUF001
_SPACES = re.compile(r"(?<=\d)[ \u00a0\u202f'\u2019](?=\d{3}(?!\d))")
_NUMBER = re.compile(r"[-+\u2212]?(\d[\d.,' \u00a0\u202f]*|[.,]\d+)([eE][-+\u2212]?\d+)?")
_CLOCK = re.compile(r"\d+:\d\d:\d\d([.,]\d+)?")
_DATE = re.compile(r"\d{1,4}[-/. ]\w{1,9}[-/. ]\d{1,4}\b.*")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{group}\d{{3}})+(\{mark}\d*)?")
    for mark, group in (".,", ",.")
}
_HALF_DAY = 43_200


def is_blank(cell: str) -> bool:
    return cell.strip().casefold() in _BLANKS


def is_number(cell: str) -> bool:
    cell = cell.strip()
    return bool(_NUMBER.fullmatch(cell)) and any(_parsed(cell, mark) is not None for mark in ".,")


def looks_like_data(cell: str) -> bool:
    return is_number(cell) or bool(_CLOCK.fullmatch(cell.strip()) or _DATE.fullmatch(cell.strip()))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first number that can be read only one way."""
    for cell in cells:
        if len(marks := [mark for mark in ".," if _parsed(cell, mark) is not None]) == 1:
            return marks[0]
    return None


def numbers(cells: Sequence[str], decimal: str | None, locate: Locate) -> np.ndarray:
    """Blanks become NaN. With no known `decimal` mark, a point is one and a comma is refused."""
    try:
        if decimal != ",":
            return np.fromiter(map(float, cells), np.float64, len(cells))
    except ValueError:
        pass
    values = np.full(len(cells), np.nan)
    for index, cell in enumerate(cells):
        if is_blank(cell):
            continue
        value = _parsed(cell, decimal or ".")
        if value is None or (decimal is None and "," in cell):
            if not is_number(cell):
                problem = "is not a number. Mend it, or leave the cell empty if it was not measured"
            elif decimal is None:
                problem = 'has a comma of unclear meaning. Pass decimal="," or decimal="."'
            else:
                problem = f"does not fit the table's decimal mark {decimal!r}. Use one throughout"
            raise DataError(f"{locate(index)}: {cell!r} {problem}.")
        values[index] = value
    return values


def times(cells: Sequence[str], series: np.ndarray, locate: Locate) -> tuple[np.ndarray, str]:
    """Seconds, and since when. Dates are taken as UTC unless they say otherwise."""
    text = pd.Series(cells, dtype=object).str.strip().str.replace(r"(?<=:\d\d),", ".", regex=True)
    if is_clock := _CLOCK.fullmatch(text[0]):
        text = text.where(text.str.fullmatch(_CLOCK), None)
        readings = [as_float64(pd.to_timedelta(text, errors="coerce"), "time")]
        order = np.argsort(series, kind="stable")
        wraps = (np.diff(readings[0][order]) < -_HALF_DAY) & (np.diff(series[order]) == 0)
        if wraps.any():
            raise DataError(
                f"{locate(order[wraps.argmax() + 1])}: the clock passes midnight. Add the date."
            )
    else:
        readings = [
            as_float64(pd.to_datetime(text, format=form, utc=True, errors="coerce"), "time")
            for form in _date_formats(text[0])
        ] or [np.full(len(text), np.nan)]
    whole = [reading for reading in readings if not np.isnan(reading).any()]
    if not whole:
        index = max(int(np.isnan(reading).argmax()) for reading in readings)
        raise DataError(
            f"{locate(index)}: {cells[index]!r} cannot be read as a time like the rest. Use "
            "numbers, clock times like 14:30:00, or dates like 2024-01-31 14:30:00."
        )
    if len(differ := np.flatnonzero(whole[0] != whole[-1])):
        raise DataError(
            f"{locate(differ[0])}: {cells[differ[0]]!r} may have the day or the month first. Write "
            "dates as 2024-01-31, or convert them with pandas and pass the DataFrame."
        )
    return whole[0], "midnight" if is_clock else "1970"


def _date_formats(example: str) -> list[str]:
    if re.match(r"\d{4}-\d\d", example):
        return ["ISO8601"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns when the order is not the one it was told.
        orders = [False] if re.match(r"\d{4}", example) else [False, True]
        forms = [pd.tseries.api.guess_datetime_format(example, dayfirst=first) for first in orders]
    return [form for form in forms if form]


def _parsed(cell: str, mark: str) -> float | None:
    cell = _SPACES.sub("", cell.strip().replace("\u2212", "-"))
    group = "," if mark == "." else "."
    if group in cell:
        if not _GROUPED[mark].fullmatch(cell):
            return None
        cell = cell.replace(group, "")
    try:
        return float(cell.replace(mark, "."))
    except ValueError:
        return None
