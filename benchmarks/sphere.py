"""Time and measure `sphere.Kernel`, beside quadax with one adaptive integral per entry.

    python benchmarks/sphere.py

Each case is a fresh float64 process. The weight is exp(t cos θ), at t = 1.5.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from harness import all_met, describe_machine, in_fresh_process, in_turns, peak_megabytes, seconds

from workbench.sphere import Kernel, first

T, D = 1.5, 64
DEGREES = {"distinct": np.arange(1, D + 1), "repeated": first(D)[0]}
SAMPLED_ENTRIES = 256


def field(t):
    return lambda theta, phi: jnp.exp(t * jnp.cos(theta))


def cold_and_warm(total):
    def work():
        return jax.value_and_grad(total)(T)

    cold = seconds(work)
    return {"cold": cold, "warm": in_turns({"": work}, 5)[""], "megabytes": peak_megabytes()}


def gradient(indexing):
    return cold_and_warm(lambda t: Kernel(DEGREES[indexing]).tensor(field(t)).sum())


def large(method):
    kernel = Kernel(*first(1024))
    vectors = np.random.default_rng(0).normal(size=(4, 1024))
    if method == "sum":
        return cold_and_warm(lambda t: kernel.sum(field(t)))
    return cold_and_warm(lambda t: kernel.contract(field(t), *vectors))


def dense(indexing):
    kernel = Kernel(DEGREES[indexing])
    tensor = jax.jit(lambda t: kernel.tensor(field(t)))
    fill = jax.jit(lambda t: jnp.full(kernel.shape, t))
    sides = {"fill": lambda: fill(T), "jit": lambda: tensor(T)}
    return in_turns(sides | {"eager": lambda: kernel.tensor(field(T))}, 25)


def peer(indexing):
    """Value and derivative, compiled once, at whichever of quadax's settings is quickest."""
    import quadax

    degrees = DEGREES[indexing]
    indices = np.random.default_rng(0).integers(D, size=(SAMPLED_ENTRIES, 4))
    kernel = Kernel(degrees)
    exact = jax.jvp(lambda t: kernel.entries(field(t), indices), (T,), (1.0,))

    def integrand(x, t, legs):
        def climb(n, state):
            before, here, found = state
            after = ((2 * n + 1) * x * here - n * before) / (n + 1)
            return here, after, jnp.where(legs == n, here, found)

        start = jnp.zeros(()), jnp.ones(()), jnp.zeros(4)
        legendre = jax.lax.fori_loop(0, int(degrees.max()) + 1, climb, start)[2]
        harmonics = legendre * jnp.sqrt((2 * legs + 1) / (4 * np.pi))
        return 2 * np.pi * harmonics.prod() * jnp.exp(t * x)

    def compiled(order):
        def entry(legs):
            def integral(t):
                options = {"epsabs": 1e-11, "epsrel": 1e-11, "order": order}
                return quadax.quadgk(integrand, [-1.0, 1.0], (t, legs), **options)[0]

            return jax.jvp(integral, (T,), (1.0,))

        work, legs = jax.jit(lambda legs: jax.lax.map(entry, legs)), degrees[indices]
        np.testing.assert_allclose(work(legs), exact, atol=1e-10)
        return lambda: work(legs)

    times = in_turns({order: compiled(order) for order in (21, 41, 61)}, 3)
    order = min(times, key=times.get)
    return {"order": order, "ms_per_entry": 1e3 * times[order] / SAMPLED_ENTRIES}


def compare():
    describe_machine()

    def run(*case):
        return in_fresh_process(__file__, *case, x64=True)

    checks = []
    for indexing in DEGREES:
        ours, times, theirs = (run(case, indexing) for case in ("gradient", "dense", "peer"))
        minutes, ratio = theirs["ms_per_entry"] * D**4 / 6e4, times["jit"] / times["fill"]
        print(f"  quadax would take {minutes:,.0f} minutes, EXTRAPOLATED from the sample")
        checks += [
            (ours["megabytes"] < 1000, f"{indexing}: {ours['megabytes']:.0f} MB (under 1,000)"),
            (ratio <= 2, f"{indexing}: the tensor takes {ratio:.2f} fills (at most 2)"),
        ]
    for method in ("sum", "contract"):
        megabytes = run("large", method)["megabytes"]
        checks.append((megabytes < 1000, f"{method}, D = 1,024: {megabytes:.0f} MB (under 1,000)"))
    return all_met(checks)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(not compare())
    jax.devices()
    cases = {case.__name__: case for case in (gradient, large, dense, peer)}
    print(json.dumps(cases[sys.argv[1]](sys.argv[2])))
