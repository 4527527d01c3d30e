import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline, make_interp_spline

import workbench as wb
from workbench.data.interpolation import evaluate, pieces

SCIPY = {
    "hold": lambda t, values: make_interp_spline(t, values, k=0),
    "linear": lambda t, values: make_interp_spline(t, values, k=1),
    "cubic": CubicSpline,
}


@given(
    st.sampled_from(sorted(SCIPY)),
    st.lists(st.integers(2, 12), min_size=1, max_size=4),
    st.integers(0, 99),
)
def test_ragged_inputs_with_gaps_follow_scipy(kind, lengths, seed):
    rng = np.random.default_rng(seed)
    times = [np.cumsum(rng.uniform(0.1, 2, length)) for length in lengths]
    values = [rng.normal(size=length) for length in lengths]
    for series in values:
        series[1:-1][rng.random(len(series) - 2) < 0.3] = np.nan
    data = wb.Dataset.from_arrays(times, {"x": times}, inputs={"u": values}, interpolation=kind)
    found = np.split(evaluate(data.input_pieces("u"), 0.3), data.offsets[1:-1])
    for t, u, curve in zip(times, values, found, strict=True):
        known = ~np.isnan(u)
        expected = SCIPY[kind](t[known], u[known])(t[:-1] + 0.3 * np.diff(t))
        np.testing.assert_allclose(curve[:-1], expected, atol=1e-9)


@pytest.mark.parametrize("knots", [3, 4, 9])
def test_the_spline_is_the_same_in_jax(knots, float64):
    rng = np.random.default_rng(0)
    t, values = np.cumsum(rng.uniform(0.1, 2, knots)), rng.normal(size=knots)
    curve = evaluate(pieces(jnp.asarray(t[None]), jnp.asarray(values[None]), "cubic")[0], 0.5)
    np.testing.assert_allclose(curve[:-1], CubicSpline(t, values)((t[1:] + t[:-1]) / 2), atol=1e-10)


@pytest.mark.parametrize(
    ("signal", "kind"),
    [
        (np.repeat([0.0, 3, 1, 2], 50), "hold"),
        (np.eye(200)[40], "hold"),
        (np.random.default_rng(0).choice([-1, 1], 200), "hold"),
        (np.sin(np.arange(200) / 5), "cubic"),
        (np.sin(np.arange(200) / 5).clip(min=0), "cubic"),
    ],
)
def test_a_signal_that_is_flat_between_jumps_is_held(signal, kind):
    data = wb.Dataset.from_arrays(np.arange(200), {"x": signal}, inputs={"u": signal})
    assert data.interpolation == {"u": kind}
