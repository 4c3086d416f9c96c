"""What the index knows of a column, so that simple questions read no data."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns.extensions import NumpyType, OptionalType, absent_as_null, ndarray_lengths
from streamds.columns.values import MSGPACK, count_absent, decode_values


class ColumnStatistics(NamedTuple):
    """Nulls and NaN are counted and otherwise skipped. None means that there is no such figure."""

    nulls: int = 0  # With the rows that lack the column.
    nans: int = 0
    min: int | float | None = None  # Of numbers and booleans.
    max: int | float | None = None
    sum: int | float | None = None
    min_length: int | None = None  # Characters of text, bytes of binary, items of a list, ``len`` of an array.
    max_length: int | None = None
    sum_length: int | None = None


def measure(column: pa.ChunkedArray) -> ColumnStatistics:
    """The statistics of a column of a stored type."""
    kind, nulls = column.type, column.null_count
    if kind == MSGPACK:
        return ColumnStatistics(nulls + sum(map(count_absent, column.chunks)))
    if isinstance(kind, OptionalType):
        return measure(pa.chunked_array(list(map(absent_as_null, column.chunks)) or [pa.nulls(0)]))
    if pa.types.is_floating(kind):
        column = column.cast(pa.float64())
        numbers = column.filter(pc.invert(pc.is_nan(column)))
        return ColumnStatistics(nulls, len(column) - nulls - len(numbers), *_summary(numbers))
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return ColumnStatistics(nulls, 0, *_summary(column))
    if pa.types.is_string(kind):
        lengths = pc.utf8_length(column)
    elif pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind):
        lengths = pc.binary_length(column)
    elif pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = pc.list_value_length(column)
    elif isinstance(kind, NumpyType):
        lengths = pa.chunked_array(list(map(ndarray_lengths, column.chunks)), pa.int64())
    else:
        return ColumnStatistics(nulls)
    return ColumnStatistics(nulls, 0, None, None, None, *_summary(lengths))


def _summary(numbers: pa.ChunkedArray) -> tuple[Any, ...]:
    low, high = (extreme.as_py() for extreme in pc.min_max(numbers).values())
    if low is not None and pa.types.is_integer(numbers.type) and max(-low, high) * len(numbers) >= 2**63:
        return low, high, sum(decode_values(numbers.drop_null()))  # Arrow's sum would wrap around.
    return low, high, pc.sum(numbers).as_py()


def merge(parts: Sequence[ColumnStatistics], kind: pa.DataType) -> ColumnStatistics:
    """The statistics of a column of type ``kind`` from those of its parts."""
    if kind == MSGPACK:
        return ColumnStatistics(sum(part.nulls for part in parts))
    known = [
        [figure for figure in figures if figure is not None] for figures in zip(ColumnStatistics(), *parts, strict=True)
    ]
    folds: tuple[Callable[[list[float]], float], ...] = (sum, sum, min, max, sum, min, max, sum)
    return ColumnStatistics._make(fold(some) if some else None for fold, some in zip(folds, known, strict=True))
