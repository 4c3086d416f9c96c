"""Several splits, one after another, read as one."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import copy
from itertools import groupby
from typing import Self, cast

import numpy as np
import pyarrow as pa
import xxhash

from streamds.columns.ragged import offsets_of
from streamds.errors import StreamdsError
from streamds.format import BlockTable, RowGroups
from streamds.format.identity import IDENTITY
from streamds.sources.interface import CountedReader, Run

_MOST_NAMED = 3


class ConcatenatedSplit(CountedReader):
    """Its shards are those of its parts. Each part shows some of its columns, and has nulls in all others.

    A column has one type in all shards. So where a part gives a name another type than an earlier part did, its column
    is kept apart under a longer name. ``names[i]`` maps the columns here to their names in part ``i``.
    """

    def __init__(self, parts: Sequence[CountedReader], columns: Sequence[Sequence[str]]) -> None:
        self.parts = parts
        self.names: list[dict[str, str]] = [{} for _ in parts]
        types: dict[str, pa.DataType] = {}
        sizes: Counter[str] = Counter()
        for number, part in enumerate(parts):
            for name, kind in part.column_types(columns[number]).items():
                here = name
                while types.setdefault(here, kind) != kind or here in self.names[number]:
                    here += f" ({number})"
                self.names[number][here] = name
                sizes[here] += part.column_sizes[name]
        urls = [part.url for part in parts[:_MOST_NAMED]]
        self.url = f"concat({', '.join(urls)}{', ...' if len(parts) > _MOST_NAMED else ''})"
        self.split, self.splits = parts[0].split, (parts[0].split,)
        # A state records this, so that its refusal can name the versions to open.
        versions = list(dict.fromkeys(part.version for part in parts))
        self.version = versions[0] if len(versions) == 1 else " or ".join(map(str, versions))
        self.revision = sum(part.revision for part in parts)
        self.fingerprint = xxhash.xxh3_128_hexdigest(" ".join(part.fingerprint for part in parts).encode())
        self.schema, self.column_sizes = pa.schema(types), dict(sizes)
        self.label_names, self.statistics = {}, {}
        self.shard_rows = np.concatenate([part.shard_rows for part in parts])
        self.shard_sizes = np.concatenate([part.shard_sizes for part in parts])
        self.shard_blocks = np.concatenate([part.shard_blocks for part in parts])
        self.first_rows = offsets_of(np.array([part.num_rows for part in parts]))
        self.running = tuple(
            range(first + rows.start, first + rows.stop)
            for part, first in zip(parts, self.first_rows.tolist(), strict=False)
            for rows in part.running
        )
        self.num_rows, self.stored_size = int(self.first_rows[-1]), sum(part.stored_size for part in parts)
        self._first_shards = offsets_of(np.array([len(part.shard_rows) for part in parts])).tolist()
        if any(part.large_groups for part in parts):  # Then each shard of the others is read as one large group.
            groups = (part.large_groups or RowGroups(part.shard_rows, part.shard_sizes, 1) for part in parts)
            rows, sizes, open_sizes = zip(*groups, strict=True)
            self.large_groups = RowGroups(np.concatenate(rows), np.concatenate(sizes), max(open_sizes))

    @property
    def samples(self) -> Sequence[str]:
        unknown = [part.samples for part in self.parts if part.file_map is not None]
        return [xxhash.xxh3_64_hexdigest("".join(each).encode()) for each in zip(*unknown, strict=False)]

    def _in_part(self, row: int) -> tuple[CountedReader, int]:
        number = int(self.first_rows.searchsorted(row, "right")) - 1
        return self.parts[number], row - int(self.first_rows[number])

    def place_of(self, row: int) -> tuple[str, int]:
        part, row = self._in_part(row)
        return part.place_of(row)

    def origin_of(self, row: int) -> str | None:
        part, row = self._in_part(row)
        if part.file_map is not None:
            return part.file_map.locate(row)
        origin = part.origin_of(row)
        return f"row {row} of {part.url}" + (f", and before that from {origin}" if origin else "")

    def for_shuffling(self, required: bool) -> "ConcatenatedSplit":
        parts = [part.for_shuffling(required) if part.large_groups else part for part in self.parts]
        if parts == list(self.parts):
            return self
        return ConcatenatedSplit(cast("list[CountedReader]", parts), [list(own.values()) for own in self.names])

    def for_one_lane(self, chains: int) -> Self:
        own = copy(self)
        own.parts = [part.for_one_lane(chains) for part in self.parts]
        return own

    @property
    def io_stats(self) -> Counter[str]:
        distinct = {id(stats): stats for stats in (part.io_stats for part in self.parts)}
        return sum((stats.copy() for stats in distinct.values()), Counter())

    def block_tables(self, shards: Sequence[int]) -> list[BlockTable]:
        tables: dict[int, BlockTable] = {}
        for number, group in groupby(sorted(shards), self._part_of):
            own, first = list(group), self._first_shards[number]
            tables |= zip(own, self.parts[number].block_tables([shard - first for shard in own]), strict=True)
        return [tables[shard] for shard in shards]

    def read(self, runs: Sequence[Run], columns: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        types = self.column_types(columns)
        for number, group in groupby(runs, lambda run: self._part_of(run.shard)):
            part, names = self.parts[number], self.names[number] | {IDENTITY: IDENTITY}
            own = [run._replace(shard=run.shard - self._first_shards[number]) for run in group]
            tables = zip(own, part.block_tables([run.shard for run in own]), strict=True)
            counts = [count for run, table in tables for count in table.rows[run.first : run.stop].tolist()]
            blocks = part.read(own, [names[name] for name in columns if name in names])
            for block, rows in zip(blocks, counts, strict=True):
                lacking = types.keys() - names.keys()
                nulls = {name: pa.nulls(rows, types[name]) for name in lacking}  # type: ignore[call-overload]
                yield {name: nulls[name] if name in nulls else block[names[name]] for name in types}

    def at_version(self, version: int | str) -> CountedReader:
        raise StreamdsError("the result of concat has no versions, so open each of its datasets at the one it had")

    def _part_of(self, shard: int) -> int:
        return bisect_right(self._first_shards, shard) - 1
