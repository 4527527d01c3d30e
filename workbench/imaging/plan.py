"""Check the arguments of `deconvolve`, and choose the blocks that fit in memory."""

import math
import numbers
import os
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from workbench.imaging.background import floor_of
from workbench.imaging.blocks import Blocks
from workbench.imaging.convolution import Shape
from workbench.imaging.kernels import kernels_for
from workbench.imaging.layout import AxisLayout
from workbench.imaging.objective import Settings, grid_for
from workbench.imaging.psf import not_negative, trimmed
from workbench.imaging.regularisers import REGULARISERS
from workbench.imaging.stacks import as_stack, refuse_pixels
from workbench.imaging.steps import METHODS, RICHARDSON_LUCY
from workbench.runtime.devices import working_dtype
from workbench.runtime.digests import saved_digests
from workbench.runtime.errors import (
    DataError,
    MissingFileError,
    WorkbenchError,
    require_choice,
    whole_number,
)
from workbench.runtime.events import warn
from workbench.runtime.memory import Budget, Bytes
from workbench.runtime.storage import disk
from workbench.runtime.user_code import explained

USUAL_STEPS = {"lbfgs": 300, "gradient-descent": 2000, RICHARDSON_LUCY: 2000}
# More L-BFGS pairs help only with a regulariser, which takes many more steps.
_PAIRS, _PAIRS_WITH_PENALTY, _NUMBERS_IN_PAIRS = 3, 5, 2**28
# The C library holds on to small arrays after they are freed.
_KEPT_BY_MALLOC = 100e6
_GRIDS = {"lbfgs": 16, "gradient-descent": 13, RICHARDSON_LUCY: 10}
# Blocks leave a part of the budget unused, so that a run can resume when less is free.
_SPARE = 1.3


class DeconvolutionPlan(NamedTuple):
    image: np.ndarray
    background: np.ndarray
    """One number, or in the image's shape."""
    psfs: Float[np.ndarray, "channel ..."]
    layout: AxisLayout
    blocks: Blocks
    boundary: str
    settings: Settings
    method: str
    strength: float | None
    tolerance: float | None
    max_steps: int
    """For each frame or block."""
    pairs: int
    """How many pairs L-BFGS stores."""
    notes: list[str]
    sources: tuple[str, ...]
    """The files that were read."""

    @property
    def stops_by_noise(self) -> bool:
        return self.tolerance is None and self.settings.regulariser is None

    @property
    def can_be_cut(self) -> bool:
        """A user's function expects a whole frame, and a block's edges do not wrap around."""
        return self.boundary == "open" and not callable(self.settings.regulariser)

    def with_blocks(self, blocks: Blocks) -> "DeconvolutionPlan":
        grid = grid_for(blocks.shape, self.psfs.shape[1:], self.boundary)
        return self._replace(blocks=blocks, settings=replace(self.settings, grid=grid))

    @property
    def what(self) -> str:
        return f"Deconvolving on a grid of {' × '.join(map(str, self.settings.grid))}"

    @property
    def how_to_need_less(self) -> str:
        lighter = f' method="{RICHARDSON_LUCY}" needs less.' * (self.method != RICHARDSON_LUCY)
        whole = ' Only boundary="open" with a named regulariser, or none, can work in blocks.'
        return f"Crop the image or the PSF.{lighter}{whole * (not self.can_be_cut)}"

    def needed(self, pairs: int, spare: float = 1) -> Bytes:
        size, grids = working_dtype().itemsize, _GRIDS[self.method] + 2 * pairs
        device = spare * size * grids * math.prod(self.settings.grid)
        host = size * (4 * math.prod(self.blocks.shape) + self.image.size)
        return Bytes(host + min((host + device) / 2, _KEPT_BY_MALLOC), device)


def planned(
    image: Any,
    psf: Any,
    budget: Budget,
    *,
    method: str,
    noise: str,
    background: Any,
    nonnegative: bool,
    regulariser: Any,
    strength: Any,
    boundary: str,
    tolerance: Any,
    max_steps: Any,
    voxel_size: Any,
) -> DeconvolutionPlan:
    _check_choices(method, noise, nonnegative, regulariser, strength, boundary)
    stack = as_stack(image, "The image", budget)
    psfs, layout, aspect, notes = kernels_for(stack, psf, voxel_size, budget)
    pixels, shape = stack.pixels, tuple(stack.pixels.shape[axis] for axis in layout.blurred)
    files = [x for x in (image, psf, background) if isinstance(x, str | os.PathLike)]
    if is_auto(background):
        files.pop()
        background = _floors(pixels, layout)
        levels = dict.fromkeys(f"{x:.5g}" for x in (background.min(), background.max()))
        notes.append(f"From the darkest parts, the background was {' to '.join(levels)}.")
    elif background is None:
        background = 0
        if nonnegative:  # A linear answer is the same with an offset or without.
            _warn_of_offset(pixels, layout)
    background = _background(background, pixels.shape)
    for what, array in {"The image": pixels, "The background": np.atleast_1d(background)}.items():
        if noise == "poisson" and array.min() < 0:
            fix = 'Counts cannot be: pass the raw image with its background, or noise="gaussian".'
            refuse_pixels(array < 0, what, "negative", fix)
    psfs = psfs if boundary == "periodic" else trimmed(psfs, shape)
    psfs = np.stack([each / each.sum() for each in psfs])
    fingerprint = _fingerprint(regulariser, shape)
    grid = grid_for(shape, psfs.shape[1:], boundary)
    plan = DeconvolutionPlan(
        pixels,
        background,
        psfs.astype(working_dtype()),
        layout,
        Blocks.whole(shape, psfs),
        boundary,
        Settings(noise, bool(nonnegative), regulariser, fingerprint, aspect, grid),
        method,
        None if strength is None else not_negative("strength", strength),
        None if tolerance is None else not_negative("tolerance", tolerance),
        USUAL_STEPS[method] if max_steps is None else whole_number("max_steps", max_steps),
        0,
        notes,
        tuple(str(disk.as_path(file).resolve()) for file in files),
    )
    return _fitted(plan, budget)


