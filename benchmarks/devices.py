"""Each job on the CPU, and on a GPU if JAX sees one. Times are of a second call, once compiled."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import describe_machine, seconds
from harvester import harvester_model

import workbench as wb
from workbench.data import harvester


def jobs():
    """Made anew for each device, so that no array is left on another."""
    data, (image, psf, _) = harvester.runs(), wb.imaging.phantom((1024, 1024))
    network = wb.Neural("z", width=50, outputs=2)
    neural_ode = wb.UDE(lambda t, y, u, p: {"z": p.f}, {"z": 2}, {"f": network})
    starts = np.random.default_rng(0).normal(size=(100_000, 2))
    kernel = wb.sphere.Kernel(range(1, 65))
    total = jax.jit(
        jax.grad(lambda t: kernel.tensor(lambda theta: jnp.exp(t * jnp.cos(theta))).sum())
    )
    return {
        "fit, 10,000 series": lambda: wb.fit(harvester_model(), data, progress=False).loss,
        "solve, 100,000 members": lambda: wb.solve(neural_ode, {"z": starts}, [0, 10]).y,
        "sphere, gradient at D = 64": lambda: total(1.5),
        "deconvolve, 40 steps at 1,024²": lambda: (
            wb.deconvolve(image, psf, max_steps=40, progress=False).image
        ),
    }


if __name__ == "__main__":
    describe_machine()
    devices = dict.fromkeys([jax.devices("cpu")[0], jax.devices()[0]])
    if len(devices) == 1:
        print(f"JAX sees no GPU, so only the CPU is timed.\n{wb.doctor()}")
    on_cpu = {}
    for device in devices:
        with jax.default_device(device):
            for name, job in jobs().items():
                first, second = seconds(job), seconds(job)
                ratio = on_cpu.setdefault(name, second) / second
                print(
                    f"{device.device_kind}, {name}: {second:.2f} s, {ratio:.1f} times the CPU's "
                    f"speed ({first:.1f} s at first)",
                    flush=True,
                )
