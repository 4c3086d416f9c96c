"""What is done to a run of one column's cells: following a path into them, measuring them, typing them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns import arrays as cols
from streamds.columns.arrays import ABSENT, Column
from streamds.columns.paths import shown
from streamds.columns.ragged import offsets_of
from streamds.columns.values import MSGPACK, decode_values, encode_values
from streamds.errors import StreamdsError, suggest
from streamds.inspection.terminal import type_name
from streamds.stages.ids import is_list, list_lengths


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def field(cells: Column, key: str, path: str) -> Column:
    """A field of records, an item of lists by number, or the field of each record in lists."""
    if isinstance(cells, pa.Array):
        kind = cells.type
        if pa.types.is_struct(kind):
            if kind.get_field_index(key) < 0:
                raise StreamdsError(f"There is no column {path!r}: no field is {key!r}. {suggest(key, kind.names)}")
            return pc.struct_field(cells, [kind.get_field_index(key)])
        if is_list(kind) and not key.isdecimal():
            items = field(cells.flatten(), key, path)
            if isinstance(items, pa.Array):
                return pa.LargeListArray.from_arrays(offsets_of(list_lengths(cells)), items, mask=cells.is_null())
        elif not (is_list(kind) or pa.types.is_map(kind) or pa.types.is_null(kind)):
            raise StreamdsError(f"There is no column {path!r}: a {type_name(kind)} has no field {key!r}.")
        if pa.types.is_map(kind):
            return cols.object_column([_item(pairs and dict(pairs), key) for pairs in cols.to_values(cells)])
    return cols.object_column([_item(value, key) for value in cols.to_values(cells)])


def _item(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return value.get(key, ABSENT)
    if not isinstance(value, list | tuple):
        return ABSENT
    if key.isdecimal():
        return value[int(key)] if int(key) < len(value) else ABSENT
    items = [_item(each, key) for each in value]
    return ABSENT if items and all(item is ABSENT for item in items) else _absent_as_none(items)


def lengths(cells: Column, path: str) -> pa.Array:
    """Characters of text, bytes of binary and items of lists, as int64."""
    if isinstance(cells, pa.Array):
        kind = cells.type
        if is_text(kind):
            return pc.utf8_length(cells).cast(pa.int64())
        if is_list(kind):
            return pc.list_value_length(cells).cast(pa.int64())
        if kind in (pa.binary(), pa.large_binary()):
            return pc.binary_length(cells).cast(pa.int64())
    found = []
    for value in _absent_as_none(cols.to_values(cells)):
        try:
            found.append(None if value is None else len(value))
        except TypeError:
            raise StreamdsError(f"The column {path!r} holds {shown(value)}, which has no length.") from None
    return pa.array(found, pa.int64())


def typed(cells: Column) -> pa.Array:
    """In Arrow, with null where a row lacks the column, and as MSGPACK only if no other type fits."""
    cells = cols.unpacked(cells)
    return cells if isinstance(cells, pa.Array) else encode_values(_absent_as_none(cells.tolist()))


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
    if not pa.types.is_floating(cells.type):
        return cells
    cells = cells.cast(pa.float64())
    return pc.if_else(pc.is_nan(cells), None, cells)


def unfit(kind: pa.DataType, path: str, user: str) -> StreamdsError:
    advice = f"For its lengths, use .lengths().{user}()."
    if pa.types.is_struct(kind) and kind.num_fields:
        advice = f"Choose a field, as in column({f'{path}.{kind.names[0]}'!r})."
    elif not (is_list(kind) or is_text(kind) or kind in (MSGPACK, pa.binary())):
        advice = "Convert it with map."
    held = "values that share no plain type" if kind == MSGPACK else type_name(kind)
    return StreamdsError(f"The column {path!r} holds {held}, so it has no {user}. {advice}")


def as_numpy(cells: pa.Array | pa.ChunkedArray) -> np.ndarray:
    if cells.type == MSGPACK or pa.types.is_struct(cells.type):  # Arrow would turn whole numbers in records to floats.
        return cols.object_column(decode_values(cells))
    array = cells.to_numpy(zero_copy_only=False)
    return array if array.flags.writeable else array.copy()


def _absent_as_none(values: Sequence[Any]) -> list[Any]:
    return [None if value is ABSENT else value for value in values]
