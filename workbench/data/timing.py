"""Check the times of samples, inputs and events against each other."""

import numpy as np

from workbench.data.interpolation import guess_kind, replicates
from workbench.data.track import Track
from workbench.runtime.errors import DataError


def uncovered(track: Track, samples: Track, kind: str | None) -> np.ndarray:
    """The first and last rows of the series that an input's known values do not reach."""
    first, last = samples.offsets[:-1], samples.offsets[1:] - 1
    empty, times = np.diff(track.offsets) == 0, np.append(track.t, np.nan)
    late = empty | (times[track.offsets[:-1]] > samples.t[first])
    early = empty | (times[track.offsets[1:] - 1] < samples.t[last])
    return np.concatenate(
        [first[late & (empty | (kind != "next"))], last[early & (kind != "hold")]]
    )


UNCOVERED = (
    "the input does not cover its series. It needs a value at the first sample and, unless its "
    'interpolation is set to "hold", at the last.'
)


def guessed_kind(track: Track) -> str:
    return guess_kind(np.where(replicates(track), np.nan, track.values), track.series)


def rounded_together(samples: Track) -> np.ndarray:
    """Rows whose time repeats only because it was rounded to float32."""
    if not len(rows := np.flatnonzero(replicates(samples))):
        return rows
    steps, t = samples.intervals[rows + 1], samples.t[rows]
    with np.errstate(over="ignore", invalid="ignore"):
        crowded = (t == np.float32(t)) & (steps == np.spacing(np.abs(t, dtype=np.float32)))
    return rows[crowded] + 1


def checked_clock(name: str, track: Track, samples: Track, ids: np.ndarray) -> Track:
    faulty = ~np.isfinite(track.t) | np.isinf(track.values)
    if len(track.t) and (faulty := faulty | (track.intervals < 0)).any():
        raise DataError(
            f"Input {name!r} needs finite values, at finite times that are sorted. In series "
            f"{ids[track.series[faulty][0]]}, look at t = {track.t[faulty][0]:.12g}."
        )
    track = track.where(~np.isnan(track.values))
    return track._replace(t=samples.snapped(track.series, track.t))


def checked_events(name: str, track: Track, samples: Track, ids: np.ndarray) -> Track:
    """Sort the events, and drop those whose amount is blank or zero."""
    track = track.where(~np.isnan(track.values) & (track.values != 0))
    if not np.isfinite([track.t, track.values]).all():
        raise DataError(f"Event {name!r} has a time or an amount that is missing or infinite.")
    series = track.series
    t, last = samples.snapped(series, track.t), samples.t[samples.offsets[series + 1] - 1]
    for late in np.flatnonzero(t > last)[:1]:
        raise DataError(
            f"Event {name!r} at t = {t[late]:.12g} lies outside series {ids[series[late]]}, which "
            f"ends at {last[late]:.12g}. Check its time and units. To plan a later event, extend "
            "the series with a sample that is NaN."
        )
    return Track.sorted(len(ids), series, t, track.values)
