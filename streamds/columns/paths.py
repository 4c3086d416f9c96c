"""Reading a column, or a field nested in one (``"translation.en"``), as the type that a stage needs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns import arrays as cols
from streamds.columns.arrays import Column
from streamds.columns.span import Span
from streamds.errors import StreamdsError, suggest
from streamds.recipe.traits import Traits

TEXT = pa.large_string()


def columns_of(path: str) -> tuple[str, str]:
    """The columns that a path may mean: one named so, dots and all, or else the one before the first dot."""
    return path, path.partition(".")[0]


def require_field(traits: Traits, path: str, user: str) -> None:
    if not set(columns_of(path)) & set(traits.columns):
        traits.require([columns_of(path)[1]], user)


def read_field(span: Span, path: str, user: str) -> Column:
    name, *keys = path.split(".")
    if path in span.columns or name not in span.columns:
        return span.column(path, user)
    column = span.column(name, user)
    for key in keys:
        if isinstance(column, pa.StructArray) and column.type.get_field_index(key) >= 0:
            column = pc.struct_field(column, [column.type.get_field_index(key)])
        else:
            values = enumerate(cols.to_values(column))
            column = cols.object_column(
                [_item(value, key, span, row, f"{user} needs {path!r}") for row, value in values]
            )
    return column


def _item(value: Any, key: str, span: Span, row: int, need: str) -> Any:
    if value is None:
        return None
    if isinstance(value, dict) and key in value:
        return value[key]
    if isinstance(value, list | tuple) and key.isdecimal() and int(key) < len(value):
        return value[int(key)]
    found = suggest(key, map(str, value)) if isinstance(value, dict) else f"It holds {shown(value)}."
    raise StreamdsError(f"{need}, but {span.locate(row)} has no {key!r} there. {found}")


def shown(value: Any) -> str:
    text = "null" if value is None else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def read_texts(span: Span, path: str, user: str) -> pa.LargeStringArray:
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


def read_lists(span: Span, path: str, item: type, user: str) -> pa.LargeListArray:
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


def as_text_array(texts: list[Any], locate: Callable[[int], str], path: str) -> pa.LargeStringArray:
    """``texts`` as Arrow; ``locate`` says which row one of them is from."""
    try:
        return pa.array(texts, TEXT)
    except UnicodeEncodeError as error:
        where = locate(texts.index(error.object))
        raise StreamdsError(
            f"{path!r} in {where} holds a lone surrogate, {error.object[error.start]!r}, which is not "
            'text. Clean it with map, as in text.encode(errors="replace").decode().'
        ) from None
