"""Estimate an image's noise from what is left after second differences along every axis.

Each estimate is the misfit per pixel that noise alone would leave. Neither needs the camera's gain.
"""

from typing import NamedTuple

import numpy as np

_MEDIAN_OF_NORMAL = 0.6745


class NoiseEstimate(NamedTuple):
    least: float
    """The estimate from the median, which is robust to edges. Zero if most pixels are black."""
    most: float
    """The estimate from the mean square."""


def noise_of(measured: np.ndarray, kind: str) -> NoiseEstimate:
    rest = 2 * np.sqrt(measured) if kind == "poisson" else measured
    axes = np.flatnonzero(np.array(rest.shape) > 2)
    for axis in axes:
        rest = np.diff(rest, 2, axis) / 6**0.5
    rest = np.abs(rest) * bool(len(axes))
    spread = float(np.median(rest)) / _MEDIAN_OF_NORMAL
    return NoiseEstimate(spread**2 / 2, float(np.mean(rest**2, dtype=float)) / 2)
