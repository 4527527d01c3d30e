"""Decide when a block has converged, and whether its residual is larger than the noise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from workbench.imaging.noise import NoiseEstimate
from workbench.imaging.objective import ImageLoss
from workbench.imaging.plan import DeconvolutionPlan
from workbench.imaging.steps import steepness
from workbench.runtime.compilation import recent_jit
from workbench.runtime.devices import working_epsilon
from workbench.runtime.lbfgs import Point

# To continue, doubling the steps must gain three to six times what fitting pure noise would. Within
# that range, half of the misfit is enough, since sharp detail is easily mistaken for noise.
_TIMES_NOISE, _AMPLE_GAIN = (3, 6), 0.5
# With an imperfect PSF, small gains would continue for ever.
_LEAST_GAIN = 0.05
_GAIN_WITH_PENALTY = 3e-3
_IDLE_STEPS, _FREQUENCIES = 3, 4096
# A residual is too large if it is this many times the noise's, and this share of the first guess's.
_ABOVE_NOISE, _UNEXPLAINED = 2, 0.03


class Course(NamedTuple):
    """The misfit at each step from the first guess on, and the misfit that noise would leave."""

    values: list[float]
    noise: NoiseEstimate


def ending(
    plan: DeconvolutionPlan,
    objective: ImageLoss,
    point: Point,
    losses: list[float],
    watched: Course,
) -> str:
    """The status, or "" to continue, from the gain over the second half of `watched`."""
    taken, regulariser = len(losses) - 1, plan.settings.regulariser
    if taken >= _IDLE_STEPS and len(set(losses[-_IDLE_STEPS - 1 :])) == 1:
        steep = objective.loss(steepness(point)) > 0.01 * abs(losses[-1]) + 1e-5
        return "stalled" if steep and callable(regulariser) else "converged"
    if plan.tolerance != 0 and taken >= _fewest_steps(plan):
        # With a narrow PSF, the loss falls below the noise level by fitting the noise.
        values, noise = watched
        gain, size = values[taken // 2] - values[-1], max(abs(values[-1]), noise.least)
        if plan.stops_by_noise:
            from_noise = _gain_from_noise(objective, plan.method, watched)
            low, high = (times * from_noise for times in _TIMES_NOISE)
            wanted = max(min(_AMPLE_GAIN * size, high), low, _LEAST_GAIN * size)
        else:
            wanted = (plan.tolerance or _GAIN_WITH_PENALTY) * size
        if gain < wanted + (16 * working_epsilon()) ** 2 and (gain or losses[0] < 1e-5):
            return "converged"
    return "out of steps" if taken >= plan.max_steps else ""


def excess_misfit(
    plan: DeconvolutionPlan, objective: ImageLoss, point: Point, course: Course
) -> float:
    """The misfit as a multiple of the noise's, or 0 if it is small enough."""
    losses, noise = course
    allowed = max(_ABOVE_NOISE * noise.most, noise.most + _UNEXPLAINED * losses[0])
    misfit = losses[-1]
    if misfit > allowed and plan.settings.regulariser is not None:
        misfit = float(jax.device_get(_misfit(point.position, objective)))
    return misfit / noise.most if misfit > allowed and noise.most > working_epsilon() else 0


def _fewest_steps(plan: DeconvolutionPlan) -> int:
    """The first steps can be short, with a penalty or Gaussian noise, so do not stop on them."""
    if plan.settings.regulariser is not None:
        return 8
    return 1 if plan.stops_by_noise and plan.settings.noise == "poisson" else 2


def _gain_from_noise(objective: ImageLoss, method: str, course: Course) -> float:
    """What the later half of the steps would have taken off the misfit of white noise.

    A step of Richardson-Lucy fits |OTF|² of what is left at each frequency, and so does the first
    guess. Like conjugate gradients, step n of L-BFGS goes about as far as n of those.
    """

    def left_after(steps: int) -> float:
        plain_steps = 1 + (steps * (steps + 1) / 2 if method == "lbfgs" else steps)
        return float(jax.device_get(_unfitted(objective.optics.transfer, np.float32(plain_steps))))

    taken, last, most = len(course.values) - 1, course.values[-1], course.noise.most
    before, now = left_after(taken // 2), left_after(taken)
    # Both estimates count some detail as noise, so the lower is taken, less its standard error.
    level = most if now * most <= last else last / now
    return (before - now) * level * (1 - (2 / objective.measured.size) ** 0.5)


@recent_jit
def _unfitted(transfer: Complex[Array, "..."], steps: Float[Array, ""]) -> Float[Array, ""]:
    # Multiples of the golden ratio sample evenly, and do not alias with an axis' length.
    sample = (np.arange(_FREQUENCIES) * (5**0.5 - 1) / 2 % 1 * transfer.size).astype(int)
    return jnp.mean(jnp.maximum(1 - jnp.abs(transfer.ravel()[sample]) ** 2, 0) ** (2 * steps))


@recent_jit
def _misfit(position: Float[Array, "..."], objective: ImageLoss) -> Float[Array, ""]:
    """The loss without its penalty."""
    return objective.misfit(objective.expected(objective.image(position))) / objective.measured.size
