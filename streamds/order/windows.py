"""From a position in a pass over one source to the blocks that hold it.

Shards are permuted, and taken in bounded groups. Within a group, runs of adjacent blocks are permuted. That is the
*run order*, which lanes cut into pieces. A piece is read a *window* at a time: as many of its runs as fill the buffer.
Windows never cross a group, so finding one needs the block tables of that group alone.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from streamds.columns.ragged import offsets_of, ranges
from streamds.format import BlockTable
from streamds.hashing import derive, permutation

RUNS_PER_WINDOW = 64
SHARDS_PER_GROUP = 32
WINDOWS_PER_GROUP = 4

# The shuffle of a sample is the same on any number of lanes and in every "epoch", or in every "pass" too.
Fixed = Literal["", "epoch", "pass"]


class SourceShuffle(NamedTuple):
    """How one source is shuffled: all shuffles that reach it, folded into one."""

    key: int
    buffer: int
    # With "spread" there are no windows: see ``spread_rows``. A ``buffer`` of 0 then keeps a lane's rows in order.
    unit: Literal["rows", "bytes", "spread"]
    fixed: Fixed = ""
    # These two are only for data in parts: see ``parts.py``.
    portion: float = 1.0  # Of the parts that a lane may keep open.
    is_rotated: bool = False

    def to_json(self) -> list[object]:
        return list(self if self.portion < 1 or self.is_rotated else self[: 4 if self.fixed else 3])

    def moment(self, epoch: int, turn: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        """The epoch and the pass whose order these have."""
        return 0 if self.fixed else epoch, () if self.fixed == "pass" else turn


class Shards(Protocol):
    """What the order needs of a split's index."""

    @property
    def shard_rows(self) -> np.ndarray: ...
    @property
    def shard_sizes(self) -> np.ndarray: ...
    def block_tables(self, shards: Sequence[int]) -> list[BlockTable]: ...


class Blocks(NamedTuple):
    """Parts of blocks, as parallel arrays."""

    shard: np.ndarray
    number: np.ndarray  # Within its shard.
    skipped: np.ndarray  # Rows of the block before the part.
    first_row: np.ndarray  # In the split.
    rows: np.ndarray
    size: np.ndarray  # Stored uncompressed bytes.

    def take(self, chosen: np.ndarray | slice) -> "Blocks":
        return Blocks(*(field[chosen] for field in self))

    def clip(self, starts: np.ndarray, low: int, high: int) -> tuple["Blocks", np.ndarray]:
        """The parts inside [low, high) on a scale where they start at ``starts``, and which ones those are."""
        before = np.clip(low - starts, 0, self.rows)
        rows = np.clip(high - starts, 0, self.rows) - before
        kept = np.flatnonzero(rows > 0)
        size = self.size * rows // np.maximum(self.rows, 1)
        clipped = Blocks(self.shard, self.number, self.skipped + before, self.first_row + before, rows, size)
        return clipped.take(kept), kept


def blocks_of(source: Shards, shards: np.ndarray, shard_starts: np.ndarray) -> Blocks:
    """All blocks of some shards, given the first row of every shard."""
    tables = source.block_tables(shards.tolist())
    counts = np.array([len(table.rows) for table in tables])
    rows = np.concatenate([table.rows for table in tables])
    first_row = np.concatenate(
        [start + offsets_of(table.rows)[:-1] for start, table in zip(shard_starts[shards], tables, strict=True)]
    )
    sizes = np.concatenate([table.sizes for table in tables])
    numbers = ranges(np.zeros_like(counts), counts)
    return Blocks(np.repeat(shards, counts), numbers, np.zeros_like(rows), first_row, rows, sizes)


class Window(NamedTuple):
    """Blocks that are in memory together, and whose rows are shuffled among one another."""

    start: int  # Position in the piece.
    stop: int
    blocks: Blocks  # In file order.
    key: int | None

    def order(self) -> np.ndarray:
        """For each position of the window, which of the blocks' rows comes there."""
        size = self.stop - self.start
        return np.arange(size) if self.key is None else permutation(self.key, size)


