"""Twelve classic problems of parameter estimation, simulated with SciPy.

Each `slope(t, y, k, xp)` takes the states and the parameters as sequences, and NumPy or JAX.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.integrate import odeint

import workbench as wb


class Classic(NamedTuple):
    slope: Callable
    truth: tuple
    starts: list
    """Each run's known initial states."""
    t: np.ndarray
    measured: tuple
    """The positions of the states that are measured."""
    noise: float = 0.03
    """Relative to each measured state's spread."""
    lagged: bool = False
    """Whether the last parameter is the dead time of `VALVE`, which is the last entry of `k`."""

    def paths(self, k):
        """`(run, time, measured)`, by LSODA."""

        def slope(y, t):
            if self.lagged:
                return self.slope(t, y, [*k[:-1], valve(t - k[-1])], np)
            return self.slope(t, y, k, np)

        options = {"rtol": 1e-7, "atol": 1e-11, "mxstep": 2000, "hmax": 0.5 * self.lagged}
        paths = [odeint(slope, y0, np.append(0, self.t), **options)[1:] for y0 in self.starts]
        return np.array(paths)[..., self.measured]

    def measurements(self):
        exact = self.paths(self.truth)
        noise = np.random.default_rng(0).normal(size=exact.shape)
        return exact + self.noise * exact.std(axis=(0, 1)) * noise

    def dataset(self):
        names, values = self.names, self.measurements()
        return wb.Dataset.from_arrays(
            self.t,
            {names[state]: values[..., column] for column, state in enumerate(self.measured)},
            constants={f"{x}0": y0 for x, y0 in zip(names, np.transpose(self.starts), strict=True)},
            inputs={"valve": VALVE} if self.lagged else None,
            interpolation="hold",
        )

    def modeller(self):
        """A function from a guess to a model. All its models share their compiled code."""
        names, rates = self.names, [f"k{i}" for i in range(len(self.truth) - self.lagged)]
        initial = {name: lambda u, p, name=name: u[f"{name}0"] for name in names}

        def rhs(t, y, u, p):
            k = [p[name] for name in rates] + ([u.valve] if self.lagged else [])
            return dict(zip(names, self.slope(t, [y[x] for x in names], k, jnp), strict=True))

        def model(guess):
            params = [wb.Param(value, lower=0) for value in guess]
            lags = {"valve": params.pop()} if self.lagged else None
            params = dict(zip(rates, params, strict=True))
            return wb.UDE(rhs, names, params, initial=initial, t0=0, lags=lags)

        return model

    @property
    def names(self):
        return [f"y{i}" for i in range(len(self.starts[0]))]


VALVE = np.array([0, 1, 8, 13.0]), np.array([0, 1, 0.3, 0.8])


def valve(t):
    return VALVE[1][max(np.searchsorted(VALVE[0], t, "right") - 1, 0)]


def pinene(t, y, k, xp):
    a, _, c, _, e = y
    back = k[3] * c - k[4] * e
    return -(k[0] + k[1]) * a, k[0] * a, k[1] * a - k[2] * c - back, k[2] * c, back


def robertson(t, y, k, xp):
    first, second, third = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return third - first, first - second - third, second


def fitzhugh_nagumo(t, y, k, xp):
    return k[2] * (y[0] - y[0] ** 3 / 3 + y[1]), -(y[0] - k[0] + k[1] * y[1]) / k[2]


def lotka_volterra(t, y, k, xp):
    return (k[0] - k[1] * y[1]) * y[0], (k[2] * y[0] - k[3]) * y[1]


def epidemic(t, y, k, xp):
    infections = k[0] * y[0] * y[1]
    return -infections, infections - k[1] * y[1]


def monod(t, y, k, xp):
    growth = k[0] * y[1] / (k[1] + xp.abs(y[1])) * y[0]
    return growth, -growth / k[2]


def goodwin(t, y, k, xp):
    return k[0] / (1 + y[2] ** 10) - k[1] * y[0], k[2] * y[0] - k[3] * y[1], y[1] - k[4] * y[2]


def arrhenius(t, y, k, xp):
    """The second state is the temperature, which stays as it is."""
    return -k[0] * xp.exp(-k[1] * (1 / y[1] - 1 / 330)) * y[0], 0 * y[1]


def dead_time(t, y, k, xp):
    return ((k[0] * k[2] - y[0]) / k[1],)


def pathway(t, y, k, xp):
    """A ligand binds a receptor, which starts a cascade of three kinases. States are molecules."""
    ligand, receptor, bound, a, active_a, b, active_b, c, active_c = y
    binding = k[0] * ligand * receptor - k[1] * bound
    first = k[2] * bound * a - k[3] * active_a
    second = k[4] * active_a * b - k[5] * active_b
    third = k[6] * active_b * c / (k[7] + xp.abs(c)) - k[8] * active_c
    return -binding, -binding, binding - k[9] * bound, -first, first, -second, second, -third, third


def oscillator(t, y, k, xp):
    return y[1], -k[0] * y[0] - k[1] * y[1] - k[2] * y[0] ** 3


def absorption(t, y, k, xp):
    exchange = k[2] * y[1] - k[3] * y[2]
    return -k[0] * y[0], k[0] * y[0] - k[1] * y[1] - exchange, exchange


def times(end, count):
    return np.linspace(0, end, count + 1)[1:]


# The search's settings were chosen on the first six.
TUNED = {
    "pinene": Classic(
        pinene,
        (5.93e-5, 2.96e-5, 2.05e-5, 27.5e-5, 4e-5),
        [[100, 0, 0, 0, 0]],
        np.array([1230, 3060, 4920, 7800, 10680, 15030, 22620, 36420.0]),
        (0, 1, 2, 3, 4),
    ),
    "robertson": Classic(
        robertson, (0.04, 3e7, 1e4), [[1, 0, 0]], np.geomspace(1e-4, 1e3, 30), (0, 1, 2)
    ),
    "fitzhugh-nagumo": Classic(fitzhugh_nagumo, (0.2, 0.2, 3), [[-1, 1]], times(20, 60), (0,)),
    "epidemic": Classic(epidemic, (8e-7, 0.3), [[1e6, 50]], times(50, 25), (1,)),
    "arrhenius": Classic(
        arrhenius, (0.02, 6000), [[1, x] for x in (310, 330, 350)], times(90, 10), (0,)
    ),
    "dead-time": Classic(dead_time, (2, 1.5, 2.3), [[0]], times(20, 80), (0,), lagged=True),
}
FRESH = {
    "lotka-volterra": Classic(lotka_volterra, (1.5, 1, 1, 3), [[1, 1]], times(10, 50), (0, 1)),
    "monod": Classic(monod, (0.5, 2, 0.4), [[0.1, 10], [0.1, 3]], times(14, 14), (0, 1)),
    "goodwin": Classic(goodwin, (1, 0.4, 0.5, 0.3, 0.5), [[0.2, 0.3, 1.2]], times(50, 60), (0, 2)),
    "pathway": Classic(
        pathway,
        (2e-7, 0.02, 3e-5, 0.1, 4e-6, 0.05, 0.8, 2e4, 0.2, 0.03),
        [[x, 1e4, 0, 2e4, 0, 5e4, 0, 1e5, 0] for x in (1e5, 2e6)],
        times(120, 24),
        (2, 4, 6, 8),
    ),
    "oscillator": Classic(oscillator, (40, 0.5, 15), [[1, 0]], times(8, 100), (0,)),
    "absorption": Classic(
        absorption, (1.5, 0.3, 0.6, 0.15), [[100, 0, 0]], np.geomspace(0.1, 36, 20), (1,)
    ),
}
