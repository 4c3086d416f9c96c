"""Dotted paths, which name a column or something nested in one. Every verb follows them with ``follow``.

``"translation.en"`` is a field of a record, ``"answers.0"`` an item of a list, and ``"lines.name"`` the field of each
record in a list. A column's own name may have dots, as in ``"meta.json"`` and ``"meta.json.caption"``.
"""

from collections.abc import Callable, Container, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns import arrays as cols
from streamds.columns.arrays import ABSENT, Column, ListArray
from streamds.columns.ragged import as_lists, offsets_of
from streamds.columns.span import Span
from streamds.errors import StreamdsError, suggest

TEXT = pa.large_string()


class Gap(NamedTuple):
    """A place where a path breaks off: ``holder``, a value somewhere in ``row``, has no ``key``."""

    row: int
    key: str
    holder: object

    def message(self, span: Span, path: str, user: str) -> str:
        if isinstance(self.holder, dict):
            hint = suggest(self.key, map(str, self.holder))
        else:
            hint = f"It holds {shown(self.holder)}."
        return f"{user} needs {path!r}, but {span.locate(self.row)} has no {self.key!r} there. {hint}"


class Followed(NamedTuple):
    """What a path leads to. Whether a gap is an error is for the verb to say."""

    values: Column  # ABSENT for a row in which the path leads nowhere, and None for such an item of a list.
    gaps: Sequence[Gap] = ()  # A null on the way is no gap.
    ruled_out: str | None = None  # Why no value of the column's Arrow type can have the path, if that is so.


class _RuledOut(Exception):
    """An Arrow type has no such field."""


def columns_of(path: str) -> tuple[str, ...]:
    """The columns that a path may start from, in order of preference: all of it, then its beginnings up to a dot."""
    *beginnings, whole = accumulate(path.split("."), "{}.{}".format)
    return whole, *beginnings


def split(path: str, columns: Container[str]) -> tuple[str, list[str]]:
    """The column that a path starts from, and the keys that lead on. If there is none, the name is the whole path."""
    name = next((name for name in columns_of(path) if name in columns), path)
    return name, path[len(name) :].split(".")[1:]


def follow(column: Column, keys: Sequence[str], *, table: bool = False) -> Followed:
    """The values that ``keys`` lead to in each row.

    With ``table``, the first list on the way holds a table's lines. Where these are lists themselves, a number picks
    a cell of each line, and not one of the lines.
    """
    column, ruled_out = cols.unpacked(column), None
    if not keys:
        return Followed(column)
    if isinstance(column, pa.Array):
        try:
            if (array := _follow_arrow(column, keys, table)) is not None:
                return Followed(array)
        except _RuledOut as reason:
            ruled_out = str(reason)
    gaps: list[Gap] = []
    values = [_follow_value(value, keys, table, row, gaps) for row, value in enumerate(cols.to_values(column))]
    return Followed(cols.object_column(values), gaps, ruled_out)


def _follow_arrow(array: pa.Array, keys: Sequence[str], table: bool) -> pa.Array | None:
    """None if there may be gaps, which are then looked for value by value."""
    if not keys:
        return array
    key, kind = keys[0], array.type
    if isinstance(array, pa.StructArray):
        if key not in kind.names:
            raise _RuledOut(f"no field is {key!r}. {suggest(key, kind.names)}")
        return _follow_arrow(pc.struct_field(array, [kind.names.index(key)]), keys[1:], table)
    if isinstance(array, pa.MapArray):
        if kind.key_type not in (pa.string(), TEXT):
            raise _RuledOut(f"a map whose keys are not text has no field {key!r}.")
        return _follow_arrow(pc.map_lookup(array, pa.scalar(key, kind.key_type), "last"), keys[1:], table)
    if pa.types.is_null(kind):
        return None
    if not isinstance(array, ListArray):
        raise _RuledOut(f"a {str(kind).removeprefix('large_')} has no field {key!r}.")
    lengths, items = pc.list_value_length(array).fill_null(0).to_numpy(), array.flatten()
    offsets = offsets_of(lengths)
    items_have_key = isinstance(items, ListArray) or (isinstance(items, pa.StructArray) and key in items.type.names)
    if key.isdecimal() and not (table and (items_have_key or pa.types.is_null(items.type))):
        is_null = array.is_null().to_numpy(zero_copy_only=False)
        if (lengths[~is_null] <= int(key)).any():
            return None
        return _follow_arrow(items.take(pa.array(offsets[:-1] + int(key), mask=is_null)), keys[1:], table)
    found = _follow_arrow(items, keys, table=False)
    return None if found is None else as_lists(offsets, found, array.is_null())


