"""Work through the frames of one deconvolution, a step at a time."""

import math
import time
from typing import Any

import jax
import numpy as np
import pandas as pd

from workbench.imaging import steps
from workbench.imaging.noise import noise_of
from workbench.imaging.objective import Objective
from workbench.imaging.plan import Plan
from workbench.imaging.regularisers import USUAL_STRENGTH
from workbench.imaging.result import Deconvolution
from workbench.runtime.device_descent import Point
from workbench.runtime.devices import working_dtype, working_epsilon
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.events import warn
from workbench.runtime.progress import Progress

_WORST_FIRST = ("stopped", "stalled", "out of steps", "converged")
_IDLE_STEPS = 3


class Restoration:
    """Each frame is restored on its own, so that none affects another's scale or stopping."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._frames = plan, plan.layout.frames(plan.image)
        self._batch = self._frames.shape[: -len(plan.shape)]
        self._image = np.full(plan.image.shape, np.nan, working_dtype())
        self._optics = steps.optics_of(plan.psf, plan.shape, plan.settings.grid)
        self._history: list[tuple[int, int, float, float]] = []
        self._endings: list[str] = []
        self._point: Point
        self._losses: list[float]
        self._open(0)

    def step(self, began: float) -> Progress | None:
        plan, count = self._plan, math.prod(self._batch)
        if ending := self._ending():
            if self._frame + 1 == count:
                return None
            self._keep()
            self._endings.append(ending)
            del self._point, self._objective
            self._open(self._frame + 1)
        self._point = steps.advance(self._point, self._objective, plan.method, plan.pairs)
        self._losses.append(self._loss())
        row = len(self._history) + 1, self._frame, time.perf_counter() - began, self._losses[-1]
        self._history.append(row)
        activity = plan.method + f", frame {self._frame + 1:,} of {count:,}" * (count > 1)
        return Progress(row[0], row[3], row[2], activity, model=self._picture())

    def so_far(self) -> Deconvolution:
        return self._result("stopped")

    def result(self, stopped: bool) -> Deconvolution:
        result = self._result("stopped" if stopped else self._ending())
        if result.status == "stalled":
            warn("The loss stopped falling short of a minimum. Check the regulariser's derivative.")
        return result

    def capture(self, last: bool) -> dict[str, Any]:
        return {
            "pairs": self._plan.pairs,
            "frame": self._frame,
            "point": jax.tree.leaves(self._point),
            "losses": np.array(self._losses),
            "endings": self._endings,
            "history": self._table(),
            "finished": self._image if self._frame else None,
        }

    def restore(self, state: dict[str, Any]) -> None:
        if state["frame"]:
            self._image = state["finished"]
            self._open(state["frame"])
        self._point = jax.tree.unflatten(jax.tree.structure(self._point), state["point"])
        self._losses, self._endings = state["losses"].tolist(), state["endings"]
        self._history = list(state["history"].itertuples(index=False, name=None))

    def _open(self, frame: int) -> None:
        plan, self._frame, dtype = self._plan, frame, working_dtype()
        index, background = np.unravel_index(frame, self._batch), plan.background
        background = plan.layout.frames(background)[index] if background.ndim else background
        measured = self._frames[index].astype(np.float64)
        scale = np.abs(measured).mean()
        measured, background = (np.asarray(x / (scale or 1), dtype) for x in (measured, background))
        regulariser, strength = plan.settings.regulariser, plan.strength
        self._noise = noise_of(measured, plan.settings.noise)
        if strength is None:
            by_name = isinstance(regulariser, str)
            strength = USUAL_STRENGTH[str(regulariser)] * self._noise.most**0.5 if by_name else 1
        numbers = measured, background, dtype.type(scale), dtype.type(strength)
        self._objective = Objective(plan.settings, self._optics, *jax.device_put(numbers))
        self._point = steps.start(self._objective, plan.method, plan.pairs)
        self._losses = [self._loss()]
        if not math.isfinite(self._losses[0]) or not math.isfinite(self._steepness()):
            raise WorkbenchError(
                "The loss or its gradient is not finite at the start. Guard any root or logarithm "
                "in the regulariser, as in jnp.sqrt(x**2 + 1e-6)."
            )

    def _ending(self) -> str:
        """Judged over the later half of the steps, which suits slow and quick methods."""
        losses, taken = self._losses, len(self._losses) - 1
        rounding = (16 * working_epsilon()) ** 2
        if taken >= _IDLE_STEPS and len(set(losses[-_IDLE_STEPS - 1 :])) == 1:
            steep = self._objective.loss(self._steepness()) > 0.01 * abs(losses[-1]) + 1e-5
            return "stalled" if steep and callable(self._plan.settings.regulariser) else "converged"
        # A penalty's own curvature can make the first few steps short.
        if self._plan.tolerance and taken >= (2 if self._plan.settings.regulariser is None else 8):
            # Under a narrow PSF the loss falls on below the noise, by fitting it.
            gain, size = losses[taken // 2] - losses[-1], max(abs(losses[-1]), self._noise.least)
            if gain < self._plan.tolerance * size + rounding and (gain or losses[0] < 1e-5):
                return "converged"
        return "out of steps" if taken >= self._plan.max_steps else ""

    def _loss(self) -> float:
        return self._objective.loss(float(jax.device_get(self._point.value)))

    def _steepness(self) -> float:
        return float(jax.device_get(steps.squared_norm(self._point.gradient)))

    def _picture(self) -> jax.Array:
        return steps.picture(self._point.position, self._objective, self._plan.method)

    def _keep(self) -> None:
        index = np.unravel_index(self._frame, self._batch)
        self._plan.layout.frames(self._image)[index] = jax.device_get(self._picture())

    def _table(self) -> pd.DataFrame:
        return pd.DataFrame(self._history, columns=["step", "frame", "seconds", "loss"])

    def _result(self, ending: str) -> Deconvolution:
        self._keep()
        plan, notes = self._plan, []
        status = min([*self._endings, ending], key=_WORST_FIRST.index)
        if waiting := math.prod(self._batch) - self._frame - 1:
            notes.append(f"{waiting:,} frames were not reached, and are NaN.")
        if plan.settings.regulariser is None and status == "converged" and plan.tolerance:
            notes.append(
                f"It ended when twice the steps gained under {plan.tolerance:.0%} of the loss. "
                "A lower tolerance gives a sharper and noisier image."
            )
        if isinstance(plan.settings.regulariser, str) and plan.strength is None:
            strength = float(jax.device_get(self._objective.strength))
            which = " in the last frame" * bool(self._frame)
            notes.append(f"From the noise, strength was {strength:.2g}{which}.")
        _, _, axes, spacing = plan.layout
        return Deconvolution(
            self._image, plan.image, status, plan.method, self._table(), tuple(notes), axes, spacing
        )
