"""Convolution, point-spread functions, and the implementation of `deconvolve`."""

from workbench.imaging.convolution import convolve
from workbench.imaging.optics import optical_psf
from workbench.imaging.phantoms import phantom
from workbench.imaging.psf import clean_psf, gaussian_psf
from workbench.imaging.result import Deconvolution

__all__ = ["Deconvolution", "clean_psf", "convolve", "gaussian_psf", "optical_psf", "phantom"]
