"""Convolution, point-spread functions, and the machinery behind `deconvolve`."""

from workbench.imaging.convolution import convolve
from workbench.imaging.phantoms import phantom
from workbench.imaging.psf import clean_psf, gaussian_psf
from workbench.imaging.result import Deconvolution

__all__ = ["Deconvolution", "clean_psf", "convolve", "gaussian_psf", "phantom"]
