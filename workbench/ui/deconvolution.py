"""The live panel, with the controls of a deconvolution."""

from typing import Any

from workbench.imaging.deconvolve import deconvolve_job, default_options
from workbench.imaging.regularisers import REGULARISERS
from workbench.imaging.steps import METHODS, RICHARDSON_LUCY
from workbench.runtime.errors import WorkbenchError, suggest
from workbench.ui.controls import ROUND_NUMBERS, menu, slider
from workbench.ui.images import thumbnail
from workbench.ui.panel import Panel
from workbench.ui.runs import Run
from workbench.ui.scripts import call, source_of, stopping

_STRENGTHS = [number / 1e5 for number in ROUND_NUMBERS[:16]]


def deconvolve_panel(image: Any, psf: Any, **options: Any) -> Panel:
    """Deconvolve in the background, with live loss, memory and image. `await` the panel for it.

    `options` are those of `deconvolve`, without `callback` and `progress`.
    """
    for name in options.keys() - default_options().keys():
        raise WorkbenchError(
            f"deconvolve_panel has no option {name!r}. {suggest(name, default_options())}"
        )
    controls = {
        "method": menu("Method", METHODS, options.pop("method", "lbfgs")),
        "regulariser": menu("Regulariser", [None, *REGULARISERS], options.pop("regulariser", None)),
        "max_steps": slider("Steps", [None, *ROUND_NUMBERS[:11]], options.pop("max_steps", None)),
        "strength": slider("Strength", [None, *_STRENGTHS], options.pop("strength", None)),
    }

    def enable(_: Any = None) -> None:
        controls["regulariser"].disabled = plain = controls["method"].value == RICHARDSON_LUCY
        controls["strength"].disabled = plain or controls["regulariser"].value is None

    def chosen(
        method: str, regulariser: Any, max_steps: int | None, strength: float | None
    ) -> dict[str, Any]:
        values: dict[str, Any] = {"method": method}
        if method != RICHARDSON_LUCY and regulariser is not None:
            values |= {"regulariser": regulariser, "strength": strength}
        return (
            ({} if max_steps is None else {"max_steps": max_steps, "tolerance": 0})
            | options
            | values
        )

    def script(run: Run) -> str:
        lines, stop = stopping(run.stopped_at)
        deconvolve = call("wb.deconvolve", *names, **chosen(**run.settings) | stop)
        return f"import workbench as wb\n\n{lines}result = {deconvolve}"

    names = source_of(image, "image"), source_of(psf, "psf")

    for name in ("method", "regulariser"):
        controls[name].observe(enable, "value")
    enable()
    return Panel(
        lambda **values: deconvolve_job(image, psf, **chosen(**values)),
        controls,
        watch=lambda progress: thumbnail(progress.model),
        script=script,
    )
