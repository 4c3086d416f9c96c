"""A split held in memory, with no files."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from streamds.columns.extensions import MSGPACK, ObjectType
from streamds.columns.packing import packer
from streamds.columns.values import UnstorableValue, encode_rows
from streamds.errors import StreamdsError
from streamds.format import BlockTable
from streamds.format.blocks import BLOCK_SIZE, cut_blocks, table_row_ends, take_block
from streamds.format.identity import IDENTITY, identities
from streamds.format.schema import conform_batch, describe_schema, plain_batches, plain_schema
from streamds.format.statistics import measure
from streamds.sources.interface import CountedReader, Run

_BLOCKS_IN_ARRAY = 128
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def memory_split(
    table: pa.Table | pa.RecordBatch, label_names: Mapping[str, Sequence[str]] | None = None
) -> CountedReader:
    """A reader over a table. Its rows have the identities that a first write of them would give, or its IDENTITY.

    >>> memory_split(pa.table({"text": ["a", "b"]})).num_rows
    2
    """
    labels = {name: tuple(names) for name, names in (label_names or {}).items()}
    return _MemorySplit(list(plain_batches(table)), plain_schema(table.schema), labels)


def split_of_rows(rows: Sequence[Mapping[str, object]]) -> CountedReader:
    """A reader over rows from Python. Their PIL images become files, in Hugging Face's records."""
    with suppress(UnstorableValue):
        return memory_split(encode_rows(rows))
    reader = memory_split(encode_rows(list(map(_with_files, rows))))
    pictures = (name for row in rows for name, value in row.items() if hasattr(value, "getpixel"))
    reader.features = dict.fromkeys(pictures, '{"_type": "Image"}')
    return reader


def _with_files(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_files(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_files, value))
    if not hasattr(value, "getpixel"):
        return value
    # The copy of a TIFF has no tags, so nothing turns the picture as it is decoded. PNG lacks the other modes.
    value.copy().save(file := io.BytesIO(), "PNG" if value.mode in _PNG_MODES else "TIFF", compress_level=1)
    return {"bytes": file.getvalue(), "path": None}


def _blocks(batches: list[pa.RecordBatch], schema: pa.Schema, bounds: list[tuple[int, int]]) -> list[pa.RecordBatch]:
    table = pa.Table.from_batches(batches, schema)
    return [take_block(table, start, stop) for start, stop in bounds]


class _MemorySplit(CountedReader):
    """One shard, held in a copy of the rows whose arrays are each of many blocks.

    The blocks' bounds and sizes are part of the order, and the fingerprint is part of a state. Neither may change with
    how values are held, so both are those of the rows with every column of an ``ObjectType`` as MSGPACK.
    """

    def __init__(self, batches: list[pa.RecordBatch], schema: pa.Schema, label_names: dict[str, tuple[str, ...]]):
        self.url, self.split, self.splits, self.version = "memory", "train", ("train",), 1
        self.schema = pa.schema([field for field in schema if field.name != IDENTITY])
        self.label_names, self.stored_size, self.is_local = label_names, 0, True
        packed_schema = pa.schema({f.name: MSGPACK if isinstance(f.type, ObjectType) else f.type for f in schema})
        packed_batches = [conform_batch(batch, packed_schema) for batch in batches]
        bounds = list(cut_blocks(table_row_ends(packed_batches), BLOCK_SIZE))
        packed = _blocks(packed_batches, packed_schema, bounds)
        groups = [bounds[at : at + _BLOCKS_IN_ARRAY] for at in range(0, len(bounds), _BLOCKS_IN_ARRAY)]
        arrays = _blocks(batches, schema, [(group[0][0], group[-1][1]) for group in groups])
        self.table: pa.Table = pa.Table.from_batches(arrays, schema)

        rows = np.array([block.num_rows for block in packed], np.int64)
        self._table = BlockTable(rows, np.array([max(block.nbytes, 1) for block in packed], np.int64))
        self._bounds, self.num_rows = bounds, int(rows.sum())
        totals = [(self.num_rows, self._table.sizes.sum(), len(packed))] if packed else []
        self.shard_rows, self.shard_sizes, self.shard_blocks = np.array(totals, np.int64).reshape(-1, 3).T
        self.column_sizes = {name: sum(batch[name].nbytes for batch in packed_batches) for name in self.schema.names}
        self.statistics = {name: measure(self.table[name]) for name in self.schema.names}
        described = [describe_schema(packed_schema), {name: list(names) for name, names in label_names.items()}]
        digest = xxhash.xxh3_128(packer()(described))
        for block in packed:
            digest.update(block.serialize())
        self.fingerprint = digest.hexdigest()

    def block_tables(self, shards: Sequence[int]) -> list[BlockTable]:
        return [self._table for _ in shards]

    def read(self, runs: Sequence[Run], columns: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        names = self.column_types(columns)
        held: dict[str, Any] = dict(zip(self.table.schema.names, self.table.columns, strict=True))
        for start, stop in (pair for run in runs for pair in self._bounds[run.first : run.stop]):
            arrays = {name: held[name][start:stop].chunk(0) for name in names if name in held}
            if IDENTITY in names and IDENTITY not in held:
                arrays[IDENTITY] = pa.array(identities(0, start, stop - start))
            yield arrays

    def at_version(self, version: int | str) -> CountedReader:
        if version != self.version:
            raise StreamdsError(f"A dataset in memory has only version {self.version}, not {version}.")
        return self
