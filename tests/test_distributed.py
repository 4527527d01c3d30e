"""Four virtual devices, and two real processes on loopback, against one device."""

import functools
import os
import socket
import subprocess
import sys

import distributed_job
import jax
import numpy as np
import pytest
from systems import decay_data, decay_model, fit

import workbench as wb

# One job's series share a start that does not suit them all.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The error in .* times the data")]
PATIENCE = 400


def launch(job, folder, processes=1, devices=1):
    """Each process's exit code and errors."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    command = [sys.executable, distributed_job.__file__, job, folder]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    logs, running = [folder / f"{rank}.log" for rank in range(processes)], []
    for rank, log in enumerate(logs):
        with log.open("w") as output:
            arguments = [str(rank), port] * (processes > 1)
            running.append(subprocess.Popen(command + arguments, env=environment, stderr=output))
    try:
        return [(x.wait(PATIENCE), log.read_text()) for x, log in zip(running, logs, strict=True)]
    finally:
        for process in running:
            process.kill()
            process.wait()


def results(job, folder, processes=1, devices=1):
    for code, errors in launch(job, folder, processes, devices):
        assert code == 0, errors
    return [wb.load(folder / f"{rank}.safetensors") for rank in range(processes)]


@functools.cache
def on_one_device():
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return distributed_job.everything(None)


@pytest.mark.parametrize(("processes", "devices"), [(1, 4), (2, 1)])
def test_results_equal_one_devices_to_rounding(processes, devices, tmp_path):
    for found in results("everything", tmp_path, processes, devices):
        for name, expected in on_one_device().items():
            np.testing.assert_allclose(found[name], expected, rtol=1e-7, err_msg=name)


def test_a_killed_process_ends_the_other_and_one_process_resumes(tmp_path, float64):
    (code, errors), (killed, _) = launch("killed", tmp_path, processes=2)
    assert (killed, bool(code)) == (-9, True)
    assert "Another process of this job has ended" in errors
    resumed = distributed_job.checkpointed(tmp_path)
    unbroken = fit(decay_model(wb.Param(1)), decay_data(series=301, noise=0.02))
    assert resumed == pytest.approx({"k": unbroken.params["k"], "first step": 5}, rel=1e-7)


def test_two_processes_resume_the_checkpoint_of_one(tmp_path, float64):
    def stop(progress):
        if progress.step == 3:
            raise StopIteration

    call = functools.partial(fit, decay_model(wb.Param(1)), decay_data(series=301, noise=0.02))
    call(checkpoint=tmp_path / "run.safetensors", callback=stop)
    for found in results("checkpointed", tmp_path, processes=2, devices=2):
        assert found == pytest.approx({"k": call().params["k"], "first step": 4}, rel=1e-7)


def test_a_refusal_in_one_process_reaches_the_other(tmp_path):
    for code, errors in launch("refused", tmp_path, processes=2):
        assert code
        assert "window must be a whole number" in errors
