"""The hand-assembled derivatives and the Schur elimination, against finite differences."""

import jax.numpy as jnp
import numpy as np
import pytest
from systems import spring

import workbench as wb
from workbench.ude.fitting.misfit import Weighing
from workbench.ude.fitting.objective import Objective, Resolution
from workbench.ude.fitting.passes import gradient, linearise, paths, simulate
from workbench.ude.fitting.schur import Reduced
from workbench.ude.fitting.unknowns import Point
from workbench.ude.fitting.values import Values
from workbench.ude.fitting.windows import Windows


def everything(t, y, u, p):
    return {"x": y.v + p.bias, "v": -p.k[0] * y.x - p.k[1] * y.v + u.drive * jnp.cos(t) + p.net}


def sensor(t, y, u, p):
    return {"a": p.gain * y.x + u.drive, "b": y.v + y.v**3}


RESOLUTIONS = {"RK4": Resolution(1), "implicit": Resolution(0, True), "dense": Resolution(-2)}


@pytest.fixture(params=RESOLUTIONS)
def case(request, float64):
    """Ragged series with gaps, windows longer than a block, and every kind of unknown."""
    rng = np.random.default_rng(0)
    t = [np.cumsum(rng.uniform(0.02, 0.06, n)) for n in (190, 20, 9)]
    a, b, drive = ([rng.normal(size=len(x)) for x in t] for _ in range(3))
    a[0][rng.random(190) < 0.3] = np.nan
    t[1][10:] += 0.5
    signals = {"inputs": {"drive": drive}}
    if request.param == "dense":  # Only without inputs does a step pass over samples.
        signals = {"constants": {"drive": [0.5, -1, 2]}}
    data = wb.Dataset.from_arrays(t, {"a": a, "b": b}, **signals)
    params = {
        "k": wb.Param([2.0, 0.3]),
        "gain": wb.Param(1.5),
        "bias": wb.Param(0.1, per_series=True),
        "net": wb.Neural("x", "drive", width=2),
    }
    model = wb.UDE(
        everything,
        ["x", "v"],
        params,
        observe=sensor,
        initial={"v": lambda u, p: p.gain * u.drive / 4},
    )
    objective = Objective.of(model, data, Weighing())
    scale = rng.uniform(0.5, 2, len(objective.unknowns.shared))
    unknowns = objective.unknowns.scaled(np.array([0.5, 3]), np.ones(1), scale)
    objective = objective._replace(unknowns=unknowns, resolution=RESOLUTIONS[request.param])
    windows = Windows.cut(data, np.arange(3), 150)
    point = (
        Values.first(objective)
        .at(objective.problem, windows)
        ._replace(starts=rng.normal(size=(4, 2)) / 2)
    )

    def residual(step):
        shared, per_series, starts = np.split(step, [-11, -8])
        moved = unknowns.moved(point, Point(shared, per_series[:, None], starts.reshape(4, 2)))
        return paths(simulate(objective, windows, moved)).residual.ravel()

    units = 1e-5 * np.eye(len(point.shared) + 11)
    jacobian = np.transpose([residual(unit) - residual(-unit) for unit in units]) / 2e-5
    return simulate(objective, windows, point), jacobian, residual(0 * units[0])


def test_the_gradient_matches(case):
    here, jacobian, residual = case
    found = gradient(here)[1] * here.measured
    np.testing.assert_allclose(found, 2 * residual @ jacobian[:, :-11], rtol=1e-6)


def test_the_eliminated_step_is_the_dense_least_squares_step(case):
    here, jacobian, residual = case
    reduced = Reduced(linearise(here, here.objective.unknowns.shared.slots), 0.0)
    ridge = np.eye(len(here.point.shared))
    step = reduced.completed(-np.linalg.solve(reduced.matrix + ridge, reduced.gradient))
    stacked = np.vstack([jacobian, np.pad(ridge, ((0, 0), (0, 11)))])
    expected = np.linalg.lstsq(stacked, -np.pad(residual, (0, len(ridge))), rcond=1e-9)[0]
    np.testing.assert_allclose(np.concatenate([part.ravel() for part in step]), expected, atol=1e-5)


@pytest.mark.parametrize("measured", [["x", "v"], ["v"]])
def test_a_thinned_linearisation_has_the_exact_gradient_and_a_close_matrix(measured, float64):
    rng, t = np.random.default_rng(0), np.linspace(0, 8, 200)
    noise = np.where(rng.random((2, 3, 200)) < 0.1, np.nan, rng.normal(size=(2, 3, 200)))
    data = wb.Dataset.from_arrays(t, dict(zip(measured, noise, strict=False)))
    params = {"stiffness": wb.Param(3), "damping": wb.Param(0.3, per_series=True)}
    objective = Objective.of(wb.UDE(spring, ["x", "v"], params), data, Weighing()).resolved(
        level=-3
    )
    windows = Windows.cut(data, np.arange(3), 200)
    point = Values.first(objective).at(objective.problem, windows)
    here = simulate(objective, windows, point._replace(starts=rng.normal(size=(3, 2))))
    exact, thin = (linearise(here, objective.unknowns.shared.slots, x) for x in (False, True))
    np.testing.assert_allclose(thin.gram[:-1, -1], exact.gram[:-1, -1], rtol=1e-10)
    np.testing.assert_allclose(thin.local[..., -1], exact.local[..., -1], rtol=1e-10)
    assert 1e-6 < abs(thin.gram[0, 0] / exact.gram[0, 0] - 1) < 0.1
