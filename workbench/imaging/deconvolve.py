"""Undo the blur of a known point-spread function."""

import inspect
import os
import time
from collections.abc import Callable
from typing import Any

from workbench.imaging.plan import Plan, planned
from workbench.imaging.restoration import Restoration
from workbench.imaging.result import Deconvolution
from workbench.runtime.devices import working_dtype
from workbench.runtime.errors import MemoryLimitError
from workbench.runtime.memory import Budget, MemoryLimit
from workbench.runtime.progress import Job, Progress, run
from workbench.runtime.stepping import stepped
from workbench.runtime.storage.checkpoint import Checkpoint, digest_of


def deconvolve(
    image: Any,
    psf: Any,
    *,
    method: str = "lbfgs",
    noise: str = "poisson",
    background: Any = 0,
    nonnegative: bool = True,
    regulariser: str | Callable[[Any], Any] | None = None,
    strength: float | None = None,
    boundary: str = "open",
    tolerance: float | None = None,
    max_steps: int | None = None,
    voxel_size: Any = None,
    memory_limit: MemoryLimit = None,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: Callable[[Progress], Any] | None = None,
    progress: bool = True,
) -> Deconvolution:
    """Estimate the sharp image, and stop before noise takes over.

    Args:
        image: An array or the path of a TIFF. Axes that the PSF lacks are a batch of frames.
        psf: The same, of any size and sum, with its origin at `n // 2` on each axis.
        method: "lbfgs", "gradient-descent" or "richardson-lucy".
        noise: "poisson" or "gaussian".
        background: Light or offset that is not blurred, as a number or an image.
        regulariser: "tikhonov", "total-variation", "goods-roughness", or a JAX function of a frame.
        strength: Its weight. By default it follows the noise, or is 1 for a function.
        boundary: "open" also estimates what lies beyond the edges. "periodic" wraps around.
        tolerance: It ends when twice the steps gain less than this share of the loss.
        voxel_size: In micrometres, for `.to_tiff`. By default, that of the image's TIFF.
        checkpoint: A file to save to, at intervals and on an interrupt. The same call resumes it.
        callback: Called after each step. It may raise `StopIteration` to end the run.

    >>> int(deconvolve([0, 0, 1, 2, 1, 0, 0], [1, 2, 1], progress=False).image.round()[3])
    4
    """
    options = {
        name: value for name, value in locals().items() if name not in {"callback", "progress"}
    }
    return run(deconvolve_job(**options), callback, progress, saves=checkpoint is not None)


def deconvolve_job(image: Any, psf: Any, **given: Any) -> Job[Deconvolution]:
    """`deconvolve`, as a generator of progress records."""
    began, options = time.perf_counter(), default_options() | given
    budget, path = Budget.now(options.pop("memory_limit")), options.pop("checkpoint")
    plan = planned(image, psf, budget, **options)
    file = None if path is None else _checkpoint_for(path, plan, options["boundary"])
    if saved := file and file.resume():
        if saved["pairs"] > plan.pairs:
            raise MemoryLimitError(
                f"{path} was made with more memory than there is now. Free some, or raise "
                "memory_limit."
            )
        plan = plan._replace(pairs=saved["pairs"])
    restoration = Restoration(plan)
    if saved:
        restoration.restore(saved)
        began -= saved["history"]["seconds"].iloc[-1]
    del saved
    return (yield from stepped(restoration, began, file))


def default_options() -> dict[str, Any]:
    parameters = list(inspect.signature(deconvolve).parameters.values())[2:]
    return {x.name: x.default for x in parameters if x.name not in {"callback", "progress"}}


def _checkpoint_for(path: Any, plan: Plan, boundary: str) -> Checkpoint:
    settings = plan.settings
    options = {
        "method": plan.method,
        "noise": settings.noise,
        "nonnegative": settings.nonnegative,
        "regulariser": "a function" if callable(settings.regulariser) else settings.regulariser,
        "strength": plan.strength,
        "boundary": boundary,
    }
    identity = {
        "another kind of job": "deconvolve",
        "another precision": working_dtype().name,
        "another image": digest_of(plan.image, {}),
        "another PSF": digest_of([plan.psf, plan.layout.blurred], {}),
        "another background": digest_of(plan.background.astype(float, copy=False), {}),
        **{f"another {name}": str(value) for name, value in options.items()},
    }
    code = {"another regulariser function": settings.fingerprint}
    return Checkpoint(path, identity, code, {"Deconvolution": Deconvolution})
