"""The hand-assembled derivatives and the Schur elimination, against finite differences."""

import jax.numpy as jnp
import numpy as np
import pytest

import workbench as wb
from workbench.ude.fitting.normal_equations import Reduced
from workbench.ude.fitting.problem import Point, Problem
from workbench.ude.fitting.sweep import Derivatives, sweep
from workbench.ude.fitting.unknowns import Unknowns
from workbench.ude.fitting.windows import Windows


def everything(t, y, u, p):
    return {"x": y.v + p.bias, "v": -p.k[0] * y.x - p.k[1] * y.v + u.drive * jnp.cos(t) + p.net}


def sensor(t, y, u, p):
    return {"a": p.gain * y.x + u.drive, "b": y.v + y.v**3}


@pytest.fixture
def case(float64):
    """Ragged series with gaps, windows longer than a block, and every kind of unknown."""
    rng = np.random.default_rng(0)
    t = [np.cumsum(rng.uniform(0.02, 0.06, n)) for n in (190, 20, 9)]
    a, b, drive = ([rng.normal(size=len(x)) for x in t] for _ in range(3))
    a[0][rng.random(190) < 0.3] = np.nan
    data = wb.Dataset.from_arrays(t, {"a": a, "b": b}, inputs={"drive": drive})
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
    problem = Problem(Unknowns(model), data)
    problem.level = 1
    problem.unknowns.shared.scale[:] = rng.uniform(0.5, 2, len(problem.unknowns.shared))
    problem.unknowns.state_scale[:] = [0.5, 3]
    windows = Windows.cut(data, np.arange(3), 150)
    point = problem.point(windows)._replace(starts=rng.normal(size=(4, 2)) / 2)

    def residual(step):
        shared, per_series, starts = np.split(step, [-11, -8])
        moved = problem.moved(point, Point(shared, per_series[:, None], starts.reshape(4, 2)))
        return sweep(problem, windows, moved, Derivatives.NONE).path.residual.ravel()

    units = 1e-6 * np.eye(len(point.shared) + 11)
    jacobian = np.transpose([residual(unit) - residual(-unit) for unit in units]) / 2e-6
    return problem, windows, point, jacobian, residual(0 * units[0])


def test_the_gradient_matches(case):
    problem, windows, point, jacobian, residual = case
    found = sweep(problem, windows, point, Derivatives.GRADIENT).shared
    np.testing.assert_allclose(found, 2 * residual @ jacobian[:, :-11], rtol=1e-6)


def test_the_eliminated_step_is_the_dense_least_squares_step(case):
    problem, windows, point, jacobian, residual = case
    reduced = Reduced(problem, windows, point, sweep(problem, windows, point, Derivatives.ALL), 0.0)
    ridge = np.eye(len(point.shared))
    step = reduced.completed(-np.linalg.solve(reduced.matrix + ridge, reduced.gradient))
    stacked = np.vstack([jacobian, np.pad(ridge, ((0, 0), (0, 11)))])
    expected = np.linalg.lstsq(stacked, -np.pad(residual, (0, len(ridge))), rcond=1e-9)[0]
    np.testing.assert_allclose(np.concatenate([part.ravel() for part in step]), expected, atol=1e-5)
