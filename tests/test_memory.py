"""The budget: where it comes from, and what jobs do about it."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from systems import decay_data, decay_model, drag_data, drag_model, fit

import workbench as wb
from workbench.runtime import limits
from workbench.runtime.memory import COMPILER_BYTES, Budget, parse_limit, resident_bytes

linux = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")


@pytest.mark.parametrize(
    ("given", "size"),
    [("2GB", 2e9), ("1.5 g", 1.5e9), ("512MiB", 2**29), ("100kb", 1e5), (4096, 4096), (3e9, 3e9)],
)
def test_a_limit_is_a_size_or_a_count_of_bytes(given, size):
    assert parse_limit(given) == size


@pytest.mark.parametrize("given", ["lots", "2 GB free", "-1GB", 0, True, float("nan"), "0GB"])
def test_any_other_limit_is_refused(given):
    with pytest.raises(wb.WorkbenchError, match="memory_limit must be a size"):
        fit(decay_model(wb.Param(1)), decay_data(), memory_limit=given)


@pytest.mark.parametrize(
    ("group", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": 900_000_000,
                "job/memory.current": 500_000_000,
                "job/memory.stat": "anon 1\ninactive_file 100000000",
            },
        ),
        (
            "5:cpu:/other\n4:memory:/job",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": 700_000_000,
                "memory/job/memory.usage_in_bytes": 200_000_000,
            },
        ),
    ],
    ids=["v2, limited above", "v1"],
)
def test_the_budget_follows_the_cgroup(group, files, tmp_path, monkeypatch):
    for name, content in (files | {"groups": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "_PROCESS_CGROUPS", tmp_path / "groups")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    assert Budget.now().size == 500e6 - COMPILER_BYTES
    with pytest.raises(wb.MemoryLimitError, match="300 MB is free under the cgroup's limit"):
        wb.sphere.Kernel(range(100)).tensor(lambda theta, phi: 1.0)


def test_the_budget_follows_slurm_unless_a_limit_overrides_it(monkeypatch):
    Budget.now()
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", str(int((resident_bytes() + 600e6) / 2**21)))
    assert Budget.now().size == pytest.approx(600e6 - COMPILER_BYTES, abs=20e6)
    with pytest.warns(wb.WorkbenchWarning, match="allows that, but only .* Slurm"):
        Budget.now("2GB").require(1e9, "A job")


@linux
def test_under_ulimit_v_a_job_runs_or_is_refused_and_is_never_killed():
    script = """
import resource, jax, jax.numpy as jnp, psutil, workbench as wb
from workbench.runtime.devices import thread_count
jax.config.update("jax_enable_x64", True)
jax.devices()
limit = psutil.Process().memory_info().vms + int(900e6 + 75e6 * (thread_count() + 2))
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for D in (64, 96):
    kernel = wb.sphere.Kernel(range(1, D + 1))
    try:
        print(jax.grad(lambda t: kernel.tensor(lambda a, b: jnp.exp(t * jnp.cos(a))).sum())(1.5))
    except wb.MemoryLimitError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    gradient, refusal = done.stdout.splitlines()
    assert float(gradient) == pytest.approx(2719381.2840785463, rel=1e-11)
    assert "ulimit -v" in refusal


def test_a_fit_is_refused_with_a_limit_that_fits_and_then_narrows_its_tiles():
    model, data, options = drag_model(), drag_data(), {"max_steps": 3, "window": 41}
    with pytest.raises(wb.MemoryLimitError, match="Fitting 26 parameters") as refusal:
        fit(model, data, memory_limit="100kB", **options)
    enough = re.search('memory_limit="(.*)" would fit', str(refusal.value))[1]
    tight, free = fit(model, data, memory_limit=enough, **options), fit(model, data, **options)
    np.testing.assert_allclose(tight.history["loss"], free.history["loss"], rtol=1e-2)


@pytest.mark.parametrize(
    ("width", "series", "limit", "advice"),
    [(4000, 8, "1GB", 'method="adam"'), (300, 50_000, "200MB", "batch_size=128")],
)
def test_a_refused_fit_names_a_setting_that_would_fit(width, series, limit, advice):
    model, data = decay_model(wb.Neural("x", width=width)), decay_data(series=series)
    with pytest.raises(wb.MemoryLimitError, match=f"Use {advice}"):
        fit(model, data, method="gauss-newton", memory_limit=limit)


def test_data_too_large_for_the_budget_are_refused_first():
    with pytest.raises(wb.MemoryLimitError, match="Laying out 160 samples"):
        fit(decay_model(wb.Param(1)), decay_data(), memory_limit=1000)


def measure(job, size):
    script = Path(__file__).with_name("measure_memory.py")
    done = subprocess.run([sys.executable, script, job, str(size)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [int(number) for number in done.stdout.split()]


# The two sizes of a job need about 130 MB and ten times that.
SIZES = {
    "fit_series": [13_000, 150_000],
    "fit_by_adam": [15_000, 170_000],
    "solve": [100_000, 1_800_000],
    "tensor": [70, 127],
    "tensor_gradient": [68, 127],
    "contract": [20_000, 102_400],
    "deconvolve": [1100, 3600],
    "fit_weights": [500],
    "predict": [12_000],
    "solve_gradient": [16_000],
}


@linux
@pytest.mark.slow
@pytest.mark.parametrize(("job", "size"), [(job, n) for job, sizes in SIZES.items() for n in sizes])
def test_an_estimate_is_near_the_measured_rise(job, size):
    rise, estimate = measure(job, size)
    assert rise > 100e6
    assert 0.8 < estimate / rise < 2


@linux
@pytest.mark.slow
def test_memory_levels_off_over_50_redefinitions_of_a_model():
    held = measure("redefinitions", 50)
    assert held[-1] - held[-21] < 0.25 * (held[10] - held[0])
