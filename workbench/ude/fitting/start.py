"""Where a fit starts: first guesses for hidden states, and networks sized to the data."""

from dataclasses import replace

import numpy as np

from workbench.runtime.errors import WorkbenchError
from workbench.ude.equations import slices, split
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.probe import arguments_at, probe, probe_some
from workbench.ude.fitting.scales import Pace, measure
from workbench.ude.fitting.timeline import Rows
from workbench.ude.fitting.values import Values
from workbench.ude.model import UDE, networks, with_params
from workbench.ude.neural import Neural, with_fields, with_output
from workbench.ude.param import show_numbers

# A new network starts almost silent, but not quite: at zero its hidden layers have no gradient.
_FIRST_OUTPUT = 1e-2


class NotFiniteError(WorkbenchError):
    """The starting values overflow or blow up, which other values may not."""


def silenced(model: UDE) -> UDE:
    """With the output layers of new networks at zero, which leaves the physics alone."""
    new = {name: net for name, net in networks(model).items() if not net.trained}
    return with_params(model, {name: with_output(net, 0) for name, net in new.items()})


def with_model(objective: Objective, model: UDE) -> Objective:
    """`model` differs from the objective's own in its numbers only."""
    return objective._replace(unknowns=replace(objective.unknowns, model=model))


def measure_with_positive_networks_sized(
    objective: Objective, values: Values, rows: Rows, pace: Pace
) -> tuple[Objective, dict[str, np.ndarray]]:
    """A positive network is never silent, and may stand in a denominator.

    So its scale is set where a unit change of its last layer has a natural effect, by Newton's
    method on logarithms.
    """

    def measured_with(name: str, scale: np.ndarray) -> tuple[Objective, dict[str, np.ndarray]]:
        model = objective.unknowns.model
        resized = with_params(model, {name: with_fields(model.params[name], scale=scale)})
        return measure(with_model(objective, resized), values, rows, pace)

    objective, natural = measure(objective, values, rows, pace)
    for name, network in networks(objective.unknowns.model).items():
        scale, unsized = network.scale, not (network.trained or network.scale_given)
        for _ in range(3 if network.positive and unsized else 0):
            with np.errstate(invalid="ignore", divide="ignore"):
                power = np.log2(natural[name] / measured_with(name, 2 * scale)[1][name])
                factor = natural[name] ** (1 / np.where(np.abs(power) < 0.5, np.nan, power))
            scale = scale * np.where(np.isfinite(factor) & (factor > 0), factor, 1)
            objective, natural = measured_with(name, scale)
    return objective, natural


def start_new_networks(
    objective: Objective,
    values: Values,
    untouched: dict[str, Neural],
    rows: Rows,
    pace: Pace,
    mirrored: bool,
) -> tuple[Objective, Values]:
    """Standardise their inputs on the states at `rows`, and size their outputs."""
    objective, natural = measure_with_positive_networks_sized(objective, values, rows, pace)
    problem, model = objective.problem, objective.unknowns.model_at(values.shared)
    t, y, _, u = arguments_at(objective, values, rows)
    known = {"t": t} | dict(zip(problem.trace.equations.signals, u.T, strict=True))
    known |= split(y, model.states)
    state_scale = split(objective.unknowns.state_scale, model.states)
    started = {}
    for name, network in untouched.items():
        centre, spread = [], []
        for key, shape in zip(network.inputs, network.input_shapes, strict=True):
            found = problem.team.moments(known[key])
            fallback = np.max(state_scale[key]) if key in state_scale else found.rms or 1.0
            size = found.std if found.varies and key not in problem.hidden else fallback
            if network.symmetry:  # Its inputs' mirror images count too.
                size = np.hypot(size, found.mean)
            centre.append(np.full(shape, 0.0 if network.symmetry else found.mean).ravel())
            spread.append(np.full(shape, size).ravel())
        sign = -1 if mirrored and not network.monotone else 1
        sized = network.scale_given or network.positive
        factor = 1 if sized else np.where(np.isfinite(natural[name]), natural[name], 1)
        started[name] = with_fields(
            with_output(network, sign * _FIRST_OUTPUT),
            centre=np.concatenate(centre),
            spread=np.concatenate(spread),
            scale=model.params[name].scale * factor,
            trained=True,
        )
    model = with_params(model, started)
    shared = objective.unknowns.shared.values_in(model)
    return with_model(objective, model), values._replace(shared=shared)


def first_values(objective: Objective, rows: Rows) -> Values:
    """Hidden states start at the model's initial value, else at a constant that is sound."""
    problem, values = objective.problem, Values.first(objective)
    places = slices(problem.model.states)
    free = [name for name in problem.hidden if name not in problem.model.initial]
    if len(free) < len(problem.hidden):
        values = values._replace(guess=probe(objective, values, problem.data.offsets[:-1]).start)

    def guessing(constant: float) -> Values:
        guess = values.guess.copy()
        for name in free:
            guess[:, places[name]] = constant
        return values._replace(guess=guess)

    def soundness(constant: float) -> tuple[bool, bool]:
        found = probe_some(objective, guessing(constant), rows)
        finite = np.isfinite(np.hstack([found.slope, found.measured])).all(axis=1).mean() > 0.5
        effects = np.concatenate([found.slope_effect, found.measured_effect], axis=2)
        effects = effects[:, [list(places).index(name) for name in free]]
        smooth = np.isfinite(effects).all(axis=(1, 2)).mean() > 0.5
        return finite, smooth and bool((np.nan_to_num(effects) != 0).any(axis=(0, 2)).all())

    # Zero is the only constant without units, but roots, logarithms and squares fail there.
    if not free or all(soundness(0.0)):
        return values
    measured = problem.typical_at(rows)
    typical = problem.team.moments(measured[~np.isnan(measured)]).rms or 1.0
    return guessing(max([0.0, typical, 1.0], key=soundness))


def check_start(objective: Objective, values: Values) -> None:
    """Refuse equations that are not finite where some series begins."""
    problem, data, states = (
        objective.problem,
        objective.problem.data,
        objective.problem.model.states,
    )
    found = probe(objective, values, data.offsets[:-1])
    for role, results, shapes in (
        ("initial gives", found.start, states),
        ("rhs returns", found.slope, states),
        ("observe returns", found.measured, problem.measured),
    ):
        for name, column in split(results, shapes).items():
            if len(bad := np.unique(np.nonzero(~np.isfinite(column))[0])):
                t, _, _, u = arguments_at(objective, values, data.offsets[bad[:1]])
                where = {"t": t[0]} | split(found.start[bad[0]], states)
                where |= dict(zip(problem.trace.equations.signals, u[0], strict=True))
                # Several processes could not search together for what only one has found.
                overflows = np.isinf(column).any() and problem.team.size == 1
                raise (NotFiniteError if overflows else WorkbenchError)(
                    f"{role} NaN or infinity for {name!r} at the start of {len(bad):,} of "
                    f"{len(data):,} series. In series {data.ids[bad[0]]}, that is at "
                    f"{', '.join(f'{key} = {show_numbers(x)}' for key, x in where.items())}. "
                    "Look for a square root, logarithm, power or division: guard it, as in "
                    "jnp.sqrt(jnp.maximum(y.x, 0)), or change the starting values in params or "
                    "initial. A new network starts at zero unless it has positive=True."
                )
