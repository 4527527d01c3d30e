"""Parse dates and clock times as seconds, and refuse ambiguous ones."""

import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from workbench.data.arrays import as_float64
from workbench.data.reading.cells import CLOCK, TWELVE_HOUR, Locate
from workbench.runtime.errors import DataError

_SHORT_YEAR = re.compile(r"^(\d\d?([-/. ])\w{1,9}\2)(\d\d)(?![\d:])")
_HALF_DAY, _HALF_CENTURY = 43_200, 50 * 365.25 * 86_400
_UNAMBIGUOUS = "Write dates as 2024-01-31, or convert them with pandas and pass the DataFrame."


def seconds(cells: Sequence[str], series: np.ndarray, locate: Locate) -> tuple[np.ndarray, str]:
    """Return the seconds and their origin. Dates are in UTC unless they give a zone."""
    text = pd.Series(cells, dtype=object).str.strip().str.replace(r"(?<=:\d\d),", ".", regex=True)
    if TWELVE_HOUR.search(text[0]):  # pandas cannot infer the format of most such times.
        text = text.str.replace(TWELVE_HOUR, _on_24_hours, regex=True)
    if is_clock := CLOCK.fullmatch(text[0]):
        clocks = text.where(text.str.fullmatch(CLOCK), None)
        readings = [as_float64(pd.to_timedelta(clocks, errors="coerce"), "time")]
    else:
        readings = _dates(text)
    whole = [reading for reading in readings if not np.isnan(reading).any()]
    if not whole:
        index = max((int(np.isnan(reading).argmax()) for reading in readings), default=0)
        raise DataError(
            f"{locate(index)}: {cells[index]!r} cannot be read as a time like the rest. Use "
            "numbers, clock times like 14:30:00, or dates like 2024-01-31 14:30:00."
        )
    t = whole[0]
    if len(differ := np.flatnonzero(t != whole[-1])):
        raise DataError(
            f"{locate(differ[0])}: {cells[differ[0]]!r} may have the day or the month first. "
            f"{_UNAMBIGUOUS}"
        )
    if is_clock:
        _check_midnight(t, series, locate)
    elif _SHORT_YEAR.match(text[0]):
        _check_short_years(t, text, locate)
    return t, "midnight" if is_clock else "1970"


def _on_24_hours(time: re.Match[str]) -> str:
    hour = int(time["hour"]) % 12 + 12 * (time["half"].lower() == "p")
    return f"{hour:02}{time['minutes'] or ':00'}{time['seconds'] or ':00'}"


def _dates(text: pd.Series) -> list[np.ndarray]:
    """One reading for each format that the first date may have."""
    if re.match(r"\d{4}-\d\d", text[0]):
        forms = ["ISO8601"]
    else:
        example, is_short = _SHORT_YEAR.subn(r"\g<1>20\3", text[0])  # pandas infers no %y.
        orders = [False] if re.match(r"\d{4}", example) else [False, True]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # pandas warns when it finds the other order.
            forms = [pd.tseries.api.guess_datetime_format(example, dayfirst=x) for x in orders]
        forms = [form.replace("%Y", "%y") if is_short else form for form in forms if form]
    return [
        as_float64(pd.to_datetime(text, format=form, utc=True, errors="coerce"), "time")
        for form in forms
    ]


def _check_midnight(t: np.ndarray, series: np.ndarray, locate: Locate) -> None:
    order = np.argsort(series, kind="stable")
    wraps = (np.diff(t[order]) < -_HALF_DAY) & (np.diff(series[order]) == 0)
    if wraps.any():
        raise DataError(
            f"{locate(order[wraps.argmax() + 1])}: the clock passes midnight. Add the date."
        )


def _check_short_years(t: np.ndarray, text: pd.Series, locate: Locate) -> None:
    """Check that a two-digit year comes last. If it came first, days would be read as years."""
    if np.ptp(t) > _HALF_CENTURY:
        last = int(t.argmax())
        raise DataError(f"{locate(last)}: the century of {text[last]!r} is unclear. {_UNAMBIGUOUS}")
    for year_first in _dates("20" + text):
        if np.ptp(year_first) < np.ptp(t):
            raise DataError(
                f"{locate(0)}: {text[0]!r} may have the year first or last. {_UNAMBIGUOUS}"
            )
