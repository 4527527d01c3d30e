"""The PSF of a fluorescence microscope, by Gibson and Lanni's scalar model."""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Float
from scipy.interpolate import CubicSpline

from workbench.imaging.psf import not_negative
from workbench.imaging.stacks import Calibrated
from workbench.runtime.errors import (
    WorkbenchError,
    positive_number,
    require_choice,
    whole_number,
)
from workbench.runtime.memory import Budget, Bytes

MODES = ("widefield", "confocal")
# The default shape holds this many axial minima on each side of the focus.
_AXIAL_LOBES = {"widefield": 6, "confocal": 4}
_AIRY_RADIUS, _RINGS = 0.61, 4
# Beyond these, a length was surely given in another unit.
_WAVELENGTHS, _PIXELS_IN_A_PERIOD = (0.1, 20), (0.02, 1000)


class _Lens(NamedTuple):
    na: float
    immersion_index: float
    sample_index: float
    depth: float

    def axial_zero(self, wavelength: float) -> float:
        """The distance from the focus to the first dark point on the axis, with no aberration."""
        return wavelength / (self.immersion_index - math.sqrt(self.immersion_index**2 - self.na**2))

    @property
    def smear(self) -> float:
        """About how far apart the mismatch of the indices puts the foci of different rays."""
        return self.depth * abs(self.immersion_index / self.sample_index - 1)

    def intensity(
        self, wavelength: float, z: Float[np.ndarray, " z"], r: Float[np.ndarray, " r"]
    ) -> Float[np.ndarray, "z r"]:
        """|∫ J0(k s r) exp(i k path) s ds|² over the pupil, where s = n sin θ runs up to the NA."""
        k, z = 2 * np.pi / wavelength, z + self.depth * self.immersion_index / self.sample_index
        turns = k * (self.na * (r.max() + np.abs(z).max()) + self.sample_index * self.depth)
        nodes, weights = scipy.special.roots_legendre(32 + int(turns))
        # The path has a kink at the critical angle, beyond which light fades with depth.
        ends = np.unique([0, min(self.sample_index, self.na), self.na])
        half = np.diff(ends)[:, None] / 2
        s, weights = (ends[:-1, None] + half * (nodes + 1)).ravel(), (half * weights).ravel()
        path = self.depth * np.emath.sqrt(self.sample_index**2 - s**2)
        path = path - z[:, None] * np.sqrt(self.immersion_index**2 - s**2)
        waves = np.exp(1j * k * path) * s * weights
        return np.abs(waves @ scipy.special.j0(k * s[:, None] * r)) ** 2

    def focus(self, wavelength: float) -> float:
        """The axial distance from the paraxial focus to the brightest point."""
        best, reach = 0.0, 3 * self.smear
        while reach > 1e-3 * self.axial_zero(wavelength):
            count = 16 + math.ceil(8 * reach / self.axial_zero(wavelength))
            z = best + np.linspace(-reach, reach, 2 * count + 1)
            best, reach = z[self.intensity(wavelength, z, np.zeros(1)).argmax()], reach / count
        return best


