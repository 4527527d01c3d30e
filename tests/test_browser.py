"""The notebooks, in real JupyterLab in headless Chromium.

CHROMIUM may name the browser, and SCREENSHOTS a folder in which to keep pictures.
"""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
BROWSERS = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
CHROMIUM = next(filter(None, map(shutil.which, BROWSERS)), None)
SETTINGS = {
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/apputils-extension/themes": {"adaptive-theme": True},
}
PATIENCE_MS = 90_000

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")


@pytest.fixture
def lab(tmp_path, notebook):
    """The notebook's address, on a private server."""
    shutil.copy(NOTEBOOKS / f"{notebook}.ipynb", tmp_path)
    for name, values in SETTINGS.items():
        path = tmp_path / "settings" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    folders = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
    }
    token = secrets.token_hex(16)
    environment = os.environ | {name: str(tmp_path / folder) for name, folder in folders.items()}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", "--allow-root"]
    command += ["--LabApp.extension_manager=readonly"]
    log = tmp_path / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command,
            cwd=tmp_path,
            env=environment | {"JUPYTER_TOKEN": token},
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + 60
        while not (
            address := re.search(
                r"running at:.*?(http://127\.0\.0\.1:\d+)", log.read_text(), re.DOTALL
            )
        ):
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"{address[1]}/lab/tree/{notebook}.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait(60)


@pytest.fixture
def page(lab, notebook):
    assert CHROMIUM, "Chromium is not on PATH"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 1280, "height": 1200})
        page.set_default_timeout(PATIENCE_MS)
        page.goto(lab)
        expect(page.get_by_text(re.compile(r"Python 3.*\| Idle"))).to_be_visible()
        try:
            yield page
        finally:
            screenshot(page, notebook)
            browser.close()


def screenshot(target, name):
    if folder := os.environ.get("SCREENSHOTS"):
        target.screenshot(path=Path(folder) / f"{name}.png")


def points(page, curve):
    return len(page.locator(f"polyline.{curve}").get_attribute("points").split())


def wait_until_longer(page, curve, count):
    expect(page.locator(f"polyline.{curve}")).to_have_attribute(
        "points", re.compile(rf"^(\S+ ){{{count}}}")
    )


def run_all(page):
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_text("Run All Cells", exact=True).last.click()


def expect_no_errors(page):
    expect(page.locator("[data-mime-type='application/vnd.jupyter.stderr']")).to_have_count(0)


@pytest.mark.parametrize("notebook", ["01_fit_a_ude"])
def test_the_notebook_fits_live_and_obeys_its_buttons(page):
    status = page.locator(".workbench-status")
    cells = page.locator(".jp-CodeCell")
    panel_cell = cells.filter(has_text="fit_panel(model")

    def press(label):
        panel_cell.locator("button.jupyter-button", has_text=label).click()

    def step():
        return int(re.search(r"step ([\d,]+)", status.inner_text())[1].replace(",", ""))

    def run_cell(cell):
        cell.locator(".cm-content").click()
        page.keyboard.press("Control+Enter")

    run_all(page)

    # The curves grow, and the buttons answer, while the next cell awaits the fit.
    wait_until_longer(page, "training", 1)
    before = {curve: points(page, curve) for curve in ("training", "held-out")}
    for curve, count in before.items():
        wait_until_longer(page, curve, count)
    assert points(page, "memory") > 10
    assert page.locator("rect.compiling").count() > 0
    press("Pause")
    expect(status).to_contain_text("Paused")
    paused_at = step()
    screenshot(panel_cell, "paused")
    press("Stop")
    expect(status).to_contain_text("Stopped")
    assert step() == paused_at

    # The rest of the notebook goes on with the stopped fit.
    expect(cells.filter(has_text="await panel")).to_contain_text(
        f"Fit: stopped after {paused_at} steps"
    )
    expect(cells.last.locator(".jp-OutputArea img")).to_have_count(1)
    expect(page.locator(".jp-OutputArea img")).to_have_count(3)
    expect_no_errors(page)

    # Stop also ends a run that is not paused. Adam would go on for thousands of steps.
    panel_cell.get_by_label("Method").select_option(label="adam")
    press("Run")
    expect(status).to_contain_text("adam on 64 of 9,000 series")
    press("Stop")
    expect(status).to_contain_text("Stopped")

    # Running the panel's cell again stops a run that is under way.
    press("Run")
    expect(status).to_contain_text("Running")
    cells.first.locator(".cm-content").fill("earlier = panel; print('ready' * 2)")
    run_cell(cells.first)
    expect(cells.first).to_contain_text("readyready")
    run_cell(panel_cell)
    cells.first.locator(".cm-content").fill("print('earlier run:', (await earlier).status)")
    run_cell(cells.first)
    expect(cells.first).to_contain_text("earlier run: stopped")
    expect(status).to_contain_text("gauss-newton")
    press("Stop")
    expect(status).to_contain_text("Stopped")


