"""A set of measured time series."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from workbench.data import arrays
from workbench.data.interpolation import checked_kinds, flat_pieces, guess_kind
from workbench.runtime.display import Summarised, Summary, counted
from workbench.runtime.errors import DataError, listing


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Summarised):
    """Time series, laid end to end in float64. Make one with `from_arrays` or `read_table`.

    Series `i` is the rows `offsets[i]:offsets[i + 1]` of `t` and of each array in `observed` and
    `inputs`. NaN means not measured. `ids` and each constant have one entry per series.
    """

    ids: np.ndarray
    offsets: np.ndarray
    t: np.ndarray
    observed: dict[str, np.ndarray]
    inputs: dict[str, np.ndarray]
    constants: dict[str, np.ndarray]
    interpolation: dict[str, str]
    guessed: frozenset[str]
    """The inputs whose interpolation the user left unsaid."""
    notes: tuple[str, ...] = ()
    """What `read_table` made of the file."""

    @staticmethod
    def from_arrays(
        t: Any,
        observed: Mapping[str, Any],
        *,
        inputs: Mapping[str, Any] | None = None,
        constants: Mapping[str, Any] | None = None,
        interpolation: Mapping[str, str] | str | None = None,
    ) -> "Dataset":
        """Build a dataset from one series, `(series, sample)` arrays, or ragged lists.

        A single row of times or of an input serves every series. An array-valued quantity has
        shape `(series, sample, ...)`. `interpolation` maps an input to "hold", "linear" or "cubic".

        >>> len(Dataset.from_arrays([0, 1, 2], {"x": [[4, 2, 1], [8, 4, 2]]}))
        2
        """
        observed = arrays.named("observed", observed)
        if not observed:
            raise DataError('observed is empty. Name what was measured, as in {"x": x}.')
        first = next(iter(observed))
        _, lengths = arrays.end_to_end(observed[first], f"observed {first!r}")
        if not len(lengths) or not lengths.all():
            raise DataError(f"observed {first!r} has a series with no samples, or no series.")
        offsets = offsets_of(lengths)

        def locate(row: int, name: str | None) -> str:
            series = np.searchsorted(offsets, row, "right") - 1
            return f"{name or 't'!r} in series {series}, sample {row - offsets[series]}"

        return checked_dataset(
            np.arange(len(lengths)),
            offsets,
            arrays.matched(t, lengths, "t", shareable=True),
            {
                name: arrays.matched(values, lengths, f"observed {name!r}", shareable=False)
                for name, values in observed.items()
            },
            {
                name: arrays.matched(values, lengths, f"input {name!r}", shareable=True)
                for name, values in arrays.named("inputs", inputs).items()
            },
            {
                name: arrays.per_series(values, len(lengths), f"constant {name!r}")
                for name, values in arrays.named("constants", constants).items()
            },
            interpolation,
            locate,
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Any) -> "Dataset":
        """Whole series, by position: an integer, a slice, a list or a mask."""
        series = np.atleast_1d(np.arange(len(self))[index])
        return self._cut(series, self.offsets[series], self.offsets[series + 1])

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def split(self, fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Deal whole series at random into `(train, test)`, with `fraction` of them in `test`."""
        if not 0 < fraction < 1:
            raise DataError(f"fraction must lie between 0 and 1, got {fraction!r}.")
        if len(self) < 2:
            raise DataError("split deals out whole series, and there is one. Cut it with window().")
        count = int(np.clip(round(fraction * len(self)), 1, len(self) - 1))
        held_out = np.random.default_rng(seed).permutation(len(self)) < count
        return self[~held_out], self[held_out]

    def window(self, start: int | None, stop: int | None) -> "Dataset":
        """The samples `[start:stop]` of each series, leaving out series that have none there."""
        for name, bound in (("start", start), ("stop", stop)):
            if isinstance(bound, bool) or not isinstance(bound, numbers.Integral | None):
                raise DataError(f"{name}, a sample position, must be a whole number: {bound!r}.")
        bounds = np.array([slice(start, stop).indices(length)[:2] for length in self.lengths])
        series = np.flatnonzero(bounds[:, 0] < bounds[:, 1])
        first, end = (self.offsets[series] + bound for bound in bounds[series].T)
        inputs = dict(self.inputs)
        edges = np.concatenate([first, end - 1])
        for name, values in self.inputs.items():
            if np.isnan(values[edges]).any():  # The cut fell in a gap, which needs an end.
                inputs[name] = values.copy()
                inputs[name][edges] = self.input_pieces(name)[edges, 0]
        return replace(self, inputs=inputs)._cut(series, first, end)

    def to_frame(self) -> pd.DataFrame:
        """A long table with the columns `series`, `t` and one per quantity."""
        columns: dict[str, np.ndarray] = {}
        for name, values in (self.observed | self.inputs).items():
            for cell in np.ndindex(values.shape[1:]):
                columns[f"{name}{list(cell) or ''}"] = values[:, *cell]
        columns |= {name: values.repeat(self.lengths) for name, values in self.constants.items()}
        keys = pd.DataFrame({"series": self.ids.repeat(self.lengths), "t": self.t})
        return pd.concat([keys, pd.DataFrame(columns)], axis=1)

    def input_pieces(self, name: str) -> np.ndarray:
        """For each row, the cubic that the input follows until the next row."""
        return flat_pieces(self.t, self.inputs[name], self.offsets, self.interpolation[name])

    def _cut(self, series: np.ndarray, first: np.ndarray, end: np.ndarray) -> "Dataset":
        if not len(series):
            raise DataError(
                f"That selection is empty. The dataset has {len(self):,} series "
                f"of up to {counted(self.lengths.max(), 'sample')}."
            )
        rows = row_ranges(first, end)
        return replace(
            self,
            ids=self.ids[series],
            offsets=offsets_of(end - first),
            t=self.t[rows],
            observed={name: values[rows] for name, values in self.observed.items()},
            inputs={name: values[rows] for name, values in self.inputs.items()},
            constants={name: values[series] for name, values in self.constants.items()},
        )

    def _spacing(self) -> str:
        steps = np.delete(np.diff(self.t), self.offsets[1:-1] - 1)
        if not len(steps):
            return ""
        usual = np.median(steps)
        gaps = steps > 1.9 * usual
        if np.ptp(steps[~gaps]) > 0.1 * usual:
            return f", uneven, {steps.min():.4g} to {steps.max():.4g} apart"
        longest = f", with {counted(gaps.sum(), 'gap')} of up to {steps.max():.4g}"
        return f", every {usual:.6g}{longest * bool(gaps.any())}"

    def _summary(self) -> Summary:
        def extent(values: np.ndarray) -> str:
            missing = np.isnan(values)
            if missing.all():
                return "not measured"
            shape = f", shape {values.shape[1:]}" if values.ndim > 1 else ""
            gaps = f", {missing.sum():,} missing" if missing.any() else ""
            return f"{np.nanmin(values):.4g} to {np.nanmax(values):.4g}{shape}{gaps}"

        rows = [("time", f"{self.t.min():.12g} to {self.t.max():.12g}{self._spacing()}")]
        rows += [(f"observed {name}", extent(values)) for name, values in self.observed.items()]
        for name, values in self.inputs.items():
            kind = self.interpolation[name] + " (guessed)" * (name in self.guessed)
            rows.append((f"input {name}", f"{extent(values)}, {kind}"))
        rows += [(f"constant {name}", extent(values)) for name, values in self.constants.items()]
        rows += [("read with", ", ".join(self.notes))] * bool(self.notes)
        shortest, longest = self.lengths.min(), self.lengths.max()
        samples = f"{shortest:,} to " * int(shortest < longest) + counted(longest, "sample")
        return Summary(f"Dataset: {len(self):,} series of {samples}", rows)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)])