class Windows:
    """The windows of a ``piece`` of the run order, for one pass over ``rows`` of a split.

    Without a shuffle, windows only pace the reading: they hold ``in_order`` bytes, which is no part of the order.
    """

    def __init__(
        self,
        shards: Shards,
        rows: range,
        shuffle: SourceShuffle | None,
        moment: object,
        lanes: int,
        piece: range,
        in_order: int,
    ) -> None:
        self._source, self._rows, self._lanes, self._low, self._high = shards, rows, lanes, piece.start, piece.stop
        self._key = None if shuffle is None else derive("shuffle", shuffle.key, moment)
        self._buffer = shuffle.buffer if shuffle else in_order
        self._by_rows = shuffle is not None and shuffle.unit == "rows"

        self._shard_starts = offsets_of(shards.shard_rows)
        counts = np.diff(np.clip(self._shard_starts, rows.start, rows.stop))
        chosen = np.flatnonzero(counts)
        self._weight = len(rows) if self._by_rows else int(shards.shard_sizes[chosen].sum())
        if self._key is not None:
            chosen = chosen[permutation(derive(self._key, "shards"), len(chosen))]
        most_groups = len(chosen) // SHARDS_PER_GROUP if shuffle else len(chosen)
        groups = max(1, min(most_groups, self._weight // (WINDOWS_PER_GROUP * self._buffer)))
        self._shards = chosen
        self._group_bounds = np.arange(groups + 1) * len(chosen) // groups
        self._group_starts = offsets_of(counts[chosen])[self._group_bounds]
        self._planned: tuple[int, Blocks, np.ndarray, np.ndarray] | None = None

    def at(self, position: int) -> Window:
        """The window that holds a position of the piece."""
        group = int(np.searchsorted(self._group_starts, self._low + position, "right")) - 1
        planned = self._planned  # Read once: a thread that reads ahead may replace it.
        if planned is None or planned[0] != group:
            planned = self._planned = (group, *self._plan(group))
        _, blocks, bounds, starts = planned
        index = int(np.searchsorted(starts, position, "right")) - 1
        inside = blocks.take(slice(bounds[index], bounds[index + 1]))
        start, stop = int(starts[index]), int(starts[index + 1])
        key = None if self._key is None else derive(self._key, "rows", self._low + start)
        return Window(start, stop, inside.take(np.argsort(inside.first_row)), key)

    def _plan(self, group: int) -> tuple[Blocks, np.ndarray, np.ndarray]:
        """The piece's blocks within a group, in run order; where windows begin among them; and at which positions."""
        blocks, runs = self._in_run_order(group)
        group_start = int(self._group_starts[group])
        blocks, kept = blocks.clip(group_start + offsets_of(blocks.rows)[:-1], self._low, self._high)
        run_bounds = np.flatnonzero(np.diff(runs[kept], prepend=-1, append=-1))
        filled = offsets_of(self._weights(blocks))[run_bounds]
        # Equal windows, rather than full ones and a remainder too small to mix.
        total = int(filled[-1])
        windows = min(-(-total // self._buffer), len(run_bounds) - 1)
        targets = [total * index // windows for index in range(windows + 1)]
        bounds = run_bounds[np.unique(np.searchsorted(filled, targets))]
        return blocks, bounds, max(group_start - self._low, 0) + offsets_of(blocks.rows)[bounds]

    def _in_run_order(self, group: int) -> tuple[Blocks, np.ndarray]:
        """A group's blocks, and the run that each belongs to."""
        shards = self._shards[self._group_bounds[group] : self._group_bounds[group + 1]]
        blocks = blocks_of(self._source, shards, self._shard_starts)
        blocks, _ = blocks.clip(blocks.first_row, self._rows.start, self._rows.stop)
        if self._key is None:
            return blocks, np.arange(len(blocks.rows))

        window = min(self._buffer, self._weight // self._lanes)
        blocks_per_window = window * len(blocks.rows) // int(self._weights(blocks).sum())
        run_length = max(1, (blocks_per_window + RUNS_PER_WINDOW // 2) // RUNS_PER_WINDOW)
        run_starts = np.flatnonzero((blocks.number % run_length == 0) | (np.diff(blocks.shard, prepend=-1) != 0))
        lengths = np.diff(run_starts, append=len(blocks.rows))
        order = permutation(derive(self._key, "runs", group), len(run_starts))
        return blocks.take(ranges(run_starts[order], lengths[order])), np.repeat(order, lengths[order])

    def _weights(self, blocks: Blocks) -> np.ndarray:
        return blocks.rows if self._by_rows else np.maximum(blocks.size, 1)
