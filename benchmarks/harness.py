"""What the benchmarks share: fresh processes, the clock, and the verdict."""

import json
import os
import resource
import statistics
import subprocess
import sys
import time

import jax


def in_fresh_process(script, *arguments, x64=False, **variables):
    """The JSON that `script` prints. It has no compilation cache unless `variables` say so."""
    cold = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_ENABLE_X64": str(x64)}
    cold.pop("JAX_COMPILATION_CACHE_DIR", None)
    done = subprocess.run(
        [sys.executable, script, *arguments], env=cold | variables, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    result = json.loads(done.stdout)
    parts = (f"{k} {v:.3g}" if isinstance(v, float) else f"{k} {v}" for k, v in result.items())
    print(f"{' '.join(arguments)}: {', '.join(parts)}", flush=True)
    return result


def peak_megabytes():
    """Of this whole process."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def seconds(work):
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def in_turns(sides, rounds):
    """Each side's median time once compiled. In turns, so that a noisy machine slows them all."""
    times = [{name: seconds(work) for name, work in sides.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(each[name] for each in times[1:]) for name in sides}


def describe_machine():
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores")


def all_met(checks):
    for met, line in checks:
        print(f"  {'met   ' if met else 'MISSED'} {line}")
    return all(met for met, _ in checks)
