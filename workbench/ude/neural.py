"""A learned term of the equations."""

import copy
import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from workbench.runtime.errors import WorkbenchError, listing, whole_number
from workbench.ude.param import finite_array

Module = TypeVar("Module", bound=eqx.Module)

_THIN = 4


def with_fields(module: Module, **fields: Any) -> Module:
    """A changed copy. Unlike `eqx.tree_at`, this reaches static fields."""
    changed = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(changed, name, value)
    return changed


class Neural(eqx.Module):
    """A small network of the named states, inputs, constants or "t". `p` holds its value.

        value = scale * network((inputs - centre) / spread)

    `fit` sets `centre`, `spread` and, unless it is given, `scale` from the data. The value is a
    number, or has shape `(outputs,)`. `positive` passes it through softplus before the scale.
    `pointwise` applies one network to each cell of an array state. Call it to evaluate the term:

    >>> Neural("x", "v")(x=np.zeros((4, 1)), v=np.ones(3)).shape
    (4, 3)
    """

    weights: tuple[Any, ...]
    biases: tuple[Any, ...]
    centre: Any
    spread: Any
    scale: Any
    inputs: tuple[str, ...] = eqx.field(static=True)
    input_shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    outputs: int | None = eqx.field(static=True)
    activation: Callable[[Any], Any] = eqx.field(static=True)
    positive: bool = eqx.field(static=True)
    pointwise: bool = eqx.field(static=True)
    scale_given: bool = eqx.field(static=True)
    trained: bool = eqx.field(static=True)
    seed: int = eqx.field(static=True)

    def __init__(
        self,
        *inputs: str,
        width: int = 16,
        depth: int = 1,
        outputs: int | None = None,
        activation: Callable[[Any], Any] = jnp.tanh,
        positive: bool = False,
        pointwise: bool = False,
        scale: Any = None,
        seed: int = 0,
    ) -> None:
        if not inputs or not all(isinstance(name, str) for name in inputs):
            raise WorkbenchError(f'Name the inputs, as in Neural("x", "v"); got {inputs!r}.')
        if len(set(inputs)) < len(inputs):
            raise WorkbenchError(f"Neural has the inputs {listing(inputs)}. Name each once.")
        if not callable(activation):
            raise WorkbenchError(
                f"activation must be a function like jnp.tanh, got {activation!r}."
            )
        self.inputs = inputs
        self.input_shapes = ((),) * len(inputs)
        self.outputs = None if outputs is None else whole_number("outputs", outputs)
        self.activation = activation
        self.positive, self.pointwise = bool(positive), bool(pointwise)
        self.scale_given, self.trained = scale is not None, False
        self.seed = whole_number("seed", seed, least=0)
        size = self.outputs or 1
        given = finite_array(1.0 if scale is None else scale, "scale")
        if given.shape not in {(), (size,)} or (given <= 0).any():
            raise WorkbenchError(f"scale must be positive, once or per output; got {scale!r}.")
        self.scale = given * np.ones(size)
        hidden = [whole_number("width", width)] * whole_number("depth", depth, least=0)
        self.weights, self.biases = _random_layers([len(inputs), *hidden, size], self.seed)
        self.centre, self.spread = np.zeros(len(inputs)), np.ones(len(inputs))

    @property
    def width(self) -> int:
        return self.biases[0].size

    @property
    def depth(self) -> int:
        return len(self.weights) - 1

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        """The term at the given inputs, by position or name. Leading axes broadcast."""
        x = features(self.inputs, self.input_shapes, args, kwargs)
        centre, spread, scale = jax.lax.stop_gradient((self.centre, self.spread, self.scale))
        x = (x - centre) / spread
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            x = self.activation(_product(x, weight) + bias)
        x = _product(x, self.weights[-1]) + self.biases[-1]
        x = scale * (jax.nn.softplus(x) if self.positive else x)
        return x[..., 0] if self.outputs is None else x

    def __repr__(self) -> str:
        size = sum(layer.size for layer in self.weights + self.biases)
        state = "trained" if self.trained else "untrained"
        return f"network of {', '.join(self.inputs)}: {size:,} weights, {state}"


def features(
    names: tuple[str, ...],
    shapes: tuple[tuple[int, ...], ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> jax.Array:
    """A term's inputs, by position or name, side by side along a last axis."""
    given = dict(zip(names, args, strict=False)) | kwargs
    if given.keys() != set(names) or len(args) + len(kwargs) != len(given):
        raise WorkbenchError(f"This term takes one value for each of {listing(names)}.")
    values = [jnp.asarray(given[name], float) for name in names]
    columns = [
        value.reshape(*value.shape[: value.ndim - len(shape)], math.prod(shape))
        for value, shape in zip(values, shapes, strict=True)
    ]
    batch = jnp.broadcast_shapes(*(column.shape[:-1] for column in columns))
    return jnp.concatenate([jnp.broadcast_to(c, (*batch, c.shape[-1])) for c in columns], -1)


def rebuilt(network: Neural, input_shapes: tuple[tuple[int, ...], ...], width: int) -> Neural:
    """`network` itself if it has these sizes, else an untrained one that has."""
    if network.input_shapes == input_shapes and (network.width == width or not network.depth):
        return network
    size = sum(map(math.prod, input_shapes))
    sizes = [size, *[width] * network.depth, network.outputs or 1]
    weights, biases = _random_layers(sizes, network.seed)
    return with_fields(
        network,
        weights=weights,
        biases=biases,
        centre=np.zeros(size),
        spread=np.ones(size),
        input_shapes=input_shapes,
        trained=False,
    )


def as_seeded(network: Neural) -> Neural:
    """`network` with the weights that its seed gave it."""
    sizes = [network.centre.size, *(bias.size for bias in network.biases)]
    weights, biases = _random_layers(sizes, network.seed)
    return with_fields(network, weights=weights, biases=biases)


def with_output(network: Neural, factor: float) -> Neural:
    weights, biases = (
        (*layers[:-1], layers[-1] * factor) for layers in (network.weights, network.biases)
    )
    return with_fields(network, weights=weights, biases=biases)


def _random_layers(sizes: list[int], seed: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    # NumPy's generator needs no compilation, and gives the same weights in either precision.
    rng = np.random.default_rng(seed)
    weights = [rng.normal(size=shape) / shape[0] ** 0.5 for shape in pairwise(sizes)]
    # Random biases spread the units' bends over the range of a standardised input.
    biases = [rng.normal(size=size) for size in sizes[1:-1]]
    return (*weights[:-1], weights[-1] / 2), (*biases, np.zeros(sizes[-1]))


def _product(x: jax.Array, weight: Any) -> jax.Array:
    inputs, outputs = weight.shape
    # A matrix product with so short a side runs far below the processor's speed.
    if inputs <= _THIN:
        first, *rest = (x[..., row, None] * weight[row] for row in range(inputs))
        return sum(rest, first)
    if outputs <= _THIN:
        columns = (weight[:, column] for column in range(outputs))
        return jnp.stack([jnp.matmul(x, column, precision="highest") for column in columns], -1)
    return jnp.matmul(x, weight, precision="highest")
