"""Simulated images of several kinds, with their truth. Each seed gives 48 fresh cases."""

import itertools

import numpy as np
import scipy.ndimage
import scipy.signal
import skimage.data

import workbench as wb


def smooth_noise(rng, shape, width):
    field = scipy.ndimage.gaussian_filter(rng.normal(size=shape), width, mode="wrap")
    return field / field.std()


def beads(rng, shape):
    points = rng.random(shape) < rng.uniform(0.03, 0.07) ** len(shape)
    return scipy.ndimage.gaussian_filter(1.0 * points, rng.uniform(0.6, 1.5))


def filaments(rng, shape):
    fields = [smooth_noise(rng, shape, rng.uniform(6, 12)) for _ in shape[1:]]
    return np.exp(-sum(x**2 for x in fields) / rng.uniform(0.08, 0.2) ** 2)


def cells(rng, shape):
    inside = smooth_noise(rng, shape, rng.uniform(4, 10)) > 0.3
    texture = 1 + rng.uniform(0, 0.2) * smooth_noise(rng, shape, 2)
    return scipy.ndimage.gaussian_filter(inside * texture.clip(0), rng.uniform(0.3, 1.5))


def photograph(rng, shape):
    """In a stack, it drifts from plane to plane."""
    picture = skimage.data.camera()[:: (step := rng.integers(1, 3)), ::step] / 255
    y, x = (rng.integers(n - size - 60) for n, size in zip(picture.shape, shape[-2:], strict=True))
    planes = [
        picture[y + i :, x:][: shape[-2], : shape[-1]]
        for i in range(np.prod(shape[:-2], dtype=int))
    ]
    return np.reshape(planes, shape)


def cases(seed):
    """Each is a name, a function that makes a PSF of some times the true width, image and truth."""
    rng = np.random.default_rng(seed)
    kinds = itertools.product(
        (beads, filaments, cells, photograph),
        ("narrow", "wide", "confocal"),
        (20, 200, 2000, 20_000),
    )
    for specimen, blur, photons in kinds:
        width = {"narrow": 1, "wide": 2.5, "confocal": 1}[blur] * rng.uniform(0.8, 1.25)

        def psf_of(times, blur=blur, width=width):
            if blur != "confocal":
                return wb.imaging.gaussian_psf(times * width, (31, 31))
            voxel = np.array([0.15, 0.05, 0.05]) / (times * width)
            return wb.imaging.optical_psf(
                na=1.4, wavelength=0.52, voxel_size=voxel, mode=blur, shape=(15, 17, 17)
            )

        psf, shape = psf_of(1), (16, 48, 48) if blur == "confocal" else (128, 128)
        truth = specimen(rng, tuple(np.add(shape, psf.shape) - 1))
        truth = photons * (truth / truth.max() + rng.choice([0, 0.01, 0.05]))
        image = rng.poisson(scipy.signal.fftconvolve(truth, psf, "valid").clip(0))
        inner = tuple(slice(n // 2, -(n // 2)) for n in psf.shape)
        yield f"{specimen.__name__}, {blur}, {photons}", psf_of, image, truth[inner]