def row_ranges(first: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Every `range(first[i], end[i])`, end to end."""
    offsets = offsets_of(end - first)
    return np.repeat(first - offsets[:-1], end - first) + np.arange(offsets[-1])


def checked_dataset(
    ids: np.ndarray,
    offsets: np.ndarray,
    t: np.ndarray,
    observed: dict[str, np.ndarray],
    inputs: dict[str, np.ndarray],
    constants: dict[str, np.ndarray],
    interpolation: Any,
    locate: Callable[[int, str | None], str],
) -> Dataset:
    """Check what every source must meet. `locate(row, name)` says where a value came from."""

    def refuse(rows: np.ndarray, name: str | None, problem: str) -> None:
        if len(rows):
            raise DataError(f"{locate(int(rows[0]), name)}: {problem}")

    if twice := (observed.keys() | constants.keys()) & inputs.keys() | observed.keys() & constants:
        raise DataError(f"{listing(sorted(twice))} has two roles. Give each its own name.")
    series = np.repeat(np.arange(len(ids)), np.diff(offsets))
    refuse(np.flatnonzero(~np.isfinite(t)), None, "the time is missing or infinite.")
    steps = np.where(np.diff(series) == 0, np.diff(t), 1)
    refuse(
        np.flatnonzero(steps == 0) + 1,
        None,
        "this time is repeated. Each series needs distinct times: check that the series are told "
        "apart, and that large times were not rounded to float32.",
    )
    refuse(np.flatnonzero(steps < 0) + 1, None, "time runs backward. Sort the samples by time.")
    for name, values in (observed | inputs).items():
        problem = "the value is infinite. Use NaN or a blank for what was not measured."
        refuse(np.nonzero(np.isinf(values))[0], name, problem)
    for name, values in constants.items():
        refuse(offsets[:-1][~np.isfinite(values)], name, "the constant is missing or infinite.")

    chosen = checked_kinds(interpolation, inputs)
    for name, values in inputs.items():
        held = chosen.get(name) == "hold"
        ends = offsets[:-1] if held else np.concatenate([offsets[:-1], offsets[1:] - 1])
        refuse(
            ends[np.isnan(values[ends])],
            name,
            "the input does not cover its series. It needs a value at the first sample and, unless "
            'its interpolation is set to "hold", at the last.',
        )
    kinds = {name: chosen.get(name) or guess_kind(inputs[name], series) for name in inputs}
    guessed = frozenset(inputs.keys() - chosen.keys())
    return Dataset(ids, offsets, t, observed, inputs, constants, kinds, guessed)
