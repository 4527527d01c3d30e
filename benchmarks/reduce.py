"""Reduce a million members of 1,000 samples each to their RMS, with and without jit.

python benchmarks/reduce.py
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from harness import all_met, describe_machine, in_fresh_process, peak_megabytes, seconds

import workbench as wb

MEMBERS, MOST_MEGABYTES, MOST_ERROR = 1_000_000, 1000, 1e-4
T = np.linspace(0, 10, 1000)
MODEL = wb.UDE(lambda t, y, u, p: {"x": y.v, "v": -(p.w**2) * y.x}, ["x", "v"], {"w": 1})


def rms(frequencies):
    def reduce(t, y):
        return {"rms": jnp.sqrt(jnp.mean(y.x**2))}

    solution = wb.solve(MODEL, {"x": 1, "v": 0}, T, params={"w": frequencies}, reduce=reduce)
    return solution.summary["rms"]


def million(how):
    work, found = jax.jit(rms) if how == "jit" else rms, []
    frequencies = np.linspace(0.5, 2, MEMBERS)
    took = seconds(lambda: found.append(np.asarray(work(frequencies))))
    exact = np.sqrt(np.mean(np.cos(np.outer(frequencies[::997], T)) ** 2, axis=1))
    error = float(np.abs(found[0][::997] - exact).max())
    solved = int(np.isfinite(found[0]).sum())
    return {"seconds": took, "solved": solved, "error": error, "megabytes": peak_megabytes()}


def check(how):
    found = in_fresh_process(__file__, how)
    right = found["solved"] == MEMBERS and found["error"] < MOST_ERROR
    line = f"{how}: {found['megabytes']:.0f} MB (under {MOST_MEGABYTES:,})"
    return right and found["megabytes"] < MOST_MEGABYTES, line


if __name__ == "__main__":
    if len(sys.argv) == 1:
        describe_machine()
        sys.exit(not all_met([check("eager"), check("jit")]))
    print(json.dumps(million(sys.argv[1])))
