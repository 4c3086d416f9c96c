"""Decoded blocks of one source, and rows picked from them."""

from collections.abc import Iterator, Sequence
from copy import copy

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from streamds.columns.ragged import offsets_of
from streamds.concurrency.forking import brief_lock
from streamds.sources.interface import Arrays, CountedReader, Run

CACHE_BYTES = 128 << 20  # Of decoded blocks, for access by row number.
_BLOCK_OVERHEAD_BYTES = 1024  # So that the number of small blocks is bounded too.
_BLOCKS_AT_ONCE = 128
_FEW_ROWS = 8  # Up to this many, slices are quicker than a call of ``take``.


def gather(parts: Sequence[pa.Array], owners: np.ndarray, offsets: np.ndarray, one_by_one: bool = False) -> pa.Array:
    """Value ``offsets[i]`` of ``parts[owners[i]]``, for each i, as a copy."""
    if len(parts) == 1:
        return parts[0].take(offsets)
    # Adjacent values go as one slice.
    firsts = np.flatnonzero((np.diff(owners, prepend=-1) != 0) | (np.diff(offsets, prepend=-1) != 1))
    if one_by_one or len(firsts) <= _FEW_ROWS * len(parts):
        slices = zip(
            owners[firsts].tolist(), offsets[firsts].tolist(), np.diff(firsts, append=len(owners)).tolist(), strict=True
        )
        return pa.concat_arrays([parts[owner].slice(offset, length) for owner, offset, length in slices])
    order = np.argsort(owners.astype(np.min_scalar_type(len(parts))), kind="stable")
    bounds = np.searchsorted(owners[order], np.arange(len(parts) + 1))
    taken = [part.take(offsets[order[low:high]]) for part, low, high in zip(parts, bounds, bounds[1:], strict=False)]
    return pa.concat_arrays(taken).take(_inverse(order))


def _inverse(order: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return inverse


def _size_of(block: Arrays) -> int:
    return _BLOCK_OVERHEAD_BYTES + sum(array.get_total_buffer_size() for array in block.values())


class BlockCache:
    """Some columns of a split, with the most recently used ``cache_bytes`` of blocks kept decoded."""

    def __init__(self, reader: CountedReader, columns: Sequence[str], cache_bytes: int) -> None:
        self.reader, self.columns = reader, list(columns)
        self.large_groups, table = reader.large_groups, reader.table
        self.table = table.select(columns) if table and columns and set(columns) <= set(table.column_names) else None
        self._shard_starts = offsets_of(reader.shard_rows)
        self._cache: LRUCache[tuple[int, int], Arrays] = LRUCache(cache_bytes, _size_of)

    def with_cache(self, cache_bytes: int) -> "BlockCache":
        return BlockCache(self.reader, self.columns, cache_bytes)

    def for_one_lane(self, chains: int) -> "BlockCache":
        """With the same cache, and a reader that keeps the lane's own row groups open."""
        own = copy(self)
        own.reader = self.reader.for_one_lane(chains)
        return own

    def blocks(self, keys: Sequence[tuple[int, int]]) -> Iterator[Arrays]:
        """The blocks with these (shard, number), which rise."""
        with brief_lock:
            held = {key: self._cache[key] for key in keys if key in self._cache}
        runs: list[Run] = []
        for shard, number in (key for key in keys if key not in held):
            if runs and (runs[-1].shard, runs[-1].stop) == (shard, number):
                runs[-1] = Run(shard, runs[-1].first, number + 1)
            else:
                runs.append(Run(shard, number, number + 1))
        fetched = self.reader.read(runs, self.columns) if runs else iter(())
        for key in keys:
            yield held[key] if key in held else self._keep(key, next(fetched))

    def _keep(self, key: tuple[int, int], block: Arrays) -> Arrays:
        if self._cache.maxsize and _size_of(block) <= self._cache.maxsize:
            with brief_lock:
                self._cache[key] = block
        return block

    def take(self, rows: np.ndarray) -> Arrays:
        """The rows with these numbers, at least one. Only a bounded number of blocks is held at a time."""
        shards = np.searchsorted(self._shard_starts, rows, "right") - 1
        numbers, offsets = np.empty_like(rows), rows - self._shard_starts[shards]
        distinct = np.unique(shards).tolist()
        for shard, table in zip(distinct, self.reader.block_tables(distinct), strict=True):
            mine, starts = shards == shard, offsets_of(table.rows)
            numbers[mine] = np.searchsorted(starts, offsets[mine], "right") - 1
            offsets[mine] -= starts[numbers[mine]]
        codes, owners = np.unique((shards << 32) | numbers, return_inverse=True)
        keys = [divmod(code, 1 << 32) for code in codes.tolist()]
        if len(keys) <= _BLOCKS_AT_ONCE:
            return self._picked(keys, owners, offsets)
        parts, order = [], []
        for first in range(0, len(keys), _BLOCKS_AT_ONCE):
            mine = np.flatnonzero(owners // _BLOCKS_AT_ONCE == first // _BLOCKS_AT_ONCE)
            parts.append(self._picked(keys[first : first + _BLOCKS_AT_ONCE], owners[mine] - first, offsets[mine]))
            order.append(mine)
        places = _inverse(np.concatenate(order))
        return {name: pa.concat_arrays([part[name] for part in parts]).take(places) for name in self.columns}

    def _picked(self, keys: Sequence[tuple[int, int]], owners: np.ndarray, offsets: np.ndarray) -> Arrays:
        blocks = list(self.blocks(keys))
        return {name: gather([block[name] for block in blocks], owners, offsets) for name in self.columns}
