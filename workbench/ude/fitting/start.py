"""Where a fit starts: first guesses for hidden states, and networks sized to the data."""

import numpy as np

from workbench.runtime.errors import WorkbenchError
from workbench.ude.equations import slices, split
from workbench.ude.fitting.probe import arguments_at, probe, probe_some
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.scales import Pace, measure
from workbench.ude.model import networks, with_params
from workbench.ude.neural import Neural, with_fields, with_output
from workbench.ude.param import show_numbers

# A new network starts almost silent, but not quite: at zero its hidden layers have no gradient.
_FIRST_OUTPUT = 1e-2


def prepare(problem: Problem, rows: np.ndarray, pace: Pace) -> None:
    """Make `problem` ready to fit, judging sizes at `rows`."""
    _silence_new_networks(problem)
    guess_hidden_states(problem, rows)
    check_start(problem)
    natural = _measure_with_positive_networks_sized(problem, rows, pace)
    problem.without_effect = [name for name, size in natural.items() if np.isinf(size).all()]


def _measure_with_positive_networks_sized(
    problem: Problem, rows: np.ndarray, pace: Pace
) -> dict[str, np.ndarray]:
    """A positive network is never silent, and may stand in a denominator.

    So its scale is set where a unit change of its last layer has a natural effect, by Newton's
    method on logarithms.
    """

    def measured_with(name: str, scale: np.ndarray) -> dict[str, np.ndarray]:
        model = problem.unknowns.snapshot()
        resized = {name: with_fields(model.params[name], scale=scale)}
        problem.unknowns.adopt(with_params(model, resized))
        return measure(problem, rows, pace)

    natural = measure(problem, rows, pace)
    for name, network in networks(problem.unknowns.snapshot()).items():
        scale = network.scale
        for _ in range(
            3 if network.positive and not (network.trained or network.scale_given) else 0
        ):
            with np.errstate(invalid="ignore", divide="ignore"):
                power = np.log2(natural[name] / measured_with(name, 2 * scale)[name])
                factor = natural[name] ** (1 / np.where(np.abs(power) < 0.5, np.nan, power))
            scale = scale * np.where(np.isfinite(factor) & (factor > 0), factor, 1)
            natural = measured_with(name, scale)
    return natural


def start_new_networks(
    problem: Problem, untouched: dict[str, Neural], rows: np.ndarray, pace: Pace
) -> None:
    """Standardise their inputs on the states at `rows`, and size their outputs."""
    natural = _measure_with_positive_networks_sized(problem, rows, pace)
    model = problem.unknowns.snapshot()
    t, y, u, _ = arguments_at(problem, rows)
    known = {"t": t} | dict(zip(problem.trace.equations.signals, u.T, strict=True))
    known |= split(y, problem.state_shapes)
    state_scale = split(problem.unknowns.state_scale, problem.state_shapes)
    started = {}
    for name, network in untouched.items():
        centre, spread = [], []
        for key, shape in zip(network.inputs, network.input_shapes, strict=True):
            found = problem.team.moments(known[key])
            fallback = np.max(state_scale[key]) if key in state_scale else found.rms or 1.0
            centre.append(np.full(shape, found.mean).ravel())
            spread.append(np.full(shape, found.std if found.varies else fallback).ravel())
        sized = network.scale_given or network.positive
        factor = 1 if sized else np.where(np.isfinite(natural[name]), natural[name], 1)
        started[name] = with_fields(
            with_output(network, _FIRST_OUTPUT),
            centre=np.concatenate(centre),
            spread=np.concatenate(spread),
            scale=model.params[name].scale * factor,
            trained=True,
        )
    problem.unknowns.adopt(with_params(model, started))


def guess_hidden_states(problem: Problem, rows: np.ndarray) -> None:
    """Start at the model's own initial value, else at a constant where the equations are sound."""
    if not problem.hidden:
        return
    places, data = slices(problem.state_shapes), problem.data
    free = [name for name in problem.hidden if name not in problem.set_by_model]
    if len(free) < len(problem.hidden):
        starts = probe(problem, data.offsets[:-1]).start.repeat(data.lengths, axis=0)
        for name in set(problem.hidden) - set(free):
            problem.states[:, places[name]] = starts[:, places[name]]

    def try_guess(guess: float) -> tuple[bool, bool]:
        for name in free:
            problem.states[:, places[name]] = guess
        found = probe_some(problem, rows)
        finite = np.isfinite(np.hstack([found.slope, found.measured])).all(axis=1).mean() > 0.5
        effects = np.concatenate([found.slope_effect, found.measured_effect], axis=2)
        effects = effects[:, [list(places).index(name) for name in free]]
        smooth = np.isfinite(effects).all(axis=(1, 2)).mean() > 0.5
        return finite, smooth and bool((np.nan_to_num(effects) != 0).any(axis=(0, 2)).all())

    # Zero is the only constant without units, but roots, logarithms and squares fail there.
    measured = problem.typical[rows]
    guesses = [0.0, problem.team.moments(measured[~np.isnan(measured)]).rms or 1.0, 1.0]
    if free and not all(try_guess(0.0)):
        try_guess(max(guesses, key=try_guess))


def check_start(problem: Problem) -> None:
    """Refuse equations that are not finite where some series begins."""
    data = problem.data
    found = probe(problem, data.offsets[:-1])
    for role, values, shapes in (
        ("initial gives", found.start, problem.state_shapes),
        ("rhs returns", found.slope, problem.state_shapes),
        ("observe returns", found.measured, problem.measured),
    ):
        for name, column in split(values, shapes).items():
            if len(bad := np.unique(np.nonzero(~np.isfinite(column))[0])):
                t, _, u, _ = arguments_at(problem, data.offsets[bad[:1]])
                where = {"t": t[0]} | split(found.start[bad[0]], problem.state_shapes)
                where |= dict(zip(problem.trace.equations.signals, u[0], strict=True))
                raise WorkbenchError(
                    f"{role} NaN or infinity for {name!r} at the start of {len(bad):,} of "
                    f"{len(data):,} series. In series {data.ids[bad[0]]}, that is at "
                    f"{', '.join(f'{key} = {show_numbers(x)}' for key, x in where.items())}. "
                    "Look for a square root, logarithm, power or division: guard it, as in "
                    "jnp.sqrt(jnp.maximum(y.x, 0)), or change the starting values in params or "
                    "initial. A new network starts at zero unless it has positive=True."
                )


def _silence_new_networks(problem: Problem) -> None:
    """Zero their output layers, which leaves the physics alone."""
    model = problem.unknowns.snapshot()
    silent = {name: with_output(net, 0) for name, net in networks(model).items() if not net.trained}
    problem.unknowns.adopt(with_params(model, silent))
