"""The Arrow types that are stored, how unlike ones are unified without loss, and how they are written down."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from streamds.arguments import is_name
from streamds.columns.extensions import (
    ALL_ABSENT,
    NumpyType,
    ObjectType,
    OptionalType,
    absent_as_null,
    optional_array,
    present_type,
)
from streamds.columns.ragged import offsets_of
from streamds.columns.values import MSGPACK, absent_array, decode_values, pack_values, record_batch
from streamds.errors import StreamdsError
from streamds.format.identity import IDENTITY, STORED_IDENTITY

MAX_TYPE_DEPTH = 32
FEATURES = (NumpyType.NAME, OptionalType.NAME)  # What a split may require of its reader.
_SLICE_ROWS = 1 << 16
_SLICE_SIZE = 32 << 20
_ALIASES = (
    "null bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 "
    "string binary date32 date64 month_day_nano_interval"
)
_SIMPLE = {name: pa.type_for_alias(name) for name in _ALIASES.split()}  # type: ignore[call-overload]
_SIMPLE |= {"uuid": pa.uuid(), "msgpack": MSGPACK}
_SIMPLE_NAMES = {kind: name for name, kind in _SIMPLE.items()}
_WITH_PARAMETERS = {
    "timestamp": ("unit", "tz"),
    "time32": ("unit",),
    "time64": ("unit",),
    "duration": ("unit",),
    "decimal128": ("precision", "scale"),
    "decimal256": ("precision", "scale"),
}
_NARROW: dict[pa.DataType, pa.DataType] = {
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
}


def children(kind: pa.DataType) -> list[pa.DataType]:
    return [kind.field(index).type for index in range(kind.num_fields)]


def has_outline(kind: pa.DataType) -> bool:
    """Whether the column is stored as lists, whose lengths can be read without their items."""
    return pa.types.is_list(kind.storage_type if isinstance(kind, NumpyType) else kind)


def plain_type(kind: pa.DataType, depth: int = 0) -> pa.DataType:
    """The stored type for values of ``kind``: no dictionaries, views, runs or 64-bit offsets."""
    if depth > MAX_TYPE_DEPTH or pa.types.is_union(kind) or isinstance(kind, pa.FixedShapeTensorType):
        return MSGPACK
    if isinstance(kind, OptionalType):
        return _optional(plain_type(present_type(kind), depth + 1))
    if isinstance(kind, ObjectType):
        return kind
    if isinstance(kind, pa.BaseExtensionType):
        kept = {"streamds.msgpack": MSGPACK, "arrow.json": MSGPACK, "arrow.uuid": pa.uuid(), "arrow.bool8": pa.bool_()}
        return kept.get(kind.extension_name) or plain_type(kind.storage_type, depth)
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        return plain_type(kind.value_type, depth)
    if pa.types.is_decimal(kind) and kind.bit_width < 128:
        return pa.decimal128(kind.precision, kind.scale)
    if not pa.types.is_nested(kind):
        return _NARROW.get(kind, kind)
    return _rebuilt(kind, [plain_type(child, depth + 1) for child in children(kind)])


def _rebuilt(kind: pa.DataType, parts: list[pa.DataType]) -> pa.DataType:
    """A nested type like ``kind`` with other children. An ObjectType is only ever a whole column."""
    if any(isinstance(part, ObjectType) for part in parts):
        return MSGPACK
    if pa.types.is_map(kind):
        return pa.map_(*children(parts[0]))
    if pa.types.is_struct(kind):
        if len(set(kind.names)) < len(parts):
            raise StreamdsError(f"A field's name is used twice in {kind}. Rename one of them.")
        return pa.struct(zip(kind.names, parts, strict=True)) if all(map(is_name, kind.names)) else MSGPACK
    return pa.list_(parts[0], kind.list_size if pa.types.is_fixed_size_list(kind) else -1)


def _optional(value: pa.DataType) -> pa.DataType:
    """The type of a column of ``value`` that rows may lack. MSGPACK can say ABSENT by itself."""
    return MSGPACK if value == MSGPACK else OptionalType.of(value)


def plain_array(array: pa.Array) -> pa.Array:
    """The same values in their stored type."""
    kind = plain_type(array.type)
    if isinstance(array, pa.FixedShapeTensorArray):
        tensors = iter(array.drop_null().to_numpy_ndarray() if array.null_count < len(array) else ())
        return pack_values([next(tensors) if valid else None for valid in array.is_valid().to_pylist()])
    # Types that differ only in the name of a list's item compare equal, but are written differently.
    if str(array.type) == str(kind) and array.type == kind:
        return array
    if kind == MSGPACK:
        return pack_values(list(map(_json_parser(array.type), decode_values(array))))
    if isinstance(kind, OptionalType):
        return optional_array(plain_array(absent_as_null(array)), array.is_null())
    if "list_view" not in str(array.type):  # Arrow's cast from list views gives wrong offsets.
        try:
            return pa.concat_arrays([array]).cast(kind)  # The copy brings a slice's offsets down to zero.
        except (pa.ArrowNotImplementedError, pa.ArrowTypeError):
            pass
    return pa.array(array.to_pylist(), kind)


def holds_json(kind: pa.DataType) -> bool:
    """Whether Arrow's JSON type is in it at any depth. Hugging Face datasets stores its ``Json()`` features so."""
    return isinstance(kind, pa.JsonType) or any(map(holds_json, children(kind)))


