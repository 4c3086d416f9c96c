"""Some rows of a split, in file order, presented as a split of their own so that they can be read in windows."""

from collections.abc import Iterator, Sequence

import numpy as np

from streamds.columns.ragged import offsets_of
from streamds.format import BlockTable
from streamds.reading.block_cache import BlockCache
from streamds.sources.interface import Arrays


class SubsetReader:
    """It has the split's shards and blocks, each with only the chosen ``rows``. Some may have none."""

    table = None

    def __init__(self, stored: BlockCache, rows: np.ndarray) -> None:
        self._stored, self._rows, reader = stored, rows, stored.reader
        self._shard_starts = offsets_of(reader.shard_rows)
        self.shard_rows = np.diff(self._places(self._shard_starts))
        self.shard_sizes = _share(reader.shard_sizes, self.shard_rows, reader.shard_rows)
        self.large_groups = groups = reader.large_groups
        if groups is not None:
            kept = np.diff(self._places(offsets_of(groups.rows)))
            self.large_groups = groups._replace(rows=kept, sizes=_share(groups.sizes, kept, groups.rows))

    def block_tables(self, shards: Sequence[int]) -> list[BlockTable]:
        tables = []
        for shard, table in zip(shards, self._stored.reader.block_tables(shards), strict=True):
            rows = np.diff(self._places(self._shard_starts[shard] + offsets_of(table.rows)))
            tables.append(BlockTable(rows, _share(table.sizes, rows, table.rows)))
        return tables

    def blocks(self, keys: Sequence[tuple[int, int]]) -> Iterator[Arrays]:
        """As ``BlockCache.blocks``."""
        shards = sorted({shard for shard, _ in keys})
        tables = zip(shards, self._stored.reader.block_tables(shards), strict=True)
        starts = {shard: self._shard_starts[shard] + offsets_of(table.rows) for shard, table in tables}
        for (shard, number), block in zip(keys, self._stored.blocks(keys), strict=True):
            low, high = self._places(starts[shard][number : number + 2])
            chosen = self._rows[low:high] - starts[shard][number]
            yield {name: array.take(chosen) for name, array in block.items()}

    def _places(self, rows: np.ndarray) -> np.ndarray:
        """How many chosen rows come before each of these."""
        return np.searchsorted(self._rows, rows.astype(self._rows.dtype))  # With unlike types, NumPy would copy all.


def _share(sizes: np.ndarray, kept: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.maximum(sizes * kept // rows, 1)
