"""A split in a store: block tables on demand, then ranges, hashes and Arrow."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import pyarrow as pa
from cachetools import LRUCache

from streamds.arguments import whole_number
from streamds.columns.extensions import ALL_ABSENT
from streamds.concurrency.forking import brief_lock, cached_property
from streamds.errors import StreamdsError, suggest
from streamds.format import BlockTable
from streamds.format.arrow_shards import ArrowTable, Fetched
from streamds.format.commit import read_contents
from streamds.format.documents import TABLE, require, unseal, untrusted
from streamds.format.identity import IDENTITY, STORED_IDENTITY, find_origin
from streamds.format.index import SplitIndex
from streamds.format.schema import unify
from streamds.format.shards import Selection, ShardTable
from streamds.format.versions import Index, require_index
from streamds.sources.interface import Arrays, CountedReader, Run, conform_columns
from streamds.storage import Cache, Damaged, Missing, Range, Retry, Store

TABLE_CACHE_SIZE = 128 << 20
_PLANNED_BLOCKS = 4096  # Ranges are handed to the store this many blocks at a time.
_PLANNED_SHARDS = 256
_DECODED_SIZE = 2 << 20  # Enough to make the cost of a call to Arrow, and of winning back the GIL, small.


def open_split(
    url: str | os.PathLike[str],
    *,
    split: str | None = None,
    version: int | None = None,
    storage_options: dict[str, object] | None = None,
    cache: Cache | str | os.PathLike[str] | bool | None = None,
    retry: Retry | None = None,
    allow_outside: bool = False,
) -> CountedReader:
    """A reader of one split: by default the only one or else ``train``, in the newest version."""
    store = Store(url, storage_options=storage_options, cache=cache, retry=retry, allow_outside=allow_outside)
    return read_split(store, split, version)


def read_split(store: Store, split: str | None = None, version: int | None = None) -> "StoredSplit":
    index = require_index(store, None if version is None else whole_number("version", version, 1))
    splits = tuple(index.entries)
    name = choose_split(store.url, splits, split)
    return stored_split(store, index._replace(entries={name: index.entries[name]}), name, splits)


def stored_split(store: Store, index: Index, split: str, splits: tuple[str, ...]) -> "StoredSplit":
    own = index.split(split)
    if set(own.formats) <= {"arrow"}:
        return StoredSplit(store, index, own, split, splits)
    from streamds.sources.indexed import IndexedSplit  # Only here, as Parquet is slow to import.

    return IndexedSplit(store, index, own, split, splits)


def choose_split(url: str, splits: Sequence[str], split: str | None) -> str:
    """The one that is named; by default the only one, or else ``train``."""
    name = split if split is not None else splits[0] if len(splits) == 1 else "train"
    if name not in splits:
        advice = "Choose one with split=. " if split is None else ""
        if set(name) & set("[+"):
            advice = "Open a whole split, then slice it as in ds[:100], or join several with sds.concat. "
        raise StreamdsError(f"{url} has no split {name!r}. {advice}{suggest(name, splits)}")
    return name


class StoredSplit(CountedReader):
    """Reads the blocks of a split from a store, and checks each against its hash."""

    def __init__(self, store: Store, index: Index, own: SplitIndex, split: str, splits: tuple[str, ...]) -> None:
        self.store = self._store = store
        self._source = index
        self.url, self.split, self.splits, self.version = store.url, split, splits, index.version
        self.is_local = store.is_local
        self.index, self.large_groups = own, own.large_groups
        self.fingerprint, self.schema, self.label_names = own.fingerprint, own.schema, own.label_names
        self.shard_rows, self.shard_sizes, self.shard_blocks = own.rows, own.sizes, own.blocks
        self.column_sizes, self.stored_size, self.statistics = own.column_sizes, own.stored_size, own.statistics
        self.num_rows, self.features, self.holdouts = own.num_rows, own.features, own.holdouts
        self._tables: LRUCache[int, ShardTable] = LRUCache(
            TABLE_CACHE_SIZE, lambda table: min(table.nbytes, TABLE_CACHE_SIZE)
        )
        self._fitting: set[bytes] = set()  # Shards' schemas that were found to fit the split's.

    def __reduce__(self) -> tuple[object, ...]:
        return stored_split, (self._store, self._source, self.split, self.splits)

    @property
    def io_stats(self) -> Counter[str]:  # type: ignore[override]
        return self._store.stats

    def at_version(self, version: int | str) -> CountedReader:
        if isinstance(version, str):
            raise StreamdsError("it is a commit of the Hub")
        return self if version == self.version else read_split(self._store, self.split, version)

    def place_of(self, row: int) -> tuple[str, int]:
        return (self.file_map is None and self._converted_from(row)) or super().place_of(row)

    def _converted_from(self, row: int) -> tuple[str, int] | None:
        return find_origin(self.row(row, [IDENTITY])[IDENTITY][0].as_py(), self._source_files)

    def origin_of(self, row: int) -> str | None:
        try:
            found = self._converted_from(row)
        except StreamdsError as error:  # This serves the message of another error, which it must not hide.
            return f"a file that cannot be looked up ({error})"
        return found and f"record {found[1] + 1} of {found[0]}"

    @cached_property
    def _source_files(self) -> set[str]:
        contents = read_contents(self._store, self._source, self.split)
        origins = {origin for shard in contents.shards for origin, _, _ in shard["segments"]}
        # The segments of shuffled shards name no file, but a conversion lists what it has read.
        return {origin for origin in origins.union(contents.metadata.get("units", ())) if isinstance(origin, str)}

    def block_tables(self, shards: Sequence[int]) -> list[BlockTable]:
        found = {shard: table.blocks for shard, table in self._load(shards)}
        return [found[shard] for shard in shards]

    def read(self, runs: Sequence[Run], columns: Sequence[str]) -> Iterator[Arrays]:
        return self._read(runs, self.column_types(columns), outline=False)

    def read_outlines(self, runs: Sequence[Run], column: str) -> Iterator[pa.Array]:
        return (block[column] for block in self._read(runs, self.column_types([column]), outline=True))

    def _read(self, runs: Sequence[Run], types: dict[str, pa.DataType], outline: bool) -> Iterator[Arrays]:
        for some in _bounded(runs):
            tables = dict(self._load(run.shard for run in some))
            for shard, first, stop in some:
                if not 0 <= first <= stop <= len(tables[shard].blocks.rows):
                    raise IndexError(f"shard {shard} has no blocks {first} to {stop}")
            yield from self._read_runs(some, tables, types, outline)

    def _read_runs(
        self, runs: Sequence[Run], tables: Mapping[int, ShardTable], types: dict[str, pa.DataType], outline: bool
    ) -> Iterator[Arrays]:
        selections: dict[bytes, Selection] = {}
        wanted = []
        for shard, first, stop in runs:
            table = cast("ArrowTable", tables[shard])
            if (selection := selections.get(table.packed_schema)) is None:
                selection = selections[table.packed_schema] = Selection(table.schema, list(types), outline)
            for block, ranges in enumerate(table.ranges(first, stop, selection), first):
                wanted.append((shard, table, block, selection, ranges))
        for selection, shards, blocks in self._fetch(wanted):
            for shard, (own, block, _), arrays in zip(shards, blocks, self._decode(blocks, selection), strict=True):
                named = dict(zip(selection.names, arrays, strict=True))
                if IDENTITY in named and named[IDENTITY].null_count:
                    raise Damaged(f"Block {block} of {self._store.locate(own.name)} has a row with no identity.")
                first_row, rows = int(own.first_rows[block]), int(own.blocks.rows[block])
                yield named if selection.outline else self._conformed(shard, first_row, rows, named, types)

    def _fetch(
        self, wanted: list[tuple[int, ArrowTable, int, Selection, list[Range]]]
    ) -> Iterator[tuple[Selection, list[int], list[Fetched]]]:
        """The blocks' bytes, in groups that can be decoded together."""
        pieces = self._store.read_ranges([each for *_, ranges in wanted for each in ranges])
        shards, blocks, size = [], [], 0
        for place, (shard, table, block, selection, ranges) in enumerate(wanted, 1):
            blocks.append(Fetched(table, block, [next_piece(pieces, table.advice) for _ in ranges]))
            shards.append(shard)
            size += table.blocks.sizes[block]
            if size >= _DECODED_SIZE or place == len(wanted) or wanted[place][3] is not selection:
                yield selection, shards, blocks
                shards, blocks, size = [], [], 0

    def _decode(self, blocks: list[Fetched], selection: Selection) -> list[list[pa.Array]]:
        if not selection.names:
            return [[] for _ in blocks]
        table, block, _ = blocks[0]
        try:
            with untrusted(f"Block {block} of {self._store.locate(table.name)}"):
                return ArrowTable.decode(blocks, selection)
        except Damaged:
            if len(blocks) == 1:
                raise
        return [self._decode([each], selection)[0] for each in blocks]  # To name the one that is at fault.

    def _conformed(self, shard: int, first: int, rows: int, arrays: Arrays, types: dict[str, pa.DataType]) -> Arrays:
        """The block that begins at row ``first`` of a shard."""
        if IDENTITY in types and IDENTITY not in arrays:
            arrays[IDENTITY] = pa.array(self.index.identities(int(self.index.starts[shard]) + first, rows))
        return conform_columns(arrays, rows, types)

    def _load(self, shards: Iterable[int]) -> Iterator[tuple[int, ShardTable]]:
        """The tables of these shards, in any order. Those that are not at hand are fetched together."""
        lacking = []
        for shard in dict.fromkeys(shards):
            with brief_lock:
                table = self._tables.get(shard)
            if table is None:
                lacking.append(shard)
            else:
                yield shard, table
        if lacking:
            pieces = self._store.read_ranges(map(self.index.table_range, lacking))
            for shard in lacking:
                table = self._parse(shard, next_piece(pieces, ShardTable.advice))
                with brief_lock:
                    self._tables[shard] = table
                yield shard, table

    def _table(self, shard: int, document: dict[str, Any]) -> ShardTable:
        return ArrowTable(self.index.name(shard), document)

    def _parse(self, shard: int, data: memoryview) -> ShardTable:
        name = self.index.name(shard)
        with untrusted(f"The table of {self._store.locate(name)}"):
            table = self._table(shard, unseal(data, TABLE))
            totals = table.blocks.rows.sum(), table.blocks.sizes.sum(), len(table.blocks.rows)
            stated = self.shard_rows[shard], self.shard_sizes[shard], self.shard_blocks[shard]
            require(totals == stated, "its totals are not those in the index")
            if table.packed_schema not in self._fitting:
                own = {STORED_IDENTITY: pa.uint64()} | dict(zip(table.schema.names, table.schema.types, strict=True))
                fits = all(unify(own.get(field.name, ALL_ABSENT), field.type) == field.type for field in self.schema)
                require(fits and own[STORED_IDENTITY] == pa.uint64(), "its types do not fit those in the index")
                self._fitting.add(table.packed_schema)
        return table


def next_piece(pieces: Iterator[memoryview], advice: str) -> memoryview:
    try:
        return next(pieces)
    except (Missing, Damaged) as error:
        raise type(error)(f"{error} {advice}") from None


def _bounded(runs: Sequence[Run]) -> Iterator[list[Run]]:
    """Bounds the tables and ranges held at once, however much one call asks for."""
    part: list[Run] = []
    shards, blocks = set(), 0
    for run in runs:
        part.append(run)
        shards.add(run.shard)
        blocks += run.stop - run.first
        if blocks >= _PLANNED_BLOCKS or len(shards) >= _PLANNED_SHARDS:
            yield part
            part, shards, blocks = [], set(), 0
    if part:
        yield part
