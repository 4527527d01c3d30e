import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from systems import reference

from workbench.data import harvester

README = Path(__file__).parents[1] / "README.md"


def python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_changes_no_setting_and_starts_nothing():
    code = """
import sys, jax
from jax._src import xla_bridge
before = dict(jax.config.values)
import workbench as wb
wb.UDE(lambda t, y, u, p: {"x": p.f}, ["x"], {"f": wb.Neural("x"), "k": wb.Param(1)})
changed = [name for name, value in before.items() if jax.config.values[name] != value]
print(changed, xla_bridge.backends_are_initialized(), {"matplotlib", "ipywidgets"} & {*sys.modules})
"""
    assert python(code).strip() == "[] False set()"


def test_the_example_in_the_readme_runs_and_fits(tmp_path):
    example = re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1]
    output = python(example, cwd=tmp_path)
    assert "Fit: converged" in output
    assert abs(float(re.search(r"gain +(\S+)", output)[1]) - 1) < 0.01


def test_the_harvester_data_solve_their_equation():
    data = harvester.runs(1, noise=0)
    (a,), (b,), (omega,) = data.constants.values()

    def slope(t, y):
        x, v = y
        known = 0.2 * v + x + 0.5 * x**3 + 0.05 * x**5 + 0.005 * x**7
        return v, a * np.cos(omega * t) + b * np.sin(
            omega * t
        ) - known - 0.4 * x**2 * v - 0.15 * np.tanh(3 * v)

    path = np.array([data.observed["x"], data.observed["v"]])
    np.testing.assert_allclose(path, reference(slope, [path[:, 0]], data.t)[0], atol=1e-7)
