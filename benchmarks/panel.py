"""What the live panel costs: the same jobs in a notebook's kernel, in a panel and as plain calls.

The kernel draws and sends every frame. The browser's own work is not counted.
"""

import json
import statistics
import sys

import nbclient
import nbformat
from harness import all_met, describe_machine

CELL = """
import json, time
import workbench as wb
from harvester import harvester_model
from workbench.data import harvester

model, data = harvester_model(), harvester.runs(1000)
image, psf, _ = wb.imaging.phantom((512, 512))
exactly = {"max_steps": 100, "tolerance": 0}
jobs = {
    "fit": (wb.fit, wb.ui.fit_panel, (model, data), {}),
    "Adam": (wb.fit, wb.ui.fit_panel, (model, data), {"method": "adam", "max_steps": 250}),
    "deconvolve": (wb.deconvolve, wb.ui.deconvolve_panel, (image, psf), exactly),
}
ratios = {name: [] for name in jobs}
for name, (plain, live, arguments, options) in jobs.items():
    plain(*arguments, **options, progress=False)
    for _ in range(5):
        start = time.perf_counter()
        plain(*arguments, **options, progress=False)
        middle = time.perf_counter()
        await live(*arguments, **options)
        ratios[name].append((time.perf_counter() - middle) / (middle - start))
print(json.dumps(ratios))
"""

if __name__ == "__main__":
    describe_machine()
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    nbclient.execute(notebook, cwd=sys.path[0], timeout=None)
    ratios = json.loads(notebook.cells[0].outputs[-1].text)
    costs = {name: statistics.median(each) - 1 for name, each in ratios.items()}
    checks = [(x < 0.1, f"{name}: {x:+.0%} in a panel (under 10%)") for name, x in costs.items()]
    sys.exit(not all_met(checks))