def optical_psf(
    *,
    na: float,
    wavelength: float,
    voxel_size: Any,
    mode: str = "widefield",
    immersion_index: float | None = None,
    sample_index: float | None = None,
    depth: float = 0,
    excitation: float | None = None,
    pinhole: float = 1,
    shape: Any = None,
) -> np.ndarray:
    """A microscope's PSF, of sum 1, with its focus at `n // 2`. All lengths are in µm.

    Args:
        wavelength: That of the emitted light, such as 0.52.
        voxel_size: `(z, y, x)`, or `(y, x)` for the focal plane alone. One number serves every axis
            of `shape`, or else two axes.
        mode: "widefield" or "confocal".
        immersion_index: By default air's below an NA of 1, water's to 1.27, and then oil's.
        sample_index: By default the immersion's, which gives no aberration.
        depth: Of the specimen below the coverslip. Later planes are focused deeper.
        excitation: A confocal's laser line. By default, `wavelength`.
        pinhole: The diameter of a confocal's pinhole, in Airy units.

    >>> optical_psf(na=1.4, wavelength=0.52, voxel_size=(0.2, 0.1, 0.1), mode="confocal").shape
    (25, 25, 25)
    """
    require_choice("mode", mode, MODES)
    lens = _lens(na, immersion_index, sample_index, depth)
    wavelength = _wavelength("wavelength", wavelength)
    excitation = wavelength if excitation is None else _wavelength("excitation", excitation)
    airy_radius, period = _AIRY_RADIUS * wavelength / na, min(wavelength, excitation) / (2 * na)
    opening = not_negative("pinhole", pinhole) * airy_radius
    voxel = _voxel(voxel_size, shape, period)
    if shape is None:
        axial = (_AXIAL_LOBES[mode] * lens.axial_zero(wavelength) + lens.smear) * (len(voxel) == 3)
        cone = axial * na / lens.immersion_index if mode == "widefield" else opening
        reach = [axial, *[_RINGS * airy_radius + cone + lens.smear] * 2][-len(voxel) :]
        shape = [2 * math.ceil(x / size) + 1 for x, size in zip(reach, voxel, strict=True)]
    shape = [whole_number("shape", size) for size in shape]
    Budget.of_host().require(Bytes(host=32 * math.prod(shape)), f"A PSF of shape {tuple(shape)}")
    *planes, y, x = ((np.arange(n) - n // 2) * size for n, size in zip(shape, voxel, strict=True))
    z = (planes or [np.zeros(1)])[0] + lens.focus(wavelength)
    r = np.arange(0, math.hypot(y[0], x[0]) + max(voxel[-2:]) + opening + period, period / 16)
    profiles = lens.intensity(wavelength, z, r)
    if mode == "confocal":
        profiles = _through_pinhole(profiles, r, opening, period) * lens.intensity(excitation, z, r)
        period /= 2
    # A pixel wider than the finest period would miss light between its samples, so it gets several.
    rows, columns = (_within_pixel(size, period) for size in voxel[-2:])
    at_radius = CubicSpline(r, profiles, axis=1)
    psf: Any = sum(at_radius(np.hypot(y[:, None] + dy, x + dx)) for dy in rows for dx in columns)
    psf = np.maximum(psf, 0).reshape(shape)
    return Calibrated.of(psf / psf.sum(), dict(zip("XYZ", voxel[::-1], strict=False)))


def usual_immersion(na: float) -> float:
    return 1.0 if na < 1 else 1.333 if na <= 1.27 else 1.515


def _lens(na: Any, immersion: Any, sample: Any, depth: Any) -> _Lens:
    na = positive_number("na", na)
    immersion = usual_immersion(na) if immersion is None else immersion
    if na >= positive_number("immersion_index", immersion):
        raise WorkbenchError(f"na must be below immersion_index, got {na:g} and {immersion:g}.")
    sample = immersion if sample is None else positive_number("sample_index", sample)
    depth = not_negative("depth", depth)
    return _Lens(na, immersion, sample, 0 if sample == immersion else depth)


def _wavelength(name: str, value: Any) -> float:
    if not _WAVELENGTHS[0] <= positive_number(name, value) <= _WAVELENGTHS[1]:
        raise WorkbenchError(f"{name} is in µm, such as 0.52 for green light, got {value!r}.")
    return float(value)


def _voxel(voxel_size: Any, shape: Any, period: float) -> list[float]:
    axes = (
        np.size(shape) if shape is not None else np.size(voxel_size) if np.ndim(voxel_size) else 2
    )
    sizes = list(voxel_size) if np.ndim(voxel_size) else [voxel_size] * axes
    if len(sizes) != axes or axes not in {2, 3}:
        raise WorkbenchError(
            "voxel_size and any shape must both be (z, y, x) or both (y, x), got "
            f"{voxel_size!r} and {shape!r}."
        )
    sizes = [positive_number("voxel_size", size) for size in sizes]
    if not all(_PIXELS_IN_A_PERIOD[0] < period / x < _PIXELS_IN_A_PERIOD[1] for x in sizes[-2:]):
        raise WorkbenchError(
            f"These optics resolve {period:.2g} µm, which is out of all proportion to a voxel_size "
            f"of {voxel_size!r}. Give it in µm, as measured in the specimen."
        )
    return sizes


def _within_pixel(size: float, period: float) -> Float[np.ndarray, " sample"]:
    count = math.ceil(size / period)
    return size * ((np.arange(count) + 0.5) / count - 0.5)


def _through_pinhole(
    profiles: Float[np.ndarray, "z r"], r: Float[np.ndarray, " r"], radius: float, period: float
) -> Float[np.ndarray, "z r"]:
    """The mean of each profile over a disc whose centre is at `r`."""
    count = 8 + math.ceil(3 * radius / period)
    nodes, weights = scipy.special.roots_sh_legendre(count)
    around = np.exp(1j * np.pi * (np.arange(count) + 0.5) / count)
    at_radius = CubicSpline(r, profiles, axis=1)
    rings = (np.abs(r + radius * node * around[:, None]).clip(max=r[-1]) for node in nodes)
    return np.tensordot(2 * nodes * weights, [at_radius(x).mean(axis=1) for x in rings], 1)
