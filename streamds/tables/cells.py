"""What is done to a run of one column's cells: measuring them, typing them, finding their numbers."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns import arrays as cols
from streamds.columns.arrays import Column, is_list, is_number, is_text
from streamds.columns.extensions import NumpyType, ObjectType, absent_as_null, ndarray_lengths
from streamds.columns.paths import shown
from streamds.columns.values import MSGPACK, UnstorableValue, decode_values, encode_values, pack_values
from streamds.display import type_name
from streamds.errors import StreamdsError
from streamds.format.schema import conform, plain_array, unify


def lengths(cells: Column, path: str) -> pa.Array:
    """Characters of text, bytes of binary and items of lists, as int64."""
    if isinstance(cells, pa.StringArray | pa.LargeStringArray):
        return pc.utf8_length(cells).cast(pa.int64())
    if isinstance(cells, cols.ListArray):
        return pc.list_value_length(cells).cast(pa.int64())
    if isinstance(cells, pa.BinaryArray | pa.LargeBinaryArray):
        return pc.binary_length(cells).cast(pa.int64())
    if isinstance(cells, pa.Array) and isinstance(cells.type, NumpyType):
        return ndarray_lengths(cells)
    found = []
    for value in cols.with_nulls(cells):
        try:
            found.append(None if value is None else len(value))
        except TypeError:
            raise StreamdsError(f"The column {path!r} holds {shown(value)}, which has no length.") from None
    return pa.array(found, pa.int64())


def typed(cells: Column) -> pa.Array:
    """In Arrow, with null where a row lacks the column, and as MSGPACK only if no other type fits."""
    if isinstance(cells, pa.Array) and cells.type != MSGPACK:
        return absent_as_null(cells)
    values = cols.with_nulls(cols.unpacked(cells))
    # A tensor is told without importing torch.
    return encode_values([value.tolist() if hasattr(value, "detach") else value for value in values])


def as_values(cells: Column) -> list[object]:
    """As Arrow gives them back. What it cannot hold, such as images and tensors, stays as it is."""
    if isinstance(cells, pa.Array):
        return decode_values(typed(cells))
    values = cols.with_nulls(cells)
    try:
        return decode_values(encode_values(values))
    except UnstorableValue:
        return values


def one_type(parts: Sequence[pa.Array], if_empty: pa.DataType) -> pa.ChunkedArray:
    """The parts in the narrowest type that changes no value."""
    if len({part.type for part in parts}) > 1:
        parts = list(map(plain_array, parts))
    kind = reduce(unify, (part.type for part in parts)) if parts else if_empty
    return pa.chunked_array([conform(part, kind) for part in parts], kind)  # type: ignore[misc, arg-type]


def numbers(cells: pa.Array, path: str, user: str) -> pa.Array:
    """The numbers among the cells, without nulls and NaN."""
    if cells.type == MSGPACK:
        values = [value for value in decode_values(cells) if value is not None]
        if all(isinstance(value, int | float) for value in values):
            cells = pa.array(map(float, values), pa.float64())
    if pa.types.is_null(cells.type):
        return pa.array([], pa.int64())
    if not (is_number(cells.type) or pa.types.is_decimal(cells.type)):
        raise unfit(cells.type, path, user)
    return nan_as_null(cells).drop_null()


def nan_as_null(cells: pa.Array) -> pa.Array:
    if cells.type == MSGPACK:
        values = decode_values(cells)
        return pack_values([None if isinstance(value, float) and math.isnan(value) else value for value in values])
    if not pa.types.is_floating(cells.type):
        return cells
    cells = cells.cast(pa.float64())
    return pc.if_else(pc.is_nan(cells), None, cells)


def unfit(kind: pa.DataType, path: str, user: str) -> StreamdsError:
    advice = f"For its lengths, use .lengths().{user}()."
    if pa.types.is_struct(kind) and kind.num_fields:
        advice = f"Choose a field, as in column({f'{path}.{kind.names[0]}'!r})."
    elif not (is_list(kind) or is_text(kind) or kind == pa.binary() or isinstance(kind, ObjectType)):
        advice = "Convert it with map."
    held = "values that share no plain type" if kind == MSGPACK else type_name(kind)
    return StreamdsError(f"The column {path!r} holds {held}, so it has no {user}. {advice}")


def as_numpy(cells: pa.Array | pa.ChunkedArray) -> np.ndarray:
    # Arrow would turn whole numbers in records to floats.
    if isinstance(cells.type, ObjectType) or pa.types.is_struct(cells.type):
        return cols.object_column(decode_values(cells))
    array = cells.to_numpy(zero_copy_only=False)
    return array if array.flags.writeable else array.copy()
