"""Hashes of values that do not depend on how the values are stored. Validation splits follow them, so they are fixed.

Formats disagree on much that is no part of a value, and all of it is left out: the width of a number, whether a whole
number is a float, text or bytes, the order of a record's keys, and whether a value is null, NaN, empty or missing.
Those last four hash to 0.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from streamds.columns import arrays as cols
from streamds.columns.arrays import Column
from streamds.columns.ragged import offsets_of, ranges
from streamds.columns.values import pack_values
from streamds.hashing import scramble


def row_hashes(columns: Iterable[Column], rows: int) -> np.ndarray:
    """One uint64 a row. It is a sum, so neither the columns' names nor their order count.

    >>> first = row_hashes([pa.array([1], pa.int8()), pa.array(["a"])], 1)
    >>> first == row_hashes([pa.array([b"a"]), pa.array([None]), pa.array([1.0])], 1)
    array([ True])
    """
    return sum(map(_of_column, columns), np.zeros(rows, np.uint64))


def _of_column(column: Column) -> np.ndarray:
    if isinstance(column, pa.Array):
        if cols.is_number(column.type):
            hashes = np.zeros(len(column), np.uint64)
            hashes[np.asarray(column.is_valid())] = _of_numbers(np.asarray(column.drop_null()))
            return hashes
        if isinstance(column, cols.ListArray) and cols.is_list(column.type):
            return _of_lists(_of_column(column.flatten()), np.asarray(pc.list_value_length(column).fill_null(0)))
        if cols.is_text(column.type):
            return _of_bytes(cols.to_values(column.cast(pa.large_binary())))
    return _of_values(cols.with_nulls(column))


def _of_values(values: list[Any]) -> np.ndarray:
    places_by_type = defaultdict(list)
    for place, value in enumerate(values):
        places_by_type[type(value)].append(place)
    hashes = np.zeros(len(values), np.uint64)
    for kind, places in places_by_type.items():
        if kind is not NoneType:
            hashes[places] = _of_one_type(kind, [values[place] for place in places])
    return hashes


def _of_one_type(kind: type, values: list[Any]) -> np.ndarray:
    if issubclass(kind, str):
        return _of_bytes([value.encode(errors="surrogatepass") for value in values])
    if issubclass(kind, bytes):
        return _of_bytes(values)
    if issubclass(kind, int):
        return _of_numbers(np.array([value % 2**64 for value in values], np.uint64))
    if issubclass(kind, float | Decimal):
        return _of_numbers(np.array(values, np.float64))
    if issubclass(kind, list | tuple):
        return _of_lists(_of_values(list(chain.from_iterable(values))), np.array(list(map(len, values))))
    if issubclass(kind, Mapping):
        keys, items = list(chain.from_iterable(values)), [item for record in values for item in record.values()]
        return _sums(_of_values(keys), _of_values(items), np.array(list(map(len, values))))
    if kind is np.ndarray and all(value.dtype.kind in "biuf" for value in values):
        return np.concatenate(list(map(_of_array, values)))
    if hasattr(kind, "tolist"):  # Tensors, and NumPy's other values.
        return _of_values([value.tolist() for value in values])
    if hasattr(kind, "isoformat"):  # JSON has times only as text.
        return _of_values([value.isoformat() for value in values])
    return _of_values(cols.to_values(pack_values(values).storage))  # type: ignore[attr-defined]


def _of_bytes(values: list[bytes | None]) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(value) if value else 0 for value in values], np.uint64)


def _of_numbers(numbers: np.ndarray) -> np.ndarray:
    if numbers.dtype.kind != "f":
        return scramble(1, numbers)
    numbers = numbers.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        whole, bits = numbers.astype(np.int64), numbers.astype(np.float32).view(np.uint32)
    is_whole = (whole == numbers) & (np.abs(numbers) < 2.0**63)
    return np.where(np.isnan(numbers), np.uint64(0), np.where(is_whole, scramble(1, whole), scramble(2, bits)))


def _of_array(array: np.ndarray) -> np.ndarray:
    """The hash that its nested lists would have, as an array of one."""
    if not array.size:
        return np.zeros(1, np.uint64)
    hashes = _of_numbers(array.ravel())
    for length in reversed(array.shape):
        hashes = _of_lists(hashes, np.full(len(hashes) // length, length))
    return hashes


def _of_lists(items: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    lengths = lengths.astype(np.int64)
    return _sums(ranges(np.zeros_like(lengths), lengths), items, lengths)


def _sums(keys: np.ndarray, items: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each run of so many items, the sum of their hashes, each mixed with its key or its place."""
    totals = np.zeros(len(items) + 1, np.uint64)
    np.cumsum(np.where(items != 0, scramble(items, keys), np.uint64(0)), out=totals[1:])
    return np.diff(totals[offsets_of(lengths)])