def _json_parser(kind: pa.DataType) -> Callable[[Any], object]:
    """A function that turns the JSON text within a Python value of ``kind`` into the objects that it stands for."""
    if not holds_json(kind) or pa.types.is_union(kind):
        return lambda value: value
    if isinstance(kind, pa.JsonType):
        return _parse_json
    if pa.types.is_map(kind):
        parse = _json_parser(kind.item_type)
        return lambda pairs: pairs and [(key, parse(item)) for key, item in pairs]
    parsers = list(map(_json_parser, children(kind)))
    if pa.types.is_struct(kind):
        named = list(zip(kind.names, parsers, strict=True))
        return lambda record: record and {name: parse(record[name]) for name, parse in named}
    return lambda items: items and list(map(parsers[0], items))


def _parse_json(text: str | None) -> object:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        return text  # Arrow does not check that the text is JSON, and it is not to be lost.


def plain_batches(data: pa.Table | pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """The rows in stored types, in batches that are not empty and are small enough for 32-bit offsets."""
    check_names(data.schema.names)
    for batch in data.to_batches() if isinstance(data, pa.Table) else [data]:
        for start in range(0, batch.num_rows, _SLICE_ROWS):
            yield from _plain_or_halved(batch.slice(start, min(_SLICE_ROWS, batch.num_rows - start)))


def _plain_or_halved(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    copied = sum(column.nbytes for column in batch.columns if column.type in (pa.large_string(), pa.large_binary()))
    if copied <= _SLICE_SIZE or len(batch) == 1:
        try:
            plain = record_batch({name: plain_array(batch[name]) for name in batch.schema.names}, len(batch))
            plain.validate(full=True)  # Readers do, so what fails here could be written but never read.
        except (pa.ArrowInvalid, pa.ArrowCapacityError) as error:
            if len(batch) == 1:
                raise StreamdsError(f"A row cannot be stored: {error}. A row must be valid and under 2 GiB.") from error
        else:
            yield plain
            return
    yield from _plain_or_halved(batch.slice(0, len(batch) // 2))
    yield from _plain_or_halved(batch.slice(len(batch) // 2))


def plain_schema(schema: pa.Schema) -> pa.Schema:
    check_names(schema.names)
    return pa.schema([(field.name, plain_type(field.type)) for field in schema])


def check_names(names: list[str]) -> None:
    seen = set()
    for name in names:
        if name in seen or name == STORED_IDENTITY or not (is_name(name) or name == IDENTITY):
            raise StreamdsError(f"The column name {name!r} is used twice, is reserved or holds NUL. Rename the column.")
        seen.add(name)


def unify(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """The narrowest stored type from which the values of both come back as they were."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    both = (first, second)
    if any(isinstance(kind, OptionalType) for kind in both):
        return _optional(unify(*map(present_type, both)))
    if all(map(pa.types.is_integer, both)):
        if not any(map(pa.types.is_signed_integer, both)):
            return max(both, key=lambda kind: kind.bit_width)
        bits = max(kind.bit_width * (1 if pa.types.is_signed_integer(kind) else 2) for kind in both)
        return _SIMPLE.get(f"int{bits}", MSGPACK)
    if all(map(pa.types.is_floating, both)):
        return max(both, key=lambda kind: kind.bit_width)
    if all(pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind) for kind in both):
        return _rebuilt(pa.list_(pa.null()), list(map(unify, children(first), children(second))))
    if pa.types.is_struct(first) and pa.types.is_struct(second) and first.names == second.names:
        return _rebuilt(first, list(map(unify, children(first), children(second))))
    return MSGPACK


def unify_schemas(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Columns in order of first appearance. One that some schema lacks gets a type that can say ABSENT."""
    kinds: dict[str, pa.DataType] | None = None
    for schema in schemas:
        own = dict(zip(schema.names, schema.types, strict=True))
        if kinds is None:
            kinds = own
        elif own != kinds:
            kinds = {name: unify(kinds.get(name, ALL_ABSENT), own.get(name, ALL_ABSENT)) for name in kinds | own}
    return pa.schema(kinds or {})


def conform(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """The same values as ``kind``, which is what ``unify`` made of the array's type and others."""
    if array.type == kind:
        return array
    if isinstance(kind, OptionalType):
        absent = array.is_null() if isinstance(array.type, OptionalType) else None
        return optional_array(conform(absent_as_null(array), present_type(kind)), absent)
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)  # type: ignore[call-overload]
    if kind == MSGPACK:
        return pack_values(decode_values(array))
    # Arrow's cast of nested arrays loses the length of a child of type null, so they are rebuilt by hand.
    mask = array.is_null() if array.null_count else None
    if pa.types.is_struct(kind) and isinstance(array, pa.StructArray):
        return pa.StructArray.from_arrays(list(map(conform, array.flatten(), children(kind))), kind.names, mask=mask)
    if pa.types.is_list(kind) and isinstance(array, pa.ListArray | pa.FixedSizeListArray):
        offsets = pa.array(offsets_of(array.value_lengths().fill_null(0).to_numpy()), pa.int32())
        return pa.ListArray.from_arrays(offsets, conform(array.flatten(), kind.value_type), mask=mask)
    return array.cast(kind)


def conform_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The same rows in ``schema``, which is what ``unify_schemas`` made of the batch's own and others."""
    if batch.schema == schema:
        return batch
    own = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns = {
        name: conform(own[name], kind) if name in own else absent_array(len(batch), kind)
        for name, kind in zip(schema.names, schema.types, strict=True)
    }
    return record_batch(columns, len(batch))


def join(arrays: Sequence[pa.Array]) -> pa.Array:
    """Arrays of one type as one array, with 64-bit offsets if 32 bits are too few."""
    try:
        return pa.concat_arrays(arrays)
    except (pa.ArrowInvalid, pa.ArrowCapacityError):
        return pa.concat_arrays([array.cast(_wide(array.type)) for array in arrays])


def _wide(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(_wide(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct(zip(kind.names, map(_wide, children(kind)), strict=True))
    wider: dict[pa.DataType, pa.DataType] = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}
    return wider.get(kind, kind)


def features_of(schemas: Iterable[pa.Schema]) -> list[str]:
    """Which of FEATURES a reader must know to read these schemas."""
    kinds = {kind for schema in schemas for column in schema.types for kind in (column, present_type(column))}
    return sorted({kind.NAME for kind in kinds if isinstance(kind, NumpyType | OptionalType)})


def describe_schema(fields: pa.Schema | pa.StructType) -> list[object]:
    """A stored schema as plain values. Arrow's own encoding is avoided, as reading it can run extensions' code."""
    return [[field.name, _describe(field.type)] for field in fields]


def _describe(kind: pa.DataType) -> list[object]:
    if kind in _SIMPLE_NAMES:
        return [_SIMPLE_NAMES[kind]]
    if isinstance(kind, OptionalType):
        return ["optional", _describe(present_type(kind))]
    if isinstance(kind, NumpyType):
        return ["ndarray", _describe(kind.item_type), kind.vectors]
    if pa.types.is_struct(kind):
        return ["struct", describe_schema(kind)]
    if pa.types.is_map(kind):
        return ["map", _describe(kind.key_type), _describe(kind.item_type)]
    if pa.types.is_list(kind):
        return ["list", _describe(kind.value_type)]
    if pa.types.is_fixed_size_list(kind):
        return ["fixed_list", _describe(kind.value_type), kind.list_size]
    if pa.types.is_fixed_size_binary(kind):
        return ["fixed_binary", kind.byte_width]
    for name, parameters in _WITH_PARAMETERS.items():
        if getattr(pa.types, f"is_{name}")(kind):
            return [name, *(getattr(kind, parameter) for parameter in parameters)]
    raise StreamdsError(f"The Arrow type {kind} cannot be stored. Cast the column to another type.")


def parse_schema(description: list[Any], depth: int = 0) -> pa.Schema:
    """The inverse of ``describe_schema``, for input that may be damaged: any exception means that it is."""
    schema = pa.schema([(name, _parse(kind, depth)) for name, kind in description])
    if len(set(schema.names)) < len(schema) or not all(map(is_name, schema.names)):
        raise ValueError("a column's name is repeated or holds NUL")
    return schema


def _parse(description: list[Any], depth: int) -> pa.DataType:
    if depth > MAX_TYPE_DEPTH:
        raise ValueError("a type is nested too deep")
    match description:
        case [str(name)] if name in _SIMPLE and (name != "msgpack" or depth == 0):
            return _SIMPLE[name]
        case ["ndarray", item, bool(vectors)] if depth == 0:
            return NumpyType.of(_parse(item, depth + 1), vectors)
        case ["optional", value] if depth == 0:
            return OptionalType.of(_parse(value, 0 if value[0] == "ndarray" else 1))
        case ["struct", fields]:
            return pa.struct(parse_schema(fields, depth + 1))
        case ["map", key, item] if key != ["null"]:
            return pa.map_(_parse(key, depth + 2), _parse(item, depth + 2))
        case ["list", item]:
            return pa.list_(_parse(item, depth + 1))
        case ["fixed_list", item, int(size)] if size >= 0:
            return pa.list_(_parse(item, depth + 1), size)
        case ["fixed_binary", int(size)] if 0 <= size < (1 << 28):
            return pa.binary(size)
        case ["decimal128" | "decimal256", _, int(scale)] if abs(scale) > 76:
            pass
        case [str(name), *parameters] if name in _WITH_PARAMETERS:
            return getattr(pa, name)(*parameters)
    raise ValueError(f"unknown type {str(description)[:80]}")
