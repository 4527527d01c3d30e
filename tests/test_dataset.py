import numpy as np
import pandas as pd
import pytest

import workbench as wb

from_arrays = wb.Dataset.from_arrays


def ragged():
    return from_arrays(
        [[0, 1, 2], [5.0], [0, 2]],
        {"x": [[1, np.nan, 3], [4], [5, 6]]},
        inputs={"u": [[0, np.nan, 4], [7], [8, 9]]},
        constants={"c": [10, 20, 30]},
        interpolation="linear",
    )


def test_ragged_series_become_a_long_table():
    expected = {
        "series": [0, 0, 0, 1, 2, 2],
        "t": [0.0, 1, 2, 5, 0, 2],
        "x": [1, np.nan, 3, 4, 5, 6],
        "u": [0, np.nan, 4, 7, 8, 9],
        "c": [10.0, 10, 10, 20, 30, 30],
    }
    pd.testing.assert_frame_equal(ragged().to_frame(), pd.DataFrame(expected))


def test_one_row_of_times_inputs_or_constants_serves_all_series():
    data = from_arrays([0, 1], {"x": np.ones((3, 2))}, inputs={"u": [4, 5]}, constants={"c": 7})
    assert data.t.tolist() == [0, 1] * 3
    assert data.inputs["u"].tolist() == [4, 5] * 3
    assert data.constants["c"].tolist() == [7] * 3


def test_later_changes_to_the_arrays_do_not_reach_the_dataset():
    x = np.ones(3)
    data = from_arrays([0, 1, 2], {"x": x})
    x[:] = 0
    assert data.observed["x"].sum() == 3


def test_dates_masks_and_epoch_stamps_keep_their_meaning():
    t = np.array(["2024-01-01T00:00:00.000", "2024-01-01T00:00:00.250"], "datetime64[ms]")
    data = from_arrays(t, {"x": np.ma.array([1, 2], mask=[False, True])})
    assert data.t.tolist() == [1704067200.0, 1704067200.25]
    np.testing.assert_array_equal(data.observed["x"], [1, np.nan])


def test_split_deals_whole_series_by_seed():
    data = from_arrays([0, 1], {"x": np.arange(40).reshape(20, 2)}, constants={"c": np.arange(20)})
    train, test = data.split(0.25)
    assert (len(train), len(test)) == (15, 5)
    assert sorted([*train.ids, *test.ids]) == list(range(20))
    np.testing.assert_array_equal(test.observed["x"][::2], 2 * test.constants["c"])
    assert data.split(0.25)[1].ids.tolist() == test.ids.tolist()
    assert data.split(0.25, seed=1)[1].ids.tolist() != test.ids.tolist()


def test_a_window_that_starts_in_a_gap_of_an_input_still_has_that_input():
    window = ragged().window(1, None)
    assert window.ids.tolist() == [0, 2]
    assert window.t.tolist() == [1, 2, 2]
    assert window.inputs["u"].tolist() == [2, 4, 9]


def test_a_window_may_reach_past_either_end_as_a_slice_does():
    assert ragged().window(-4000, 4000).t.tolist() == ragged().t.tolist()
    with pytest.raises(wb.DataError, match="whole number"):
        ragged().window(0.5, None)


def test_display_says_what_was_understood_and_escapes_names():
    text = repr(ragged())
    assert "3 series of 1 to 3 samples" in text
    assert "1 missing" in text
    assert "linear" in text
    assert "&lt;i&gt;" in from_arrays([0, 1], {"<i>": [1, 2]})._repr_html_()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: from_arrays([0, 1, 2], {"x": np.ones((3, 2))}),
            r"t has 1 series.*\(series, sample\)",
        ),
        (lambda: from_arrays([0, 1], {"x": [1, 2], "v": [1, 2, 3]}), "'v' has 3 samples"),
        (
            lambda: from_arrays(np.float32(2**24 + np.arange(4)), {"x": [1, 2, 3, 4]}),
            "sample 1: this time is repeated",
        ),
        (lambda: from_arrays([0, 2, 1], {"x": [1, 2, 3]}), "backward"),
        (lambda: from_arrays([0, np.nan], {"x": [1, 2]}), "time is missing"),
        (lambda: from_arrays([0, 1], {"x": [1, np.inf]}), "'x' in series 0, sample 1.*infinite"),
        (lambda: from_arrays([0, 1], {"x": ["a", "b"]}), "'x' must hold real numbers"),
        (lambda: from_arrays([0, 1], {"x": [1j, 2]}), "complex"),
        (lambda: from_arrays([0, 1], np.ones(2)), "dict of name to array"),
        (lambda: from_arrays([0, 1], {"x": [1, 2]}, constants={"c": [1, 2]}), "belongs in inputs"),
        (lambda: from_arrays([0, 1], {"x": [1, 2]}, inputs={"u": 3}), "belongs in constants"),
        (lambda: from_arrays([0, 1], {"x": [1, 2]}, inputs={"u": [1, np.nan]}), "does not cover"),
        (lambda: from_arrays([0, 1], {"x": [1, 2]}, inputs={"x": [1, 2]}), "two roles"),
        (
            lambda: from_arrays([0, 1], {"x": [1, 2]}, inputs={"u": [1, 2]}, interpolation="cubik"),
            "'cubic'",
        ),
        (lambda: from_arrays([0, 1], {"x": [1, 2]}).split(0.5), "window"),
        (lambda: ragged().split(1.5), "between 0 and 1"),
        (lambda: ragged().window(5, 6), "empty"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(make, message):
    with pytest.raises(wb.DataError, match=message):
        make()
