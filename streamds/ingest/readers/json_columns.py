"""JSON objects that share their keys, straight to columns. Whatever is in doubt gives None, and is parsed by row."""

from functools import lru_cache
from operator import attrgetter

import msgspec
import pyarrow as pa
import pyarrow.json

from streamds.columns.values import UnstorableValue, native_array, pack_values

# Floats are not among these, because both parsers would take 1 for 1.0.
_FLAT_TYPES: dict[type, pa.DataType] = {str: pa.string(), int: pa.int64(), bool: pa.bool_()}


def parse_flat(text: bytes, first: dict[str, object], count: int) -> dict[str, pa.Array] | None:
    """By Arrow, which makes no Python objects, if every value is of the flat type that it has in ``first``.

    On long text that is not ASCII it is nearly three times as fast as ``parse_records``.
    """
    if not set(map(type, first.values())) <= _FLAT_TYPES.keys() or b"\0" in text:  # Arrow takes NUL for the end.
        return None
    schema = pa.schema({name: _FLAT_TYPES[type(value)] for name, value in first.items()})
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(text),  # type: ignore[arg-type]
            pyarrow.json.ReadOptions(use_threads=False, block_size=min(len(text) + 1, 1 << 30)),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    # Arrow does not tell a null from a missing key.
    if len(table) != count or any(column.null_count or column.num_chunks != 1 for column in table.columns):
        return None
    return {name: table[name].chunks[0] for name in first}


def parse_records(text: bytes, first: dict[str, object], count: int) -> dict[str, pa.Array] | None:
    """By msgspec, with values of any type."""
    kinds: list[type] = [type(value) if type(value) in _FLAT_TYPES else object for value in first.values()]
    try:
        try:
            rows = _record_decoder(tuple(first), tuple(kinds)).decode_lines(text)
        except msgspec.ValidationError:
            kinds = [object] * len(first)
            rows = _record_decoder(tuple(first), tuple(kinds)).decode_lines(text)
        columns = {}
        for number, (name, kind) in enumerate(zip(first, kinds, strict=True)):
            values = list(map(attrgetter(f"f{number}"), rows))
            array = native_array(values) if kind is object else pa.array(values, _FLAT_TYPES[kind])
            columns[name] = pack_values(values) if array is None else array
    except (ValueError, RecursionError, OverflowError, msgspec.MsgspecError, UnstorableValue):
        return None
    return columns if len(rows) == count else None


@lru_cache(maxsize=64)
def _record_decoder(names: tuple[str, ...], kinds: tuple[type, ...]) -> msgspec.json.Decoder:
    fields = [(f"f{number}", kind, msgspec.field(name=names[number])) for number, kind in enumerate(kinds)]
    return msgspec.json.Decoder(msgspec.defstruct("Record", fields, forbid_unknown_fields=True, gc=False))
