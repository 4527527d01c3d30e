"""Turn the state of a fit into progress records and a result."""

import math

import numpy as np
import pandas as pd

from workbench.runtime.devices import working_dtype
from workbench.runtime.errors import listing
from workbench.runtime.progress import Progress
from workbench.ude.fitting.descent import check_held_out, keep_best
from workbench.ude.fitting.held_out import unbroken_score
from workbench.ude.fitting.local import estimate, estimate_new
from workbench.ude.fitting.method import Score, Status
from workbench.ude.fitting.passes import linearise, simulate
from workbench.ude.fitting.plan import Plan
from workbench.ude.fitting.ranges import with_ranges
from workbench.ude.fitting.restart import better_of_two, examined
from workbench.ude.fitting.sampling import WATCHED_SERIES
from workbench.ude.fitting.schedule import in_force, undo_attempt
from workbench.ude.fitting.start import with_model
from workbench.ude.fitting.state import FitState, Row
from workbench.ude.fitting.unknowns import Kind, Vector
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE, labelled
from workbench.ude.neural import with_fields
from workbench.ude.param import Param
from workbench.ude.result import Fit, with_evidence
from workbench.ude.uncertainty.estimation import Evidence
from workbench.ude.uncertainty.pinning import Pinning, by_data_alone

# A held-out loss is itself noisy. A finished fit gives way only to a clearly better earlier model.
_CLEARLY_BETTER = 0.02
_AT_BOUND = 1e-3


def progress(plan: Plan, state: FitState) -> Progress:
    model = _model(plan, state)
    if not state.history:
        return Progress(0, math.nan, 0.0, "choosing the integration step", model=model)
    row, problem, method = state.history[-1], plan.problem, in_force(plan, state).choice.name
    parts = {
        f"{method} on {row.series:,} of {problem.all_series:,} series": True,
        "physics only": not state.stage.trains_networks,
        "thin layers only": state.stage.trains_networks and state.warming_up,
        f"windows of {row.window}": row.window < problem.longest,
        f"{row.failed:,} failed": row.failed,
    }
    activity = ", ".join(part for part, applies in parts.items() if applies)
    figures = row.step, row.loss, row.seconds, activity, row.held_out
    return Progress(*figures, model, estimates=(state.series_loss, state.values))


def result(plan: Plan, state: FitState, status: Status) -> tuple[Fit, list[str]]:
    """The finished fit, and the warnings that it has yet to give."""
    state, problem, team = (
        better_of_two(keep_best(undo_attempt(state))),
        plan.problem,
        plan.problem.team,
    )
    held_out, notes, warnings = None, list[str](), list(state.warnings)
    if status == Status.OUT_OF_STEPS and plan.options.max_steps is None:
        warnings.insert(0, "The fit ran out of steps. Raise max_steps, or fit its model again.")
    if status in {Status.CONVERGED, Status.STALLED}:
        status, foremost, further = _judged(plan, state, status)
        warnings = foremost + warnings + further
    if plan.held_out:
        state, last = check_held_out(plan, state, len(state.history), state.score)
        # Physics alone does not overfit: its converged answer is the least-squares one.
        settled = (
            status == Status.CONVERGED and state.objective.unknowns.shared.mask(Kind.PHYSICS).all()
        )
        held_out, margin = last.loss, 0 if status == Status.STOPPED else _CLEARLY_BETTER
        if not settled and state.candidate and state.candidate.score.beats(last, margin):
            state, held_out, notes = _at_candidate(state)
    objective, values, score, window = (
        state.objective,
        state.values,
        state.score,
        state.stage.length,
    )
    notes += ["The equations are stiff, so steps were implicit."] * _turned_implicit(state)
    if state.starts is not None:
        agree = state.starts["agrees"].sum()
        notes.append(
            f"Of {len(state.starts):,} starting points, {agree:,} led to the best minimum."
        )
    notes += warnings
    if len(objective.unknowns.per_series):  # Series outside the last sample have old ones, or none.
        every = Windows.cut(problem.data, np.arange(len(problem.data)), window)
        values = estimate_new(objective, values, every, plan.shortest)
        values = estimate(objective, values, every, window, iterations=10)
    state = state._replace(values=values)
    model = _model(plan, state, values.usual_per_series(problem))
    if status != Status.STOPPED:  # It may have seen only a part of the data.
        seen = plan.sampler.first(None, window)
        model = with_ranges(model, objective, values, seen[values.is_current(seen.first)])
    if window < problem.longest:
        notes.append(f"On windows of {window:,}, the loss is {score.loss:.4g}.")
        some = plan.sampler.first(WATCHED_SERIES, window)
        values = estimate_new(objective, values, some, plan.shortest)
        score = unbroken_score(objective, values, some, state.forgets or status == Status.STOPPED)
    counts = np.count_nonzero(~np.isnan(state.series_loss)), np.isinf(state.series_loss).sum()
    used, failed = map(int, team.sum(counts))
    if failed := max(score.failed, failed):
        warnings.append(f"{failed:,} {_FAILED}")
        notes.append(warnings[-1])
    if plan.held_out and held_out:
        held_out = plan.held_out.unbroken(objective, values.shared, held_out)
    each = team.gather(values.per_series) if plan.gathers else values.per_series
    return _fit(plan, state, model, each, status, score.loss, held_out, used, notes), warnings