@pytest.mark.slow
@pytest.mark.parametrize("notebook", ["02_sphere_integrals"])
def test_the_sphere_notebook_follows_its_controls(page):
    cells = page.locator(".jp-CodeCell")
    panel_cell = cells.filter(has_text="sphere_panel(")
    run_all(page)
    expect(panel_cell).to_contain_text("2719381.2840")
    expect(cells.last).to_contain_text("by differentiation 1.1075")
    expect(cells.filter(has_text="await descent")).to_contain_text(re.compile(r"position +2\.[45]"))
    expect_no_errors(page)
    screenshot(panel_cell, "sphere")
    screenshot(cells.filter(has_text="descent_panel("), "descent")
    screenshot(cells.filter(has_text="log_partition"), "chain")

    panel_cell.get_by_label("Tensor", exact=True).select_option(label="contracted")
    panel_cell.get_by_label("Indexing").select_option(index=1)
    panel_cell.get_by_label("Rule").select_option(label="adaptive")
    expect(panel_cell).to_contain_text("wait for Run")
    panel_cell.locator("button.jupyter-button", has_text="Run").click()
    expect(panel_cell).to_contain_text("3919412.9964")
    screenshot(panel_cell, "sphere-contracted")


@pytest.mark.slow
@pytest.mark.parametrize("notebook", ["03_ensembles"])
def test_the_ensemble_notebook_follows_its_controls(page):
    cells = page.locator(".jp-CodeCell")
    panel_cell = cells.filter(has_text="ensemble_panel(")
    run_all(page)
    expect(panel_cell).to_contain_text(re.compile(r"10,000 members, [1-9][\d,]* failed"))
    expect(cells.last).to_contain_text(re.compile(r"d\(hole\) = -\d"))
    expect_no_errors(page)
    screenshot(panel_cell, "ensemble")

    panel_cell.get_by_role("slider").first.press("Home")
    panel_cell.get_by_label("Solver").select_option(label="Bosh3")
    panel_cell.locator("button.jupyter-button", has_text="Run").click()
    expect(panel_cell).to_contain_text("1 member, 0 failed")


@pytest.mark.slow
@pytest.mark.parametrize("notebook", ["04_files_and_checkpoints"])
def test_the_files_notebook_finds_damage_and_resumes(page):
    cells = page.locator(".jp-CodeCell")
    run_all(page)
    expect(cells.last).to_contain_text("bit for bit the same: True")
    expect(cells.filter(has_text="wb.verify")).to_contain_text("2 damaged, 200 good")
    expect(page.locator(".jp-OutputArea img")).to_have_count(2)
    expect_no_errors(page)
    screenshot(cells.filter(has_text="running mean"), "statistics")
    screenshot(cells.filter(has_text="wb.verify"), "verify")


@pytest.mark.slow
@pytest.mark.parametrize("notebook", ["05_deconvolve"])
def test_the_deconvolution_notebook_follows_its_controls(page):
    cells = page.locator(".jp-CodeCell")
    panel_cell, compared = (cells.filter(has_text=x) for x in ("deconvolve_panel(", "ui.compare("))
    run_all(page)
    expect(cells.last).to_contain_text(re.compile(r"deconvolved +0\.\d"))
    expect(panel_cell.get_by_alt_text("The present estimate")).to_be_visible()
    expect_no_errors(page)
    screenshot(panel_cell, "deconvolve")

    before = compared.locator("img").get_attribute("src")
    screenshot(compared, "compare")
    compared.get_by_role("slider").first.press("Home")
    expect(compared.locator("img")).not_to_have_attribute("src", before)

    panel_cell.get_by_label("Regulariser").select_option(label="total-variation")
    panel_cell.get_by_role("slider").first.press("ArrowRight")
    expect(panel_cell).to_contain_text("wait for Run")
    panel_cell.locator("button.jupyter-button", has_text="Run").click()
    expect(panel_cell).to_contain_text("Out of steps")
