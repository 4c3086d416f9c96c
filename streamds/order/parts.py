"""The order of data that comes in *parts*: large row groups, and files that can only be read from their start.

Parts are permuted, and each lane gets a stretch of them. It cuts its stretch into a few *chains* of whole parts, and
keeps one part of each chain open. Every window takes the next rows of all chains, from each in proportion to its size,
so that the chains end together. The tasks of a mixture divide the chains as they do the buffer, down to one each.

A pass that a cap cuts short would only ever see the starts of parts. So it is *rotated*: its chains begin at a random
depth, and end with what they passed over. All of this is part of the order.

Parquet's footers count each part's rows, so ``PartWindows`` finds any window by arithmetic. The rows of other files are
known only once they are read, so ``deal`` goes by stored bytes, and a cursor says where each chain stands.
"""

from bisect import bisect_right
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streamds.columns.ragged import offsets_of
from streamds.format import RowGroups
from streamds.hashing import derive, permutation
from streamds.order.windows import Blocks, Shards, SourceShuffle, Window, blocks_of

MOST_CHAINS = 16
FEWEST_CHAINS = 4
_OPEN_BYTES = 128 << 20  # Parts that take much memory while they are open get fewer chains.
_SLACK = 20  # A cut between lanes moves to the edge of a part if that is within a twentieth of a lane.
WHOLE = 1 << 32  # Fractions of a part are counted in these.
_GOLDEN = 2654435769  # ``WHOLE`` over the golden ratio, whose multiples spread most evenly.


def pass_key(shuffle: SourceShuffle | None, moment: object) -> int | None:
    return None if shuffle is None else derive("shuffle", shuffle.key, moment)


def _permuted(key: int | None, count: int) -> np.ndarray:
    return np.arange(count) if key is None else permutation(derive(key, "parts"), count)


