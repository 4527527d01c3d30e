"""Time `solve` on a 2-50-2 neural ODE, beside a plain `vmap` of `diffeqsolve` and torchode.

    python benchmarks/ensemble.py

torchode comes with the extra "peers". Without it, that row is left out.
"""

import importlib.util
import json
import statistics
import sys
import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from harness import all_met, describe_machine, in_fresh_process, in_turns, peak_megabytes, seconds
from scipy.integrate import solve_ivp

import workbench as wb
from workbench.ude import examples

MEMBERS, CHECKED, MOST_ERROR = 10_000, 100, 1e-5
FIRST_TURNS = 3
TOLERANCES = [10 ** -(power / 4) for power in range(12, 28)]
MODEL, Y0, T = examples.pure(MEMBERS)
NETWORK = MODEL.params["net"]
WEIGHTS = [np.float32(leaf) for leaf in NETWORK.weights + NETWORK.biases]
STARTS = np.float32(np.column_stack(list(Y0.values())))


def slope(xp, weights, y):
    w1, w2, b1, b2 = weights
    return xp.tanh(y @ w1 + b1) @ w2 + b2


def loosest_tolerance(paths):
    """At which `paths(starts, tolerance)` is within `MOST_ERROR` of SciPy, as an RMS."""
    options = {"method": "DOP853", "t_eval": T, "rtol": 1e-11, "atol": 1e-12}
    exact = [
        solve_ivp(lambda _, y: slope(np, WEIGHTS, y), T[[0, -1]], y0, **options).y.T
        for y0 in np.float64(STARTS[:CHECKED])
    ]
    for tolerance in TOLERANCES:
        if np.sqrt(np.mean((np.asarray(paths(tolerance))[:CHECKED] - exact) ** 2)) < MOST_ERROR:
            return tolerance
    raise SystemExit("No tolerance is fine enough.")


def ours(model, starts, tolerance):
    y0 = {"x": starts[:, 0], "v": starts[:, 1]}
    y = wb.solve(model, y0, T, rtol=tolerance, atol=tolerance).y
    return jnp.stack([y["x"], y["v"]], axis=-1)


def plain(weights, starts, tolerance):
    def one(y0):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda _, y, weights: slope(jnp, weights, y)),
            diffrax.Tsit5(),
            *(T[0], T[-1], None, y0, weights),
            saveat=diffrax.SaveAt(ts=T),
            stepsize_controller=diffrax.PIDController(tolerance, tolerance),
            # As few steps and checkpoints as serve, which is its quickest setting.
            adjoint=diffrax.RecursiveCheckpointAdjoint(24),
            max_steps=64,
        ).ys

    with jax.default_matmul_precision("highest"):  # A GPU's default could not reach the error.
        return jax.vmap(one)(starts)


SIDES = {"ours": (ours, MODEL), "vmap": (plain, WEIGHTS)}


def tolerances():
    def loosest(paths, parameters):
        return loosest_tolerance(lambda tolerance: paths(parameters, STARTS, tolerance))

    return {"ours": loosest(ours, MODEL), "vmap": loosest(jax.jit(plain), WEIGHTS)}


def jax_sides(name, tolerance):
    (paths, parameters), tolerance = SIDES[name], float(tolerance)
    forward = jax.jit(lambda p, starts: paths(p, starts, tolerance))
    gradient = jax.jit(jax.grad(lambda p, starts: jnp.mean(forward(p, starts) ** 2)))
    sides = {
        f"{name} forward": lambda: forward(parameters, STARTS),
        f"{name} gradient": lambda: gradient(parameters, STARTS),
    }
    return sides | (
        {"ours without jit": lambda: ours(MODEL, STARTS, tolerance)} if paths is ours else {}
    )


def torchode_sides():
    import torch
    import torchode

    weights = [torch.tensor(leaf, requires_grad=True) for leaf in WEIGHTS]
    term = torchode.ODETerm(lambda _, y: slope(torch, weights, y))
    problem = torchode.InitialValueProblem(
        torch.tensor(STARTS), t_eval=torch.tensor(np.float32(T)).repeat(MEMBERS, 1)
    )

    def paths(tolerance):
        controller = torchode.IntegralController(tolerance, tolerance, term=term)
        solver = torchode.AutoDiffAdjoint(
            torchode.Tsit5(term), controller, backprop_through_step_size_control=False
        )
        return solver.solve(problem).ys

    forward = torch.no_grad()(paths)
    tolerance = loosest_tolerance(forward)
    return {
        "torchode forward": lambda: forward(tolerance),
        "torchode gradient": lambda: torch.autograd.grad(paths(tolerance).square().mean(), weights),
    }


def speed(our_tolerance, their_tolerance):
    sides = jax_sides("ours", our_tolerance) | jax_sides("vmap", their_tolerance)
    if importlib.util.find_spec("torchode"):
        sides |= torchode_sides()
    return in_turns(sides, 9)


def first_gradient(name, tolerance):
    """In a process that has traced and compiled nothing."""
    work = jax_sides(name, tolerance)[f"{name} gradient"]
    held, began = peak_megabytes(), time.process_time()
    took = seconds(work)
    processor, added = time.process_time() - began, peak_megabytes() - held
    return {"seconds": took, "processor seconds": processor, "added megabytes": added}


def million():
    model, y0, t = examples.pure(1_000_000)
    solutions = []
    took = seconds(lambda: solutions.append(wb.solve(model, y0, t[[0, -1]])))
    return {"seconds": took, "solved": int(solutions[0].ok.sum()), "megabytes": peak_megabytes()}


def compare():
    describe_machine()
    found = {name: str(x) for name, x in in_fresh_process(__file__, "tolerances").items()}
    times = in_fresh_process(__file__, "speed", found["ours"], found["vmap"])
    large = in_fresh_process(__file__, "million")
    turns = [
        [in_fresh_process(__file__, "first", name, found[name])["seconds"] for name in SIDES]
        for _ in range(FIRST_TURNS)
    ]
    ratio = statistics.median(our / their for our, their in turns)
    checks = [(ratio <= 1, f"first gradient: {ratio:.2f} of vmap's time (at most 1)")]
    for work in ("forward", "gradient"):
        if peer := times.get(f"torchode {work}"):
            print(f"  {work}: {peer / times[f'ours {work}']:.2f} times as fast as torchode")
        ratio = times[f"vmap {work}"] / times[f"ours {work}"]
        checks.append((ratio >= 1, f"{work}: {ratio:.2f} times as fast as vmap (at least 1)"))
    fits = large["megabytes"] < 1500 and large["solved"] == 1_000_000
    return all_met([*checks, (fits, f"a million: {large['megabytes']:.0f} MB (under 1,500)")])


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(not compare())
    jax.devices()
    cases = {"tolerances": tolerances, "speed": speed, "first": first_gradient, "million": million}
    print(json.dumps(cases[sys.argv[1]](*sys.argv[2:])))
