"""Any array as a tensor of a dtype that safetensors has, and back."""

from typing import Any

import jax
import numpy as np

from workbench.runtime.storage.header import DTYPES


def to_tensor(value: Any) -> tuple[np.ndarray, dict[str, Any]] | None:
    """The tensor, and what else it takes to restore `value`. None if it has no plain bytes."""
    notes: dict[str, Any] = {"jax": True} if isinstance(value, jax.Array) else {}
    if notes and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(value)), {"key": str(jax.random.key_impl(value))}
    array = np.asarray(value)
    dtype = array.dtype
    if isinstance(value, np.generic):
        notes["scalar"] = True
    if getattr(value, "weak_type", False) and not array.ndim:
        notes["weak"] = True
    if dtype in DTYPES.values():
        return array, notes
    if dtype.hasobject or dtype.names or dtype.kind == "T" or dtype.char in "gG":
        return None  # The last are long doubles, whose bits differ between machines.
    notes["dtype"] = dtype.name if dtype.isbuiltin == 2 else dtype.str
    array = array.astype(dtype.newbyteorder("<"), copy=False) if not dtype.isnative else array
    if array.dtype in DTYPES.values():
        return array, notes
    return array[..., None].view({"c": "<f8", "m": "<i8", "M": "<i8"}.get(dtype.kind, "u1")), notes


def from_tensor(tensor: np.ndarray, notes: dict[str, Any]) -> Any:
    if "key" in notes:
        return jax.random.wrap_key_data(jax.device_put(tensor), impl=notes["key"])
    if "dtype" in notes:
        dtype = np.dtype(notes["dtype"])
        native = dtype if dtype.isnative else dtype.newbyteorder("<")
        if not dtype.itemsize:
            tensor = np.empty(tensor.shape[:-1], dtype)
        elif tensor.dtype != native:
            tensor = tensor.view(native)[..., 0]
        tensor = tensor.astype(dtype, copy=False)
    return tensor[()] if notes.get("scalar") else tensor
