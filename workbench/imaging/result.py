"""What `deconvolve` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from workbench.imaging.stacks import Stack, write_tiff
from workbench.runtime.display import Summarised, Summary, counted

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Deconvolution(Summarised):
    image: np.ndarray
    """In the input's shape and units, without the background."""
    measured: np.ndarray
    status: str
    """One of "converged", "stalled", "out of steps" and "stopped". For a batch, the worst."""
    method: str
    history: pd.DataFrame
    """One row per step: step, frame, seconds and loss."""
    notes: tuple[str, ...]
    axes: str
    """A letter for each axis, as ImageJ names them."""
    _spacing: dict[str, float]

    @property
    def voxel_size(self) -> tuple[float | None, ...] | None:
        """In micrometres, for each of the image's axes in space."""
        space = [letter for letter in self.axes if letter in "ZYX"]
        return tuple(map(self._spacing.get, space)) if self._spacing else None

    def to_tiff(self, path: Any) -> None:
        """Write the image for ImageJ, in float32, with its voxel size."""
        write_tiff(path, Stack(self.image, self.axes, self._spacing))

    def plot(self, plane: int | None = None, row: int | None = None) -> "Figure":
        """Draw one plane before and after, and the profile along a row. By default, the middle."""
        from workbench.ui.images import plot_comparison

        return plot_comparison(self, plane, row)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.image, dtype, copy=copy)

    def _summary(self) -> Summary:
        last, sizes = self.history.iloc[-1], self.voxel_size or ()
        voxel = " × ".join("?" if size is None else f"{size:.4g}" for size in sizes)
        rows = [
            ("image", f"{' × '.join(map(str, self.image.shape))}, {self.image.dtype}"),
            *[("voxel", f"{voxel} µm")] * bool(sizes),
            ("method", self.method),
            ("loss", f"{last['loss']:.4g}"),
            *(("note", note) for note in self.notes),
        ]
        steps = counted(len(self.history), "step")
        return Summary(f"Deconvolution: {self.status} after {steps}, {last['seconds']:.1f} s", rows)
