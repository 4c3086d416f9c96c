"""A split in a store: block tables on demand, then ranges, hashes and Arrow."""

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from streamds.arguments import whole_number
from streamds.errors import StreamdsError, suggest
from streamds.format.arrow_shards import ArrowTable
from streamds.format.documents import require, unseal, untrusted
from streamds.format.identity import IDENTITY, STORED_IDENTITY
from streamds.format.schema import conform, unify
from streamds.format.shards import Fetched, Selection, ShardTable
from streamds.format.split import BlockTable, Run, SplitReader
from streamds.format.values import MSGPACK, absent_array
from streamds.format.versions import Index, require_index
from streamds.storage import Damaged, Missing, Range, Store

TABLE_CACHE_SIZE = 64 << 20
_PLANNED_BLOCKS = 4096  # Ranges are handed to the store this many blocks at a time.
_PLANNED_SHARDS = 256
_DECODED_SIZE = 2 << 20  # Enough to make the cost of a call to Arrow, and of winning back the GIL, small.


def open_split(
    url: Any,
    *,
    split: str | None = None,
    version: int | None = None,
    storage_options: dict[str, Any] | None = None,
    cache: Any = None,
    retry: Any = None,
    allow_outside: bool = False,
) -> SplitReader:
    """A reader of one split: by default the only one or else ``train``, in the newest version."""
    store = Store(url, storage_options=storage_options, cache=cache, retry=retry, allow_outside=allow_outside)
    return read_split(store, split, version)


def read_split(store: Store, split: str | None = None, version: int | None = None) -> "StoredSplit":
    index = require_index(store, None if version is None else whole_number("version", version, 1))
    splits = tuple(index.entries)
    name = split if split is not None else splits[0] if len(splits) == 1 else "train"
    if name not in splits:
        advice = "Choose one with split=. " if split is None else ""
        raise StreamdsError(f"{store.url} has no split {name!r}. {advice}{suggest(name, splits)}")
    return StoredSplit(store, index._replace(entries={name: index.entries[name]}), name, splits)


