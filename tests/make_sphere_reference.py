"""Write sphere_reference.json with mpmath at 30 digits, sharing no code with the workbench.

Harmonics are complex and orthonormal, with the Condon-Shortley phase. Every integral is over the
sphere with weight exp(t cos(theta)); `derivatives` lists the value, d/dt and d2/dt2.
"""

import json
from functools import cache
from math import isqrt
from pathlib import Path

import mpmath as mp

mp.mp.dps = 30


@cache
def harmonic(l, m, theta):
    return mp.spherharm(l, m, theta, 0).real


def derivatives(integrand, t, pieces):
    def moment(k):
        def f(theta):
            c = mp.cos(theta)
            return integrand(theta) * mp.sin(theta) * c**k * mp.exp(t * c)

        return float(2 * mp.pi * mp.quad(f, mp.linspace(0, mp.pi, pieces + 1)))

    return [moment(k) for k in range(3)]


def entry(legs, t, conjugate=()):
    """One entry: the product of Y(l, m) over `legs`, those listed in `conjugate` conjugated."""
    winding = sum(-m if i in conjugate else m for i, (_, m) in enumerate(legs))
    values = [0.0] * 3
    if winding == 0:
        pieces = 2 + sum(l for l, _ in legs) // 12
        values = derivatives(lambda x: mp.fprod(harmonic(l, m, x) for l, m in legs), t, pieces)
    return {"legs": legs, "conjugate": conjugate, "t": t, "derivatives": values}


def total(degrees, t):
    """The sum of all entries of the four-leg tensor over `degrees`, every m zero."""
    pieces = 2 + max(degrees) // 3
    values = derivatives(lambda x: mp.fsum(harmonic(l, 0, x) for l in degrees) ** 4, t, pieces)
    return {"degrees": degrees, "t": t, "derivatives": values}


if __name__ == "__main__":  # pytest imports this file too, in search of doctests.
    reference = {
        "sums": [total(list(range(1, 65)), 1.5), total([isqrt(i) for i in range(64)], 1.5)],
        "entries": [
            entry([(0, 0)] * 4, 1.5),
            entry([(1, 0), (0, 0), (0, 0), (0, 0)], 1.5),
            entry([(7, 0)] * 4, 1.5),
            entry([(64, 0)] * 4, 1.5),
            entry([(64, 0), (63, 0), (2, 0), (1, 0)], -3.0),
            entry([(3, 0), (2, 0), (5, 0), (1, 0)], 40.0),
            entry([(1, 1), (1, 1), (0, 0), (0, 0)], 1.5),
            entry([(1, 1), (1, -1), (0, 0), (0, 0)], 1.5),
            entry([(7, 3), (4, -2), (5, 5), (6, -4)], 1.5, conjugate=(2, 3)),
            entry([(2, 1), (3, -2), (3, 1)], 0.0),
            entry([(200, 150), (201, 150)], 2.0, conjugate=(1,)),
        ],
    }
    lines = [
        f' "{k}": [\n  ' + ",\n  ".join(map(json.dumps, v)) + "\n ]" for k, v in reference.items()
    ]
    Path(__file__).with_name("sphere_reference.json").write_text(
        "{\n" + ",\n".join(lines) + "\n}\n"
    )
