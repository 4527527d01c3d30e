"""An image from an array or a TIFF, with what is known of its axes; and back to a TIFF."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import tifffile

from workbench.runtime.errors import DataError, WorkbenchError
from workbench.runtime.memory import Budget
from workbench.runtime.storage import disk

_MICROMETRES = {"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}
_MICROMETRES |= dict.fromkeys(["um", "µm", "\u03bcm", "\\u00b5m", "micron", "microns"], 1)
_IMAGEJ_ORDER = "TZCYX"


class Stack(NamedTuple):
    pixels: np.ndarray
    axes: str
    """A TIFF's letter for each axis, such as "ZCYX". Empty for an array."""
    spacing: dict[str, float]
    """In micrometres, for those of Z, Y and X that are known."""


def as_stack(source: Any, what: str, budget: Budget | None = None) -> Stack:
    if isinstance(source, str | os.PathLike):
        stack, what = _read(disk.as_path(source), budget or Budget.now()), f"{what} {source}"
    else:
        try:
            stack = Stack(np.asarray(source), "", {})
        except (TypeError, ValueError) as error:
            raise DataError(f"{what} must be an array or the path of a TIFF: {error}") from None
    pixels = stack.pixels
    real = pixels.dtype.kind in "biu" or jnp.issubdtype(pixels.dtype, jnp.floating)
    if not real or not pixels.ndim or not pixels.size:
        raise DataError(
            f"{what} must be an array of real numbers or the path of a TIFF, got "
            f"{type(source).__name__} with dtype {pixels.dtype} and shape {pixels.shape}."
        )
    bad = ~np.isfinite(pixels) | (source.mask if np.ma.isMaskedArray(source) else False)
    refuse_pixels(bad, what, "NaN, infinite or masked", "Fill them in, or crop them away.")
    return stack


def refuse_pixels(bad: np.ndarray, what: str, kind: str, fix: str) -> None:
    if count := np.count_nonzero(bad):
        first = tuple(map(int, np.unravel_index(bad.argmax(), bad.shape)))
        raise DataError(f"{what} has {kind} pixels: {count:,} of them, the first at {first}. {fix}")


def write_tiff(path: Any, stack: Stack) -> None:
    """As ImageJ does: float32, with its axes in ImageJ's order."""
    kept = [axis for axis, letter in enumerate(stack.axes) if letter in _IMAGEJ_ORDER]
    letters = [stack.axes[axis] for axis in kept]
    if (
        len(set(letters)) < len(letters)
        or np.prod([stack.pixels.shape[i] for i in kept]) < stack.pixels.size
    ):
        raise WorkbenchError("A TIFF has no place for this many batch axes. Use wb.save.")
    pixels = stack.pixels.reshape([stack.pixels.shape[axis] for axis in kept])
    pixels = pixels.transpose(np.argsort([_IMAGEJ_ORDER.index(letter) for letter in letters]))
    sizes = dict(zip(sorted(letters, key=_IMAGEJ_ORDER.index), pixels.shape, strict=True))
    pixels = pixels.reshape([sizes.get(letter, 1) for letter in _IMAGEJ_ORDER])
    metadata: dict[str, Any] = {"axes": _IMAGEJ_ORDER} | ({"unit": "um"} if stack.spacing else {})
    metadata |= {"spacing": stack.spacing["Z"]} if "Z" in stack.spacing else {}
    resolution = 1 / stack.spacing.get("X", 1), 1 / stack.spacing.get("Y", 1)
    with disk.replacing(disk.as_path(path)) as file:
        data = pixels.astype(np.float32, copy=False)
        tifffile.imwrite(file, data, imagej=True, resolution=resolution, metadata=metadata)


def _read(path: Path, budget: Budget) -> Stack:
    with disk.reading(path) as file, _complaints() as complaints:
        try:
            with tifffile.TiffFile(file) as tiff:
                first, *others = tiff.series
                if any(other.shape != first.shape for other in others):
                    raise DataError(
                        f"{path} holds {len(tiff.series)} images of different shapes. Choose one "
                        "with tifffile.imread(path, series=...), and pass that array."
                    )
                budget.require(2 * first.nbytes * len(tiff.series), f"Reading {path}")
                pixels = np.stack([x.asarray() for x in tiff.series]) if others else first.asarray()
                stack = Stack(pixels, "Q" * bool(others) + first.axes, _spacing(tiff))
        except WorkbenchError:
            raise
        except Exception as error:  # Each codec has errors of its own.
            raise DataError(f"{path} cannot be read as a TIFF: {error}") from error
    if complaints:
        raise DataError(f"{path} is damaged, and a part may be missing: {complaints[0]}")
    return stack


@contextmanager
def _complaints() -> Iterator[list[str]]:
    """For a stack that is cut short, tifffile logs a line and returns the planes that are left."""
    messages: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            messages.append(record.getMessage())
        return record.levelno < logging.ERROR

    logger = logging.getLogger("tifffile")
    logger.addFilter(keep)
    try:
        yield messages
    finally:
        logger.removeFilter(keep)


def _spacing(tiff: Any) -> dict[str, float]:
    sizes: dict[str, tuple[Any, Any]] = {}
    if tiff.is_ome:
        image = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]
        pixels = (image[0] if isinstance(image, list) else image)["Pixels"]
        for axis in "ZYX":
            sizes[axis] = (
                pixels.get(f"PhysicalSize{axis}"),
                pixels.get(f"PhysicalSize{axis}Unit", "um"),
            )
    else:
        page, imagej = tiff.pages.first, tiff.imagej_metadata or {}
        # Inches come from programs that know only of printing.
        unit = imagej.get("unit", {3: "cm", 4: "mm", 5: "um"}.get(page.resolutionunit))
        x, y = (density and 1 / density for density in page.resolution)
        sizes = {"X": (x, unit), "Y": (y, imagej.get("yunit", unit))}
        sizes["Z"] = (
            imagej.get("spacing", 1 if "slices" in imagej else None),
            imagej.get("zunit", unit),
        )
    return {
        axis: abs(float(size)) * _MICROMETRES[str(unit).lower()]
        for axis, (size, unit) in sizes.items()
        if size and str(unit).lower() in _MICROMETRES
    }
