"""The live panel, with the controls of an ensemble of solves."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import diffrax
import ipywidgets as widgets
import numpy as np
from scipy.interpolate import griddata

from workbench.data.arrays import named
from workbench.plots.figures import plain
from workbench.runtime.devices import working_epsilon
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.memory import MemoryLimit, parse_limit
from workbench.ude.model import UDE, require_model
from workbench.ude.solution import Solution, failures_by_reason
from workbench.ude.throughput import Throughput, Timing, throughput_job, varying
from workbench.ui.controls import ROUND_NUMBERS, slider
from workbench.ui.figures import as_html, panel_figure
from workbench.ui.panel import Panel
from workbench.ui.runs import Run
from workbench.ui.scripts import Source, call, source_of

_SOLVERS = ("Tsit5", "Bosh3", "Dopri5", "Dopri8", "Kvaerno5")
_FIRST_MEMBERS, _SOLVED_SHOWN, _FAILED_SHOWN = 10_000, 150, 10
_PIXELS = 300
_FAILED_COLOURS = ("C3", "C1", "C4", "C5", "C6", "C8")


def ensemble_panel(
    model: UDE,
    y0: Mapping[str, Any],
    t: Any,
    *,
    constants: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    reduce: Callable[[Any, Any], Mapping[str, Any]] | None = None,
    memory_limit: MemoryLimit = None,
) -> Panel:
    """Solve the first few members, and time batches of several sizes. The arguments are `solve`'s.

    `await` the panel for a result with `.solution` and `.timings`. The solution is None if the
    panel was stopped before it had one.
    """
    require_model(model)
    arguments = {"constants": constants, "params": params, "y0": y0}
    sources = {
        role: source_of(x, role) for role, x in (arguments | {"model": model, "t": t}).items()
    }
    reducing = {} if reduce is None else {"reduce": source_of(reduce, "reduce")}
    given: dict[str, Any] = {role: named(role, x) for role, x in arguments.items()}
    varied, limit = varying(model, given), parse_limit(memory_limit)
    counts = sorted(map(len, varied.values()), reverse=True)
    if not counts or np.ndim(t) != 1:
        raise WorkbenchError(
            "The panel needs a value for each member in y0, constants or params, and one row of "
            "times in t."
        )
    sizes = [size for size in ROUND_NUMBERS if size < counts[0]] + counts[:1]
    tolerances = [10.0**-power for power in range(2, 13) if 10.0**-power > working_epsilon()]
    controls = {
        "members": slider("Members", sizes, min(_FIRST_MEMBERS, counts[0])),
        "chunk_size": slider("Chunk size", [None, *(4**power for power in range(2, 10))], None),
        "solver": widgets.Dropdown(description="Solver", options=_SOLVERS),
        "rtol": slider("Tolerance", tolerances, 1e-5),
    }

    def job(solver: str, **options: Any) -> Any:
        options |= {"solver": getattr(diffrax, solver)(), "reduce": reduce, "memory_limit": limit}
        return throughput_job(model, t=t, **given, **options)

    def script(run: Run) -> str:
        values = dict(run.settings)
        members, solver = values.pop("members"), Source(f"diffrax.{values.pop('solver')}()")

        def first(role: str) -> Source:
            parts = (
                f"{name!r}: {sources[role]}[{name!r}]{f'[:{members}]' * ((role, name) in varied)}"
                for name in given[role]
            )
            return Source(f"{{{', '.join(parts)}}}")

        options = {role: first(role) for role in ("constants", "params") if given[role]} | reducing
        required = sources["model"], first("y0"), sources["t"]
        solve = call("wb.solve", *required, **options, solver=solver, **values)
        return f"import diffrax\nimport workbench as wb\n\nsolution = {solve}"

    show = partial(_shown, [(name, x) for (_, name), x in varied.items() if np.ndim(x) == 1])
    return Panel(job, controls, show=show, trains=False, summary=_summary, script=script)


def _summary(result: Throughput) -> dict[str, Any]:
    if result.solution is None:
        return {}
    counts = {name: len(x) for name, x in failures_by_reason(result.solution).items()}
    timed = {"solve seconds": result.timings[0].seconds} if result.timings else {}
    return {"failed": sum(counts.values())} | counts | timed


def _shown(swept: list[tuple[str, Any]], result: Throughput) -> str:
    if result.solution is None:
        return result._repr_html_()
    figure, (members, speed, compiling) = panel_figure(3)
    if result.solution.summary is None:
        _draw_fan(members, result.solution)
    elif result.solution.summary:
        members.get_gridspec().set_width_ratios([2, 1, 1])
        _draw_summary(members, result.solution.summary, swept)
    _draw_timings(speed, compiling, result.timings)
    return result._repr_html_() + as_html(figure, "The members, throughput and compile time")


def _draw_summary(ax: Any, summary: dict[str, Any], swept: list[tuple[str, Any]]) -> None:
    """A map over the first two quantities that vary, or else a point for each entry."""
    name, values = next(iter(summary.items()))
    values = np.asarray(values).reshape(len(values), -1)
    swept = [(label, np.asarray(x, float)[: len(values)]) for label, x in swept]
    swept = [(label, x) for label, x in swept if np.isfinite(x).all() and np.ptp(x) > 0]
    if len(swept) < 2:
        label, x = swept[0] if swept else ("member", np.arange(len(values)))
        ax.plot(
            x.repeat(values.shape[1]), values.ravel(), ".", ms=max(1, 4 - np.log10(values.size))
        )
        ax.set(xlabel=plain(label), ylabel=plain(name))
        return
    (across, x), (up, y) = swept[:2]
    # Each pixel shows its nearest member, which suits a grid and random draws alike.
    pixels = np.meshgrid(*(np.linspace(z.min(), z.max(), _PIXELS) for z in (x, y)))
    image = griddata((x, y), values[:, 0], tuple(pixels), method="nearest", rescale=True)
    ax.figure.colorbar(ax.pcolormesh(*pixels, image), ax=ax, label=plain(name))
    ax.set(xlabel=plain(across), ylabel=plain(up))


def _draw_fan(ax: Any, solution: Solution) -> None:
    name, t = next(iter(solution.y)), np.asarray(solution.t)[0]
    paths = np.asarray(solution.y[name]).reshape(len(solution.t), len(t), -1)[..., 0]
    solved = paths[np.flatnonzero(solution.ok)[:_SOLVED_SHOWN]]
    ax.plot(t, solved.T, color="C0", linewidth=0.5, alpha=0.4)
    if len(solved):  # A blow-up would flatten the rest.
        ax.set_ylim(ax.get_ylim())
    groups = failures_by_reason(solution).items()
    for colour, (reason, failures) in zip(_FAILED_COLOURS, groups, strict=False):
        members, times, _ = zip(*failures[:_FAILED_SHOWN], strict=True)
        failed = paths[list(members)]
        ax.plot(t, failed.T, color=colour, linewidth=0.7)
        last = [path[max(np.isfinite(path).sum() - 1, 0)] for path in failed]
        label = f"{len(failures):,} {reason}"
        ax.plot(times, np.clip(last, *ax.get_ylim()), "x", color=colour, clip_on=False, label=label)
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
    if timings:
        speed.legend(frameon=False, fontsize=8)
    compiling.set(xlabel="members", ylabel="compile time (s)", ylim=(0, None))