def so_far(plan: Plan, state: FitState) -> Fit:
    """The best model that is known without another pass over the data, or another process."""
    state, held_out, notes = undo_attempt(state), None, list[str]()
    if state.history:
        state = state._replace(score=Score(state.history[-1].failed, state.history[-1].loss))
    state = better_of_two(state)
    seen = int(np.count_nonzero(~np.isnan(state.series_loss)))
    used, each = max([seen, *(row.series for row in state.history[-1:])]), state.values.per_series
    if state.candidate:
        state, held_out, notes = _at_candidate(state)
    elif state.best and state.best.score.beats(state.score):
        values = state.values._replace(shared=state.best.shared)
        state = state._replace(values=values, score=state.best.score)
    model, loss = _model(plan, state, np.median(each, axis=0)), state.score.loss
    notes += [_UNFINISHED] * bool(state.history)
    known = each if plan.problem.team.size == 1 else None
    return _fit(plan, state, model, known, Status.STOPPED, loss, held_out, used, notes)


def unstarted(model: UDE) -> Fit:
    """For a fit that was stopped while it was being set up."""
    stopped = Status.STOPPED.value
    return Fit(model, _params(model), stopped, "none", math.inf, None, 0, table(()), ())


def table(history: tuple[Row, ...]) -> pd.DataFrame:
    kinds = Row(int, float, float, float, int, int, int)._asdict()  # type: ignore[arg-type]
    return pd.DataFrame(history, columns=Row._fields).astype(kinds)


def _fit(
    plan: Plan,
    state: FitState,
    model: UDE,
    per_series: np.ndarray | None,
    status: Status,
    loss: float,
    held_out: float | None,
    used: int,
    notes: list[str],
) -> Fit:
    each = {} if per_series is None else state.objective.unknowns.per_series.by_name(per_series)
    fit = Fit(
        model=model,
        params=_params(model) | each,
        status=Status(status).value,  # A checkpoint gives it back as text.
        method=plan.choice.name,
        loss=loss,
        held_out=held_out,
        series_used=used,
        history=table(state.history),
        notes=(*plan.choice.notes, *plan.warnings, *notes),
        _starts=state.starts,
    )
    windows = plan.sampler.first(None, state.stage.length)
    evidence = Evidence.of(state.objective, state.values, windows, plan.shortest, plan.gathers)
    return with_evidence(fit, evidence)


def _model(plan: Plan, state: FitState, per_series: Vector | None = None) -> UDE:
    model = state.objective.unknowns.model_at(state.values.shared, per_series)
    return with_fields(model, _interpolation=tuple(sorted(plan.problem.data.interpolation.items())))


def _params(model: UDE) -> dict[str, object]:
    def plain(parameter: object) -> object:
        value = parameter.value if isinstance(parameter, Param) else parameter
        return value.item() if isinstance(value, np.ndarray) and not value.ndim else value

    shown = {
        x: part
        for x, part in labelled(model).items()
        if x in model.params or isinstance(part, Param)
    }
    return {name: plain(value) for name, value in shown.items()}


def _at_candidate(state: FitState) -> tuple[FitState, float, list[str]]:
    """Go back to the model that did best on held-out data. Also gives that loss, and a note."""
    best = state.candidate
    assert best is not None
    values = state.values._replace(shared=state.objective.unknowns.shared.values_in(best.model))
    objective = with_model(state.objective, best.model)
    note = f"The model is that of step {best.step}, the best on held-out data."
    return (
        state._replace(objective=objective, values=values, score=best.training),
        best.score.loss,
        [note],
    )


def _turned_implicit(state: FitState) -> bool:
    return state.objective.resolution.implicit and not state.objective.solver


