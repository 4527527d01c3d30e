"""The live panel, with the controls of a tensor of spherical-harmonic integrals."""

from typing import Any

import ipywidgets as widgets
import numpy as np

from workbench.runtime.devices import working_dtype, working_epsilon
from workbench.runtime.display import byte_size
from workbench.runtime.memory import Budget, MemoryLimit, parse_limit
from workbench.sphere.rules import RULES
from workbench.sphere.study import INDEXINGS, Setting, Study, study_job
from workbench.ui.controls import slider
from workbench.ui.figures import as_html, panel_figure
from workbench.ui.panel import Panel
from workbench.ui.runs import Run
from workbench.ui.scripts import Source, call

_HARMONICS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 256, 512, 1024)
_NODES = (None, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 256, 512, 1024, 2048, 4096)
_FIELDS = (-40, -10, -1.5, 0, 0.5, 1, 1.5, 2, 3, 5, 10, 20, 40)


def sphere_panel(*, memory_limit: MemoryLimit = None) -> Panel:
    """Differentiate the sum of T[i,j,k,l] = ∫ Y_i Y_j Y_k Y_l exp(t cos θ) dΩ, and show its cost.

    `await` the panel for a result with `.value` and `.derivative`.
    """
    limit, runs = parse_limit(memory_limit), []
    forms = [("dense", True), ("contracted", False)]
    controls = {
        "harmonics": slider("D", _HARMONICS, 64),
        "indexing": widgets.Dropdown(description="Indexing", options=list(INDEXINGS)),
        "nodes": slider("Nodes", _NODES, None),
        "rule": widgets.Dropdown(description="Rule", options=list(RULES)),
        "t": slider("t", _FIELDS, 1.5),
        "dense": widgets.Dropdown(description="Tensor", options=forms),
    }

    def preview(**values: Any) -> str:
        needed, budget = Setting(**values).estimate(), Budget.now(limit).size
        refused = " That is too much: contract it, or lower D." * (needed > budget)
        return f"These settings need about {byte_size(needed)} of {byte_size(budget)}.{refused}"

    def show(study: Study) -> str:
        if study.slice is None:
            return study._repr_html_()
        runs.append(study)
        figure, (errors, memory, picture) = panel_figure(3)
        _draw_errors(errors, study)
        _draw_memory(memory, study.setting, runs)
        _draw_slice(picture, study.slice)
        return study._repr_html_() + as_html(figure, "Error, memory and a slice of the tensor")

    return Panel(
        lambda **values: study_job(Setting(**values, memory_limit=limit)),
        controls,
        preview=preview,
        show=show,
        trains=False,
        summary=lambda study: {"value": study.value, "derivative": study.derivative},
        script=_script,
    )


def _script(run: Run) -> str:
    setting = Setting(**run.settings)
    degrees, orders = np.broadcast_arrays(*INDEXINGS[setting.indexing](setting.harmonics))
    fixed = {"nodes": setting.nodes, "tolerance": Source("jnp.inf")} if setting.nodes else {}
    kernel = call("wb.sphere.Kernel", "l", "m", rule=setting.rule, **fixed)
    field = "lambda theta, phi: jnp.exp(t * jnp.cos(theta))"
    total = f"kernel.tensor({field}).sum()" if setting.dense else f"kernel.sum({field})"
    return (
        "import jax\nimport jax.numpy as jnp\nimport workbench as wb\n\n"
        f"l = {degrees.tolist()}\nm = {orders.tolist() if orders.any() else 0}\nkernel = {kernel}\n"
        f"total = lambda t: {total}.real\n"
        f"value, derivative = jax.value_and_grad(total)({float(setting.t)})"
    )


def _draw_errors(ax: Any, study: Study) -> None:
    nodes, estimate, actual = np.maximum(study.errors, working_epsilon()).T
    ax.semilogy(nodes, estimate, ".--", label="estimate, any entry")
    ax.semilogy(nodes, actual, ".-", label="actual, the sum")
    if study.chosen:
        ax.axvline(study.chosen.nodes, color="0.6", linewidth=1, label="this run")
    ax.set(xlabel="nodes", ylabel="relative error", xlim=(0, None))
    ax.legend(frameon=False, fontsize=8)


def _draw_memory(ax: Any, setting: Setting, runs: list[Study]) -> None:
    counts = np.array([count for count in _HARMONICS if count >= 4])
    ax.loglog(counts, working_dtype().itemsize * counts**4 / 1e6, color="0.6", label="D⁴ numbers")
    for dense, label in [(True, "dense, estimate"), (False, "contracted, estimate")]:
        needs = [setting._replace(harmonics=int(n), dense=dense).estimate() / 1e6 for n in counts]
        ax.loglog(counts, needs, "--", label=label)
    # Less than a megabyte fits in what the process already holds.
    points = [(run.setting.harmonics, max(run.added_bytes / 1e6, 1)) for run in runs]
    ax.loglog(*zip(*points, strict=True), "ko", markersize=4, label="measured")
    ax.set(xlabel="D", ylabel="memory (MB)", ylim=(0.1, 1e6))
    ax.legend(frameon=False, fontsize=8, loc="upper left")


def _draw_slice(ax: Any, entries: np.ndarray) -> None:
    limit = np.abs(entries).max()
    ax.figure.colorbar(ax.imshow(entries, cmap="RdBu_r", vmin=-limit, vmax=limit), shrink=0.8)
    ax.set(xlabel="j", ylabel="i")
    ax.set_title("T[i, j, 0, 0]", fontsize=10)
