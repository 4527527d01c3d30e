"""Read a long table, one row per sample, as a dataset."""

import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from workbench.data import cells
from workbench.data.arrays import as_float64
from workbench.data.dataset import Dataset, checked_dataset, offsets_of
from workbench.data.delimited import DelimitedText, folded
from workbench.runtime.errors import DataError, listing, positive_number, suggest
from workbench.runtime.events import warn

Column: TypeAlias = str | int
Role: TypeAlias = Sequence[str] | Mapping[str, Column]

_ROWS_AT_ONCE = 512


class _Table(NamedTuple):
    """The wanted columns. The series column, and a time that is no number, stay as they came."""

    columns: dict[Column, Any]
    locate: Callable[[int, Column | None], str]


def read_table(
    source: str | os.PathLike[str] | pd.DataFrame,
    *,
    observed: Role,
    time: Column | None = None,
    dt: float | None = None,
    series: Column | None = None,
    inputs: Role = (),
    constants: Role = (),
    interpolation: Mapping[str, str] | str | None = None,
    decimal: str | None = None,
) -> Dataset:
    """Read a CSV or similar text file, or a DataFrame, with one row per sample.

    `observed`, `inputs` and `constants` each list column names, or map names in the model to column
    names or positions. Give a `time` column, or the interval `dt` between rows. Rows with the same
    value in the `series` column form a series. `decimal` settles numbers such as 1,234.

    >>> frame = pd.DataFrame({"run": [1, 1, 2, 2], "Level": [4.0, 2.0, 6.0, 3.0]})
    >>> len(read_table(frame, observed={"x": "Level"}, dt=0.5, series="run"))
    2
    """
    roles = [
        _role(*role)
        for role in (("observed", observed), ("inputs", inputs), ("constants", constants))
    ]
    if not roles[0]:
        raise DataError('observed is empty. Name the measured columns, as in observed=["x"].')
    if (time is None) == (dt is None):
        raise DataError("Give either time, a column, or dt, the interval between rows.")
    if decimal not in {None, ".", ","}:
        raise DataError(f'decimal must be "." or ",", got {decimal!r}.')
    by_name = roles[0] | roles[1] | roles[2]
    numeric = [column for role in roles for column in role.values()]
    for column in [*numeric, time, series]:
        if not isinstance(column, str | numbers.Integral | None):
            raise DataError(f"A column is given by its name or position, got {column!r}.")
    if isinstance(source, pd.DataFrame):
        table = _from_frame(source, numeric, time, series, decimal)
    elif isinstance(source, str | os.PathLike):
        table = _from_text(Path(source).expanduser(), numeric, time, series, decimal)
    else:
        raise DataError(f"source must be a path or a DataFrame, got {type(source).__name__}.")

    count = len(table.columns[numeric[0]])
    codes, ids = (np.zeros(count, int), np.arange(1)) if series is None else _series(table, series)
    offsets = offsets_of(np.bincount(codes))
    if time is None:
        order = np.argsort(codes, kind="stable")
        t = (np.arange(count) - offsets[codes[order]]) * positive_number("dt", dt)
    else:
        t = table.columns[time]
        if not isinstance(t, np.ndarray):
            t = cells.times(t, codes, lambda row: table.locate(row, time))
        order = np.lexsort((t, codes))
        t = t[order]

    def locate(row: int, name: str | None) -> str:
        return table.locate(order[row], by_name[name] if name else time)

    measured, driving, fixed = (
        {name: table.columns[c][order] for name, c in role.items()} for role in roles
    )
    fixed = {name: _constant(name, values, offsets, locate) for name, values in fixed.items()}
    return checked_dataset(ids, offsets, t, measured, driving, fixed, interpolation, locate)


def _role(role: str, columns: Any) -> dict[str, Column]:
    columns = [columns] if isinstance(columns, str) else () if columns is None else columns
    if not isinstance(columns, Iterable) or not all(isinstance(name, str) for name in columns):
        raise DataError(
            f'{role} must list column names, or be a dict such as {{"x": 2}}; got {columns!r}.'
        )
    return dict(columns) if isinstance(columns, Mapping) else {name: name for name in columns}


def _position(column: Column, header: Sequence[Any], width: int, source: object) -> int:
    if not isinstance(column, str):
        if not -width <= column < width:
            raise DataError(f"{source} has {width} columns, counted from 0, so no column {column}.")
        return column
    for same in (lambda name: str(name).strip(), folded):
        matches = [index for index, name in enumerate(header) if same(name) == same(column)]
        if len(matches) > 1:
            raise DataError(f"{source} has {column!r} at positions {matches}. Give the position.")
        if matches:
            return matches[0]
    hint = (
        suggest(column, header)
        if len(header)
        else 'It has no header: give positions, as in {"x": 1}.'
    )
    raise DataError(f"{source} has no column {column!r}. {hint}")


def _positions(
    columns: list[Any], header: Sequence[Any], width: int, source: object
) -> dict[Column, int]:
    places = {c: _position(c, header, width, source) for c in columns if c is not None}
    names = [column for column in places if isinstance(column, str)]
    for name in names:  # "V" must not stand in for a missing "v" when both are asked for.
        if len(twins := [other for other in names if places[other] == places[name]]) > 1:
            raise DataError(
                f"{source} has one column for {listing(twins)}. Available: {listing(header)}."
            )
    return places


