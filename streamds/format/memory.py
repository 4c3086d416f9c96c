"""A split held in memory, with no files."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import xxhash

from streamds.columns.packing import packer
from streamds.errors import StreamdsError
from streamds.format.blocks import BLOCK_SIZE, cut_blocks, table_row_ends, take_block
from streamds.format.identity import IDENTITY, identities
from streamds.format.schema import describe_schema, plain_batches, plain_schema
from streamds.format.split import BlockTable, Run, SplitReader
from streamds.format.statistics import measure


def memory_split(
    table: pa.Table | pa.RecordBatch, label_names: Mapping[str, Sequence[str]] | None = None
) -> SplitReader:
    """A reader over a table. Its rows have the identities that a first write of them would give, or its IDENTITY.

    >>> memory_split(pa.table({"text": ["a", "b"]})).num_rows
    2
    """
    batches = list(plain_batches(table))
    plain = pa.Table.from_batches(batches, plain_schema(table.schema))
    blocks = [take_block(plain, *bounds) for bounds in cut_blocks(table_row_ends(batches), BLOCK_SIZE)]
    return _MemorySplit(blocks, plain.schema, {name: tuple(names) for name, names in (label_names or {}).items()})


class _MemorySplit(SplitReader):
    """One shard. Each block owns its buffers, so pickling one never drags the whole table along."""

    def __init__(self, blocks: list[pa.RecordBatch], schema: pa.Schema, label_names: dict[str, tuple[str, ...]]):
        self.url, self.split, self.splits, self.version = "memory", "train", ("train",), 1
        self.schema = pa.schema([field for field in schema if field.name != IDENTITY])
        self.label_names, self.stored_size, self.io_stats = label_names, 0, Counter()
        self._blocks = blocks
        rows = np.array([block.num_rows for block in blocks], np.int64)
        self._table = BlockTable(rows, np.array([max(block.nbytes, 1) for block in blocks], np.int64))
        self._starts = np.cumsum(rows) - rows
        self.num_rows = int(rows.sum())
        totals = [(self.num_rows, self._table.sizes.sum(), len(blocks))] if blocks else []
        self.shard_rows, self.shard_sizes, self.shard_blocks = np.array(totals, np.int64).reshape(-1, 3).T
        whole = pa.Table.from_batches(blocks, schema)
        self.column_sizes = {name: whole[name].nbytes for name in self.schema.names}
        self.statistics = {name: measure(whole[name]) for name in self.schema.names}
        described = [describe_schema(schema), {name: list(names) for name, names in label_names.items()}]
        digest = xxhash.xxh3_128(packer()(described))
        for block in blocks:
            digest.update(block.serialize())
        self.fingerprint = digest.hexdigest()

    def block_tables(self, shards: Sequence[int]) -> list[BlockTable]:
        return [self._table for _ in shards]

    def read(self, runs: Sequence[Run], columns: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        names = self.column_types(columns)
        for run in runs:
            for number in range(run.first, run.stop):
                block = self._blocks[number]
                arrays = dict(zip(block.schema.names, block.columns, strict=True))
                if IDENTITY in names and IDENTITY not in arrays:
                    arrays[IDENTITY] = pa.array(identities(0, self._starts[number], block.num_rows))
                yield {name: arrays[name] for name in names}

    def at_version(self, version: int) -> SplitReader:
        if version != self.version:
            raise StreamdsError(f"A dataset in memory has only version {self.version}, not {version}.")
        return self
