"""What a fit knows of its own errors."""

from typing import Any, NamedTuple

import numpy as np


class Covariance(NamedTuple):
    factor: np.ndarray
    """`factor @ factor.T` is the covariance of the shared parameters, weights included."""
    stderr: dict[str, Any]
    noise: dict[str, float]
    """The size of each quantity's residuals. For one in `log`, it is relative."""
    log: tuple[str, ...]
    robust: bool
    warnings: tuple[str, ...]


class Estimate(NamedTuple):
    value: np.ndarray
    stderr: np.ndarray
