"""Time and measure `sphere.lattice` on the Heisenberg model at β = 1, h = 0 and chi = 48.

    python benchmarks/lattice.py

Each case is a fresh float64 process, and its first call includes compilation.
"""

import json
import sys

import jax
import jax.numpy as jnp
from harness import all_met, describe_machine, in_fresh_process, peak_megabytes, seconds

from workbench.sphere import lattice


def log_z(beta, h, lmax):
    return lattice(lambda c: beta * c, lambda theta: h * jnp.cos(theta), lmax=lmax, chi=48).log_z


def gradient(lmax):
    return jax.value_and_grad(log_z, (0, 1))(1.0, 0.0, lmax)[0]


def susceptibility(lmax):
    return jax.grad(jax.grad(log_z, 1), 1)(1.0, 0.0, lmax)


def timed(case, lmax):
    found = []
    cold, warm = (seconds(lambda: found.append(float(case(lmax)))) for _ in range(2))
    return {"value": f"{found[0]:.10f}", "cold": cold, "warm": warm, "megabytes": peak_megabytes()}


def compare():
    describe_machine()
    cases = [("gradient", "3"), ("gradient", "5"), ("susceptibility", "3")]
    target, *_ = [in_fresh_process(__file__, *case, x64=True) for case in cases]
    cold, megabytes = target["cold"], target["megabytes"]
    return all_met(
        [
            (cold < 20, f"value and gradient at lmax=3: {cold:.1f} s (under 20)"),
            (megabytes < 2000, f"the same: {megabytes:.0f} MB (under 2,000)"),
        ]
    )


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(not compare())
    jax.devices()
    cases = {case.__name__: case for case in (gradient, susceptibility)}
    print(json.dumps(timed(cases[sys.argv[1]], int(sys.argv[2]))))
