"""Reading blocks of Parquet, with or without an index.

A large row group is cut into blocks as it is decoded. So a block is cheap only right after the one before it, and the
group's decoder is kept for the next call.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from typing import Any, Self

import pyarrow as pa

from streamds.columns.expressions import Condition
from streamds.columns.values import MSGPACK
from streamds.concurrency.forking import brief_lock, cached_property
from streamds.format import IDENTITY
from streamds.format.parquet import DAMAGE, Block, Decoder, ParquetFile
from streamds.format.parquet_shards import ParquetTable
from streamds.format.shards import ShardTable
from streamds.sources.interface import Arrays, CountedReader, Run, SplitReader
from streamds.sources.stored import Recent, StoredSplit, next_piece
from streamds.storage import Damaged
from streamds.storage.extents import PIECE_BYTES, PIECE_UNIT, Extent, Fetch


class GroupReader(CountedReader):
    """A split that has Parquet files. A subclass knows their footers, and how their bytes are checked."""

    _conditions: tuple[Condition, ...] = ()
    _is_hashed = False  # If so, Arrow is refused the bytes that it asks for beyond the chunks of an old writer's files.

    @cached_property
    def _decoders(self) -> Recent[Decoder]:
        return Recent(2)

    def for_one_lane(self, chains: int) -> Self:
        return self._with(_decoders=Recent(2 * chains))

    def skipping(self, condition: Condition) -> Self:
        types = self.column_types([name for name in condition.columns if name in self.schema.names])
        # A file may hold the names of classes, or integers that become floats. Its statistics would give other results.
        if any(name in self.label_names or "double" in str(types.get(name)) for name in condition.computed_with):
            return self
        with suppress(pa.ArrowException, KeyError):  # The filter itself will word the error.
            nulls = {name: pa.nulls(1, types[name]) for name in condition.columns}  # type: ignore[call-overload]
            # The nulls that stand for skipped rows must not pass, and statistics say nothing of packed values.
            if MSGPACK not in types.values() and not condition.test(nulls, 1)[0].as_py():
                return self._with(_conditions=(*self._conditions, condition))
        return self

    @abstractmethod
    def _blame(self, file: int) -> str:
        """The URL of a file that cannot be decoded. It raises an error of its own if it knows the cause."""

    def _decode_blocks(
        self, blocks: Sequence[Block], footers: Mapping[int, ParquetFile], fetch: Fetch, names: tuple[str, ...]
    ) -> Iterator[Arrays]:
        """Each block with those of the columns that its file has. One that is ruled out has them all, as nulls."""
        needed, whole = set(), {}
        for block in blocks:
            with self._decoding(block):
                if all(footers[block.file].may_pass(block.group, condition) for condition in self._conditions):
                    needed.add(block)
                    if not block.step:
                        whole[block] = footers[block.file].extents(block.group, names)
        pieces = fetch([(block.file, *each) for block, extents in whole.items() for each in extents])
        parts = {(block.file, block.group): block for block in reversed(blocks) if block.step and block in needed}
        for block in list(parts.values())[-int(self._decoders.maxsize) :]:  # So that all begin to fetch at once.
            with self._decoding(block), self._decoder(footers[block.file], fetch, block, names):
                pass
        for block in blocks:
            file = footers[block.file]
            if block not in needed:
                yield {name: pa.nulls(block.rows) for name in names}
                continue
            with self._decoding(block):
                if block.step:
                    with self._decoder(file, fetch, block, names) as decoder:
                        arrays = decoder.block(block.number)
                else:
                    held = [
                        Extent(fetch, block.file, start, held=next(pieces), is_bounded=self._is_hashed)
                        for start, _ in whole[block]
                    ]
                    arrays = Decoder(file, block.group, names, block.rows, held).block(0)
            constants = {name: pa.repeat(value, block.rows) for name, value in file.constants.items() if name in names}
            yield constants | arrays

    @contextmanager
    def _decoder(self, file: ParquetFile, fetch: Fetch, block: Block, names: tuple[str, ...]) -> Iterator[Decoder]:
        """One that has not passed the block. No other thread gets it meanwhile, and after an error none does."""
        key, kept = (block.file, block.group, names), self._decoders
        with brief_lock:
            decoder = kept.pop(key, None)
        if decoder is None or decoder.reached > block.number:
            # Each chunk is read ahead in proportion to its size, since they advance together.
            chunks = file.extents(block.group, names)
            total = max(sum(stop - start for start, stop in chunks), 1)
            extents = []
            for start, stop in chunks:
                units = max(round(PIECE_BYTES / PIECE_UNIT * (stop - start) / total), 1)
                extents.append(Extent(fetch, block.file, start, stop, units * PIECE_UNIT, is_bounded=self._is_hashed))
            decoder = Decoder(file, block.group, names, block.step, extents)
        yield decoder
        kept.keep(key, decoder)

    @contextmanager
    def _decoding(self, block: Block) -> Iterator[None]:
        try:
            yield
        except DAMAGE as error:
            url, reason = self._blame(block.file), str(error).strip().rstrip(".")
            raise Damaged(f"Row group {block.group} of {url} cannot be read: {reason}. Copy the file again.") from None

    def _with(self, **changes: object) -> Self:
        """A reader that shares this one's footers."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self) | changes)
        return changed


