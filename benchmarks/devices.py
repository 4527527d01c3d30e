"""Each job on a GPU, beside plain Diffrax or JAX there, and checked against the CPU's answer.

    python benchmarks/devices.py [fit adam ensemble tensor deconvolution] [--series N]

Without a GPU it runs on the CPU alone. "First" times count compilation, and the others do not.
"""

import argparse
import sys
import time

import adam
import ensemble
import harvester
import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.special
from harness import all_met, describe_machine, in_turns, seconds

import workbench as wb
from workbench.data.harvester import runs

SOONER_THAN_CPU = 10


def on_cpu(work):
    with jax.default_device(jax.devices("cpu")[0]):
        return work()


def agreement(job, found, expected, most):
    found, expected = (
        np.hstack([np.ravel(x) for x in jax.tree.leaves(y)]) for y in (found, expected)
    )
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    return error <= most, f"{job} differs from the CPU's by {error:.1e} (at most {most:g})"


def race(job, ours, peer):
    first = [seconds(work) for work in (ours, peer)]
    times = in_turns({"ours": ours, "peer": peer}, 5)
    print(
        f"{job}: {1e3 * times['ours']:.1f} ms against the peer's {1e3 * times['peer']:.1f} ms; "
        f"first {first[0]:.1f} s against {first[1]:.1f} s",
        flush=True,
    )


def learnt_term(model):
    return model.params["missing"](*np.random.default_rng(0).uniform(-1, 1, (2, 200)))


def fit(options):
    data = runs(options.series)

    def twice():
        return [harvester.timed_fit(data, 0, progress=False) for _ in range(2)]

    (result, first, steps), (_, again, _) = twice()
    (expected, cpu_first, _), (_, cpu_again, _) = on_cpu(twice)
    early = harvester.first_at_target(steps, harvester.scorer(lambda net: lambda y: net(*y)))
    peer = harvester.time_peer(argparse.Namespace(seed=0, peer_batch=64))["to_target"]
    print(f"fit: RMSE 0.002 in {early:.1f} s against the peer's {peer:.1f} s")
    print(f"fit: done in {again:.2f} s against the CPU's {cpu_again:.2f} s", end="; ")
    print(f"first {first:.1f} s against {cpu_first:.1f} s", flush=True)
    yield agreement("the learnt term", learnt_term(result.model), learnt_term(expected.model), 1e-2)
    if jax.default_backend() != "cpu":
        sooner = cpu_again / again
        line = f"the fit ends {sooner:.1f} times sooner than the CPU's (at least {SOONER_THAN_CPU})"
        yield sooner >= SOONER_THAN_CPU, line


def adam_step(_):
    ours, theirs = adam.milliseconds()
    print(f"Adam's step: {ours:.1f} ms against the peer's {theirs:.1f} ms", flush=True)

    def some_steps():
        options = {"batch_size": adam.BATCH, "window": 101, "max_steps": 10, "progress": False}
        return wb.fit(
            harvester.harvester_model(), runs(adam.SERIES), method="adam", **options
        ).model

    yield agreement("Adam's term", learnt_term(some_steps()), learnt_term(on_cpu(some_steps)), 1e-3)


def ensemble_gradient(_):
    def side(name):
        return ensemble.jax_sides(name, tolerances[name])[f"{name} gradient"]

    tolerances = ensemble.tolerances()
    race("ensemble's gradient", ours := side("ours"), side("vmap"))
    yield agreement("the ensemble's gradient", ours(), on_cpu(lambda: side("ours")()), 1e-3)


def tensor(_):
    degrees = np.arange(1, 65)
    cosines, weights = scipy.special.roots_legendre(160)
    values = scipy.special.sph_harm_y(degrees, 0, np.arccos(cosines)[:, None], 0).real

    def plain(t):
        pairs = jnp.einsum("qi,qj->qij", values, values).reshape(len(values), -1)
        return (pairs.T * (2 * np.pi * weights * jnp.exp(t * cosines))) @ pairs

    def kernel(t):
        return wb.sphere.Kernel(degrees).tensor(lambda theta: jnp.exp(t * jnp.cos(theta)))

    def gradient_of(dense):
        # Of the squares, since XLA could take a plain sum without ever forming the tensor.
        compiled = jax.jit(jax.grad(lambda t: jnp.sum(dense(t) ** 2)))
        return lambda: compiled(1.5)

    with jax.enable_x64(True):
        race("D = 64 tensor's gradient", ours := gradient_of(kernel), peer := gradient_of(plain))
        np.testing.assert_allclose(ours(), peer(), rtol=1e-9)
        yield agreement("the tensor's gradient", ours(), on_cpu(gradient_of(kernel)), 1e-10)


def deconvolution(_):
    (image, psf, _), steps = wb.imaging.phantom((1024, 1024)), 40
    measured, optimiser = np.float32(image / image.mean()), optax.lbfgs(memory_size=5)
    kernel = np.zeros_like(measured)
    kernel[: psf.shape[0], : psf.shape[1]] = psf / psf.sum()
    kernel = np.roll(kernel, [-(size // 2) for size in psf.shape], (0, 1))

    @jax.jit
    def plain(measured, kernel):
        """The same loss and unknowns, all steps in one compiled loop, and no margin."""
        transfer = jnp.fft.rfft2(kernel)

        def loss(root):
            blurred = jnp.fft.irfft2(jnp.fft.rfft2(root**2) * transfer).clip(min=1e-6)
            return jnp.sum(blurred - measured * jnp.log(blurred))

        def step(_, carry):
            root, state = carry
            value, grad = optax.value_and_grad_from_state(loss)(root, state=state)
            change, state = optimiser.update(
                grad, state, root, value=value, grad=grad, value_fn=loss
            )
            return root + change, state

        root = jnp.sqrt(measured + 1e-3)
        return jax.lax.fori_loop(0, steps, step, (root, optimiser.init(root)))[0] ** 2

    def ours():
        return wb.deconvolve(image, psf, max_steps=steps, tolerance=0, progress=False).image

    race(
        f"deconvolution, {steps} steps at 1,024²", ours, lambda: np.asarray(plain(measured, kernel))
    )
    yield agreement("the deconvolution", ours(), on_cpu(ours), 2e-2)


JOBS = {
    "fit": fit,
    "adam": adam_step,
    "ensemble": ensemble_gradient,
    "tensor": tensor,
    "deconvolution": deconvolution,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=", ".join(JOBS))
    parser.add_argument("--series", type=int, default=10_000, help="the size of the fit")
    options, began = parser.parse_args(), time.perf_counter()
    describe_machine()
    if jax.default_backend() == "cpu":
        print(f"JAX sees no GPU, so the CPU is compared with itself.\n{wb.doctor()}")
    met = [all_met(list(JOBS[job](options))) for job in options.jobs]
    print(f"It took {time.perf_counter() - began:.0f} s.")
    sys.exit(not all(met))