def _judged(plan: Plan, state: FitState, status: Status) -> tuple[Status, list[str], list[str]]:
    """The status that the fit deserves, the warnings that come first, and those that come last."""
    residuals, effects = examined(plan, state)
    stuck = _stuck(plan, state, effects)
    group = state.objective.unknowns.shared
    is_flat = [x in effects and x.partition("[")[0] not in stuck for x in group.labels()]
    flat = group.described(np.array(is_flat, bool))
    last = [f"{listing(stuck)} {_STUCK if state.starts is None else _SEARCHED}"] * bool(stuck)
    # Chaos amplifies any force that was not measured, so it leaves more than noise.
    if not (bad := [x for x in residuals if x.bad and (x.poor or not state.is_chaotic)]):
        last += _unpinned(plan, state, stuck + plan.problem.trace.unused)
        return status, [_STALLED] * (status == Status.STALLED), last
    if flat:
        cause = f"The fit stalled on a plateau, where {listing(flat)} has next to no effect."
    elif status == Status.STALLED:
        return status, [f"{bad[0]}. {_STALLED}"], last
    elif bounded := _at_bounds(plan, state):
        cause = f"{listing(bounded)} ended at a bound, which may be too tight."
    elif state.starts is None:
        cause = "This may be a false minimum, or the model may miss something."
    else:
        cause = "No other start did better, so the model probably misses something."
    advice = 'starts="auto", ' * (plan.options.starts == 1) + "other starting values or bounds, "
    advice += "another term or hidden state, or another interpolation of the inputs"
    first = f"{bad[0]}. {cause} Look at predict(fit.model, data).plot(), and try {advice}."
    return Status.STALLED if flat else status, [first], last


def _at_bounds(plan: Plan, state: FitState) -> list[str]:
    unknowns, values, found = state.objective.unknowns, state.values, []
    for group, at in (
        (unknowns.shared, values.shared[None]),
        (unknowns.per_series, values.per_series),
    ):
        near = np.minimum(at - group.lower, group.upper - at) < _AT_BOUND * group.scale
        found += group.described(plan.problem.team.max(near.any(axis=0)) & group.mask(Kind.PHYSICS))
    return found


def _stuck(plan: Plan, state: FitState, effects: dict[str, float]) -> list[str]:
    """The parameters that no step has moved, although a search may have."""
    labels = state.objective.unknowns.shared.labels()
    has_derivative = np.array([effects.get(label) != 0 for label in labels], bool)
    moved = (state.values.shared != plan.first[1].shared) & has_derivative
    return [
        slot.name
        for slot in state.objective.unknowns.shared.slots
        if slot.kind == Kind.PHYSICS
        and slot.name in set(plan.without_effect) - set(plan.problem.trace.unused)
        and not slot.name.endswith("(0)")
        and not moved[slot.place].any()
    ]


def _unpinned(plan: Plan, state: FitState, reported: list[str]) -> list[str]:
    """Only Gauss-Newton has the matrix at hand. For the others, `Fit.stderr` warns."""
    objective, slots = state.objective, plan.method.slots
    if plan.noisy or not any(slot.kind == Kind.PHYSICS for slot in slots):
        return []
    windows = plan.sampler.first(plan.sampler.sizes[-1], state.stage.length)
    here = linearise(simulate(objective, windows, state.values.at(plan.problem, windows)), slots)
    prior = objective.prior(state.values.shared, 0.0).curvature * here.simulation.measured
    matrix = by_data_alone(here).matrix
    found = Pinning(objective.unknowns.shared, matrix, here.gram, prior).warnings(reported)
    doubtful = objective.resolution.implicit and working_dtype() == np.float32
    return [message + _STIFF_ROUNDING * doubtful for message in found]


_UNFINISHED = "The loss is that of the last windows, and per-series parameters may be out of date."
_STIFF_ROUNDING = " In stiff equations, rounding alone can cause this: try float64."
_STALLED = (
    "The fit stalled: the loss stopped falling short of a minimum. Try other starting values, "
    "bounds that keep the equations finite, float64, another learning rate or a larger batch."
)
_STUCK = (
    "never moved, because the equations have no derivative in it there. Start it elsewhere, or "
    "if it sets a threshold, smooth the step with jax.nn.sigmoid."
)
_SEARCHED = (
    "never moved in the fit's own steps, because the equations have no derivative in it. Its value "
    "is the best that a search found, and Fit.profile gives its interval."
)
_FAILED = (
    "series blew up or turned to NaN, and the loss leaves them out. "
    "predict(fit.model, data).failures says which and where."
)
