"""Standard errors of predictions and of learned terms, to first order in the parameters."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from workbench.runtime.compilation import recent_jit, upload
from workbench.runtime.devices import working_dtype
from workbench.ude.equations import size_of
from workbench.ude.fitting import kernels
from workbench.ude.fitting.local import has_local_unknowns
from workbench.ude.fitting.objective import Objective
from workbench.ude.fitting.passes import linearise, simulate
from workbench.ude.fitting.schur import least_damping
from workbench.ude.fitting.tiles import Tile, Tiling, map_tiles
from workbench.ude.fitting.unknowns import Unknowns
from workbench.ude.fitting.values import Values
from workbench.ude.fitting.windows import Windows
from workbench.ude.model import UDE
from workbench.ude.uncertainty.covariance import Estimate

_POINTS_AT_ONCE = 256


def path_errors(
    objective: Objective,
    values: Values,
    series: Windows,
    warmup: Windows,
    factor: Float[np.ndarray, "parameter error"],
) -> Float[np.ndarray, "row column"]:
    """At every row, for the states and then the observed.

    Each series' local unknowns were estimated on `warmup`, with the misfit's noise. So they err on
    their own, and also follow the errors of the shared parameters.
    """
    problem, unknowns, dtype = objective.problem, objective.unknowns, working_dtype()
    local, columns, slots = (
        unknowns.local_count,
        unknowns.local_count + len(factor) + 1,
        unknowns.shared.slots,
    )
    noise, unit = np.sqrt(objective.misfit.variance), unknowns.shared.unit(values.shared)
    local_scale = np.concatenate([unknowns.state_scale, unknowns.per_series.scale])[:, None]
    rows = np.zeros((len(series), local, columns))
    if has_local_unknowns(objective, warmup):
        rows = linearise(simulate(objective, warmup, values.at(problem, warmup)), slots).host_rows()
    tiling = Tiling(objective, series, values.at(problem, series))
    kernel = tiling.kernel(kernels.spread, (tiling.dynamics, slots))
    shared_factor = upload(np.pad(factor, ((0, 0), (local, 0))).astype(dtype))
    width = size_of(problem.model.states) + size_of(problem.observed)
    errors = np.empty((len(problem.data.t), width), dtype)

    def blocks(tile: Tile) -> Iterator[jax.Array]:
        mine = rows[np.resize(tile.members, tiling.lanes)].astype(np.float64)
        curvatures, vectors = np.linalg.eigh(mine[..., :local])
        floor = least_damping() * curvatures[:, -1:] + 1e-12
        root = vectors / np.sqrt(np.maximum(curvatures, floor))[:, None]
        follow = -root @ root.mT @ mine[..., local:-1] @ (factor / unit[:, None])
        local_factor = (local_scale * np.concatenate([noise * root, follow], axis=-1)).astype(dtype)
        seed = np.tile(np.eye(tiling.layout.states, columns, dtype=dtype), (tiling.lanes, 1, 1))
        sensitivity, local_factor = upload((seed, local_factor), 0)
        for block, tape, _ in tile.blocks:
            sensitivity, found = kernel(
                tiling.numbers, block, tape, sensitivity, local_factor, shared_factor
            )
            yield found

    def fill(tile: Tile) -> None:
        errors[series[tile.members].rows] = tiling.at_samples(tile.members, blocks(tile))

    list(map_tiles(fill, tiling.tiles()))
    return errors


def term_estimate(
    model: UDE, name: str, factor: np.ndarray, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Estimate:
    term, slots = model.params[name], Unknowns.of(model).shared.slots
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
