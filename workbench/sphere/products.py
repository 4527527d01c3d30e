"""Sum products of harmonics over the nodes: all of them, some of them, or contracted."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Int

from workbench.sphere.grid import even_azimuths
from workbench.sphere.harmonics import Basis

_matmul = functools.partial(jnp.matmul, precision="highest")


class Product(eqx.Module):
    """One harmonic for each leg, all from one basis."""

    basis: Basis
    legs: tuple[Int[np.ndarray, " _"], ...]
    """The positions in the basis that each leg runs over."""
    conjugated: tuple[bool, ...] = eqx.field(static=True)
    winding: int = eqx.field(static=True)
    """The highest frequency in φ."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.legs))

    @property
    def is_modulus(self) -> bool:
        """Whether the conjugated legs repeat the others, which makes the sum of products real."""
        keys = zip((leg.tobytes() for leg in self.legs), self.conjugated, strict=True)
        counts = Counter(keys)
        return all(counts[leg, not conjugated] == n for (leg, conjugated), n in counts.items())

    def separates(self, azimuths: int) -> bool:
        """Whether each integral is one over θ times one over φ."""
        return azimuths == 1 or not self.winding

    def azimuthal(self, phi: jax.Array) -> list[jax.Array]:
        """Each leg's factors in φ. Given one angle, on the fewest that give an exact mean."""
        if len(phi) == 1:
            phi = jnp.asarray(even_azimuths(self.winding + 1))
        plain = self.basis.azimuthal(phi)
        return [plain.conj() if conjugated else plain for conjugated in self.conjugated]

    def selection(self, mean: jax.Array) -> jax.Array:
        """The selection rule on m. A mean over φ is a multiple of 2^(-legs/2), so round to one."""
        floor = 0.5 * 2.0 ** (-len(self.conjugated) / 2)
        return (
            jnp.where(jnp.abs(mean) > floor, mean.real, 0) if self.basis.real else mean.real.round()
        )


class Shared(NamedTuple):
    """The distinct products of one factor over some legs, and which of them each entry has."""

    rows: np.ndarray
    """`(product, leg)`"""
    which: np.ndarray

    def products(self, tables: Sequence[jax.Array], width: int) -> jax.Array:
        factors = (table[rows] for table, rows in zip(tables, self.rows.T, strict=True))
        return math.prod(factors, start=jnp.ones((len(self.rows), width)))


class Half(NamedTuple):
    """The rows or the columns of a tensor that is laid out as a matrix."""

    polar: Shared
    azimuthal: Shared


def halves(product: Product, share: bool) -> tuple[Half, Half]:
    """Split the legs into rows and columns. Without `share`, all blocks compile to one shape."""
    basis, middle = product.basis, (len(product.legs) + 1) // 2

    def shared(rows: np.ndarray, legs: Sequence[np.ndarray], commute: bool) -> Shared:
        grids = np.meshgrid(*(rows[leg] for leg in legs), indexing="ij")
        each = np.reshape(grids, (len(legs), math.prod(map(len, legs)))).T
        if not share or not legs:
            return Shared(each.astype(np.int32), np.arange(len(each), dtype=np.uint32))
        each = np.sort(each, axis=1) if commute else each
        codes = np.ravel_multi_index(each.T, (rows.max() + 1,) * len(legs))
        _, firsts, which = np.unique(codes, return_index=True, return_inverse=True)
        return Shared(each[firsts], which.astype(np.uint32))

    def half(legs: Sequence[np.ndarray]) -> Half:
        return Half(shared(basis.polar_row, legs, True), shared(basis.azimuthal_row, legs, False))

    return half(product.legs[:middle]), half(product.legs[middle:])