def is_auto(background: Any) -> bool:
    return isinstance(background, str) and background == "auto"


def _check_choices(
    method: Any, noise: Any, nonnegative: Any, regulariser: Any, strength: Any, boundary: Any
) -> None:
    require_choice("method", method, METHODS)
    require_choice("noise", noise, ("poisson", "gaussian"))
    require_choice("boundary", boundary, ("open", "periodic"))
    if regulariser is not None and not callable(regulariser):
        require_choice("regulariser", regulariser, REGULARISERS)
    if regulariser is None and strength is not None:
        raise WorkbenchError('strength needs a regulariser, such as "total-variation".')
    if method == RICHARDSON_LUCY and (noise != "poisson" or regulariser is not None):
        raise WorkbenchError(
            'Richardson-Lucy is for Poisson noise with no regulariser. Use method="lbfgs".'
        )
    if not nonnegative and (noise == "poisson" or regulariser == "goods-roughness"):
        raise WorkbenchError(
            "Poisson noise and Good's roughness have no meaning for negative light. With "
            'nonnegative=False, pass noise="gaussian", and another regulariser.'
        )


def _background(background: Any, shape: Shape) -> np.ndarray:
    if isinstance(background, str) and not disk.as_path(background).exists():
        raise MissingFileError(
            f'background must be a number, "auto" or an image, and there is no file {background!r}.'
        )
    is_number = isinstance(background, numbers.Real) or getattr(background, "shape", None) == ()
    pixels = as_stack([background] if is_number else background, "The background").pixels
    if pixels.size == 1:
        return pixels.reshape(())
    try:
        return np.broadcast_to(pixels, shape)
    except ValueError:
        raise DataError(
            f"The background has shape {pixels.shape}, and the image {shape}. Give one number, or "
            "an array that broadcasts to the image."
        ) from None


def _floors(pixels: np.ndarray, layout: AxisLayout) -> np.ndarray:
    """The background level of each frame, since channels differ in offset and stray light."""
    floors = np.zeros([1 if axis in layout.blurred else n for axis, n in enumerate(pixels.shape)])
    for index in np.ndindex(layout.batch(pixels)):
        layout.frames(floors)[index] = floor_of(layout.frames(pixels)[index]).level
    return floors


def _warn_of_offset(pixels: np.ndarray, layout: AxisLayout) -> None:
    for index in np.ndindex(layout.batch(pixels)):
        if (floor := floor_of(layout.frames(pixels)[index])).dominant:
            warn(
                f"Most of the image's light is an even level of {floor.level:.5g}, like a camera's "
                "offset. Taken for a part of the specimen, it leaves streaks and noise. Pass "
                'background="auto", or its value, or 0 if it does belong to the specimen.'
            )
            return


def _fingerprint(regulariser: Any, shape: Shape) -> tuple[str, ...]:
    if not callable(regulariser):
        return ("",)
    how = f"It is called with one frame's estimate, of shape {shape}."
    trace = jax.make_jaxpr(lambda image: regulariser(image))
    program = explained("The regulariser", how, trace, jax.ShapeDtypeStruct(shape, working_dtype()))
    if [value.shape for value in program.out_avals] != [()]:
        raise WorkbenchError(f"The regulariser must return one number, such as a sum. {how}")
    return saved_digests(program)


def _fitted(plan: DeconvolutionPlan, budget: Budget) -> DeconvolutionPlan:
    """Whole frames if they fit, even with fewer pairs. Otherwise, the largest blocks that do."""
    pairs = _PAIRS if plan.settings.regulariser is None else _PAIRS_WITH_PENALTY
    pairs *= plan.method == "lbfgs"
    if plan.can_be_cut and not budget.fits(plan.needed(min(pairs, 1))):
        for blocks in plan.blocks.finer(tuple(n // 2 for n in plan.psfs.shape[1:])):
            plan = plan.with_blocks(blocks)
            if budget.fits(plan.needed(pairs, _SPARE)):
                break
    if not pairs:
        budget.require(plan.needed(0), plan.what, plan.how_to_need_less)
        return plan
    most = int(np.clip(_NUMBERS_IN_PAIRS // (2 * math.prod(plan.settings.grid)), 2, pairs))
    return plan._replace(pairs=budget.chunk(plan.needed, most, plan.what, plan.how_to_need_less))
