"""A stored split that has indexed Parquet files among its shards."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, cast

import pyarrow as pa

from streamds.format import IDENTITY
from streamds.format.parquet_shards import ParquetTable
from streamds.format.shards import ShardTable
from streamds.sources.interface import Arrays, Run, SplitReader
from streamds.sources.row_groups import GroupReader
from streamds.sources.stored import StoredSplit, next_piece
from streamds.storage import Store
from streamds.storage.extents import Files


class IndexedSplit(StoredSplit, GroupReader):
    """Its Parquet files are read as they are with no index, except that every byte is checked against a hash."""

    def for_shuffling(self, required: bool) -> SplitReader:
        from streamds.sources.converted import RecutSplit, may_copy

        convert = f"sds.open({self.url!r}, split={self.split!r}).save(DEST)"
        return RecutSplit(self, convert) if may_copy(self, required, convert) else self

    def _table(self, shard: int, document: dict[str, Any]) -> ShardTable:
        if self.index.format(shard) == "arrow":
            return super()._table(shard, document)
        return ParquetTable(self.index.name(shard), document)

    def _read_runs(
        self, runs: Sequence[Run], tables: Mapping[int, ShardTable], types: dict[str, pa.DataType], outline: bool
    ) -> Iterator[Arrays]:
        for is_parquet, alike in groupby(runs, lambda run: isinstance(tables[run.shard], ParquetTable)):
            if is_parquet:
                yield from self._read_parquet(list(alike), cast("Mapping[int, ParquetTable]", tables), types)
            else:
                yield from super()._read_runs(list(alike), tables, types, outline)

    def _read_parquet(
        self, runs: Sequence[Run], tables: Mapping[int, ParquetTable], types: dict[str, pa.DataType]
    ) -> Iterator[Arrays]:
        tables = {run.shard: tables[run.shard] for run in runs}
        if unread := [table for table in tables.values() if table.file is None]:
            pieces = self._store.read_ranges([table.footer for table in unread])
            for table in unread:
                table.read_footer(next_piece(pieces, table.advice))
        footers = {shard: table.file for shard, table in tables.items() if table.file}
        blocks = [block for run in runs for block in tables[run.shard].groups.blocks(*run)]
        names = tuple(name for name in types if name != IDENTITY)
        decoded = self._decode_blocks(blocks, footers, _Hashed(self._store, tables), names)
        for block, arrays in zip(blocks, decoded, strict=True):
            yield self._conformed(block.file, block.first_row, block.rows, arrays, types)

    def _blame(self, file: int) -> str:
        ((_, table),) = self._load([file])
        return self._store.locate(table.name)


class _Hashed(Files):
    """Indexed files, by the numbers of their shards. Only bytes that have a hash can be read."""

    def __init__(self, store: Store, tables: Mapping[int, ParquetTable]) -> None:
        self._store, self._tables = store, tables

    def fetch(self, extents: Collection[tuple[int, int, int]]) -> Iterator[memoryview]:
        # The chunks of a nested column share one hash, so they are fetched as one.
        covered = [(self._tables[file].covering(start, stop), start, stop) for file, start, stop in extents]
        shared = [list(same) for _, same in groupby(covered, lambda each: (each[0].name, each[0].start))]
        pieces = self._store.read_ranges([same[0][0] for same in shared])

        def cut() -> Iterator[memoryview]:
            for same in shared:
                data = next_piece(pieces, ParquetTable.advice)
                yield from (data[start - whole.start : stop - whole.start] for whole, start, stop in same)

        return cut()

    def limit(self, file: int, stop: int) -> int:
        return stop