@eqx.filter_jit
def dense(
    product: Product,
    theta: jax.Array,
    phi: jax.Array,
    weights: jax.Array,
    sides: tuple[Half, Half],
    rows_at_once: int,
    real: bool,
) -> jax.Array:
    sides = left, right = jax.lax.optimization_barrier(sides)
    shape, middle = product.shape, left.polar.rows.shape[1]
    polar, turns = product.basis.polar(theta), product.azimuthal(phi)
    count = turns[0].shape[1]
    left_polar, right_polar = (
        side.polar.products([polar] * side.polar.rows.shape[1], len(theta)) for side in sides
    )
    left_turns = left.azimuthal.products(turns[:middle], count)
    right_turns = right.azimuthal.products(turns[middle:], count)

    if product.separates(len(phi)):
        left_polar *= weights.sum(axis=1)
        matrix = _gram(left_polar, right_polar, left.polar.which, right.polar.which)
        if not product.winding:
            return matrix.reshape(shape)
        allowed = product.selection(_matmul(left_turns, right_turns.T) / count)

        @jax.checkpoint
        def selected(matrix: jax.Array) -> jax.Array:
            return matrix * _spread(allowed, left.azimuthal.which, right.azimuthal.which)

        return selected(matrix).reshape(shape)

    @jax.checkpoint
    def row(which: tuple[jax.Array, jax.Array]) -> jax.Array:
        rings = _matmul(right_turns * left_turns[which[1]], weights.T) * left_polar[which[0]]
        rings = rings.real if real else rings
        return (rings[right.azimuthal.which] * right_polar[right.polar.which]).sum(axis=1)

    rows = left.polar.which, left.azimuthal.which
    return jax.lax.map(row, rows, batch_size=rows_at_once).reshape(shape)


@eqx.filter_jit
def entries(
    product: Product,
    theta: jax.Array,
    phi: jax.Array,
    weights: jax.Array,
    indices: jax.Array,
    at_once: int,
) -> jax.Array:
    basis = product.basis
    polar, turns = basis.polar(theta), product.azimuthal(phi)

    @jax.checkpoint
    def entry(index: jax.Array) -> jax.Array:
        positions = jnp.stack([leg[i] for leg, i in zip(product.legs, index, strict=True)])
        down = math.prod(polar[row] for row in basis.polar_row[positions])
        rows = basis.azimuthal_row[positions]
        around = jnp.asarray(math.prod(turn[row] for turn, row in zip(turns, rows, strict=True)))
        if len(phi) == 1:
            around = product.selection(around.mean(keepdims=True))
        return (down * _matmul(weights, around)).sum()

    return jax.lax.map(entry, indices, batch_size=at_once)


@eqx.filter_jit
def absorb(
    product: Product,
    theta: jax.Array,
    phi: jax.Array,
    weights: jax.Array,
    vectors: Sequence[jax.Array | None],
) -> jax.Array:
    """Multiply the weights by the field of each vector, which is its sum of harmonics."""
    basis = product.basis
    polar, turns = basis.polar(theta), product.azimuthal(phi)
    weights *= jnp.full(turns[0].shape[1], len(phi) / turns[0].shape[1])
    for vector, leg, turn in zip(vectors, product.legs, turns, strict=True):
        if vector is not None:
            terms = vector[:, None] * polar[basis.polar_row[leg]]
            by_m = jax.ops.segment_sum(terms, basis.azimuthal_row[leg], len(basis.ms))
            weights *= _matmul(by_m.T, turn)
    return weights


@jax.custom_jvp
def _gram(left: jax.Array, right: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """`left[rows] @ right[columns].T`, computing each distinct entry once."""
    return _spread(_matmul(left, right.T), rows, columns)


@functools.partial(_gram.defjvp, symbolic_zeros=True)
def _gram_derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # Differentiate the plain product, since a gather's transpose is a far slower scatter.
    left, right, rows, columns = primals
    pairs = [(tangents[0], right), (left, tangents[1])]
    terms = [
        _matmul(a[rows], b[columns].T)
        for a, b in pairs
        if not isinstance(a, SymbolicZero) and not isinstance(b, SymbolicZero)
    ]
    return _gram(*primals), functools.reduce(jnp.add, terms)


def _spread(matrix: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    for index in (slice(None), columns), rows:
        matrix = matrix.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return matrix