class StoredSplit(SplitReader):
    def __init__(self, store: Store, index: Index, split: str, splits: tuple[str, ...]) -> None:
        self._store, self._source = store, index
        self.url, self.split, self.splits, self.version = store.url, split, splits, index.version
        self.index = own = index.split(split)
        self.fingerprint, self.schema, self.label_names = own.fingerprint, own.schema, own.label_names
        self.shard_rows, self.shard_sizes, self.shard_blocks = own.rows, own.sizes, own.blocks
        self.column_sizes, self.stored_size, self.statistics = own.column_sizes, own.stored_size, own.statistics
        self.num_rows = own.num_rows
        # These take no lock, which a fork could leave held. Each step on them is atomic, and a race costs a request.
        self._tables: OrderedDict[int, ShardTable] = OrderedDict()
        self._fitting: set[bytes] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store, self._source, self.split, self.splits)

    @property
    def io_stats(self) -> Counter[str]:  # type: ignore[override]
        return self._store.stats

    def at_version(self, version: int) -> SplitReader:
        return self if version == self.version else read_split(self._store, self.split, version)

    def block_tables(self, shards: Sequence[int]) -> list[BlockTable]:
        found = {}
        for start in range(0, len(shards), _PLANNED_SHARDS):
            found |= {
                shard: table.blocks for shard, table in self._load(shards[start : start + _PLANNED_SHARDS]).items()
            }
        return [found[shard] for shard in shards]

    def read(self, runs: Sequence[Run], columns: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        types = self._column_types(columns)
        selections: dict[tuple[type, bytes], Selection] = {}
        for part in _in_parts(runs):
            tables = self._load([run.shard for run in part])
            plan = []
            for shard, first, stop in part:
                table = tables[shard]
                if not 0 <= first <= stop <= len(table.blocks.rows):
                    raise IndexError(f"shard {shard} has no blocks {first} to {stop}")
                key = type(table), table.packed_schema
                if key not in selections:
                    selections[key] = Selection(table.schema, list(types))
                for block, ranges in enumerate(table.ranges(first, stop, selections[key]), first):
                    plan.append((shard, table, block, selections[key], ranges))
            for selection, shards, blocks in self._fetch(plan):
                for shard, block, arrays in zip(shards, blocks, self._decode(blocks, selection), strict=True):
                    yield self._conformed(shard, block, dict(zip(selection.names, arrays, strict=True)), types)

    def _fetch(
        self, plan: list[tuple[int, ShardTable, int, Selection, list[Range]]]
    ) -> Iterator[tuple[Selection, list[int], list[Fetched]]]:
        """The blocks' bytes, in groups that can be decoded together."""
        pieces = iter(self._store.read_ranges([each for *_, ranges in plan for each in ranges]))
        shards, blocks, size = [], [], 0
        for place, (shard, table, block, selection, ranges) in enumerate(plan, 1):
            blocks.append(Fetched(table, block, [self._next(pieces, table) for _ in ranges]))
            shards.append(shard)
            size += table.blocks.sizes[block]
            if size >= _DECODED_SIZE or place == len(plan) or plan[place][3] is not selection:
                yield selection, shards, blocks
                shards, blocks, size = [], [], 0

    def _next(self, pieces: Iterator[memoryview], table: ShardTable | type[ShardTable]) -> memoryview:
        try:
            return next(pieces)
        except (Missing, Damaged) as error:
            raise type(error)(f"{error} {table.advice}") from error

    def _decode(self, blocks: list[Fetched], selection: Selection) -> list[list[pa.Array]]:
        if not selection.names:
            return [[] for _ in blocks]
        table, block, _ = blocks[0]
        try:
            with untrusted(f"Block {block} of {self._store.locate(table.name)}"):
                return table.decode(blocks, selection)
        except Damaged:
            if len(blocks) == 1:
                raise
        return [self._decode([each], selection)[0] for each in blocks]  # To name the one that is at fault.

    def _conformed(
        self, shard: int, fetched: Fetched, arrays: dict[str, pa.Array], types: dict[str, pa.DataType]
    ) -> dict[str, pa.Array]:
        table, block, _ = fetched
        rows = int(table.blocks.rows[block])
        if IDENTITY in types:
            if IDENTITY not in arrays:
                first = int(self.index.starts[shard] + table.first_rows[block])
                arrays[IDENTITY] = pa.array(self.index.identities(first, rows))
            elif arrays[IDENTITY].null_count:
                raise Damaged(f"Block {block} of {self._store.locate(table.name)} has a row with no identity.")
        return {
            name: conform(arrays[name], kind) if name in arrays else absent_array(rows) for name, kind in types.items()
        }

    def _load(self, shards: Sequence[int]) -> dict[int, ShardTable]:
        """The tables of these shards. Those that are not at hand are fetched together."""
        tables, lacking = {}, []
        for shard in dict.fromkeys(shards):
            try:
                self._tables.move_to_end(shard)
                tables[shard] = self._tables[shard]
            except KeyError:
                lacking.append(shard)
        if lacking:
            pieces = iter(self._store.read_ranges(list(map(self.index.table_range, lacking))))
            loaded = {shard: self._parse(shard, self._next(pieces, ShardTable)) for shard in lacking}
            footers = {table: table.footer for table in loaded.values() if table.footer}
            pieces = iter(self._store.read_ranges(list(footers.values())))
            for table in footers:
                with untrusted(self._store.locate(table.name)):
                    table.read_footer(self._next(pieces, table))
            tables |= loaded
            self._tables.update(loaded)
            excess = sum(table.nbytes for table in list(self._tables.values())) - TABLE_CACHE_SIZE
            with contextlib.suppress(KeyError):
                while excess > 0:
                    excess -= self._tables.popitem(last=False)[1].nbytes
        return tables

    def _parse(self, shard: int, data: memoryview) -> ShardTable:
        name = self.index.name(shard)
        with untrusted(f"The table of {self._store.locate(name)}"):
            if self.index.format(shard) == "arrow":
                table: ShardTable = ArrowTable(name, unseal(data))
            else:
                from streamds.format.parquet import ParquetTable  # Only here, as it is slow to import.

                table = ParquetTable(name, unseal(data))
            totals = table.blocks.rows.sum(), table.blocks.sizes.sum(), len(table.blocks.rows)
            stated = self.shard_rows[shard], self.shard_sizes[shard], self.shard_blocks[shard]
            require(totals == stated, "its totals are not those in the index")
            if table.packed_schema not in self._fitting:
                own = {STORED_IDENTITY: pa.uint64()} | dict(zip(table.schema.names, table.schema.types, strict=True))
                fits = all(unify(own.get(field.name, MSGPACK), field.type) == field.type for field in self.schema)
                require(fits and own[STORED_IDENTITY] == pa.uint64(), "its types do not fit those in the index")
                self._fitting.add(table.packed_schema)
        return table


def _in_parts(runs: Sequence[Run]) -> Iterator[list[Run]]:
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
