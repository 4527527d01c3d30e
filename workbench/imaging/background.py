"""The level of an image's darkest parts: the camera's offset, and any even stray light."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_PIXELS_IN_PATCH, _MOST_PATCHES = 64, 2**15
# The darkest few patches may hold dead pixels.
_OUTLIERS = 0.002
_MOST_LIGHT = 0.7


class Floor(NamedTuple):
    level: float
    dominant: bool
    """Whether it is most of the light, with sparse features that stand well above it."""


def floor_of(frame: np.ndarray) -> Floor:
    """The median of the patches that differ from the darkest by no more than noise.

    The darkest pixel, or a low percentile, would lie several standard deviations too low.
    """
    side, most = round(_PIXELS_IN_PATCH ** (1 / frame.ndim)), _MOST_PATCHES ** (1 / frame.ndim)
    patch = [min(side, math.ceil(n / 4)) for n in frame.shape]
    apart = (
        slice(None, None, max(k, int(n / most))) for n, k in zip(frame.shape, patch, strict=True)
    )
    patches = sliding_window_view(frame, patch)[*apart].astype(float).reshape(-1, math.prod(patch))
    means = patches.mean(axis=1)
    darkest, dark, middle = np.quantile(means, [_OUTLIERS, 0.1, 0.5])
    differences = np.diff(patches[means <= dark])
    error = math.sqrt(np.sum(differences**2) / max(differences.size, 1) / 2 / patches.shape[1])
    level = float(np.median(means[means <= darkest + 5 * error]))
    sparse = means.max() - level > 10 * max(middle - level, 2 * error)
    return Floor(level, bool(error and sparse and level > _MOST_LIGHT * means.mean()))
