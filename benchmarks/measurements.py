"""Default `fit` and `discover` on public measurements, through the public API alone.

    WORKBENCH_DATA=folder python benchmarks/measurements.py [silverbox tanks ...]

docs/benchmarks.md says where the files are from. Test data are scored last, and choose nothing.
"""

import functools
import os
import statistics
import sys
import time
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import sympy
from harness import all_met, describe_machine

import workbench as wb

DATA = Path(os.environ.get("WORKBENCH_DATA", "data"))
SILVERBOX_STEPS = 32  # What fits, with room to spare, into the minute that is allowed.
fit = functools.partial(wb.fit, progress=False)


def silverbox():
    def duffing(t, y, u, p):
        force = u.u + p.offset - p.d * y.v - p.a * y.y - p.b * y.y**3 + p.missing
        return {"y": y.v, "v": force / p.m}

    start = time.perf_counter()
    roles = {"observed": {"y": "V2"}, "inputs": {"u": "V1"}}
    data = wb.read_table(DATA / "silverbox/SNLS80mV.csv", dt=1 / 610.35, **roles)
    train = data.window(40650, 105712)
    rough = {"m": 5e-6, "d": 2e-4, "a": 1, "b": 3, "offset": 0}
    physics = {name: wb.Param(value) for name, value in rough.items()}
    candidates = {"Duffing": 0, "Duffing and a network": wb.Neural("y", "v", "u", width=8)}
    models = {
        name: wb.UDE(duffing, ["y", "v"], physics | {"missing": missing})
        for name, missing in candidates.items()
    }
    errors = {}
    for name, model in models.items():
        trial = fit(model, train.window(0, 8000), max_steps=SILVERBOX_STEPS).model
        errors[name] = wb.predict(trial, train.window(-4000, None), warmup=50).rmse["y"]
        print(f"{name}: {1e3 * errors[name]:.3f} mV within the training range")
    chosen = time.perf_counter()
    model = fit(models[min(errors, key=errors.get)], train, max_steps=SILVERBOX_STEPS).model
    seconds = time.perf_counter() - start
    choosing = f"{chosen - start:.0f} s to choose"
    yield seconds < 60, f"Silverbox in {seconds:.0f} s, of which {choosing} (under 60)"
    tests = {
        "multisine": (105712, 127400, 0.25),
        "arrow": (100, 40575, 0.3),
        "no extrapolation": (100, 32100, 0.25),
    }
    for name, (first, end, target) in tests.items():
        error = 1e3 * wb.predict(model, data.window(first, end), warmup=50).rmse["y"]
        yield error <= target, f"Silverbox, {name}: {error:.3f} mV (at most {target})"


def tanks():
    def flows(t, y, u, p):
        upper, lower = (jnp.sqrt(jnp.maximum(level, 1e-6)) for level in (y.x1, y.x2))
        return {
            "x1": p.k4 * u.u - p.k1 * upper + p.missing[0],
            "x2": p.k2 * upper - p.k3 * lower + p.missing[1],
        }

    path = DATA / "cascaded_tanks/dataBenchmark.csv"
    train, test = (
        wb.read_table(
            path, dt=4, observed={"x2": f"y{x}"}, inputs={"u": f"u{x}"}, interpolation="hold"
        )
        for x in ("Est", "Val")
    )
    params = {f"k{number}": wb.Param(0.05, lower=0) for number in (1, 2, 3, 4)}
    model = wb.UDE(flows, ["x1", "x2"], params | {"missing": wb.Neural("x1", "x2", "u", outputs=2)})
    result = fit(model, train, seeds=5)
    errors = [wb.predict(member.model, test, warmup=50).rmse["x2"] for member in result.members]
    median, together = statistics.median(errors), wb.predict(result, test, warmup=50).rmse["x2"]
    yield median <= 0.35, f"Tanks: median {median:.3f} V of {np.round(errors, 2)} (at most 0.35)"
    yield together <= 0.3, f"Tanks, five seeds together: {together:.3f} V (at most 0.3)"


def lynx():
    def lotka_volterra(t, y, u, p):
        return {
            "hare": (p.alpha - p.beta * y.lynx) * y.hare,
            "lynx": (p.delta * y.hare - p.gamma) * y.lynx,
        }

    names, rough = ["hare", "lynx"], {"alpha": 1, "beta": 0.05, "gamma": 1, "delta": 0.05}
    data = wb.read_table(DATA / "lynx_hare/hudson-bay-lynx-hare.csv", time="Year", observed=names)
    model = wb.UDE(lotka_volterra, names, {name: wb.Param(x, lower=0) for name, x in rough.items()})
    found = np.array(list(fit(model, data, log=True).params.values()))
    gap = np.abs(found / [0.5402, 0.0272, 0.7964, 0.0237] - 1).max()
    yield gap <= 0.01, f"lynx and hare: {found.round(4)}, {gap:.2%} from SciPy's (at most 1%)"


def circuit():
    def ringing(t, y, u, p):
        return {"V": y.rate, "rate": -2 * p.decay * y.rate - p.omega**2 * (y.V - p.level)}

    data = wb.read_table(DATA / "instruments/tektronix_rlc.csv", time=3, observed={"V": 4})
    rough = {"omega": wb.Param(1.5e5), "decay": wb.Param(1e4), "level": wb.Param(8)}
    found = fit(
        wb.UDE(ringing, ["V", "rate"], rough), data.window(np.argmax(data.t >= 0), None)
    ).params
    frequency = np.sqrt(found["omega"] ** 2 - found["decay"] ** 2) / (2 * np.pi)
    for name, value, listed in [("frequency", frequency, 33_900), ("decay", found["decay"], 5808)]:
        yield abs(value / listed - 1) <= 0.01, f"RLC {name}: {value:.0f} /s (within 1% of {listed})"


def formula():
    def known(t, y, u, p):
        return {"prey": 1.3 * y.prey + p.missing[0], "predator": p.missing[1] - 1.8 * y.predator}

    names, right = ["prey", "predator"], 0
    data = wb.read_table(DATA / "lotka_volterra/ude_paper_samples.csv", time="t", observed=names)
    for seed in range(10):
        model = wb.UDE(known, names, {"missing": wb.Neural(*names, outputs=2, seed=seed)})
        law = wb.discover(fit(model, data, seed=seed), "missing", progress=False)
        rates = [x / sympy.Mul(*sympy.symbols(names)) for x in law.expression]
        right += all(
            x.is_number and abs(x / true - 1) <= 0.02
            for x, true in zip(rates, (-0.9, 0.8), strict=True)
        )
        print(f"seed {seed}: {law.model.params['missing']}", flush=True)
    yield right >= 9, f"Lotka-Volterra's two terms for {right} of 10 seeds (at least 9)"


if __name__ == "__main__":
    if not DATA.is_dir():
        sys.exit("Set WORKBENCH_DATA to a folder with the files that docs/benchmarks.md lists.")
    describe_machine()
    warnings.filterwarnings("ignore", "The data cannot pin down")  # Only predictions are scored.
    parts = sys.argv[1:] or ["silverbox", "tanks", "lynx", "circuit", "formula"]
    met = [all_met(list(globals()[part]())) for part in parts]
    sys.exit(not all(met))
