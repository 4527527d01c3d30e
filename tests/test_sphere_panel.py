"""The sphere's panel, on the user's own integral."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import quad
from scipy.special import sph_harm_y
from test_panel import shown, until

import workbench as wb

pytestmark = pytest.mark.usefixtures("float64")


def with_t(theta, t=2.0):
    return jnp.exp(t * jnp.cos(theta))


def factory(t):
    return lambda theta, phi: jnp.exp(t * jnp.cos(theta))


def first_figures(panel):
    """The sum and its derivative, without the rest of the study."""
    until(lambda: panel._worker.future.done() or panel._worker.timeline.training)
    panel.stop()
    return panel.result(90)


def repeated(panel, weight):
    exec(panel.code(), names := {"weight": weight})
    return names


@pytest.mark.parametrize(("weight", "t"), [(with_t, 2), (factory, 1.5)])
def test_a_weight_with_t_is_differentiated_in_it(weight, t):
    panel = wb.ui.sphere_panel(weight=weight, l=[0], legs=2)
    study = first_figures(panel)
    assert study.value == pytest.approx(np.sinh(t) / t)
    assert study.derivative == pytest.approx(np.cosh(t) / t - np.sinh(t) / t**2)
    assert repeated(panel, weight)["derivative"] == pytest.approx(study.derivative)


def test_a_complex_sum_has_a_complex_derivative():
    def weight(theta, phi, t=2.0):
        return t**2 * jnp.sin(theta) * (jnp.cos(phi) + 3 * jnp.sin(phi))

    study = first_figures(wb.ui.sphere_panel(weight=weight, l=[1], m=[1], legs=1))
    exact = -np.sqrt(2 * np.pi / 3) * (1 + 3j)
    assert (study.value, study.derivative) == pytest.approx((4 * exact, 4 * exact))


@pytest.mark.slow
def test_too_few_nodes_are_said_to_be_so_with_the_error_in_the_table(path):
    def weight(theta, phi):
        return jnp.exp(-3 * jnp.cos(theta))

    def integrand(theta):
        harmonics = sph_harm_y(np.array([2, 9]), 0, theta, 0).real.sum()
        return 2 * np.pi * np.sin(theta) * np.exp(-3 * np.cos(theta)) * harmonics**4

    exact = quad(integrand, 0, np.pi, epsabs=1e-12, limit=200)[0]
    panel = wb.ui.sphere_panel(weight=weight, l=[2, 9], m=0)
    assert panel.result(90).value == pytest.approx(exact, rel=1e-10)
    assert set(panel.controls) == {"harmonics", "nodes", "rule", "dense"}
    assert "too few" not in shown(panel)
    panel.controls["nodes"].value = 4
    panel.run()
    study = panel.result(90)
    assert "4 nodes are too few" in shown(panel)
    assert f"the sum is {exact:.6g}" in shown(panel)
    assert panel.table()["status"].tolist() == ["done", "too few nodes"]
    assert panel.table()["error of sum"][1] == pytest.approx(abs(study.value / exact - 1))
    assert study.errors[0].actual > 1e-3 > 1e-10 > study.errors[-1].actual
    assert sorted(harmonics for harmonics, *_ in study.costs) == [1, 2]
    assert repeated(panel, weight)["value"] == pytest.approx(study.value)
    wb.save(path, study)
    assert repr(wb.load(path)) == repr(study)


def test_a_jump_is_refused_until_the_rule_is_adaptive():
    panel = wb.ui.sphere_panel(weight=lambda theta: theta < 1, l=[0], legs=2)
    with pytest.raises(wb.WorkbenchError, match="adaptive"):
        panel.result(90)
    panel.controls["rule"].value = "adaptive"
    panel.run()
    assert first_figures(panel).value == pytest.approx((1 - np.cos(1)) / 2)


def test_a_sum_that_is_zero_by_symmetry_is_no_failure():
    study = wb.ui.sphere_panel(weight=lambda theta: 1.0, l=[[0], [1]]).result(90)
    assert (study.status, study.value) == ("done", pytest.approx(0, abs=1e-14))
    assert np.isnan([error.actual for error in study.errors]).all()


def test_a_map_of_pixels_has_no_nodes_to_choose():
    panel = wb.ui.sphere_panel(weight=np.array([[1.0], [0.0]]), l=[0], legs=2)
    assert first_figures(panel).value == pytest.approx(0.5)
    assert "nodes" not in panel.controls


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"m": [0]}, "m needs l"),
        ({"l": [1], "m": [2]}, r"\|m\||m must"),
        ({"l": [1], "weight": lambda theta, phi: np.cos(theta)}, "The weight"),
        ({"l": [1], "weight": "cos"}, "weight"),
    ],
)
def test_a_bad_integral_is_refused_by_name(arguments, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.ui.sphere_panel(**arguments).result(90)
