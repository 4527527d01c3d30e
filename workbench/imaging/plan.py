"""Check the arguments of `deconvolve`, and settle what fits in memory."""

import math
import numbers
from typing import Any, NamedTuple

import jax
import numpy as np

from workbench.imaging.convolution import Shape
from workbench.imaging.layout import Layout, layout_of
from workbench.imaging.objective import Settings, grid_for
from workbench.imaging.psf import trimmed, usable_psf
from workbench.imaging.regularisers import REGULARISERS
from workbench.imaging.stacks import as_stack, refuse_pixels
from workbench.imaging.steps import METHODS, RICHARDSON_LUCY
from workbench.runtime.compilation import program_digest
from workbench.runtime.devices import working_dtype
from workbench.runtime.errors import DataError, WorkbenchError, require_choice, whole_number
from workbench.runtime.memory import Budget
from workbench.runtime.user_code import explained

# What doubling the steps must gain, as a share of the loss. Fitting noise alone gains in
# proportion to the PSF's sum of squares, and the faults of a real PSF gain a little more.
_GAIN_FROM_NOISE, _LEAST_GAIN, _MOST_GAIN = 4, 0.05, 0.5
_GAIN_WITH_PENALTY = 3e-3
_MOST_PAIRS, _NUMBERS_IN_PAIRS = 5, 2**28
# The C library holds on to small arrays after they are freed.
_KEPT_BY_MALLOC = 100e6
_GRIDS = {"lbfgs": 16, "gradient-descent": 13, RICHARDSON_LUCY: 10}


class Plan(NamedTuple):
    image: np.ndarray
    background: np.ndarray
    """One number, or in the image's shape."""
    psf: np.ndarray
    layout: Layout
    settings: Settings
    method: str
    strength: float | None
    tolerance: float
    max_steps: int
    """For each frame."""
    pairs: int
    """In the memory of L-BFGS."""

    @property
    def shape(self) -> Shape:
        """Of one frame."""
        return tuple(self.image.shape[axis] for axis in self.layout.blurred)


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
) -> Plan:
    _check_choices(method, noise, nonnegative, regulariser, strength, boundary)
    stack, spread = as_stack(image, "The image", budget), as_stack(psf, "The PSF", budget)
    kernel, layout = usable_psf(spread.pixels), layout_of(stack, spread, voxel_size)
    pixels, background = stack.pixels, _background(background, stack.pixels.shape)
    if noise == "poisson":
        fix = 'Counts cannot be: pass the raw image with its background, or noise="gaussian".'
        refuse_pixels(pixels < 0, "The image", "negative", fix)
        refuse_pixels(np.atleast_1d(background) < 0, "The background", "negative", fix)
    shape = tuple(pixels.shape[axis] for axis in layout.blurred)
    kernel = kernel.reshape(layout.psf)
    kernel = kernel / kernel.sum() if boundary == "periodic" else trimmed(kernel, shape)
    grid = grid_for(shape, kernel.shape, boundary)
    if tolerance is None:
        early = float(np.clip(_GAIN_FROM_NOISE * np.sum(kernel**2), _LEAST_GAIN, _MOST_GAIN))
        tolerance = early if regulariser is None else _GAIN_WITH_PENALTY
    return Plan(
        pixels,
        background,
        kernel.astype(working_dtype()),
        layout,
        Settings(noise, bool(nonnegative), regulariser, _fingerprint(regulariser, shape), grid),
        method,
        None if strength is None else _not_negative("strength", strength),
        _not_negative("tolerance", tolerance),
        whole_number(
            "max_steps", (300 if method == "lbfgs" else 2000) if max_steps is None else max_steps
        ),
        _pairs_that_fit(budget, method, pixels.size, shape, grid),
    )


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


def _not_negative(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise WorkbenchError(f"{name} must be a number of at least 0, got {value!r}.")
    return float(value)


def _fingerprint(regulariser: Any, shape: Shape) -> str:
    if not callable(regulariser):
        return ""
    how = f"It is called with one frame's estimate, of shape {shape}."
    trace = jax.make_jaxpr(lambda image: regulariser(image))
    program = explained("The regulariser", how, trace, jax.ShapeDtypeStruct(shape, working_dtype()))
    if [value.shape for value in program.out_avals] != [()]:
        raise WorkbenchError(f"The regulariser must return one number, such as a sum. {how}")
    return program_digest(program, portable=True)


def _pairs_that_fit(budget: Budget, method: str, pixels: int, shape: Shape, grid: Shape) -> int:
    points, frame = math.prod(grid), math.prod(shape)

    def needed(pairs: int) -> float:
        grids = _GRIDS[method] + 2 * pairs * (method == "lbfgs")
        arrays = working_dtype().itemsize * (grids * points + 4 * frame + pixels)
        return arrays + min(arrays / 2, _KEPT_BY_MALLOC)

    lighter = f' method="{RICHARDSON_LUCY}" needs less.'
    most = int(np.clip(_NUMBERS_IN_PAIRS // (2 * points), 2, _MOST_PAIRS))
    pairs = budget.chunk(
        needed,
        most,
        f"Deconvolving on a grid of {' × '.join(map(str, grid))}",
        "Crop the image or the PSF." + lighter * (method != RICHARDSON_LUCY),
    )
    return pairs if method == "lbfgs" else 0