def _follow_value(value: object, keys: Sequence[str], table: bool, row: int, gaps: list[Gap]) -> object:
    if not keys:
        return value
    if value is None or value is ABSENT:
        return ABSENT
    key = keys[0]
    if isinstance(value, dict) and key in value:
        return _follow_value(value[key], keys[1:], table, row, gaps)
    if isinstance(value, list | tuple):
        if not key.isdecimal() or (table and value and all(map(_has_numbered_cells, value))):
            items = [_follow_value(item, keys, False, row, gaps) for item in value]
            return [None if item is ABSENT else item for item in items]
        if int(key) < len(value):
            return _follow_value(value[int(key)], keys[1:], table, row, gaps)
    gaps.append(Gap(row, key, value))
    return ABSENT


def _has_numbered_cells(line: object) -> bool:
    if isinstance(line, dict):
        return not line or any(str(key).isdecimal() for key in line)
    return line is None or isinstance(line, list | tuple)


def read_field(span: Span, path: str, user: str) -> Column:
    """The values at a path that ``user``, such as "tokenize", needs in every row. A null on the way gives null."""
    name, keys = split(path, span.columns)
    column = span.column(name, user)
    if not keys:
        return column
    values, gaps, _ = follow(column, keys)
    if gaps:
        raise StreamdsError(gaps[0].message(span, path, user))
    return values if isinstance(values, pa.Array) else cols.object_column(cols.with_nulls(values))


def shown(value: object) -> str:
    text = "null" if value is None else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def read_texts(span: Span, path: str, user: str) -> pa.Array:
    column = read_field(span, path, user)
    if isinstance(column, pa.Array) and column.type in (pa.string(), TEXT) and not column.null_count:
        return column.cast(TEXT)
    values = cols.to_values(column)
    for row, value in enumerate(values):
        if not isinstance(value, str):
            advice = "Filter such rows out, or fill them in" if value is None else "Make it text with prompt or map"
            if isinstance(value, list):
                advice += ", or pass a chat as messages= and a table's column in columns="
            raise StreamdsError(f"{user} needs text in {path!r}, but {span.locate(row)} has {shown(value)}. {advice}.")
    return as_text_array(values, span.locate, path)


def read_lists(span: Span, path: str, item: type, user: str) -> pa.Array:
    """A list of ``str`` or of ``int`` in each row, with no nulls."""
    column = read_field(span, path, user)
    kind = pa.large_list(TEXT if item is str else pa.int64())
    if isinstance(column, pa.ListArray | pa.LargeListArray) and not column.null_count:
        inner = column.type.value_type
        matches = inner in (pa.string(), TEXT) if item is str else pa.types.is_signed_integer(inner)
        if matches and not column.flatten().null_count:
            return column.cast(kind if item is str else pa.large_list(inner))
    lists = [value.tolist() if hasattr(value, "tolist") else value for value in cols.to_values(column)]
    for row, value in enumerate(lists):
        if not isinstance(value, list | tuple) or not all(isinstance(each, item | np.integer) for each in value):
            wanted = "words" if item is str else "whole numbers"
            raise StreamdsError(
                f"{user} needs a list of {wanted} in {path!r}, but {span.locate(row)} has {shown(value)}. "
                "Convert it with map."
            )
    try:
        return pa.array(lists, kind)
    except (pa.ArrowException, OverflowError, UnicodeEncodeError) as error:
        raise StreamdsError(f"{user} cannot read {path!r} at or after {span.locate(0)}: {error}") from error


def as_text_array(texts: Sequence[str | None], locate: Callable[[int], str], path: str) -> pa.Array:
    """``texts`` as Arrow; ``locate`` says which row one of them is from."""
    try:
        return pa.array(texts, TEXT)
    except UnicodeEncodeError as error:
        where = locate(texts.index(error.object))
        raise StreamdsError(
            f"{path!r} in {where} holds a lone surrogate, {error.object[error.start]!r}, which is not "
            'text. Clean it with map, as in text.encode(errors="replace").decode().'
        ) from None