def chain_bounds(sizes: np.ndarray, chains: int) -> list[int]:
    """Where each chain begins among parts of these sizes, and where the last one ends. Chains are about equal."""
    if len(sizes) <= chains:
        return list(range(len(sizes) + 1))
    ends = offsets_of(sizes)
    targets = [int(ends[-1]) * chain // chains for chain in range(chains + 1)]
    return np.unique(np.searchsorted(ends, targets)).tolist()


class Share(NamedTuple):
    """A lane's share of a part of unknown length: the records whose numbers are spread to [low, high) of ``WHOLE``."""

    part: int
    low: int
    high: int
    records: range = range(WHOLE)  # Of a rotated chain's first part, which is read in two stretches.

    def owns(self, records: np.ndarray) -> np.ndarray:
        spread = (records.astype(np.uint64) * np.uint64(_GOLDEN)) % np.uint64(WHOLE)
        return (spread >= self.low) & (spread < self.high)


def most_chains(shuffle: SourceShuffle | None, alone: int = MOST_CHAINS) -> int:
    """Of a source that would have so many if it were ``alone`` in its lane."""
    return 1 if shuffle is None else max(int(alone * shuffle.portion), 1)


def rotated(chain: list[Share], key: int, records: int) -> list[Share]:
    """The chain, begun inside its first part. That has about so many ``records``."""
    first, *others = chain
    draw = derive(key, "depth", first.part)
    doublings, depth = (draw & -draw).bit_length() // 6, draw >> 32  # Now and then it goes beyond the estimate.
    start = min((records << doublings) * depth // WHOLE, WHOLE - 1)
    return [first._replace(records=range(start, WHOLE)), *others, first._replace(records=range(start))]


def deal(sizes: np.ndarray, parts: range, key: int | None, lane: int, lanes: int, chains: int) -> list[list[Share]]:
    """A lane's chains. Lanes get about equal stored bytes. A part that lies across a cut is read by both sides."""
    if not parts:
        return []
    order = parts.start + _permuted(key, len(parts))
    sizes = np.maximum(sizes[order], 1)
    ends = offsets_of(sizes) * lanes  # On this scale every cut between lanes is a whole number.
    length = int(ends[-1]) // lanes

    def cut(before: int) -> int:
        nearest = int(ends[np.abs(ends - length * before).argmin()])
        return nearest if abs(nearest - length * before) <= length // _SLACK else length * before

    low, high = cut(lane), cut(lane + 1)
    first, stop = int(np.searchsorted(ends, low, "right")) - 1, int(np.searchsorted(ends, high))
    shares = [
        Share(part, *(WHOLE * (min(max(edge, start), end) - start) // (end - start) for edge in (low, high)))
        for part, (start, end) in zip(
            order[first:stop].tolist(), pairwise(ends[first : stop + 1].tolist()), strict=True
        )
    ]
    bounds = [0, len(shares)] if key is None else chain_bounds(sizes[first:stop], chains)
    return [shares[start:end] for start, end in pairwise(bounds)]


class PartWindows:
    """The shuffled windows of a ``piece`` of one pass over ``rows`` of a split whose row groups are large."""

    def __init__(
        self, shards: Shards, groups: RowGroups, rows: range, shuffle: SourceShuffle, moment: object, piece: range
    ) -> None:
        self._shards, self._key, self._low = shards, derive("shuffle", shuffle.key, moment), piece.start
        self._shard_starts = offsets_of(shards.shard_rows)
        edges = np.clip(offsets_of(groups.rows), rows.start, rows.stop)
        parts = np.flatnonzero(np.diff(edges))
        parts = parts[_permuted(self._key, len(parts))]
        # From here on, positions are those of the parts laid end to end in that order.
        starts = offsets_of(np.diff(edges)[parts])
        clipped = np.clip(starts, piece.start, piece.stop)
        kept = np.flatnonzero(np.diff(clipped))
        parts, counts = parts[kept], np.diff(clipped)[kept]
        self._first_rows = edges[parts] + (clipped - starts)[kept]
        self._starts = offsets_of(counts)
        weights = counts if shuffle.unit == "rows" else counts * -(-groups.sizes[parts] // groups.rows[parts])
        self._filled = offsets_of(weights)
        chains = min(max(_OPEN_BYTES // groups.open_size, FEWEST_CHAINS), MOST_CHAINS)
        self._bounds = chain_bounds(weights, most_chains(shuffle, chains))
        self._windows = -(-int(self._filled[-1]) // shuffle.buffer)
        first = derive(self._key, "depth", piece.start) % self._windows if shuffle.is_rotated else 0
        self._passed_over = self._start_of(first)

    def at(self, position: int) -> Window:
        """The window that holds a position of the piece."""
        unrotated = (position + self._passed_over) % int(self._starts[-1])
        number = bisect_right(range(self._windows), unrotated, key=self._start_of) - 1
        stretches = []
        for low, high in zip(self._reached(number), self._reached(number + 1), strict=True):
            part = int(np.searchsorted(self._starts, low, "right")) - 1
            while low < high:
                stop, shift = min(high, int(self._starts[part + 1])), int(self._first_rows[part] - self._starts[part])
                stretches.append((low + shift, stop + shift))
                low, part = stop, part + 1
        found = [self._blocks_of(*stretch) for stretch in sorted(stretches)]
        start, stop = (self._start_of(edge) + position - unrotated for edge in (number, number + 1))
        key = derive(self._key, "rows", self._low + start)
        return Window(start, stop, Blocks(*map(np.concatenate, zip(*found, strict=True))), key)

    def _reached(self, window: int) -> list[int]:
        """Where each chain stands as a window begins."""
        reached = []
        for first, stop in pairwise(self._bounds):
            low, high = int(self._filled[first]), int(self._filled[stop])
            filled = low + (high - low) * window // self._windows
            part = min(int(np.searchsorted(self._filled, filled, "right")), stop) - 1
            (start, end), (before, after) = (each[part : part + 2].tolist() for each in (self._starts, self._filled))
            reached.append(start + (filled - before) * (end - start) // (after - before))
        return reached

    def _start_of(self, window: int) -> int:
        return sum(self._reached(window)) - int(self._starts[self._bounds[:-1]].sum())

    def _blocks_of(self, low: int, high: int) -> Blocks:
        """The parts of blocks that hold rows [low, high) of the split, which lie in one row group."""
        shard = np.searchsorted(self._shard_starts, [low], "right") - 1
        blocks = blocks_of(self._shards, shard, self._shard_starts)
        return blocks.clip(blocks.first_row, low, high)[0]
