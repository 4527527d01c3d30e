"""Pair the axes of an image with those of its PSF. The rest are a batch of frames."""

from typing import Any, NamedTuple

import numpy as np

from workbench.imaging.convolution import Shape
from workbench.imaging.tiff import Stack
from workbench.runtime.errors import DataError, WorkbenchError, positive_number
from workbench.runtime.events import warn

_NOT_SPACE = "CST"
_MOST_AXES, _MOST_CHANNELS = 4, 4


class AxisLayout(NamedTuple):
    blurred: tuple[int, ...]
    """The image's axes along which the PSF has an extent."""
    psf: Shape
    """The PSF's size on each of those."""
    axes: str
    """A letter for each of the image's axes, as ImageJ names them, or "-" for a spare one."""
    spacing: dict[str, float]

    def frames(self, array: np.ndarray) -> np.ndarray:
        """A view with the batch's axes first."""
        return np.moveaxis(array, self.blurred, range(-len(self.blurred), 0))

    def batch(self, array: np.ndarray) -> Shape:
        return self.frames(array).shape[: -len(self.blurred)]


def layout_of(image: Stack, psf: Shape, voxel_size: Any) -> AxisLayout:
    shape = image.pixels.shape
    sizes = _paired(shape, image.axes or "Q" * len(shape), psf)
    blurred = tuple(axis for axis, size in sorted(sizes.items()) if size > 1)
    blurred = blurred or (int(np.argmax(shape)),)
    if len(blurred) > _MOST_AXES:
        raise DataError(f"The PSF blurs {len(blurred)} axes, and at most {_MOST_AXES} can be.")
    if mixed := [image.axes[i] for i in blurred if image.axes and image.axes[i] in _NOT_SPACE]:
        warn(
            f"The TIFF has the axes {image.axes}, and the PSF blurs along {mixed[0]}, which is not "
            "a direction in space. If those are channels or frames, use a PSF with one axis fewer."
        )
    axes = _letters(shape, image.axes, blurred)
    spacing = image.spacing if voxel_size is None else spacing_from(voxel_size, axes)
    psf_shape = tuple(sizes.get(axis, 1) for axis in blurred)
    return AxisLayout(
        blurred, psf_shape, axes, {x: size for x, size in spacing.items() if x in axes}
    )


def _paired(shape: Shape, letters: str, psf: Shape) -> dict[int, int]:
    """Match axes from the last, as NumPy does. If that fails, skip singletons and channels."""
    every = list(range(len(shape)))
    long = [axis for axis in every if shape[axis] > 1]
    space = [axis for axis in long if letters[axis] not in _NOT_SPACE]
    squeezed = tuple(size for size in psf if size > 1)
    for axes, sizes, strict in [
        (every, psf, True),
        (space, psf, True),
        (space, squeezed, True),
        (every, psf, False),
        (long, squeezed, False),
    ]:
        pairs = dict(zip(axes[::-1], sizes[::-1], strict=False))
        allowed = space if strict else long
        if len(sizes) <= len(axes) and all(axis in allowed or n == 1 for axis, n in pairs.items()):
            if len(squeezed) < len(long) and shape[-1] < min(
                pairs.get(every[-1], 0), _MOST_CHANNELS + 1
            ):
                raise DataError(
                    f"The last axis of the image, of shape {shape}, looks like channels, and the "
                    f"PSF of shape {psf} would blur it. Pass psf[..., None] to keep them apart."
                )
            return pairs
    raise DataError(
        f"The PSF, of shape {psf}, has more axes than the image, of shape {shape}, if those of "
        "length one are left out. For a single plane, pass the PSF's middle plane."
    )


def _letters(shape: Shape, known: str, blurred: tuple[int, ...]) -> str:
    """Keep a TIFF's own letters. Name other axes from the last, those that are blurred first."""
    letters = [x if x in "TZCYX" else "-" for x in known.replace("S", "C") or "-" * len(shape)]
    long = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    channels = [axis for axis in long[:1] if axis not in blurred and shape[axis] <= _MOST_CHANNELS]
    for axis, wishes in [
        *((axis, "C") for axis in channels),
        *((axis, "XYZT") for axis in long if axis >= blurred[0]),
        *((axis, "XYTCZ") for axis in long),
    ]:
        if letters[axis] == "-":
            letters[axis] = next((x for x in wishes if x not in letters), "-")
    return "".join(letters)


def spacing_from(voxel_size: Any, axes: str) -> dict[str, float]:
    space = [letter for letter in axes if letter in "ZYX"]
    sizes = list(voxel_size) if np.ndim(voxel_size) else [voxel_size] * len(space)
    if len(sizes) != len(space):
        raise WorkbenchError(
            f"voxel_size needs a size in µm for each of {', '.join(space)}, got {voxel_size!r}."
        )
    return {x: positive_number("voxel_size", n) for x, n in zip(space, sizes, strict=True)}
