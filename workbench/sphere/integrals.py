"""Carry out a kernel's methods on chosen nodes, in pieces that fit the memory budget."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from workbench.runtime.devices import working_dtype
from workbench.runtime.display import byte_size
from workbench.runtime.memory import Budget
from workbench.runtime.reservation import Load, reserve
from workbench.sphere import products
from workbench.sphere.footprint import Footprint
from workbench.sphere.grid import even_azimuths
from workbench.sphere.products import Product
from workbench.sphere.quadrature import Quadrature

# Larger pieces of work leave the cache, and run no faster.
_NUMBERS_AT_ONCE = 2**22
_BLOCK_ENTRIES = 2**24
_WITHOUT_TENSOR = "Use sum, contract, entries or blocks, which never hold the whole tensor."
_FEWER = "Use fewer harmonics or nodes."
_FIRST_DERIVATIVE = Load(derivatives=1)


def require_entries(shape: tuple[int, ...], budget: Budget) -> None:
    """Refuse a hopeless tensor before any work on its weight."""
    size = working_dtype().itemsize * math.prod(shape)
    if size > budget.size:
        budget.require(size, f"A dense tensor of {_entries(shape)}", _WITHOUT_TENSOR)


class Integrals(NamedTuple):
    product: Product
    nodes: Quadrature
    budget: Budget
    real: bool = False
    """Set where the entries are real although the weights are not."""

    def tensor(self) -> jax.Array:
        everything = [np.arange(self._harmonics)] * self._legs
        return self._dense(everything, True, "tensor", _WITHOUT_TENSOR)

    def block_side(self) -> int:
        def needed(side: int) -> float:  # The caller still holds the block before.
            return self._footprint.bytes(self._footprint.dense(side, False), _FIRST_DERIVATIVE)

        most = min(self._harmonics, round(_BLOCK_ENTRIES ** (1 / self._legs)))
        return self.budget.chunk(needed, most, "A block of one entry", _FEWER)

    def blocks(self, side: int) -> Iterator[tuple[tuple[slice, ...], jax.Array]]:
        count = self._harmonics
        pieces = [slice(start, min(start + side, count)) for start in range(0, count, side)]
        for index in itertools.product(pieces, repeat=self._legs):
            positions = [np.arange(piece.start, piece.stop) for piece in index]
            yield index, self._dense(positions, False, "block", "Use a smaller side.")

    def entries(self, indices: jax.Array) -> jax.Array:
        footprint, count = self._footprint, math.prod(indices.shape[:-1])
        what = f"Finding {count:,} entries"
        at_once = self.budget.chunk(
            lambda size: footprint.bytes(footprint.entries(count, size), _FIRST_DERIVATIVE),
            min(count, _NUMBERS_AT_ONCE // int(footprint.entries(0, 1))),
            what,
            "Ask for fewer at a time.",
        )
        arrays = self._reserved(footprint.entries(count, at_once), what, "Ask for fewer at a time.")
        flat = products.entries(self.product, *arrays, indices.reshape(count, self._legs), at_once)
        return flat.reshape(indices.shape[:-1])

    def sum(self) -> jax.Array:
        total = self.contract([np.ones(self._harmonics)] * self._legs)
        is_modulus = 2 * sum(self.product.conjugated) == self._legs
        return total.real if is_modulus and jnp.isrealobj(self.nodes.weights) else total

    def contract(self, vectors: Sequence[Any]) -> jax.Array:
        real = self._footprint.parts == 1 and not any(map(jnp.iscomplexobj, vectors))
        numbers = self._footprint._replace(parts=1 if real else 2).fields()
        weights = products.absorb(
            self.product, *self._reserved(numbers, "Contracting", _FEWER), vectors
        )
        pairs = zip(vectors, self.product.conjugated, strict=True)
        if not (rest := tuple(conjugated for vector, conjugated in pairs if vector is None)):
            return weights.sum().real if real else weights.sum()
        phi = even_azimuths(weights.shape[1])
        nodes = eqx.tree_at(lambda q: (q.phi, q.weights), self.nodes, (phi, weights))
        product = Product(self.product.basis, rest, self.product.winding)
        return Integrals(product, nodes, self.budget, real).tensor()

    @property
    def _legs(self) -> int:
        return len(self.product.conjugated)

    @property
    def _harmonics(self) -> int:
        return len(self.product.basis.polar_row)

    @property
    def _footprint(self) -> Footprint:
        nodes, azimuths = self.nodes.weights.shape
        real = jnp.isrealobj(self.nodes.weights) and (azimuths == 1 or self.product.basis.real)
        return Footprint(self.product, nodes, azimuths, 1 if real or self.real else 2)

    def _dense(self, positions: list[np.ndarray], share: bool, name: str, fix: str) -> jax.Array:
        footprint, shape = self._footprint, tuple(map(len, positions))
        size = byte_size(working_dtype().itemsize * footprint.parts * math.prod(shape))
        what, at_once = f"Making a dense {name} of {_entries(shape)} ({size})", 1
        if not self.product.separates(footprint.azimuths):
            columns = math.prod(shape[(self._legs + 1) // 2 :])
            at_once = self.budget.chunk(
                lambda rows: footprint.bytes(footprint.dense(max(shape), share, rows), Load()),
                min(
                    math.prod(shape) // columns, _NUMBERS_AT_ONCE // int(footprint.row(columns, 1))
                ),
                what,
                fix,
            )
        arrays = self._reserved(footprint.dense(max(shape), share, at_once), what, fix)
        halves = products.halves(self.product.basis, positions, share)
        return products.dense(self.product, *arrays, halves, shape, at_once, self.real)

    def _reserved(self, numbers: float, what: str, fix: str) -> tuple[Any, Any, jax.Array]:
        """The angles and weights, once the budget allows the work on them."""
        footprint, budget = self._footprint, self.budget

        def require(load: Load) -> None:
            budget.require(footprint.bytes(numbers, load), f"{what}{load}", fix)

        return self.nodes.theta, self.nodes.phi, reserve(self.nodes.weights, require)


def _entries(shape: tuple[int, ...]) -> str:
    return " × ".join(f"{side:,}" for side in shape) + " entries"
