"""A column in flight: an Arrow array or, where Arrow would change a value, a NumPy array of Python objects."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import pyarrow as pa

from streamds.columns.extensions import ObjectType
from streamds.columns.values import ABSENT as ABSENT
from streamds.columns.values import decode_values, native_array

# In an object column, ABSENT stands for a row that lacks the column, which is not the same as holding None.
Column: TypeAlias = "pa.Array | np.ndarray"
ListArray: TypeAlias = pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray


def is_list(kind: pa.DataType) -> TypeGuard["pa.ListType | pa.LargeListType | pa.FixedSizeListType"]:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def object_column(values: Sequence[object]) -> np.ndarray:
    return np.fromiter(values, dtype=object, count=len(values))


def from_values(values: Sequence[object]) -> Column:
    """The column that gives exactly these values back."""
    array = native_array(values)
    return object_column(values) if array is None else array


def to_values(column: Column) -> list[Any]:
    return column.tolist() if isinstance(column, np.ndarray) else decode_values(column)


def with_nulls(column: Column) -> list[Any]:
    """The values, with None for a row that lacks the column."""
    values = to_values(column)
    return [None if value is ABSENT else value for value in values] if isinstance(column, np.ndarray) else values


def unpacked(column: Column) -> Column:
    """A stored column of no native type becomes objects, which is how stages expect it."""
    if isinstance(column, pa.Array) and isinstance(column.type, ObjectType):
        return object_column(decode_values(column))
    return column


def concatenate(parts: Sequence[Column]) -> Column:
    """Join columns without changing a value: unlike types become objects, never a wider type."""
    arrays = [part for part in parts if isinstance(part, pa.Array)]
    if len(arrays) == len(parts):
        if all(array.type == arrays[0].type for array in arrays):
            return pa.concat_arrays(arrays)
        wide = [_with_wide_offsets(array.type) for array in arrays if not pa.types.is_null(array.type)]
        if all(kind == wide[0] for kind in wide):
            return pa.concat_arrays([array.cast(wide[0]) for array in arrays])
    return np.concatenate([object_column(to_values(part)) for part in parts])


def _with_wide_offsets(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_string(kind):
        return pa.large_string()
    if pa.types.is_binary(kind):
        return pa.large_binary()
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(_with_wide_offsets(kind.value_type))
    return kind
