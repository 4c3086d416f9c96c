"""The Arrow types of columns whose Python values no plain Arrow type gives back unchanged."""

import contextlib
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns.ragged import offsets_of


class ObjectType(pa.ExtensionType):
    """A type that is only ever a whole column. Stages see such a column as Python objects."""

    NAME: str

    def __init__(self, storage: pa.DataType) -> None:
        super().__init__(storage, f"streamds.{self.NAME}")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> Self:
        return cls(storage_type)

    def __hash__(self) -> int:
        return hash(self.extension_name)


class MsgpackType(ObjectType):
    """Values that share no type, each packed on its own. Null is None."""

    NAME = "msgpack"


class NumpyType(ObjectType):
    """NumPy arrays of one dtype: each a list of its items if all are vectors, else a struct of items and shape."""

    NAME = "ndarray"

    @classmethod
    def of(cls, item: pa.DataType, vectors: bool) -> Self:
        if not (pa.types.is_integer(item) or pa.types.is_floating(item) or pa.types.is_boolean(item)):
            raise ValueError(f"an array of {item} is not stored as Arrow")
        data, shape = pa.list_(item), pa.list_(pa.int64())
        return cls(data if vectors else pa.struct([("data", data), ("shape", shape)]))

    @property
    def vectors(self) -> bool:
        return pa.types.is_list(self.storage_type)

    @property
    def item_type(self) -> pa.DataType:
        return (self.storage_type if self.vectors else self.storage_type.field(0).type).field(0).type


class OptionalType(ObjectType):
    """A column that some rows lack: a struct of one field, ``value``, which is null in those rows."""

    NAME = "optional"

    @classmethod
    def of(cls, value: pa.DataType) -> Self:
        return cls(pa.struct([("value", value)]))


MSGPACK = MsgpackType(pa.large_binary())
ALL_ABSENT = OptionalType.of(pa.null())  # The type of a column in rows that all lack it.
for _kind in (MSGPACK, ALL_ABSENT, NumpyType.of(pa.int64(), vectors=True)):
    with contextlib.suppress(pa.ArrowKeyError):  # Already there if this module is reloaded.
        pa.register_extension_type(_kind)  # type: ignore[arg-type]


def storage_of(array: pa.Array) -> pa.Array:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def present_type(kind: pa.DataType) -> pa.DataType:
    """The type of a column's values in the rows that have it."""
    return kind.storage_type.field(0).type if isinstance(kind, OptionalType) else kind


def absent_as_null(array: pa.Array) -> pa.Array:
    """The values of an optional column, with null where a row lacks it. Any other column is returned as it is."""
    return pc.struct_field(storage_of(array), [0]) if isinstance(array.type, OptionalType) else array


def optional_array(values: pa.Array, absent: pa.BooleanArray | None) -> pa.Array:
    """A column of these values, which the rows marked in ``absent`` lack."""
    return OptionalType.of(values.type).wrap_array(pa.StructArray.from_arrays([values], ["value"], mask=absent))


def encode_ndarrays(values: Sequence[np.ndarray | None]) -> pa.Array:
    """A column of ``NumpyType``. Raises ValueError unless there is an array, and all arrays suit one such type."""
    arrays = [value for value in values if value is not None]
    (dtype,), ranks = set(map(attrgetter("dtype"), arrays)), set(map(attrgetter("ndim"), arrays))
    if dtype.kind not in "biuf" or not dtype.isnative or dtype.itemsize > 8 or 0 in ranks:
        raise ValueError(f"an array of {dtype} is not stored as Arrow")
    kind = NumpyType.of(pa.from_numpy_dtype(dtype), vectors=ranks == {1})
    sizes = np.fromiter((0 if value is None else value.size for value in values), np.int64, len(values))
    offsets = pa.array(offsets_of(sizes), pa.int32())
    nulls = pa.array([value is None for value in values]) if len(arrays) < len(values) else None
    items = pa.ListArray.from_arrays(offsets, pa.array(np.concatenate(arrays, axis=None)), mask=nulls)
    if kind.vectors:
        return kind.wrap_array(items)
    shapes = pa.array([None if value is None else value.shape for value in values], pa.list_(pa.int64()))
    return kind.wrap_array(pa.StructArray.from_arrays([items, shapes], ["data", "shape"], mask=nulls))


def decode_ndarrays(column: pa.Array) -> list[object]:
    """The arrays of a column of ``NumpyType``. Each owns its memory, so that keeping one keeps no other."""
    storage = storage_of(column)
    lists, shapes = storage.flatten() if isinstance(storage, pa.StructArray) else (storage, None)
    assert isinstance(lists, pa.ListArray)
    if (flat := lists.flatten()).null_count:
        raise ValueError("an array has a null among its items")
    items = flat.to_numpy(zero_copy_only=False)
    bounds = offsets_of(lists.value_lengths().fill_null(0).to_numpy()).tolist()
    views: Iterable[np.ndarray] = map(items.__getitem__, map(slice, bounds, bounds[1:]))
    if shapes is not None:
        views = (view.reshape(shape or -1) for view, shape in zip(views, shapes.to_pylist(), strict=True))
    return list(map(np.ndarray.copy, views))


def ndarray_lengths(column: pa.Array) -> pa.Array:
    """What ``len`` gives for each array of a column of ``NumpyType``."""
    storage = storage_of(column)
    if isinstance(storage, pa.StructArray):
        return pc.list_element(pc.struct_field(storage, "shape"), 0)
    return pc.list_value_length(storage).cast(pa.int64())
