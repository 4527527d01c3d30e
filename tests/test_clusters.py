"""Schedulers, containers and killed processes, as mocks and in processes of our own."""

import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from workbench.runtime import cgroups, devices, limits


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    def write(group, files):
        for name, content in (files | {"groups": group}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(cgroups, "PROCESS_CGROUPS", tmp_path / "groups")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    devices._most_threads.cache_clear()
    yield write
    devices._most_threads.cache_clear()


@pytest.mark.parametrize(
    ("environment", "tasks"),
    [
        ({"SLURM_TASKS_PER_NODE": "4"}, 1),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": "1"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": "2"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 8),
    ],
)
def test_the_tasks_on_a_node_share_its_memory(environment, tasks, cgroup, monkeypatch):
    cgroup("0::/job", {"job/memory.max": 9000, "job/memory.current": 1000})
    held = SimpleNamespace(rss=100, vms=0, data=0)
    monkeypatch.setattr(psutil, "Process", lambda: SimpleNamespace(memory_info=lambda: held))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=16_000))
    monkeypatch.setattr(limits.os, "environ", environment | {"SLURM_MEM_PER_NODE": "64"})
    machine, group, slurm, *_ = (free for free, _ in limits.host_rooms())
    assert (machine, group, slurm) == (16_000 / tasks, 8000 / tasks, 2**26 / tasks - 100)


@pytest.mark.parametrize(
    ("group", "files", "threads"),
    [
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("4:cpu,cpuacct:/job", {"cpu/cpu.cfs_quota_us": 2000, "cpu/cpu.cfs_period_us": 1000}, 2),
        ("4:cpu,cpuacct:/job", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1000}, 6),
    ],
)
def test_threads_keep_within_a_cpu_quota(group, files, threads, cgroup, monkeypatch):
    cgroup(group, files)
    monkeypatch.setattr(devices.os, "sched_getaffinity", lambda _: range(6), raising=False)
    assert devices.thread_count() == threads


@pytest.mark.slow
def test_sigterm_ends_a_distributed_job_that_has_no_checkpoint():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = f"""
import signal, jax
import workbench as wb
jax.distributed.initialize({address!r}, 1, 0, coordinator_bind_address={address!r})
wb.solve(wb.UDE(lambda t, y, u, p: {{"x": -y.x}}, ["x"], {{}}), {{"x": 1.0}}, [0, 1])
signal.raise_signal(signal.SIGTERM)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == -signal.SIGTERM, done.stderr


def test_the_compilation_cache_outlives_a_writer_that_was_killed(tmp_path):
    (tmp_path / "jit_cut-0-cache").write_bytes(b"half")
    whole = [tmp_path / "jit_whole-0-cache", tmp_path / "jit_whole-0-atime"]
    for file in whole:
        file.write_bytes(bytes(8))
    script = f"""
import pathlib, jax
from workbench.runtime.compilation import keep_on_disk
keep_on_disk(pathlib.Path({str(tmp_path)!r}), 10**8)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_raise_persistent_cache_errors", True)
jax.jit(jax.lax.sin)(1.0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("jit_sin*"))) == 2
    assert all(file.exists() for file in whole)
