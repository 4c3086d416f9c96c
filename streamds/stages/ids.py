"""Reading columns of token ids, whether ``tokenize`` made them or they were stored."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns import arrays as cols
from streamds.columns.arrays import Column, ListArray, is_list
from streamds.columns.paths import shown
from streamds.columns.ragged import Ragged, list_offsets, offsets_of
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.traits import Traits


def may_gain(traits: Traits, name: str) -> bool:
    """Whether rows may turn out to have a column, such as ``labels``, that only a user's function can have made."""
    return not traits.complete and name not in traits.columns


def as_python(value: object) -> object:
    """An array or a tensor as lists. They are known by their methods, since their frameworks may not be installed."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def is_present(column: Column) -> np.ndarray:
    """Which rows have the column at all."""
    if isinstance(column, pa.Array):
        return np.ones(len(column), bool)
    return np.fromiter((value is not cols.ABSENT for value in column), bool, len(column))


def present_columns(span: Span) -> list[str]:
    """The visible columns that at least one row has."""
    return [name for name in span.visible if is_present(span.columns[name]).any()]


def list_lengths(column: Column) -> np.ndarray:
    """The length of each row's list or array, and 0 where it has something else."""
    if isinstance(column, np.ndarray):
        return np.fromiter((len(value) if _is_sequence(value) else 0 for value in column), np.int64, len(column))
    if not isinstance(column, ListArray):
        return np.zeros(len(column), np.int64)
    if column.null_count or isinstance(column, pa.FixedSizeListArray):
        return pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
    offsets = list_offsets(column)
    return np.subtract(offsets[1:], offsets[:-1], dtype=np.int64)


def flattened(column: Column) -> tuple[Column, np.ndarray]:
    """The items of all rows' lists, and where each row's begin. A row that has no list has no items."""
    offsets = offsets_of(list_lengths(column))
    if isinstance(column, np.ndarray):
        return cols.object_column([item for value in column if _is_sequence(value) for item in value]), offsets
    return column.flatten() if isinstance(column, ListArray) else column[:0], offsets


def id_counts(column: Column) -> np.ndarray:
    """How many ids each row has, be they in one list or in a list for each line of a table."""
    items, offsets = flattened(column)
    if isinstance(items, np.ndarray):
        sizes = np.fromiter((len(item) if _is_sequence(item) else 1 for item in items), np.int64, len(items))
        return np.diff(offsets_of(sizes)[offsets])
    return np.diff(offsets_of(list_lengths(items))[offsets] if is_list(items.type) else offsets)


def _has_nulls(lists: ListArray) -> bool:
    # ``values`` is at hand at no cost, but it also holds the items of lists that were sliced off.
    return bool(lists.null_count or (lists.values.null_count and lists.flatten().null_count))


def _read_numbers(span: Span, name: str, user: str, whole: bool) -> Ragged:
    """A list, an array or a tensor of numbers from each row."""
    column = span.column(name, user)
    is_allowed, kinds = (pa.types.is_integer, "iu") if whole else (cols.is_number, "biuf")
    if isinstance(column, ListArray) and is_allowed(column.type.value_type) and not _has_nulls(column):
        return Ragged.from_arrow(column)
    arrays = []
    for row, value in enumerate(cols.to_values(column)):
        array = np.array(None)
        with suppress(ValueError):  # Lists of unlike lengths make no array.
            # Other numbers get Python's types, since one such as uint8 has no room for every value of padding.
            array = np.asarray(value if whole else as_python(value))
        if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
            needed = "a list of whole numbers" if whole else "a number for each token"
            raise StreamdsError(
                f"{user} needs {needed} in {name!r}, but {span.locate(row)} has {shown(value)}. Convert it with map."
            )
        arrays.append(array)
    filled = [array for array in arrays if array.size] or [np.zeros(0, np.int64)]  # An empty list counts as floats.
    values = np.concatenate(filled, dtype=np.int64 if whole else None, casting="unsafe")
    return Ragged(values, offsets_of(np.array(list(map(len, arrays)), np.int64)))


def read_ids(span: Span, name: str, user: str) -> Ragged:
    """A list of whole numbers from each row. The values may be read-only, and of any integer type."""
    return _read_numbers(span, name, user, whole=True)


def read_aligned(span: Span, name: str, default: Ragged, user: str) -> Ragged:
    """A value for each token. Rows that lack the column get ``default``, as plain text beside chats gets its ids."""
    column = span.columns.get(name)
    if column is None:
        return default
    if isinstance(column, np.ndarray):
        rows = zip(column, np.split(default.values, default.offsets[1:-1]), strict=True)
        filled = cols.object_column([other if own is cols.ABSENT else own for own, other in rows])
        span = span.with_columns({name: filled})
    values = read_ids(span, name, user)
    require_aligned(span, default, values, name)
    return values


def read_per_token(span: Span, name: str, ids: Ragged, user: str) -> Ragged:
    """A number of any type, such as a weight, for each of the ``ids``."""
    values = _read_numbers(span, name, user, whole=False)
    require_aligned(span, ids, values, name)
    return values if len(values.values) else ids


def require_aligned(span: Span, ids: Ragged, other: Ragged, name: str) -> None:
    if not np.array_equal(ids.offsets, other.offsets):
        row = int(np.argmax(ids.lengths != other.lengths))
        raise StreamdsError(
            f"{span.locate(row)} has {ids.lengths[row]} input_ids but {other.lengths[row]} {name}. "
            f"A function that changes input_ids must change {name} to match."
        )
