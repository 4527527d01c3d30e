"""A rule in θ times even steps in φ, and how well the two resolve a weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from workbench.runtime.devices import working_dtype, working_epsilon
from workbench.sphere.host import host_or_compiled, namespace
from workbench.sphere.rules import WAVES_AT_ONCE, Band, GaussLegendre, Rule
from workbench.sphere.weight import Weight

_GOLDEN = (5**0.5 - 1) / 2
_MOST_CONDITION = 1e5


class Errors(NamedTuple):
    """Each is relative to the integral of the weight's size."""

    by_interval: Any
    polar: Any
    azimuthal: Any
    rounding: Any
    """The most that rounding the angles could explain."""
    finite: Any

    @property
    def total(self) -> Any:
        return self.polar + self.azimuthal


@dataclass(frozen=True)
class Grid:
    rule: Rule
    band: Band
    azimuths: int
    """One, if the weight does not read φ."""

    @property
    def phi(self) -> np.ndarray:
        return even_azimuths(self.azimuths)

    def nodes(self, edges: int) -> int:
        return self.rule.intervals(edges) * len(self.rule.stencil.own)

    def memory(self, edges: int, numbers_per_point: int) -> float:
        """What `errors` needs, for each order of derivative."""
        points = self.rule.intervals(edges) * len(self.rule.stencil.points)
        modes = 8 * (2 * self.band.winding + 1) * (self.azimuths > 1)
        waves = 4 * min(self.band.degree, WAVES_AT_ONCE) * isinstance(self.rule, GaussLegendre)
        each = self.azimuths * (numbers_per_point + 4) + modes + waves
        return working_dtype().itemsize * points * each

    @host_or_compiled
    def points(self, breaks: Any) -> Any:
        return self.rule.place(breaks)[0]

    @host_or_compiled
    def measure(self, breaks: Any) -> tuple[Any, Any]:
        """The polar angles of the nodes, and the solid angle of each node at each azimuth."""
        (theta, factor), stencil = self.rule.place(breaks), self.rule.stencil
        solid = (factor * stencil.weights)[:, stencil.own] * (2 * np.pi / self.azimuths)
        return theta[:, stencil.own].ravel(), solid.reshape(-1, 1)

    def errors(
        self, weight: Weight, breaks: Any, places: Sequence[int], order: int
    ) -> list[Errors]:
        """Those of the weight, and of its derivatives up to `order` in the arrays at `places`."""
        theta = self.points(breaks)
        log_scale = weight.log_scale(theta, self.phi)
        samples = others = weight.derivatives(places, order, theta, self.phi, log_scale)
        if self.azimuths > 1:
            own = theta[:, self.rule.stencil.own]
            others = weight.derivatives(places, order, own, self._other_phi, log_scale)
        with jax.default_matmul_precision("highest"):
            pairs = zip(samples, others, strict=True)
            return [self._judge(breaks, samples[0], *pair) for pair in pairs]

    def has_moving_jump(
        self,
        weight: Weight,
        breaks: Any,
        places: Sequence[int],
        order: int,
        exempt: Any,
        tolerance: float,
    ) -> Any:
        """Whether a jump in that derivative moves with the arrays at `places`, unless `exempt`.

        Autodiff sees only the two sides of such a jump, and misses the strip that it sweeps.
        """
        theta = self.points(breaks)
        log_scale = weight.log_scale(theta, self.phi)
        distance = float(np.clip(math.sqrt(tolerance), 1e-3, 0.2))
        here, ahead, behind = (
            weight.nudged(places, d).derivatives(places, order, theta, self.phi, log_scale)[-1]
            for d in (0.0, distance, -distance)
        )
        return self._jumps_vanish(theta, exempt, here, ahead, behind)

    @property
    def _other_phi(self) -> np.ndarray:
        """They share no frequency and no symmetry with `phi`."""
        return even_azimuths(self.azimuths + 1, _GOLDEN)

    @host_or_compiled
    def _judge(self, breaks: Any, values: Any, samples: Any, others: Any) -> Errors:
        xp, stencil = namespace(breaks, samples), self.rule.stencil
        theta, factor = self.rule.place(breaks)
        finite = xp.isfinite(samples[:, stencil.own]).all()
        # A derivative that is only rounding must not be judged by its own size.
        size = xp.maximum(_finite(xp.abs(samples)), _finite(xp.abs(values)))
        unit = xp.where(size.max() > 0, size.max(), 1)
        samples, solid = _finite(samples) / unit, factor * stencil.weights

        modes, azimuthal = samples, 0.0
        if self.azimuths > 1:
            modes = self._modes(samples, self.phi)
            change = modes[:, stencil.own] - self._modes(others / unit, self._other_phi)
            azimuthal = (solid[:, stencil.own] * xp.abs(change).max(axis=2)).sum()
            azimuthal = xp.where(xp.isfinite(azimuthal), azimuthal, 1)
        polar = self.rule.errors(self.band, theta, factor, modes)
        # The nodes may miss all that the checks find.
        mass = xp.maximum((solid * (size / unit).mean(axis=2)).sum(), polar.sum() + azimuthal)
        mass = xp.where(mass > 0, mass, 1)

        variation = xp.abs(xp.diff(samples, axis=1)).mean(axis=2) * (factor[:, 1:] > 0)
        condition = xp.minimum(variation.sum() / mass, _MOST_CONDITION)
        rounding = working_epsilon() * (16 + self.band.degree + self.band.winding + condition)
        return Errors(polar / mass, polar.sum() / mass, azimuthal / mass, rounding, finite)

    def _modes(self, samples: Any, phi: np.ndarray) -> Any:
        windings = np.arange(-self.band.winding, self.band.winding + 1)
        spectrum = namespace(samples).fft.ifft(samples)[..., windings % len(phi)]
        return spectrum * np.exp(1j * windings * phi[0])

    @host_or_compiled
    def _jumps_vanish(self, theta: Any, exempt: Any, *versions: Any) -> Any:
        """`versions` are the samples as they stand, and nudged each way."""
        xp, theta = namespace(theta, versions), theta.reshape(-1, 1)
        samples = xp.stack(versions).reshape(len(versions), len(theta), self.azimuths)
        noise = working_epsilon() ** 0.5 * _finite(xp.abs(samples[0])).max()

        def vanish(axis: int, gaps: Any) -> Any:
            step, ahead, behind = xp.abs(xp.roll(samples, -1, axis) - samples)
            is_jump = (step > noise) & (gaps > 0)
            for side in (-1, 1):  # It is far steeper than the steps on either side.
                beside, gap = xp.roll(step, side, axis), xp.abs(xp.roll(gaps, side, axis))
                is_jump &= step * gap >= 10 * beside * gaps
            return is_jump & (xp.maximum(ahead, behind) < step / 2)

        after, slack = xp.roll(theta, -1), 4 * working_epsilon()
        declared = ((theta <= exempt + slack) & (exempt - slack <= after)).any(axis=1)
        moving = vanish(-2, after - theta).any(axis=1) & ~declared
        return moving.any() | (self.azimuths > 1 and vanish(-1, np.ones((1, 1))).any())


def even_azimuths(count: int, offset: float = 0.5) -> np.ndarray:
    return (np.arange(count) + offset) * (2 * np.pi / count)


def _finite(values: Any) -> Any:
    xp = namespace(values)
    return xp.where(xp.isfinite(values), values, 0)
