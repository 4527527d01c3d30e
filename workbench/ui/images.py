"""Pictures of a deconvolution: before and after, with a line profile."""

import io
import math
from typing import Any

import ipywidgets as widgets
import matplotlib.image
import numpy as np
from matplotlib.figure import Figure

from workbench.imaging.result import Deconvolution
from workbench.runtime.errors import WorkbenchError, whole_number
from workbench.ui.figures import as_html, new_figure, panel_figure, png_tag

_THUMBNAIL_PIXELS = 256


def plot_comparison(result: Deconvolution, plane: int | None, row: int | None) -> Figure:
    figure, [axes] = new_figure(1, 3, (3.2, 2.7))
    _draw(axes, result, plane, row)
    return figure


def compare(result: Deconvolution) -> widgets.VBox:
    """Before and after, with sliders for the plane and for the row of the profile."""
    if not isinstance(result, Deconvolution):
        raise WorkbenchError(
            f"compare takes the result of deconvolve, got {type(result).__name__}."
        )
    sliders = [
        widgets.IntSlider(size // 2, 0, size - 1, description=label, continuous_update=False)
        for label, size in zip(("Plane", "Row"), _planes(result, result.image).shape, strict=False)
    ]
    picture = widgets.HTML()

    def redraw(_: Any = None) -> None:
        figure, axes = panel_figure(3)
        _draw(axes, result, *(slider.value for slider in sliders))
        picture.value = as_html(figure, "Before, after, and a line profile")

    for slider in sliders:
        slider.disabled = not slider.max
        slider.observe(redraw, "value")
    redraw()
    return widgets.VBox([widgets.HBox(sliders), picture], layout={"max_width": "780px"})


def thumbnail(frame: Any) -> str:
    """The middle plane. Only that leaves the device."""
    plane = frame[tuple(size // 2 for size in frame.shape[:-2])]
    stride = math.ceil(max(plane.shape) / _THUMBNAIL_PIXELS)
    plane = np.atleast_2d(plane[(slice(None, None, stride),) * plane.ndim])
    picture = io.BytesIO()
    matplotlib.image.imsave(
        picture, plane, cmap="gray", vmax=np.quantile(plane, 0.999), format="png"
    )
    style = (
        f"width:{_THUMBNAIL_PIXELS}px;min-height:24px;max-height:400px;image-rendering:pixelated"
    )
    return png_tag(picture.getvalue(), "The present estimate", style)


def _planes(result: Deconvolution, array: np.ndarray) -> np.ndarray:
    places = [result.axes.index(letter) for letter in "YX" if letter in result.axes]
    array = np.moveaxis(array, places, range(-len(places), 0))
    return array.reshape(-1, *([1, 1, *array.shape[array.ndim - len(places) :]][-2:]))


def _draw(axes: Any, result: Deconvolution, plane: int | None, row: int | None) -> None:
    before, after = _planes(result, result.measured), _planes(result, result.image)
    plane, row = _position("plane", plane, len(after)), _position("row", row, after.shape[1])
    for ax, stack, title in zip(axes, (before, after), ("measured", "deconvolved"), strict=False):
        pixels = stack[plane].astype(float)
        top = np.quantile(np.nan_to_num(pixels), 0.999)
        ax.imshow(pixels, cmap="gray", vmax=top, aspect="auto" if len(pixels) == 1 else "equal")
        ax.axhline(row, color="C1", linewidth=0.6)
        ax.set_title(title, fontsize=10)
        axes[2].plot(
            pixels[row], color="0.55" if stack is before else "C0", linewidth=1, label=title
        )
    axes[2].set(xlabel="x (pixels)", ylabel="intensity")
    axes[2].legend(frameon=False, fontsize=8, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))


def _position(name: str, value: int | None, count: int) -> int:
    if value is not None and whole_number(name, value, least=-count) >= count:
        raise WorkbenchError(f"{name} must be below {count:,}, got {value}.")
    return count // 2 if value is None else value % count
