"""Differentiable integrals of products of spherical harmonics."""

from workbench.sphere.harmonics import first, harmonic
from workbench.sphere.kernel import Kernel, Scaled
from workbench.sphere.quadrature import Quadrature

__all__ = ["Kernel", "Quadrature", "Scaled", "first", "harmonic"]
