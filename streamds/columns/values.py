"""Python values to Arrow arrays and back, with no value or type changed."""

import contextlib
import datetime as dt
from collections.abc import Mapping, Sequence
from decimal import Decimal
from itertools import chain
from operator import itemgetter
from types import NoneType
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.arguments import is_name
from streamds.columns.extensions import (
    ALL_ABSENT,
    MSGPACK,
    MsgpackType,
    NumpyType,
    OptionalType,
    absent_as_null,
    decode_ndarrays,
    encode_ndarrays,
    optional_array,
)
from streamds.columns.packing import ABSENT, packer, unpack
from streamds.columns.ragged import offsets_of
from streamds.columns.rows import iterate_records
from streamds.errors import StreamdsError

_MAX_NATIVE_DEPTH = 16
_MAX_NATIVE_KEYS = 256  # An object with more keys than this is a look-up table, not a record.
_PLAIN_TYPES = {
    float: pa.float64(),
    bool: pa.bool_(),
    dt.date: pa.date32(),
    dt.timedelta: pa.duration("us"),
}
_PACKED_ABSENT = packer()(ABSENT)


class UnstorableValue(StreamdsError):
    """Value number ``index`` cannot be stored. The caller knows the file and line, and should add them."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index, self.reason = index, reason

    def __str__(self) -> str:
        return f"Row {self.index}: {self.reason}."


def native_array(values: Sequence[object]) -> pa.Array | None:
    """An array that gives back exactly these values and types, or None if there is none.

    >>> native_array([1, None]).type, native_array([1, 1.0])
    (DataType(int64), None)
    """
    try:
        return _native(values, 0)
    except (ValueError, OverflowError, pa.ArrowException):
        return None


def encode_values(values: Sequence[object]) -> pa.Array:
    """An array of the plainest type that fits: a native one, NumPy arrays, either as optional, or else MSGPACK.

    NumPy's numbers and subclasses of built-ins become built-ins.

    >>> decode_values(encode_values([1, 1.0, "1"]))
    [1, 1.0, '1']
    """
    array = native_array(values)
    if array is not None:
        return array
    kinds = set(map(type, values))
    if type(ABSENT) in kinds:
        present = encode_values([None if value is ABSENT else value for value in values])
        if present.type != MSGPACK:
            return optional_array(present, pa.array([value is ABSENT for value in values]))
        return pack_values(values)
    if kinds - {NoneType} == {np.ndarray}:
        with contextlib.suppress(ValueError):
            return encode_ndarrays([value if isinstance(value, np.ndarray) else None for value in values])
    packed = pack_values(values)
    if np.ndarray in kinds or not _holds_subclass(values):
        return packed
    array = native_array(decode_values(packed))
    return packed if array is None else array


def encode_rows(rows: Sequence[Mapping[str, object]]) -> pa.RecordBatch:
    """Rows as columns. Where a row lacks a key, its column holds ABSENT.

    >>> decode_values(encode_rows([{"a": 1}, {}])["a"])
    [1, ABSENT]
    """
    if set(map(type, rows)) - {dict}:
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise UnstorableValue(index, f"a row must be a dict, not {type(row).__name__}")
    columns = {}
    for name in dict.fromkeys(chain.from_iterable(rows)):
        if not is_name(name):
            index = next(index for index, row in enumerate(rows) if name in row)
            raise UnstorableValue(index, f"a column's name must be Unicode text without NUL, not {name!r}")
        try:
            columns[name] = encode_values([row.get(name, ABSENT) for row in rows])
        except UnstorableValue as error:
            raise UnstorableValue(error.index, f"in column {name!r}, {error.reason}") from None
    return record_batch(columns, len(rows))


def record_batch(columns: Mapping[str, pa.Array], rows: int) -> pa.RecordBatch:
    """Unlike Arrow's own constructor, this keeps the count of rows when there are no columns."""
    if columns:
        return pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))
    return pa.RecordBatch.from_arrays([pa.nulls(rows)], names=[""]).select([])


def pack_values(values: Sequence[object]) -> pa.Array:
    """The values as a MSGPACK array, whatever they are."""
    pack = packer()
    cells: list[bytes | None] = []
    try:
        cells.extend(None if value is None else pack(value) for value in values)
    except UnicodeEncodeError as error:
        lone = error.object[error.start]
        raise UnstorableValue(
            len(cells), f"text holds {lone!r}, half of a surrogate pair, which is not Unicode"
        ) from None
    except (TypeError, ValueError, OverflowError) as error:
        reason = "a value is nested too deep, or holds itself" if "recursion" in str(error) else str(error)
        raise UnstorableValue(len(cells), reason) from None
    return MSGPACK.wrap_array(pa.array(cells, pa.large_binary()))


def absent_array(length: int, kind: pa.DataType = ALL_ABSENT) -> pa.Array:
    """A column that every row lacks. ``kind`` is an optional type or MSGPACK."""
    if isinstance(kind, OptionalType):
        return pa.nulls(length, kind)
    return MSGPACK.wrap_array(pa.repeat(pa.scalar(_PACKED_ABSENT, pa.large_binary()), length))


def count_absent(array: pa.Array) -> int:
    if isinstance(array.type, OptionalType):
        return array.null_count
    if not (isinstance(array, pa.ExtensionArray) and array.type == MSGPACK):
        return 0
    cells: pa.Array = array.storage
    return pc.equal(cells, pa.scalar(_PACKED_ABSENT, pa.large_binary())).true_count


