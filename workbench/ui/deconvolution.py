"""The live panel, with the controls of a deconvolution."""

from typing import Any

from workbench.imaging.deconvolve import deconvolve_job, default_options
from workbench.imaging.regularisers import REGULARISERS
from workbench.imaging.steps import METHODS, RICHARDSON_LUCY
from workbench.runtime.errors import WorkbenchError, suggest
from workbench.ui.controls import ROUND_NUMBERS, menu, slider
from workbench.ui.images import thumbnail
from workbench.ui.panel import Panel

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

    def job(method: str, regulariser: Any, max_steps: int | None, strength: float | None) -> Any:
        chosen: dict[str, Any] = {"method": method, "max_steps": max_steps}
        if method != RICHARDSON_LUCY and regulariser is not None:
            chosen |= {"regulariser": regulariser, "strength": strength}
        exactly = {} if max_steps is None else {"tolerance": 0}
        return deconvolve_job(image, psf, **exactly | options | chosen)

    for name in ("method", "regulariser"):
        controls[name].observe(enable, "value")
    enable()
    return Panel(job, controls, watch=lambda progress: thumbnail(progress.model))