def _from_text(
    path: Path,
    numeric: list[Column],
    time: Column | None,
    series: Column | None,
    decimal: str | None,
) -> _Table:
    wanted = [*numeric, time, series]
    names = [column for column in wanted if isinstance(column, str)]
    text = DelimitedText(
        path, names, [c for c in [*numeric, time] if not isinstance(c, str | None)]
    )
    places = _positions(wanted, text.header, text.width, path)
    if not text.sample:
        raise DataError(f"{path} has a header but no rows of numbers.")

    def sampled(column: Column) -> list[str]:
        return [row[places[column]] for _, row in text.sample if len(row) >= text.width]

    if time is not None and cells.is_number(
        next((c for c in sampled(time) if not cells.is_blank(c)), "0")
    ):
        numeric = [*numeric, time]
    decimal = decimal or cells.decimal_mark(cell for column in numeric for cell in sampled(column))
    lines: list[int] = []

    def locate(row: int, column: Column | None, start: int = 0) -> str:
        return f"{path}, line {lines[start + row]}, column {column!r}"

    # In small parts, so that a large file is never held as one string per cell.
    parts: dict[Column, list[Any]] = {column: [] for column in places}
    labels: dict[str, str] = {}
    rows = text.rows()
    while chunk := list(islice(rows, _ROWS_AT_ONCE)):
        done = len(lines)
        numbers_in_file, records = zip(*chunk, strict=True)
        lines += numbers_in_file
        by_column = list(zip(*records, strict=True))
        for column, place in places.items():
            if column in numeric:
                where = partial(locate, column=column, start=done)
                parts[column].append(cells.numbers(by_column[place], decimal, where))
            else:
                parts[column] += map(labels.setdefault, by_column[place], by_column[place])
    if time is None and text.empty_line and series is None:
        warn(f"{path}, line {text.empty_line} is empty, so it is no sample. Write NaN for a gap.")
    columns = {c: np.concatenate(part) if c in numeric else part for c, part in parts.items()}
    return _Table(columns, locate)


def _from_frame(
    frame: pd.DataFrame,
    numeric: list[Column],
    time: Column | None,
    series: Column | None,
    decimal: str | None,
) -> _Table:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    header = [*frame.columns, *levels]
    places = _positions([*numeric, time, series], header, frame.shape[1], "The DataFrame")
    if frame.empty:
        raise DataError("The DataFrame has no rows.")

    def locate(row: int, column: Column | None) -> str:
        return f"The DataFrame, row {frame.index[row]}, column {column!r}"

    columns: dict[Column, Any] = {}
    for column, place in places.items():
        is_level = place >= frame.shape[1]
        values = (
            pd.Series(frame.index.get_level_values(header[place]))
            if is_level
            else frame.iloc[:, place]
        )
        if column == series and column not in numeric:
            columns[column] = values
        elif values.dtype.kind in "biuf":
            columns[column] = values.to_numpy(np.float64, na_value=np.nan)
        elif values.dtype.kind in "mMc":
            columns[column] = as_float64(values, f"Column {column!r}")
        else:
            text = ["" if pd.isna(value) else str(value) for value in values]
            if column != time or cells.is_number(text[0]):
                mark = decimal or cells.decimal_mark(text[:2000])
                columns[column] = cells.numbers(text, mark, partial(locate, column=column))
            else:
                columns[column] = text
    return _Table(columns, locate)


def _series(table: _Table, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """Each row's series, and the series' labels in sorted order."""
    codes, found = pd.factorize(pd.Series(table.columns[column]), use_na_sentinel=False)
    labels = pd.Series(["" if pd.isna(label) else str(label).strip() for label in found])
    if (labels == "").any():
        row = int(np.isin(codes, np.flatnonzero(labels == "")).argmax())
        raise DataError(f"{table.locate(row, column)}: the series is blank. Name it in every row.")
    as_numbers = pd.to_numeric(labels, errors="coerce")
    # "7" and "7.0" are one series, but "1.1" and "1.10" or "7" and "07" are two.
    plain = labels.str.replace(r"\.0+$", "", regex=True)
    if as_numbers.notna().all() and as_numbers.nunique() == plain.nunique():
        whole = (as_numbers % 1 == 0).all() and as_numbers.abs().max() < 2**53
        labels = as_numbers.astype(np.int64) if whole else as_numbers
    else:
        _warn_of_lookalikes(labels.drop_duplicates(), column)
    merged, ids = pd.factorize(labels, sort=True)
    return merged[codes], np.asarray(ids)


def _warn_of_lookalikes(labels: pd.Series, column: Column) -> None:
    plain = labels.str.normalize("NFKC").str.casefold().str.rstrip(".,;:")
    if len(alike := plain[plain.duplicated()]):
        warn(
            f"Column {column!r} has the labels {listing(labels[plain == alike.iloc[0]])}, which "
            "are read as different series. If they are one, spell them alike."
        )


def _constant(
    name: str, values: np.ndarray, offsets: np.ndarray, locate: Callable[[int, str], str]
) -> np.ndarray:
    """One value per series. It may stand in every row, or in some and be blank in the rest."""
    rows = np.where(np.isnan(values), len(values) - 1, np.arange(len(values)))
    first = np.minimum(np.minimum.reduceat(rows, offsets[:-1]), offsets[1:] - 1)
    expected = values[first].repeat(np.diff(offsets))
    if len(differ := np.flatnonzero(~np.isnan(values) & (values != expected))):
        raise DataError(
            f"{locate(differ[0], name)}: the constant changes within a series, from "
            f"{expected[differ[0]]} to {values[differ[0]]}. Check the series column, or list it "
            "under inputs if it varies in time."
        )
    return values[first]
