"""The trained numbers of a model, as vectors on the host."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import equinox as eqx
import jax
import numpy as np

from workbench.ude.equations import size_of
from workbench.ude.formula import Formula
from workbench.ude.model import UDE, networks, with_params
from workbench.ude.neural import Neural, as_seeded, with_fields, with_output
from workbench.ude.param import Param

# A step stops short of a bound, where equations are often singular or flat.
_SHARE_OF_WAY_TO_BOUND = 0.99


class Kind(Enum):
    PHYSICS = auto()
    NETWORK = auto()
    MODULE = auto()


@dataclass(frozen=True, eq=False)
class Slot:
    """One trained leaf of the model, and its place in a vector."""

    leaf: int
    name: str
    kind: Kind
    shape: tuple[int, ...]
    place: slice


class Group:
    """Trained leaves that share one vector. Values are in the user's units, steps in `scale`."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.lower, self.upper, self.scale = np.empty(0), np.empty(0), np.empty(0)

    def __len__(self) -> int:
        return len(self.scale)

    def add(self, leaf: int, name: str, kind: Kind, value: Any, lower: Any, upper: Any) -> None:
        place = slice(len(self), len(self) + value.size)
        self.slots.append(Slot(leaf, name, kind, value.shape, place))
        self.lower = np.append(self.lower, np.broadcast_to(lower, value.shape))
        self.upper = np.append(self.upper, np.broadcast_to(upper, value.shape))
        self.scale = np.append(self.scale, np.ones(value.size))

    def gather(self, leaves: list[Any]) -> np.ndarray:
        parts = [np.asarray(leaves[slot.leaf], np.float64).ravel() for slot in self.slots]
        return np.concatenate([np.empty(0), *parts])

    def scatter(self, values: np.ndarray, leaves: list[Any]) -> list[Any]:
        leaves = list(leaves)
        for slot in self.slots:
            leaves[slot.leaf] = values[slot.place].reshape(slot.shape).copy()
        return leaves

    def by_name(self, values: np.ndarray) -> dict[str, Any]:
        """The physical parameters, from the last axis of `values`."""
        return {
            slot.name: values[..., slot.place].reshape((*values.shape[:-1], *slot.shape))
            for slot in self.slots
            if slot.kind == Kind.PHYSICS
        }

    def labels(self) -> list[str]:
        """A name for each entry."""
        return [
            f"{slot.name}{list(cell) or ''}"
            for slot in self.slots
            for cell in np.ndindex(slot.shape)
        ]

    def mask(self, kind: Kind) -> np.ndarray:
        mask = np.zeros(len(self), bool)
        for slot in self.slots:
            mask[slot.place] = slot.kind == kind
        return mask

    def moved(self, values: np.ndarray, step: np.ndarray) -> np.ndarray:
        room_below, room_above = (
            _SHARE_OF_WAY_TO_BOUND * (b - values) for b in (self.lower, self.upper)
        )
        return values + np.clip(step * self.scale, room_below, room_above)

    def room(self, values: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """How far each value can go downhill before it meets a bound."""
        return np.where(gradient > 0, values - self.lower, self.upper - values) / self.scale


class Unknowns:
    """What is common to all series lives here. Each series' own values live with its data."""

    def __init__(self, model: UDE) -> None:
        self.shared, self.per_series = Group(), Group()
        self._order = list(model.params)  # JAX sorts the keys of a dict.
        self.state_scale = np.ones(size_of(model.states))
        for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(model)):
            section, name = path[0].name, path[1].key
            owner = getattr(model, section)[name]
            label = name if section == "params" else f"{name}(0)"
            if isinstance(owner, Param):
                if path[2].name == "value":
                    group = self.per_series if owner.per_series else self.shared
                    group.add(index, label, Kind.PHYSICS, leaf, owner.lower, owner.upper)
            elif isinstance(owner, Formula):
                if leaf.size:
                    self.shared.add(index, label, Kind.PHYSICS, leaf, -np.inf, np.inf)
            elif isinstance(owner, Neural):
                if path[2].name in {"weights", "biases"}:
                    self.shared.add(index, label, Kind.NETWORK, leaf, -np.inf, np.inf)
            elif isinstance(owner, eqx.Module) and is_real_array(leaf):
                self.shared.add(index, label, Kind.MODULE, leaf, -np.inf, np.inf)
        silent = {name: with_output(as_seeded(net), 0) for name, net in networks(model).items()}
        self.anchor = self.shared.gather(jax.tree.leaves(with_params(model, silent)))
        """Where the penalty pulls the weights. A pull to zero traps a network in being linear."""
        self.adoptions = 0
        self.adopt(model)

    @property
    def own_count(self) -> int:
        """The unknowns that one window has beside the shared ones."""
        return len(self.state_scale) + len(self.per_series)

    def adopt(self, model: UDE) -> None:
        """Go on from `model`, which differs from the present one in its numbers only."""
        self.leaves, self._structure = jax.tree.flatten(model)
        self.values = self.shared.gather(self.leaves)
        self.adoptions += 1

    @property
    def adopted(self) -> UDE:
        return jax.tree.unflatten(self._structure, self.leaves)

    def snapshot(self, per_series: np.ndarray | None = None) -> UDE:
        leaves = self.shared.scatter(self.values, self.leaves)
        if per_series is not None:
            leaves = self.per_series.scatter(per_series, leaves)
        for slot in self.shared.slots:
            if slot.kind == Kind.MODULE:  # Another library's module keeps its kind of array.
                original = self.leaves[slot.leaf]
                array = leaves[slot.leaf].astype(original.dtype)
                leaves[slot.leaf] = (
                    jax.device_put(array) if isinstance(original, jax.Array) else array
                )
        model = jax.tree.unflatten(self._structure, leaves)
        return with_fields(model, params={name: model.params[name] for name in self._order})


def is_real_array(leaf: Any) -> bool:
    return eqx.is_array(leaf) and (
        leaf.dtype == np.float64 or jax.dtypes.issubdtype(leaf.dtype, np.floating)  # Quick first.
    )
