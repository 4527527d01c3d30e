"""Standard errors of predictions and of learned terms, to first order in the parameters."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from workbench.runtime.compilation import recent_jit
from workbench.runtime.devices import working_dtype
from workbench.ude.equations import size_of
from workbench.ude.fitting import kernels
from workbench.ude.fitting.normal_equations import least_damping
from workbench.ude.fitting.own_unknowns import has_own_unknowns
from workbench.ude.fitting.problem import Problem
from workbench.ude.fitting.sweep import Derivatives, sweep
from workbench.ude.fitting.tiles import Tiles
from workbench.ude.fitting.unknowns import Unknowns
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE
from workbench.ude.uncertainty.covariance import Estimate

_POINTS_AT_ONCE = 256


def path_errors(
    problem: Problem, series: Windows, warmup: Windows, factor: np.ndarray, noise: float
) -> np.ndarray:
    """At every row, for the states and then the observed.

    Each series' own unknowns were estimated on `warmup`, whose residuals have the size `noise`.
    So they err on their own, and also follow the errors of the shared parameters.
    """
    unknowns, dtype = problem.unknowns, working_dtype()
    own, columns = unknowns.own_count, unknowns.own_count + len(factor) + 1
    own_scale = np.concatenate([unknowns.state_scale, unknowns.per_series.scale])[:, None]
    rows = np.zeros((len(series), own, columns))
    if has_own_unknowns(problem, warmup):
        rows = sweep(problem, warmup, problem.point(warmup), Derivatives.ALL).own_rows
    shared_factor = np.pad(factor, ((0, 0), (own, 0))).astype(dtype)
    tiles = Tiles(problem, series, problem.point(series), columns=columns)
    errors = np.empty(
        (len(problem.data.t), problem.states.shape[1] + size_of(problem.trace.observed)), dtype
    )

    def fill(members: np.ndarray) -> None:
        mine = rows[np.resize(members, tiles.lanes)].astype(np.float64)
        values, vectors = np.linalg.eigh(mine[..., :own])
        floor = least_damping() * values[:, -1:] + 1e-12
        root = vectors / np.sqrt(np.maximum(values, floor))[:, None]
        follow = -root @ root.mT @ mine[..., own:-1] @ (factor / unknowns.shared.scale[:, None])
        own_factor = (own_scale * np.concatenate([noise * root, follow], axis=-1)).astype(dtype)
        sensitivity = tiles.seed(columns)
        for stretch in tiles.run(members):
            sensitivity, found = tiles.kernel(kernels.spread)(
                *stretch.arguments, sensitivity, own_factor, shared_factor
            )
            errors[stretch.data_rows] = np.asarray(found)[stretch.at_samples]

    list(tiles.map(fill, "errors"))
    return errors


def term_estimate(
    model: UDE, name: str, factor: np.ndarray, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Estimate:
    term, slots = model.params[name], Unknowns(model).shared.slots
    value = np.asarray(term(*args, **kwargs))
    rows = [factor[slot.place] for slot in slots if slot.name == name]
    if not rows or not value.size:
        return Estimate(value, np.zeros_like(value))
    given = dict(zip(term.inputs, args, strict=False)) | kwargs
    batch = value.shape[: value.ndim - (term.outputs is not None)]
    points = [
        np.broadcast_to(given[key], (*batch, *shape)).reshape(-1, *shape).astype(working_dtype())
        for key, shape in zip(term.inputs, term.input_shapes, strict=True)
    ]
    count, mine, parts = len(points[0]), np.vstack(rows), []
    for first in range(0, count, _POINTS_AT_ONCE):
        chosen = np.arange(first, first + _POINTS_AT_ONCE).clip(max=count - 1)
        jacobian = np.asarray(_by_weights(term, [x[chosen] for x in points]), np.float64)
        parts.append(np.linalg.norm(jacobian[..., : len(mine)] @ mine, axis=-1))
    return Estimate(value, np.concatenate(parts)[:count].reshape(value.shape))


@recent_jit
def _by_weights(term: Any, points: list[Any]) -> jax.Array:
    """`(point, output, leaf entry)`. A term's trained leaves come first."""
    arrays, rest = eqx.partition(term, eqx.is_inexact_array)

    def at_point(*point: Any) -> jax.Array:
        found = jax.jacrev(lambda x: eqx.combine(x, rest)(*point).ravel())(arrays)
        return jnp.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(found)])

    return jax.vmap(at_point)(*points)
