"""Read the checkpoints of file format 1, which stored the attributes of an earlier engine.

A fit goes on from their parameters and stage. Their other contents are not needed.
"""

from typing import Any

from workbench.ude.fitting.method import Score
from workbench.ude.fitting.objective import Resolution
from workbench.ude.fitting.plan import Plan
from workbench.ude.fitting.state import Candidate, Outline, Stage


class _Fields:
    """Stands in for any of that engine's classes."""


_NAMES = "Candidate Leg Path Point Score Slope Stage Sweep Tolerance Undo Windows"
TYPES: dict[str, type] = dict.fromkeys(_NAMES.split(), _Fields)


def outline(plan: Plan, saved: dict[str, Any]) -> Outline:
    if "schedule" in saved:  # Written by a single process.
        stage = Stage(**vars(saved["schedule"]["stage"]))
        still_growing = ("finish",) in saved["schedule"]["_agenda"]
    else:
        _, index, growth_is_over = saved["outline"][0]
        stage, still_growing = plan.stages[index], not growth_is_over
    best, candidate = saved.get("held_out", {}).get("best"), None
    if best and best.step:
        scores = (Score(**vars(score)) for score in (best.score, best.training))
        candidate = Candidate(next(scores), next(scores), best.step, best.model)
    return Outline(
        model=saved["model"],
        shared=saved["unknowns"]["values"],
        scales=(
            saved["unknowns"]["state_scale"],
            saved["per_series"]["scale"],
            saved["shared"]["scale"],
        ),
        threshold=saved.get("threshold"),
        resolution=Resolution(int(saved["problem"]["level"]), bool(saved["problem"]["implicit"])),
        stage=stage,
        still_growing=still_growing,
        warming_up=False,
        candidate=candidate,
        history=saved["record"]["_history"],
    )
