"""Integrals of products of spherical harmonics against a weight."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from workbench.runtime.devices import working_dtype
from workbench.runtime.display import Summarised, Summary, byte_size
from workbench.runtime.errors import flag, require_choice, whole_number
from workbench.runtime.memory import Budget, MemoryLimit, parse_limit
from workbench.runtime.reservation import Load
from workbench.sphere import arguments
from workbench.sphere.footprint import Footprint
from workbench.sphere.harmonics import Basis
from workbench.sphere.integrals import Integrals, require_entries
from workbench.sphere.products import Product
from workbench.sphere.quadrature import Quadrature, Request, weigh
from workbench.sphere.rules import Band
from workbench.sphere.weight import trace_weight

Function = Callable[..., Any]


class Scaled(NamedTuple):
    """The result for a weight given as its logarithm, which is `value * exp(log_scale)`."""

    value: jax.Array
    log_scale: jax.Array
    """It has no derivative: `log(value) + log_scale` gets all of its own through `value`."""


@jax.tree_util.register_static
class Kernel(Summarised):
    """T[i, j, ...] = ∫ Y_i Y_j ... weight(θ, φ) dΩ, where Y_i has degree `l[i]` and order `m[i]`.

    Every method works under `jit`, `vmap` and differentiation, and takes two options. With
    `log=True` the weight is a logarithm, and the result is `Scaled`. `edges` lists polar angles at
    which the weight has a jump or a kink; they may depend on what is differentiated.

    Args:
        conjugate: The legs, from 0, whose harmonics are conjugated.
        real: Use real harmonics.
        nodes: The count in θ, or a pair with that in φ. Without it, the count follows the weight.
        rule: "gauss-legendre", or "adaptive" for a weight with a kink or an edge.
        tolerance: The largest error estimate to accept. `math.inf` accepts any.

    >>> kernel = Kernel([0, 1], legs=2)
    >>> field = lambda t: lambda theta, phi: jnp.exp(t * jnp.cos(theta))
    >>> print(f"{jax.grad(lambda t: kernel.tensor(field(t))[0, 1])(0.0) ** -2:.4f}")
    3.0000
    """

    def __init__(
        self,
        l: Any,
        m: Any = 0,
        *,
        legs: int = 4,
        conjugate: Sequence[int] = (),
        real: bool = False,
        nodes: int | tuple[int | None, int | None] | None = None,
        rule: str = "gauss-legendre",
        tolerance: float | None = None,
        memory_limit: MemoryLimit = None,
    ) -> None:
        self._l, self._m = arguments.harmonics(l, m)
        legs = whole_number("legs", legs)
        band = Band(legs * int(self._l.max()), legs * int(np.abs(self._m).max()))
        self._product = Product(
            Basis(self._l, self._m, flag("real", real)),
            arguments.conjugated(conjugate, legs),
            band.winding,
        )
        self._request = Request(
            band, arguments.rule(rule), *arguments.nodes(nodes), arguments.tolerance(tolerance)
        )
        self._memory_limit = parse_limit(memory_limit)

    @property
    def l(self) -> np.ndarray:
        return self._l.copy()

    @property
    def m(self) -> np.ndarray:
        return self._m.copy()

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self._l),) * len(self._product.conjugated)

    def tensor(self, weight: Function, *, log: bool = False, edges: Any = ()) -> Any:
        """Every entry, as an array of `shape`."""
        require_entries(self.shape, Budget.now(self._memory_limit))
        integrals = self._integrals(weight, log, edges)
        return _result(integrals.tensor(), integrals, log)

    def sum(self, weight: Function, *, log: bool = False, edges: Any = ()) -> Any:
        """The sum of all entries, without forming any."""
        integrals = self._integrals(weight, log, edges)
        return _result(integrals.sum(), integrals, log)

    def contract(self, weight: Function, *vectors: Any, log: bool = False, edges: Any = ()) -> Any:
        """Σ T[i, j, ...] a[i] b[j] ..., without forming T. A leg given None stays open."""
        checked = arguments.vectors(vectors, self.shape)
        integrals = self._integrals(weight, log, edges)
        return _result(integrals.contract(checked), integrals, log)

    def entries(self, weight: Function, indices: Any, *, log: bool = False, edges: Any = ()) -> Any:
        """The entries at `indices`, whose last axis holds a position for each leg."""
        checked, outside = arguments.indices(indices, self.shape)
        integrals = self._integrals(weight, log, edges)
        found = arguments.unless_outside(integrals.entries(checked), outside, len(self._l))
        return _result(found, integrals, log)

    def blocks(
        self, weight: Function, *, side: int | None = None, log: bool = False, edges: Any = ()
    ) -> Iterator[tuple[tuple[slice, ...], Any]]:
        """Pairs `(index, T[index])` that tile the tensor, with up to `side` harmonics on each leg.

        Without `side`, the blocks follow the memory budget.
        """
        integrals = self._integrals(weight, log, edges)
        side = integrals.block_side() if side is None else whole_number("side", side)
        return ((index, _result(block, integrals, log)) for index, block in integrals.blocks(side))

    def quadrature(self, weight: Function, *, log: bool = False, edges: Any = ()) -> Quadrature:
        """The nodes that the other methods use for this weight, and their error estimate."""
        return self._integrals(weight, log, edges).nodes

    def memory(self, method: str = "tensor", *, derivatives: int = 0) -> int:
        """The bytes that "tensor", "sum" or "contract" needs, for a smooth weight of θ."""
        require_choice("estimate for", method, ("tensor", "sum", "contract"))
        nodes = self._request.rules(compiled=False)[0].count
        footprint = Footprint(self._product, nodes, 1, 1)
        numbers = footprint.dense(self.shape[0], True) if method == "tensor" else footprint.fields()
        return int(footprint.bytes(numbers, Load(1, whole_number("derivatives", derivatives, 0))))

    def _integrals(self, function: Function, log: bool, edges: Any) -> Integrals:
        weight = trace_weight(function, flag("log", log))
        budget = Budget.now(self._memory_limit)
        return Integrals(self._product, weigh(self._request, weight, edges, budget), budget)

    def _summary(self) -> Summary:
        conjugated = np.flatnonzero(self._product.conjugated).tolist()
        kind = "real" if self._product.basis.real else "complex"
        size = byte_size(working_dtype().itemsize * math.prod(self.shape))
        rows = [
            ("harmonics", f"{kind}, l up to {self._l.max()}, |m| up to {np.abs(self._m).max()}"),
            ("legs", f"{len(self.shape)}" + f", with {conjugated} conjugated" * bool(conjugated)),
            ("dense tensor", size),
        ]
        return Summary(f"Kernel over {len(self._l):,} harmonics", rows)


def _result(value: jax.Array, integrals: Integrals, log: bool) -> Any:
    return Scaled(value, jnp.asarray(integrals.nodes.log_scale)) if log else value
