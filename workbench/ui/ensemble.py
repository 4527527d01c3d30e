"""The live panel, with the controls of an ensemble of solves."""

from collections.abc import Mapping
from typing import Any

import diffrax
import ipywidgets as widgets
import numpy as np

from workbench.data.arrays import named
from workbench.runtime.devices import working_epsilon
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.memory import MemoryLimit, parse_limit
from workbench.ude.model import UDE, require_model
from workbench.ude.solution import Solution
from workbench.ude.throughput import Throughput, Timing, throughput_job
from workbench.ui.controls import ROUND_NUMBERS, slider
from workbench.ui.figures import as_html, panel_figure, plain
from workbench.ui.panel import Panel
from workbench.ui.runs import Run
from workbench.ui.scripts import Source, call, source_of

_SOLVERS = ("Tsit5", "Bosh3", "Dopri5", "Dopri8", "Kvaerno5")
_FIRST_MEMBERS, _SOLVED_SHOWN, _FAILED_SHOWN = 10_000, 150, 20


def ensemble_panel(
    model: UDE, y0: Mapping[str, Any], t: Any, *, memory_limit: MemoryLimit = None
) -> Panel:
    """Solve from the first few of the starts in `y0`, and time batches of several sizes.

    `await` the panel for a result with `.solution` and `.timings`.
    """
    require_model(model)
    names = source_of(model, "model"), source_of(y0, "y0"), source_of(t, "t")
    y0, limit = named("y0", y0), parse_limit(memory_limit)
    batched = [name for name, x in y0.items() if np.ndim(x) > len(model.states.get(name, ()))]
    counts = [len(y0[name]) for name in batched]
    if not counts or np.ndim(t) != 1:
        raise WorkbenchError("The panel needs an array of starts in y0, and one row of times in t.")
    sizes = [size for size in ROUND_NUMBERS if size < counts[0]] + counts[:1]
    tolerances = [10.0**-power for power in range(2, 13) if 10.0**-power > working_epsilon()]
    controls = {
        "members": slider("Members", sizes, min(_FIRST_MEMBERS, counts[0])),
        "chunk_size": slider("Chunk size", [None, *(4**power for power in range(2, 10))], None),
        "solver": widgets.Dropdown(description="Solver", options=_SOLVERS),
        "rtol": slider("Tolerance", tolerances, 1e-5),
    }

    def job(solver: str, **options: Any) -> Any:
        chosen = getattr(diffrax, solver)()
        return throughput_job(model, y0, t, solver=chosen, memory_limit=limit, **options)

    def script(run: Run) -> str:
        values, (model_name, starts, times) = dict(run.settings), names
        members, solver = values.pop("members"), Source(f"diffrax.{values.pop('solver')}()")
        parts = (
            f"{name!r}: {starts}[{name!r}]{f'[:{members}]' * (name in batched)}" for name in y0
        )
        solve = call(
            "wb.solve", model_name, f"{{{', '.join(parts)}}}", times, solver=solver, **values
        )
        return f"import diffrax\nimport workbench as wb\n\nsolution = {solve}"

    return Panel(job, controls, show=_shown, trains=False, summary=_summary, script=script)


def _summary(result: Throughput) -> dict[str, Any]:
    failed = np.count_nonzero(~np.asarray(result.solution.ok))
    return {"failed": failed, "solve seconds": result.timings[0].seconds}


def _shown(result: Throughput) -> str:
    figure, (fan, speed, compiling) = panel_figure(3)
    _draw_fan(fan, result.solution)
    _draw_timings(speed, compiling, result.timings)
    return result._repr_html_() + as_html(figure, "Trajectories, throughput and compile time")


def _draw_fan(ax: Any, solution: Solution) -> None:
    name, t = next(iter(solution.y)), np.asarray(solution.t)[0]
    paths = np.asarray(solution.y[name]).reshape(len(solution.t), len(t), -1)[..., 0]
    solved = paths[np.flatnonzero(solution.ok)[:_SOLVED_SHOWN]]
    ax.plot(t, solved.T, color="C0", linewidth=0.5, alpha=0.4)
    if len(solved):  # A blow-up would flatten the rest.
        ax.set_ylim(ax.get_ylim())
    for index, (member, time, _) in enumerate(solution.failures[:_FAILED_SHOWN]):
        ax.plot(t, paths[member], color="C3", linewidth=0.7)
        last = np.clip(paths[member][max(np.isfinite(paths[member]).sum() - 1, 0)], *ax.get_ylim())
        ax.plot(time, last, "x", color="C3", clip_on=False, label=None if index else "failed")
    ax.set(xlabel="t", ylabel=plain(name))
    if not np.all(solution.ok):
        ax.legend(frameon=False, fontsize=8)


def _draw_timings(speed: Any, compiling: Any, timings: list[Timing]) -> None:
    for device in dict.fromkeys(timing.device for timing in timings):
        rows = sorted(timing[1:4] for timing in timings if timing.device == device)
        members, seconds, compile_seconds = np.transpose(rows)
        speed.loglog(members, members / seconds, "o-", label=device)
        compiling.semilogx(members, compile_seconds, "o-")
    speed.set(xlabel="members", ylabel="members a second")
    speed.legend(frameon=False, fontsize=8)
    compiling.set(xlabel="members", ylabel="compile time (s)", ylim=(0, None))
