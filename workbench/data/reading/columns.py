"""Take the wanted columns from rows of text, or from arrays that have their types already."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from workbench.data.arrays import as_float64
from workbench.data.reading import cells
from workbench.data.reading.rows import Rows, folded
from workbench.runtime.display import counted
from workbench.runtime.errors import DataError, listing, suggest
from workbench.runtime.events import warn

Column: TypeAlias = str | int

_ROWS_AT_ONCE = 512


class Wanted(NamedTuple):
    numeric: list[Column]
    time: Column | None = None
    series: Column | None = None
    decimal: str | None = None
    sheet: Column | None = None

    @property
    def columns(self) -> list[Column]:
        return [column for column in (*self.numeric, self.time, self.series) if column is not None]

    @property
    def names(self) -> list[str]:
        return [column for column in self.columns if isinstance(column, str)]

    @property
    def positions(self) -> list[int]:
        """Of those that must hold numbers or times."""
        return [x for x in (*self.numeric, self.time) if not isinstance(x, str | None)]


class Table(NamedTuple):
    """The wanted columns. The series column, and a time that is no number, stay as they came."""

    columns: dict[Column, Any]
    locate: Callable[[int, Column | None], str]
    notes: list[str]


class Arrays(NamedTuple):
    """Named columns, which need not be of one length until they are wanted together."""

    source: str
    header: list[Any]
    column: Callable[[int], Any]
    width: int
    """How many can be taken by position."""
    row_labels: Any = None


def from_rows(rows: Rows, source: str, unit: str, wanted: Wanted) -> Table:
    """`unit` is what a row is called: a line, or a row."""
    if not rows.sample and not rows.header:
        raise DataError(f"{source} holds no table.")
    numeric, time, series, decimal, _ = wanted
    places = _positions(wanted.columns, rows.header, rows.width, source)
    if not rows.sample:
        raise DataError(f"{source} has a header but no rows of numbers.")

    def sampled(column: Column) -> list[str]:
        place = places[column] % rows.width
        return [row[place] for _, row in rows.sample if len(row) > place]

    if time is not None and cells.is_number(
        next((c for c in sampled(time) if not cells.is_blank(c)), "0")
    ):
        numeric = [*numeric, time]
    decimal = decimal or cells.decimal_mark(cell for column in numeric for cell in sampled(column))
    lines: list[int] = []

    def locate(row: int, column: Column | None, start: int = 0) -> str:
        return f"{source}, {unit} {lines[start + row]}, column {column!r}"

    # In small parts, so that a large file is never held as one string per cell.
    parts: dict[Column, list[Any]] = {column: [] for column in places}
    labels: dict[str, str] = {}
    remaining = iter(rows)
    while chunk := list(islice(remaining, _ROWS_AT_ONCE)):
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
    if time is None and rows.empty_line and series is None:
        warn(
            f"{source}, {unit} {rows.empty_line} is empty, so it is no sample. Write NaN for a gap."
        )
    notes = ["decimal commas"] * (decimal == ",") + ["no header"] * (not rows.header)
    notes += [f"data from {unit} {lines[0]}"] * (lines[0] > 1 + bool(rows.header))
    if rows.skipped:
        notes.append(
            f"{counted(len(rows.skipped), unit)} of remarks skipped, from {rows.skipped[0]}"
        )
    columns = {c: np.concatenate(part) if c in numeric else part for c, part in parts.items()}
    return Table(columns, locate, notes)


def of_frame(frame: pd.DataFrame, source: str) -> Arrays:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    header, width = [*frame.columns, *levels], frame.shape[1]

    def column(place: int) -> Any:
        return (
            frame.index.get_level_values(header[place]) if place >= width else frame.iloc[:, place]
        )

    return Arrays(source, header, column, width, frame.index)


def from_arrays(arrays: Arrays, wanted: Wanted) -> Table:
    """A single number, such as a MATLAB scalar, stands in every row."""
    source, (numeric, time, series, decimal, _) = arrays.source, wanted
    for name in wanted.names:
        if name not in arrays.header and f"{name}[0]" in arrays.header:
            raise DataError(
                f"{source} has {name!r} as a matrix. Name one of its columns, as in '{name}[0]'. "
                "For arrays of (series, sample), use Dataset.from_arrays."
            )
    places = _positions(wanted.columns, arrays.header, arrays.width, source)
    found = {column: pd.Series(arrays.column(place)) for column, place in places.items()}
    count = max(map(len, found.values()))
    if not count:
        raise DataError(f"{source} has no rows.")
    if any(len(values) not in {1, count} for values in found.values()):
        sizes = ", ".join(f"{column!r} has {len(values):,}" for column, values in found.items())
        raise DataError(f"{source} holds columns of different lengths: {sizes}.")

    def locate(row: int, column: Column | None) -> str:
        label = row if arrays.row_labels is None else arrays.row_labels[row]
        return f"{source}, row {label}, column {column!r}"

    columns: dict[Column, Any] = {}
    for column, values in found.items():
        values = values if len(values) == count else values.repeat(count)
        if column == series and column not in numeric:
            columns[column] = values
        elif values.dtype.kind in "biuf":
            columns[column] = values.to_numpy(np.float64, na_value=np.nan)
        elif values.dtype.kind in "mMc":
            columns[column] = as_float64(values, f"{source}, column {column!r},")
        else:
            text = ["" if pd.isna(value) else str(value) for value in values]
            if column != time or cells.is_number(text[0]):
                mark = decimal or cells.decimal_mark(text[:2000])
                columns[column] = cells.numbers(text, mark, partial(locate, column=column))
            else:
                columns[column] = text
    is_date = time is not None and found[time].dtype.kind == "M"
    return Table(columns, locate, ["times as seconds since 1970"] * is_date)


def position_of(column: Column, header: Sequence[Any], width: int, source: object) -> int:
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
    places = {c: position_of(c, header, width, source) for c in columns if c is not None}
    names = [column for column in places if isinstance(column, str)]
    for name in names:  # "V" must not stand in for a missing "v" when both are asked for.
        if len(twins := [other for other in names if places[other] == places[name]]) > 1:
            raise DataError(
                f"{source} has one column for {listing(twins)}. Available: {listing(header)}."
            )
    return places
