"""Where rows are cut into blocks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamds.columns.ragged import offsets_of
from streamds.columns.values import record_batch

BLOCK_SIZE = 256 << 10
BLOCK_ROWS = 1024
MAX_BLOCK_SIZE = (1 << 31) - 1  # Readers refuse a larger block, so writers do too.
MAX_BLOCK_ROWS = 1 << 26  # The most that Arrow puts in a row group of Parquet.


@dataclass(frozen=True, eq=False)
class BlockTable:
    """The blocks of one shard, as int64. Sizes are uncompressed bytes of all columns, and at least 1."""

    rows: np.ndarray
    sizes: np.ndarray


class RowGroups(NamedTuple):
    """A split's row groups in file order, where they are so large that each is cut into blocks as it is decoded."""

    rows: np.ndarray
    sizes: np.ndarray  # Uncompressed.
    open_size: int  # About how much memory one takes while it is being read.


def usual_size(schema: pa.Schema) -> int:
    """Each column of a block is compressed, hashed and listed alone, so very many columns call for larger blocks."""
    return min(max(BLOCK_SIZE, 4096 * sum(max(kind.num_fields, 1) for kind in schema.types)), 16 * BLOCK_SIZE)


def row_ends(batch: pa.RecordBatch) -> np.ndarray:
    """About how many bytes come before each row of a batch of stored types, and before its end."""
    rows = np.arange(batch.num_rows + 1)
    ends = sum((_bytes_before(column, rows) for column in batch.columns), np.zeros_like(rows))
    return ends - ends[0]


def table_row_ends(batches: Iterable[pa.RecordBatch]) -> np.ndarray:
    return offsets_of(np.concatenate([np.zeros(0, np.int64), *(np.diff(row_ends(batch)) for batch in batches)]))


def _bytes_before(array: pa.Array, rows: np.ndarray) -> np.ndarray:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    kind = array.type
    if pa.types.is_null(kind) or not len(array):
        return np.zeros_like(rows)
    if isinstance(array, pa.StructArray):
        return sum((_bytes_before(array.field(index), rows) for index in range(kind.num_fields)), np.zeros_like(rows))
    if isinstance(array, pa.FixedSizeListArray):
        return _bytes_before(array.values, (rows + array.offset) * array.type.list_size)
    if kind.num_fields or kind.num_buffers == 3:
        width = 8 if pa.types.is_large_binary(kind) else 4
        buffer = array.buffers()[1]
        offsets = np.frombuffer(buffer, f"<i{width}", len(array) + 1, width * array.offset)  # type: ignore[call-overload]
        items = offsets[rows].astype(np.int64)
        return width * rows + (_bytes_before(array.values, items) if isinstance(array, pa.ListArray) else items)
    return rows * max(kind.bit_width // 8, 1)


def cut_blocks(
    ends: np.ndarray, block_size: int = BLOCK_SIZE, block_rows: int = BLOCK_ROWS
) -> Iterator[tuple[int, int]]:
    """The first and the stop row of each block. A row larger than ``block_size`` is a block by itself."""
    start, rows = 0, len(ends) - 1
    while start < rows:
        fitting = int(ends.searchsorted(ends[start] + block_size, "right")) - 1
        stop = min(max(fitting, start + 1), start + block_rows)
        yield start, stop
        start = stop


def take_block(table: pa.Table, start: int, stop: int) -> pa.RecordBatch:
    """A copy of these rows. A mere slice would be written with bits of its neighbours, and so not always alike."""
    columns = [pa.concat_arrays(column.slice(start, stop - start).chunks) for column in table.columns]
    return record_batch(dict(zip(table.schema.names, columns, strict=True)), stop - start)
