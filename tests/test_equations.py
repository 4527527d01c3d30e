"""Equations typed as text, and the panel that takes them from a file to a fit."""

import hashlib
from datetime import datetime

import equinox as eqx
import numpy as np
import pytest
from bs4 import BeautifulSoup
from systems import reference

import workbench as wb
from workbench.ude.equations import Equations
from workbench.ui.typed_model import TypedModel
from workbench.ui.typesetting import typeset

DATA = wb.Dataset.from_arrays([0, 1], {"x": [2, 1]}, inputs={"power": [1, 1]})


def from_python(typed):
    names = {}
    imports = "import jax.numpy as jnp, numpy as np, workbench as wb\n"
    exec(imports + typed.python(typed.model), names)
    return names["model"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x' = -x^2 + 2^-1 - (3 - power) - -x", -9 + 0.5 - (3 - 5) + 3),
        ("dx/dt = 12/x/2 + 12/(x/2) + 2^x^2 + (2^x)^2  # a remark", 2 + 8 + 512 + 64),
        ("x' = (-x)**3 × max(t, 010) − ln(x)*cos(pi)", -270 + np.log(3)),
        ("y = lambda*x\nin = y + µ\nx' = in*y + _a\nlambda ~ 2", 7 * 6 + 1),
    ],
)
def test_the_model_and_its_python_compute_what_was_typed(text, expected):
    typed = TypedModel(text, DATA)
    for model in (typed.model, from_python(typed)):
        slope = Equations(model, ("power",)).slope(7.0, np.array([3.0]), np.array([5.0]))
        assert slope[0] == pytest.approx(expected, rel=1e-6)


def test_starts_doses_and_measured_helpers():
    text = "gut' = -gut\ngut(0) = 2*size\nc = gut/4\ngut += dose"
    data = wb.Dataset.from_arrays([1, 3], {"c": [1, 1]}, events={"dose": ([2], [5])})
    typed = TypedModel(text, data)
    expected = np.array([2 * np.exp(-1), 2 * np.exp(-3) + 5 * np.exp(-1)]) / 4
    for model in (typed.model, from_python(typed)):
        np.testing.assert_allclose(wb.predict(model, data).observed["c"][0], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("marked", "problem"),
    [
        ("x' = 2▸x", "operator such as"),
        ("x' = k*▸(x + 1", "never closed"),
        ("x' = x▸)", "never opened"),
        ("x' = x + ▸* 2", "is expected here"),
        ("x' = x +▸", "is expected here"),
        ("x' =▸", "is expected here"),
        ("x' = 0▸,5*x", "decimal mark"),
        ("x' = 1 + ▸expp(x)", "Did you mean 'exp'"),
        ("x' = ▸max(x)", "two arguments"),
        ("x' = max(▸*x, 1)", "is expected here"),
        ("x' = ▸x²", "as in x"),
        ("x' = x*(▸9^9^9)", "finite"),
        ("x' = NN(▸k)", "A network reads"),
        ("x' = NN(x) + ▸NN(t)", "NN2"),
        ("▸x'' = -x", "two lines"),
        ("x' = 1\n▸x' = 2", "Line 1 says"),
        ("x' = 1\n▸power' = 2", "a column already"),
        ("x' = a\na = ▸a + 1", "earlier line"),
        ("x' = k\nx(0) = ▸x", "A start may"),
        ("x' = k\n▸kk ~ 2", "A guess is"),
        ("x' = __import__(▸'os').getcwd()", "no meaning"),
        ("x' = x▸.real", "no meaning"),
        ("x' = ▸eval(x)", "not a function"),
        ("x' = " + "-" * 300 + "▸-x", "too long"),
    ],
)
def test_an_error_points_at_its_place(marked, problem):
    before = marked.partition("▸")[0].split("\n")
    place = f"(?s)Line {len(before)}, column {len(before[-1]) + 1}: .*{problem}"
    with pytest.raises(wb.WorkbenchError, match=place):
        TypedModel(marked.replace("▸", ""), DATA)


def test_typesetting_keeps_the_brackets_that_matter():
    lines = TypedModel("x' = (a - (b - x))/tau - (x + 1)^2*NN(x)", DATA).lines
    page = BeautifulSoup(typeset(lines), "html.parser")
    assert [part.text for part in page.select("mfrac")[1].children] == ["a−(b−x)", "τ"]
    assert page.text.endswith("−(x+1)2⋅NN(x)")


def heater_file():
    """T' = (2 power - (T - 21)) / 4, as a German instrument would write it."""
    t = np.arange(30) / 2
    rows = ["Heater step test, bench 3, 12.03.2026", "Run;Time (s);Temperature (°C);Power (W)"]
    for run, power in enumerate([1, 3]):
        path = reference(lambda t, y, power=power: (2 * power - (y - 21)) / 4, [[19]], t)[0, 0]
        rows += [
            f"{run};{a};{b:.5f};{power}".replace(".", ",") for a, b in zip(t, path, strict=True)
        ]
    return "\n".join(rows).encode()


@pytest.fixture
def heater(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return heater_file()


def upload(form, name, content):
    sent = {"name": name, "type": "", "size": len(content), "last_modified": datetime.now()}
    form.upload.value = [sent | {"content": memoryview(content)}]


def test_from_an_upload_to_a_report_and_back_after_a_restart(heater, tmp_path):
    typed = wb.ui.equation_panel(folder="runs")
    upload(typed.form, "heater.csv", heater)
    for row, role, name in zip(
        typed.form._columns,
        ["series", "time", "observed", "inputs"],
        ["", "", "T", "power"],
        strict=True,
    ):
        row.role.value, row.name.value = role, name
    typed.equations.value = text = "T' = (gain*power - (T - room))/tau"
    typed.panel.controls["guess"].rows["room"].number.value = 20
    typed.panel.run()
    fit = typed.panel.result(90)
    assert fit.params == pytest.approx({"gain": 2, "room": 21, "tau": 4}, rel=1e-3)

    typed.panel.report("report.html")
    page = BeautifulSoup((tmp_path / "report.html").read_text(), "html.parser")
    assert hashlib.sha256(heater).hexdigest() in page.text
    exec(
        page.select_one(".workbench-code").text.replace("data)", "data, progress=False)"),
        names := {},
    )
    assert names["fit"].params == pytest.approx(fit.params, rel=1e-6)

    again = wb.ui.equation_panel(folder="runs")
    assert again.equations.value == text
    assert again.panel.controls["guess"].rows["room"].number.value == 20
    again.equations.value = "T' = power - k*T"
    again.panel.restore(1)
    assert again.equations.value == text
    assert eqx.tree_equal(again.panel.result().params, fit.params)
    assert again.panel._worker.warnings == typed.panel._worker.warnings


def test_an_upload_overwrites_nothing(heater, tmp_path):
    form = wb.ui.TableForm()
    for content in (heater, b"x\n1\n", heater):
        upload(form, "../a.csv", content)
        assert (tmp_path / form.file.value).read_bytes() == content
    assert sorted(x.name for x in (tmp_path / "uploads").iterdir()) == ["a-1.csv", "a.csv"]
