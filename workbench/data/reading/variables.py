"""Files of named arrays, as columns: MATLAB, NumPy and HDF5."""

import io
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from workbench.data.reading.columns import Arrays
from workbench.runtime.errors import DataError, listing
from workbench.runtime.memory import Budget

# A column's name, and a call that gives its values.
_Named: TypeAlias = tuple[str, Callable[[], np.ndarray]]

_WIDEST_MATRIX = 4096
# The memory that reading takes, for each value of an HDF5 dataset.
_BYTES_PER_VALUE = 48


def of_matlab(path: Path) -> Arrays:
    import h5py
    from pymatreader import read_mat

    variables = {k: x for k, x in read_mat(path).items() if not k.startswith(("__", "#"))}
    named = list(_flattened("", variables))
    if h5py.is_hdf5(path):  # pymatreader gives these in an order that changes from run to run.
        named.sort(key=lambda column: column[0].partition("[")[0])
    objects = [name for name, read in named if _is_matlab_object(read())]
    remark = (
        f"It holds MATLAB objects, such as tables or durations, in {listing(objects)}. Only MATLAB "
        "can read those: export them with writetable, or save plain arrays, as from seconds(t)."
    )

    def refuse() -> np.ndarray:
        raise DataError(f"{path} cannot give that column. {remark}")

    arrays = _as_arrays(path, ((x, refuse if x in objects else read) for x, read in named), ".")
    return arrays._replace(remark=remark) if objects else arrays


def _is_matlab_object(values: np.ndarray) -> bool:
    """MATLAB stores an object as a handle: a few integers that begin with a magic number."""
    return values.dtype == np.uint32 and len(values) > 4 and values[0] == 0xDD000000


def of_numpy(path: Path) -> Arrays:
    loaded = np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
    variables = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    return _as_arrays(path, _flattened("", variables), ".")


def of_hdf5(path: Path) -> Arrays:
    """Only the wanted datasets are read, since the others may be images of any size."""
    import h5py

    def walk(prefix: str, *groups: h5py.Group) -> Iterator[_Named]:
        for key, item in groups[-1].items():
            name = prefix + key
            if isinstance(item, h5py.Group) and item not in groups:  # Links can form a circle.
                yield from walk(f"{name}/", *groups, item)
            elif isinstance(item, h5py.Dataset) and item.size:
                for field in item.dtype.names or [None]:
                    shape = item.shape + (item.dtype[field] if field else item.dtype).shape
                    read = partial(_dataset, path, name, field)
                    yield from _columns(f"{name}/{field}" if field else name, shape, read)

    with h5py.File(path, "r") as file:
        return _as_arrays(path, walk("", file), "/")


def _dataset(path: Path, name: str, field: str | None) -> np.ndarray:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            dataset = file[name]
            Budget.of_host().require(
                _BYTES_PER_VALUE * math.prod(dataset.shape),
                f"Reading {name!r} from {path}",
                "Read a part of it with h5py, and use Dataset.from_arrays.",
            )
            values = np.asarray(dataset[field] if field else dataset[()])
            if h5py.check_string_dtype(values.dtype) or isinstance(values.flat[0], bytes):
                return np.char.decode(values.astype(bytes), "utf-8")
            return _unpacked(values, dataset.attrs)
    except (OSError, TypeError, ValueError) as error:
        raise DataError(f"{path} cannot be read as HDF5, at {name!r}: {error}") from error


def _unpacked(values: np.ndarray, attributes: Mapping[str, Any]) -> np.ndarray:
    """netCDF files are HDF5 too, and mark gaps and scale their integers by these attributes."""
    for key in {"_FillValue", "missing_value"} & attributes.keys():
        values = np.where(np.isin(values, attributes[key]), np.nan, values)
    if {"scale_factor", "add_offset"} & attributes.keys():
        values = values.astype(float) * attributes.get("scale_factor", 1)
        values = values + attributes.get("add_offset", 0)
    return values


def _as_arrays(path: Path, named: Iterator[_Named], separator: str) -> Arrays:
    """A field of a struct or group can also be selected by its short name, if that is unique."""
    columns = dict(named)
    leaves = [name.rpartition(separator)[2] for name in columns]
    uses = Counter(leaves)
    short = {
        leaf: read
        for leaf, read in zip(leaves, columns.values(), strict=True)
        if uses[leaf] == 1 and leaf not in columns
    }
    readers = [*columns.values(), *short.values()]
    return Arrays(str(path), [*columns, *short], lambda place: readers[place](), len(columns))


def _flattened(name: str, value: Any) -> Iterator[_Named]:
    fields: Any = (
        value if isinstance(value, Mapping) else getattr(getattr(value, "dtype", 0), "names", 0)
    )
    if fields:
        for field in fields:
            yield from _flattened(".".join(filter(None, [name, field])), value[field])
    else:
        array = value if isinstance(value, np.ndarray) else np.array(value, object)
        yield from _columns(name, array.shape, lambda: array)


def _columns(name: str, shape: tuple[int, ...], read: Callable[[], np.ndarray]) -> Iterator[_Named]:
    """A vector is one column, and a matrix several. Axes of length 1 do not count."""

    def column(*index: Any) -> np.ndarray:
        array = np.atleast_1d(np.squeeze(read()))[index]
        return array.astype(str if array.dtype.kind == "S" else array.dtype.newbyteorder("="))

    sizes = [size for size in shape if size != 1]
    if len(sizes) < 2:
        yield name or "[0]", column
    elif len(sizes) == 2:
        for index in range(min(sizes[1], _WIDEST_MATRIX)):
            yield f"{name}[{index}]", partial(column, slice(None), index)
