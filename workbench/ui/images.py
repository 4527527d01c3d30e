"""Look through the planes of a deconvolution, and save it."""

import io
import itertools
import math
import os
import threading
import weakref
from html import escape
from typing import Any

import ipywidgets as widgets
import matplotlib.image
import numpy as np

from workbench.imaging.result import Deconvolution, is_superseded, supersede
from workbench.plots.images import Comparison
from workbench.runtime.errors import FileError, WorkbenchError
from workbench.runtime.events import collected_warnings
from workbench.runtime.storage import disk
from workbench.ui.controls import button, message
from workbench.ui.figures import as_html, panel_figure, png_tag

_THUMBNAIL_PIXELS = 256
_ROW = {"flex_flow": "row wrap"}
_viewers: "weakref.WeakSet[Viewer]" = weakref.WeakSet()


class Viewer(widgets.VBox):
    """Before and after, with a slider for each axis, and a button that saves what it shows."""

    def __init__(self) -> None:
        self.result: Deconvolution | None = None
        self._lock, self._stem = threading.RLock(), ""
        self.notice, self.picture, self.said = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self.sliders = widgets.Box(layout=_ROW)
        self.same_scale = widgets.Checkbox(True, description="One scale for both", indent=False)
        self.same_scale.observe(self._redraw, "value")
        self.path = widgets.Text(description="Save as", layout={"width": "28em"})
        saving = widgets.Box([self.path, button("Save", "save", self.save)], layout=_ROW)
        parts = [self.notice, self.sliders, self.picture, self.same_scale, saving, self.said]
        super().__init__(parts, layout={"max_width": "780px", "display": "none"})
        _viewers.add(self)

    def show(self, result: Deconvolution, stem: str = "deconvolved") -> None:
        """Take the place of the last result. `stem` begins the name that is offered for a file."""
        with self._lock:
            if self.result is not None:
                supersede(self.result)
            self.result, self._stem = result, stem
            self._stacks = stacks = Comparison(result.measured, result.image, result.axes)
            axes = [*stacks.axes, ("Row", stacks.rows)]
            if axes != [(x.description, x.max + 1) for x in self.sliders.children]:
                self.sliders.children = [
                    widgets.IntSlider(i, 0, n - 1, description=name, continuous_update=False)
                    for (name, n), i in zip(axes, [*stacks.middle, stacks.rows // 2], strict=True)
                ]
                for slider in self.sliders.children:
                    slider.disabled = not slider.max
                    slider.observe(self._redraw, "value")
            self.notice.value, self.said.value, self.layout.display = "", "", None
            self._offer_name()
            self._redraw()
        for viewer in list(_viewers):
            if viewer.result is not None and is_superseded(viewer.result):
                viewer.mark_as_earlier()

    def mark_as_earlier(self) -> None:
        self.notice.value = message("warn", "This is the result of an earlier run of the panel.")

    def save(self) -> None:
        """Write the result on screen as a TIFF, and never over a file."""
        assert self.result is not None
        try:
            if not (name := self.path.value.strip()):
                raise FileError("Type a name for the file.")
            path = disk.as_path(name if name.lower().endswith((".tif", ".tiff")) else f"{name}.tif")
            if os.path.lexists(path):
                raise FileError(f"{path} exists already, and was left as it is. Type another name.")
            with self._lock, collected_warnings():  # The notice says if it is an earlier result.
                self.result.to_tiff(path)
        except WorkbenchError as error:
            self.said.value = message("error", escape(str(error)))
        else:
            self.said.value = f"Saved as {escape(str(path))}"
            self._offer_name()

    def _offer_name(self) -> None:
        names = (f"{self._stem}-{number}.tif" for number in itertools.count(1))
        self.path.value = next(name for name in names if not os.path.lexists(name))

    def _redraw(self, _: Any = None) -> None:
        with self._lock:
            figure, axes = panel_figure(3)
            *index, row = (slider.value for slider in self.sliders.children)
            self._stacks.draw(axes, tuple(index), row, self.same_scale.value)
            self.picture.value = as_html(figure, "Before, after, and a line profile")


def compare(result: Deconvolution) -> widgets.VBox:
    """Before and after, with sliders for the plane, the channel and the row of the profile."""
    if not isinstance(result, Deconvolution):
        raise WorkbenchError(
            f"compare takes the result of deconvolve, got {type(result).__name__}."
        )
    viewer = Viewer()
    viewer.show(result)
    return viewer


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