class IndexedSplit(StoredSplit, GroupReader):
    """A stored split with Parquet files among its shards. Only bytes that have a hash are read, and each is checked."""

    _is_hashed = True

    def for_shuffling(self, required: bool) -> SplitReader:
        from streamds.sources.converted import RecutSplit, may_copy

        convert = f"sds.open({self.url!r}, split={self.split!r}).save(DEST)"
        return RecutSplit(self, convert) if may_copy(self, required, convert) else self

    def _table(self, shard: int, document: dict[str, Any]) -> ShardTable:
        if self.index.format(shard) == "arrow":
            return super()._table(shard, document)
        return ParquetTable(self.index.name(shard), document)

    def _read_runs(
        self, runs: Sequence[Run], tables: Mapping[int, Any], types: dict[str, pa.DataType], outline: bool
    ) -> Iterator[Arrays]:
        if unread := [table for table in tables.values() if isinstance(table, ParquetTable) and table.file is None]:
            pieces = self._store.read_ranges([table.footer for table in unread])
            for table in unread:
                table.read_footer(next_piece(pieces, table.advice))
        names = tuple(name for name in types if name != IDENTITY)
        for is_parquet, alike in groupby(runs, lambda run: isinstance(tables[run.shard], ParquetTable)):
            if not is_parquet:
                yield from super()._read_runs(list(alike), tables, types, outline)
                continue
            blocks = [block for run in alike for block in tables[run.shard].groups.blocks(*run)]
            footers = {block.file: tables[block.file].file for block in blocks}
            decoded = self._decode_blocks(blocks, footers, partial(self._fetch_hashed, tables), names)
            for block, arrays in zip(blocks, decoded, strict=True):
                yield self._conformed(block.file, block.first_row, block.rows, arrays, types)

    def _fetch_hashed(
        self, tables: Mapping[int, ParquetTable], extents: Sequence[tuple[int, int, int]]
    ) -> Iterator[memoryview]:
        # The chunks of a nested column share one hash, so they are fetched as one.
        covered = [(tables[shard].covering(start, stop), start, stop) for shard, start, stop in extents]
        shared = [list(same) for _, same in groupby(covered, lambda each: (each[0].name, each[0].start))]
        pieces = self._store.read_ranges([same[0][0] for same in shared])
        fetched = ((same, next_piece(pieces, ParquetTable.advice)) for same in shared)
        return (data[start - whole.start : stop - whole.start] for same, data in fetched for whole, start, stop in same)

    def _blame(self, file: int) -> str:
        return self._store.locate(dict(self._tables.load([file], self._fetch_tables))[file].name)