def decode_values(array: pa.Array | pa.ChunkedArray) -> list[Any]:
    """The Python values of any array.

    >>> decode_values(pa.array([[1, 2], None]))
    [[1, 2], None]
    """
    if isinstance(array, pa.ChunkedArray):
        return list(chain.from_iterable(map(decode_values, array.chunks)))
    try:
        return _decode(array)
    except Exception as error:  # Bad msgpack, a year past 9999, an unknown time zone: each fails in a way of its own.
        raise StreamdsError(
            f"A stored value of type {array.type} has no Python form ({type(error).__name__}: {error}). "
            "Leave its column out with columns=, or convert the source again with another type for it."
        ) from error


def _decode(array: pa.Array) -> list[object]:
    kind = array.type
    if not len(array):
        return []
    if isinstance(array, pa.ExtensionArray) and isinstance(kind, MsgpackType):
        cells = array.storage.fill_null(b"\xc0") if array.null_count else array.storage
        _, offsets, data = cells.buffers()
        ends = np.frombuffer(offsets, np.int64, len(cells) + 1, 8 * cells.offset)
        try:  # Cells that lie end to end are one msgpack array but for its header.
            return unpack(b"".join((b"\xdd", len(cells).to_bytes(4, "big"), memoryview(data)[ends[0] : ends[-1]])))
        except msgpack.StackError:  # That array was one level too many.
            return list(map(unpack, cells.to_pylist()))
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return array.to_numpy(zero_copy_only=False).tolist()
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        if array.null_count:
            return array.to_pylist()
        return array.to_numpy(zero_copy_only=False).tolist()
    # To Arrow, the array of a map is a list array too.
    if isinstance(array, pa.ListArray | pa.LargeListArray) and not pa.types.is_map(kind):
        ends = array.offsets.to_numpy()
        items = _decode(array.values[ends[0] : ends[-1]])
        bounds = (ends - ends[0]).tolist()
        values: list[object] = list(map(items.__getitem__, map(slice, bounds, bounds[1:])))
    elif isinstance(array, pa.StructArray) and kind.num_fields:
        values = list(iterate_records(kind.names, list(map(_decode, array.flatten()))))
    elif isinstance(kind, NumpyType):
        values = decode_ndarrays(array)
    elif isinstance(kind, OptionalType):
        values = _decode(absent_as_null(array))
    else:
        return list(array.to_pylist())
    if array.null_count:
        null = ABSENT if isinstance(kind, OptionalType) else None
        for index in np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False)).tolist():
            values[index] = null
    return values


def _native(values: Sequence[Any], depth: int) -> pa.Array:
    """Raises ValueError where no Arrow type fits. Arrow's own inference is not used, since it changes values."""
    kinds = set(map(type, values))
    has_nulls = NoneType in kinds
    kinds.discard(NoneType)
    if not kinds:
        return pa.nulls(len(values))
    kind = kinds.pop()
    if kinds or depth > _MAX_NATIVE_DEPTH:
        raise ValueError
    if kind in (str, bytes):
        array = pa.array(values, pa.string() if kind is str else pa.binary())
        if isinstance(array, pa.ChunkedArray):  # Past 2 GiB.
            array = pa.array(values, pa.large_string() if kind is str else pa.large_binary())
        return array
    if kind is int:
        try:
            return pa.array(values, pa.int64())
        except OverflowError:
            return pa.array(values, pa.uint64())
    if kind in _PLAIN_TYPES:
        return pa.array(values, _PLAIN_TYPES[kind])

    present = [value for value in values if value is not None] if has_nulls else values
    mask = pa.array([value is None for value in values], pa.bool_()) if has_nulls else None
    if kind is list:
        lengths = (len(value or ()) for value in values) if has_nulls else map(len, values)
        offsets = pa.array(offsets_of(np.fromiter(lengths, np.int64, len(values))), pa.int32())
        return pa.ListArray.from_arrays(offsets, _native(list(chain.from_iterable(present)), depth + 1), mask=mask)
    if kind is dict:
        (names,) = set(map(tuple, present))  # The same keys in the same order.
        if not 0 < len(names) <= _MAX_NATIVE_KEYS or not all(type(name) is str and is_name(name) for name in names):
            raise ValueError
        blank = dict.fromkeys(names)
        filled = [value or blank for value in values] if has_nulls else values
        fields = [_native(list(map(itemgetter(name), filled)), depth + 1) for name in names]
        return pa.StructArray.from_arrays(fields, list(names), mask=mask)
    if kind in (dt.datetime, dt.time) and not any(value.tzinfo or value.fold for value in present):
        return pa.array(values, pa.timestamp("us") if kind is dt.datetime else pa.time64("us"))
    if kind is Decimal and all(value.is_finite() and (value or not value.is_signed()) for value in present):
        (exponent,) = {value.as_tuple().exponent for value in present}  # 1.0 and 1.00 differ.
        if -38 <= exponent <= 0:
            return pa.array(values, pa.decimal128(38, -exponent))
    raise ValueError


def _holds_subclass(values: Sequence[Any]) -> bool:
    """Whether packing turns some value into a built-in, after which a native type may fit."""
    for _ in range(_MAX_NATIVE_DEPTH):
        kinds = set(map(type, values))
        if any(
            issubclass(kind, np.generic | Mapping | str | int | list) for kind in kinds - {dict, str, int, bool, list}
        ):
            return True
        if len(kinds - {NoneType}) != 1 or not kinds & {list, dict}:
            break
        values = list(chain.from_iterable(value.values() if dict in kinds else value for value in values if value))
    return False
