"""A split in a store: block tables on demand, then ranges, hashes and Arrow."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any, TypeVar

import pyarrow as pa
from cachetools import LRUCache

from streamds.arguments import whole_number
from streamds.columns.extensions import ALL_ABSENT
from streamds.concurrency.forking import brief_lock, cached_property
from streamds.errors import StreamdsError, suggest
from streamds.format import BlockTable
from streamds.format.arrow_shards import ArrowTable, Selection
from streamds.format.commit import read_contents
from streamds.format.documents import TABLE, require, unseal, untrusted
from streamds.format.identity import IDENTITY, STORED_IDENTITY, find_origin
from streamds.format.index import SplitIndex
from streamds.format.schema import unify
from streamds.format.shards import ShardTable
from streamds.format.versions import Index, require_index
from streamds.sources.interface import Arrays, CountedReader, Run, conform_columns
from streamds.storage import Damaged, Missing, Range, Store

T = TypeVar("T")

TABLE_CACHE_SIZE = 128 << 20
_PLANNED_BLOCKS, _PLANNED_SHARDS = 4096, 256  # The most whose ranges and tables are held at once.
_DECODED_SIZE = 2 << 20  # Enough to make the cost of a call to Arrow, and of winning back the GIL, small.


class Recent(LRUCache[Any, T]):
    """The values that were used last. Each counts as its ``nbytes``, or else as 1. A pickle of it is empty."""

    def __reduce__(self) -> tuple[object, ...]:
        return Recent, (self.maxsize,)

    def getsizeof(self, value: T) -> float:  # type: ignore[override]
        return min(getattr(value, "nbytes", 1), self.maxsize)

    def keep(self, key: object, value: T) -> T:
        with brief_lock:
            self[key] = value
        return value

    def load(self, keys: Iterable[int], fetch: Callable[[list[int]], Iterator[T]]) -> Iterator[tuple[int, T]]:
        """Each key once with its value, in any order. Those that are not at hand are fetched together."""
        keys = dict.fromkeys(keys)
        with brief_lock:
            held = {key: self[key] for key in keys if key in self}
        yield from held.items()
        if lacking := [key for key in keys if key not in held]:
            yield from ((key, self.keep(key, value)) for key, value in zip(lacking, fetch(lacking), strict=True))


def open_split(
    url: str | os.PathLike[str], split: str | None = None, version: int | None = None, **options: Any
) -> CountedReader:
    """``read_split`` from a ``Store`` with these options."""
    return read_split(Store(url, **options), split, version)


def read_split(store: Store, split: str | None = None, version: int | None = None) -> "StoredSplit":
    """A reader of one split: by default the only one or else ``train``, in the newest version."""
    index = require_index(store, None if version is None else whole_number("version", version, 1))
    splits = tuple(index.entries)
    name = choose_split(store.url, splits, split)
    return stored_split(store, index._replace(entries={name: index.entries[name]}), name, splits)


def stored_split(store: Store, index: Index, split: str, splits: tuple[str, ...]) -> "StoredSplit":
    own = index.split(split)
    if set(own.formats) <= {"arrow"}:
        return StoredSplit(store, index, own, split, splits)
    from streamds.sources.row_groups import IndexedSplit  # Only here, as Parquet is slow to import.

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
        self._tables = Recent[ShardTable](TABLE_CACHE_SIZE)
        self._fitting: set[bytes] = set()  # Shards' schemas that were found to fit the split's.

    def __reduce__(self) -> tuple[object, ...]:
        return stored_split, (self._store, self._source, self.split, self.splits)

    @property
    def io_stats(self) -> Counter[str]:
        return self._store.stats

    def at_version(self, version: int | str) -> CountedReader:
        if isinstance(version, str):
            raise StreamdsError("it is a commit of the Hub")
        return self if version == self.version else read_split(self._store, self.split, version)

    def place_of(self, row: int) -> tuple[str, int]:
        return self._converted_from(row) or super().place_of(row)

    def _converted_from(self, row: int) -> tuple[str, int] | None:
        if self.file_map is not None:
            return None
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
        found = {shard: table.blocks for shard, table in self._tables.load(shards, self._fetch_tables)}
        return [found[shard] for shard in shards]

    def read(self, runs: Sequence[Run], columns: Sequence[str]) -> Iterator[Arrays]:
        return self._read(runs, self.column_types(columns), outline=False)

    def read_outlines(self, runs: Sequence[Run], column: str) -> Iterator[pa.Array]:
        return (block[column] for block in self._read(runs, self.column_types([column]), outline=True))

    def _read(self, runs: Sequence[Run], types: dict[str, pa.DataType], outline: bool) -> Iterator[Arrays]:
        least = _PLANNED_BLOCKS // _PLANNED_SHARDS
        for some in _in_groups(runs, lambda run: max(run.stop - run.first, least), _PLANNED_BLOCKS):
            tables = dict(self._tables.load((run.shard for run in some), self._fetch_tables))
            for shard, first, stop in some:
                if not 0 <= first <= stop <= len(tables[shard].blocks.rows):
                    raise IndexError(f"shard {shard} has no blocks {first} to {stop}")
            yield from self._read_runs(some, tables, types, outline)

    def _read_runs(
        self, runs: Sequence[Run], tables: Mapping[int, Any], types: dict[str, pa.DataType], outline: bool
    ) -> Iterator[Arrays]:
        select = cache(partial(Selection, names=list(types), outline=outline))
        planned: list[tuple[int, int, list[Range]]] = []  # Each block's shard, number and ranges.
        for shard, first, stop in runs:
            by_block = select(tables[shard].packed_schema).ranges(tables[shard], first, stop)
            planned += ((shard, block, ranges) for block, ranges in enumerate(by_block, first))
        pieces = self._store.read_ranges([each for _, _, ranges in planned for each in ranges])
        for selection, alike in groupby(planned, lambda each: select(tables[each[0]].packed_schema)):
            for some in _in_groups(alike, lambda each: tables[each[0]].blocks.sizes[each[1]], _DECODED_SIZE):
                bodies = [[next_piece(pieces, ShardTable.advice) for _ in ranges] for _, _, ranges in some]
                decoded = self._decode(selection, [(tables[shard], block) for shard, block, _ in some], bodies)
                for (shard, block, _), arrays in zip(some, decoded, strict=True):
                    table, named = tables[shard], dict(zip(selection.names, arrays, strict=True))
                    if IDENTITY in named and named[IDENTITY].null_count:
                        raise Damaged(f"Block {block} of {self._store.locate(table.name)} has a row with no identity.")
                    first_row, rows = int(table.first_rows[block]), int(table.blocks.rows[block])
                    yield named if selection.outline else self._conformed(shard, first_row, rows, named, types)

    def _decode(
        self, selection: Selection, blocks: list[tuple[ArrowTable, int]], bodies: list[list[memoryview]]
    ) -> list[list[pa.Array]]:
        table, block = blocks[0]
        try:
            with untrusted(f"Block {block} of {self._store.locate(table.name)}"):
                return selection.decode(blocks, bodies)
        except Damaged:
            if len(blocks) == 1:
                raise
        # One at a time, to name the one that is at fault.
        return [self._decode(selection, [each], [body])[0] for each, body in zip(blocks, bodies, strict=True)]

    def _conformed(self, shard: int, first: int, rows: int, arrays: Arrays, types: dict[str, pa.DataType]) -> Arrays:
        """The block that begins at row ``first`` of a shard."""
        if IDENTITY in types and IDENTITY not in arrays:
            arrays[IDENTITY] = pa.array(self.index.identities(int(self.index.starts[shard]) + first, rows))
        return conform_columns(arrays, rows, types)

    def _fetch_tables(self, shards: list[int]) -> Iterator[ShardTable]:
        pieces = self._store.read_ranges(map(self.index.table_range, shards))
        return (self._parse(shard, next_piece(pieces, ShardTable.advice)) for shard in shards)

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


def _in_groups(items: Iterable[T], weigh: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Consecutive items in lists, each of which ends once it weighs ``limit``."""
    group, weight = [], 0
    for item in items:
        group.append(item)
        if (weight := weight + weigh(item)) >= limit:
            yield group
            group, weight = [], 0
    if group:
        yield group
