"""Read a long table, one row per sample, as a dataset."""

import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from workbench.data.dataset import Dataset, checked_dataset, offsets_of
from workbench.data.reading import cells
from workbench.data.reading.columns import Column, Table, Wanted, from_arrays, of_frame
from workbench.data.reading.folders import files_of
from workbench.data.reading.formats import table_in
from workbench.runtime.display import counted
from workbench.runtime.errors import DataError, listing, positive_number
from workbench.runtime.events import warn

Role: TypeAlias = Sequence[str] | Mapping[str, Column]
Source: TypeAlias = str | os.PathLike[str]

_MOST_NOTES = 8
_SUMMARY = r"((grand )?totals?|sum|mean|average):?"


class _Sorted(NamedTuple):
    """One table's rows, by series and then by time."""

    ids: np.ndarray
    lengths: np.ndarray
    t: np.ndarray
    columns: dict[Column, np.ndarray]
    locate: Callable[[int, Column | None], str]
    notes: list[str]


def read_table(
    source: Source | Sequence[Source] | pd.DataFrame,
    *,
    observed: Role,
    time: Column | None = None,
    dt: float | None = None,
    series: Column | None = None,
    inputs: Role = (),
    constants: Role = (),
    interpolation: Mapping[str, str] | str | None = None,
    decimal: str | None = None,
    sheet: str | int | None = None,
) -> Dataset:
    """Read a table with one row per sample: text, Excel, Parquet, MATLAB, NumPy or a DataFrame.

    A folder, a pattern such as "runs/*.csv" or a list of paths gives one series per file.

    `observed`, `inputs` and `constants` each list column names, or map names in the model to column
    names or positions. Give a `time` column, or the interval `dt` between rows. Rows with the same
    value in the `series` column form a series. `decimal` settles numbers such as 1,234.

    >>> frame = pd.DataFrame({"run": [1, 1, 2, 2], "Level": [4.0, 2.0, 6.0, 3.0]})
    >>> len(read_table(frame, observed={"x": "Level"}, dt=0.5, series="run"))
    2
    """
    roles = [
        checked_role(*role)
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
    for column in [*numeric, time, series, sheet]:
        if not isinstance(column, str | numbers.Integral | None):
            raise DataError(f"A column or sheet is given by its name or position, got {column!r}.")
    dt = None if dt is None else positive_number("dt", dt)
    wanted = Wanted(numeric, time, series, decimal, sheet)
    if isinstance(source, pd.DataFrame):
        rows = _sorted(from_arrays(of_frame(source, "The DataFrame"), wanted), wanted, dt)
    else:
        paths, labels, notes = files_of(source)
        parts = [_sorted(table_in(path, wanted), wanted, dt) for path in paths]
        rows = parts[0] if labels is None else _joined(parts, labels, series is not None, notes)

    def locate(row: int, name: str | None) -> str:
        return rows.locate(row, by_name[name] if name else time)

    offsets = offsets_of(rows.lengths)
    measured, driving, fixed = (
        {name: rows.columns[c] for name, c in role.items()} for role in roles
    )
    fixed = {name: _constant(name, values, offsets, locate) for name, values in fixed.items()}
    data = checked_dataset(
        rows.ids, offsets, rows.t, measured, driving, fixed, interpolation, locate
    )
    return replace(data, notes=tuple(rows.notes))


def _sorted(table: Table, wanted: Wanted, dt: float | None) -> _Sorted:
    time, series, notes = wanted.time, wanted.series, table.notes
    count = len(table.columns[wanted.numeric[0]])
    codes, ids = (np.zeros(count, int), np.arange(1)) if series is None else _series(table, series)
    lengths, order = np.bincount(codes), np.argsort(codes, kind="stable")
    if time is None:
        t = (np.arange(count) - offsets_of(lengths)[codes[order]]) * dt
    else:
        t = table.columns[time]
        if not isinstance(t, np.ndarray):
            t, origin = cells.times(t, codes, lambda row: table.locate(row, time))
            notes = [*notes, f"times as seconds since {origin}"]
        if np.isnan(t).all():
            raise DataError(f"{table.locate(0, time)}: this column is empty. Give dt in its place.")
        as_written, order = order, np.lexsort((t, codes))
        notes = notes + ["rows sorted by time"] * (not np.array_equal(order, as_written))
        t = t[order]
    columns = {column: table.columns[column][order] for column in wanted.numeric}
    locate = table.locate
    return _Sorted(ids, lengths, t, columns, lambda row, column: locate(order[row], column), notes)


def _joined(parts: list[_Sorted], labels: list[str], by_column: bool, notes: list[str]) -> _Sorted:
    """Series never run on from one file into another."""
    starts = offsets_of(np.array([len(part.t) for part in parts]))

    def locate(row: int, column: Column | None) -> str:
        index = np.searchsorted(starts, row, "right") - 1
        return parts[index].locate(row - starts[index], column)

    if by_column:
        labels = [
            f"{label}/{x}" for label, part in zip(labels, parts, strict=True) for x in part.ids
        ]
    found = list(dict.fromkeys(note for part in parts for note in part.notes))
    return _Sorted(
        np.array(labels, object),
        np.concatenate([part.lengths for part in parts]),
        np.concatenate([part.t for part in parts]),
        {key: np.concatenate([part.columns[key] for part in parts]) for key in parts[0].columns},
        locate,
        [
            counted(len(parts), "file"),
            *notes,
            *found[:_MOST_NOTES],
            *["…"] * (len(found) > _MOST_NOTES),
        ],
    )


def checked_role(role: str, columns: Any) -> dict[str, Column]:
    columns = [columns] if isinstance(columns, str) else () if columns is None else columns
    if not isinstance(columns, Iterable) or not all(isinstance(name, str) for name in columns):
        raise DataError(
            f'{role} must list column names, or be a dict such as {{"x": 2}}; got {columns!r}.'
        )
    return dict(columns) if isinstance(columns, Mapping) else {name: name for name in columns}


def _series(table: Table, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """Each row's series, and the series' labels in sorted order."""
    codes, found = pd.factorize(pd.Series(table.columns[column]), use_na_sentinel=False)
    labels = pd.Series(["" if pd.isna(label) else str(label).strip() for label in found])
    labels = labels.str.normalize("NFC")
    if (labels == "").any():
        row = int(np.isin(codes, np.flatnonzero(labels == "")).argmax())
        raise DataError(f"{table.locate(row, column)}: the series is blank. Name it in every row.")
    is_last_row_alone = len(codes) > 1 and (codes == codes[-1]).sum() == 1
    if is_last_row_alone and re.fullmatch(_SUMMARY, label := labels[codes[-1]], re.IGNORECASE):
        raise DataError(
            f"{table.locate(len(codes) - 1, column)}: {label!r} looks like a summary of the rows "
            "above. Remove that row, or rename it if it is a series."
        )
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
