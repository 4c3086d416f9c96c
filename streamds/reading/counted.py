"""One lane's rows from a counted source, whose windows ``order/`` finds by arithmetic."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise, takewhile

import numpy as np
import pyarrow as pa

from streamds.columns.bad_rows import mark_bad
from streamds.columns.ragged import offsets_of
from streamds.columns.span import COLUMN_BYTES, SourceInfo, Span
from streamds.concurrency.ordered import in_threads
from streamds.errors import StreamdsError
from streamds.hashing import derive, permute
from streamds.order.lattice import spread_rows
from streamds.order.parts import PartWindows, most_chains
from streamds.order.quotas import ENDLESS
from streamds.order.routes import Piece, Turn
from streamds.order.windows import Windows
from streamds.reading.block_cache import BlockCache
from streamds.reading.prefetch import ReadAhead, portion
from streamds.reading.shuffle_buffer import ShuffleBuffer
from streamds.reading.subset import SubsetReader
from streamds.recipe.nodes import Source
from streamds.sources.interface import Arrays

_IN_ORDER_BYTES = 8 << 20  # A window, if there is no shuffle.
_BYTES_PER_THREAD = 2 << 20


@dataclass(frozen=True, eq=False)
class SourceReader:
    """A source as a plan reads it. It holds no position, so all lanes share it."""

    source: Source
    stored: BlockCache
    number: int  # Its index in ``infos``, which lists all sources of the plan.
    infos: tuple[SourceInfo, ...]

    def key(self, epoch: int, turn: Turn) -> int:
        """The hash from which the random choices of one pass follow."""
        return derive("row", self.infos[self.number].name, epoch, turn)

    def take(self, epoch: int, passes: Sequence[tuple[Turn, np.ndarray]]) -> Span:
        """The rows at any positions of the source, in any of its passes."""
        selection, total = self.source.selection, self.source.reader.num_rows
        rows = np.concatenate([selection.rows(total, positions, epoch, turn) for turn, positions in passes])
        keys = np.array([self.key(epoch, turn) for turn, _ in passes], np.uint64)
        keys = keys.repeat([len(positions) for _, positions in passes])
        return self.span(self.stored.take(rows), rows, keys)

    def span(self, arrays: Arrays, rows: np.ndarray, keys: np.ndarray | int) -> Span:
        """The values of these rows, with a hole for each that is known to be bad."""
        span, bad = Span.of(arrays, rows, keys, self.infos, self.number), self.source.reader.bad_rows
        errors = {at: StreamdsError(bad[row]) for at, row in enumerate(rows.tolist()) if row in bad} if bad else {}
        return mark_bad(span, errors) if errors else span


@dataclass(frozen=True)
class _PieceWindows:
    """The ``Supply`` of one piece, which has ``rows``."""

    stored: BlockCache | SubsetReader
    windows: Windows | PartWindows
    rows: int

    def goes_on(self, position: int) -> bool:
        return position < self.rows

    def read(self, position: int, stop: threading.Event, threads: int) -> ShuffleBuffer:
        window = self.windows.at(position)
        blocks, size = window.blocks, int(window.blocks.size.sum())  # In stored bytes, whichever columns are read.
        if (table := self.stored.table) is not None:  # A wide table's blocks have too few rows to be worth a call each.
            runs = blocks.first_row, blocks.rows
            return ShuffleBuffer(_stretches(table, *runs), runs, window.order(), window.start, size)
        keys = list(zip(blocks.shard.tolist(), blocks.number.tolist(), strict=True))
        threads = max(1, min(threads, len(keys), size // _BYTES_PER_THREAD))
        bounds = np.arange(threads + 1) * len(keys) // threads
        # A thread that began inside a large group would decode its start too.
        if (large := self.stored.large_groups) is not None:
            groups = np.searchsorted(offsets_of(large.rows), blocks.first_row, "right")
            bounds = np.unique([0, *np.searchsorted(groups, groups[bounds[1:] - 1], "right")])
        read = self._blocks([keys[low:high] for low, high in pairwise(bounds.tolist())], stop)
        parts = (
            {name: array.slice(skipped, rows) for name, array in block.items()}
            for block, skipped, rows in zip(read, blocks.skipped.tolist(), blocks.rows.tolist(), strict=False)
        )
        return ShuffleBuffer(parts, (blocks.first_row, blocks.rows), window.order(), window.start, size)

    def _blocks(self, shares: Sequence[Sequence[tuple[int, int]]], stop: threading.Event) -> Iterator[Arrays]:
        """The blocks in order, with a thread for each share. None is held once it has been given."""

        def read(keys: Sequence[tuple[int, int]]) -> Iterator[Arrays]:
            return takewhile(lambda _: not stop.is_set(), self.stored.blocks(keys))

        if len(shares) == 1:
            yield from read(shares[0])
            return
        for blocks in in_threads(lambda keys: deque(read(keys)), shares, len(shares)):
            while blocks:
                yield blocks.popleft()


def _stretches(table: pa.Table, firsts: np.ndarray, counts: np.ndarray) -> Iterator[Arrays]:
    """Runs of a table's rows, with adjacent runs as one."""
    heads = np.flatnonzero(np.append(True, firsts[1:] != (firsts + counts)[:-1]))
    for first, count in zip(firsts[heads].tolist(), np.add.reduceat(counts, heads).tolist(), strict=True):
        for batch in table.slice(first, count).to_batches():
            yield dict(zip(batch.schema.names, batch.columns, strict=True))


def _for_one_lane(stored: BlockCache, subset: np.ndarray | None, chains: int) -> BlockCache | SubsetReader:
    return stored.for_one_lane(chains) if subset is None else SubsetReader(stored.for_one_lane(chains), subset)


def _is_spread(piece: Piece) -> bool:
    return piece.shuffle is not None and piece.shuffle.unit == "spread"


class Fetcher:
    """Serves one lane's rising positions in one source."""

    def __init__(self, reader: SourceReader, epoch: int, lanes: int) -> None:
        self._reader, self._epoch, self._lanes = reader, epoch, lanes
        self._range = reader.source.windowed_rows
        self._subset = reader.source.selection.subset
        self._stored = cache(partial(_for_one_lane, reader.stored, self._subset))
        self._piece: Piece | None = None
        self._ahead = ReadAhead[ShuffleBuffer](reader.source.reader.is_local, len(reader.infos))
        self.window_rows = reader.source.count if self._range else ENDLESS  # Of the latest window, once there is one.

    def expect(self, piece: Piece, position: int) -> None:
        """Begin the first read, so that the sources of a mixture do not wait for one another."""
        if self._piece is None and self._range is not None and not _is_spread(piece):
            piece, before = self._windowed(piece)
            self._enter(piece, self._range)
            self._ahead.begin(before + position)

    def span(self, asked: Sequence[tuple[Piece, np.ndarray]]) -> Span:
        """The rows at rising positions of some pieces."""
        if self._range is None or all(_is_spread(piece) for piece, _ in asked):
            return self._reader.take(
                self._epoch, [(piece.plain_turn, self._scattered(piece, at)) for piece, at in asked]
            )
        return Span.join([span for piece, at in asked for span in self._from_windows(piece, at, self._range)])

    def _from_windows(self, piece: Piece, positions: np.ndarray, source_rows: range) -> Iterator[Span]:
        if _is_spread(piece):  # After a change of recipe, it may come together with pieces that have windows.
            yield self.span([(piece, positions)])
            return
        piece, before = self._windowed(piece)
        positions = before + positions
        if piece != self._piece:
            self._enter(piece, source_rows)
        reader = self._reader
        while len(positions):
            window = self._ahead.at(int(positions[0]))
            assert window is not None
            self.window_rows = window.rows
            inside = int(np.searchsorted(positions, window.stop))
            arrays, rows = window.pick(positions[:inside])
            if self._subset is not None:
                rows = self._subset[rows].astype(np.int64)
            del window  # The next one must not arrive while this one is still held here.
            yield reader.span(arrays, rows, reader.key(self._epoch, piece.plain_turn))
            positions = positions[inside:]

    def _scattered(self, piece: Piece, positions: np.ndarray) -> np.ndarray:
        # With no windows to keep to, the shuffle is a true one.
        if piece.shuffle is None:
            return piece.low + positions
        key = derive("shuffle", piece.shuffle.key, piece.shuffle.moment(self._epoch, piece.plain_turn))
        count = self._reader.source.count
        if not _is_spread(piece):
            return permute(key, count, piece.low + positions)
        if not piece.shuffle.buffer:
            return spread_rows(count, 0, piece.low, piece.high)[positions]
        rows = spread_rows(count, key % count, piece.low, piece.high)
        return rows[permute(derive(key, piece.low), len(rows), positions)]

    def _windowed(self, piece: Piece) -> tuple[Piece, int]:
        """The piece to cut into windows, and where this one begins in it. A sample has the windows of a single lane."""
        if piece.shuffle is not None and piece.shuffle.fixed:
            return piece._replace(low=0, high=self._reader.source.count), piece.low
        return piece, 0

    def _enter(self, piece: Piece, rows: range) -> None:
        self._piece, moment = piece, piece.shuffle and piece.shuffle.moment(self._epoch, piece.plain_turn)
        lanes = 1 if piece.shuffle and piece.shuffle.fixed else self._lanes
        room = max(_IN_ORDER_BYTES, COLUMN_BYTES * len(self._reader.stored.columns))
        positions, in_order = range(piece.low, piece.high), int(room * portion(len(self._reader.infos))) + 1
        stored = self._stored(most_chains(piece.shuffle))
        shards = stored if isinstance(stored, SubsetReader) else stored.reader
        windows: Windows | PartWindows
        if shards.large_groups is not None and piece.shuffle is not None:
            windows = PartWindows(shards, shards.large_groups, rows, piece.shuffle, moment, positions)
        else:
            windows = Windows(shards, rows, piece.shuffle, moment, lanes, positions, in_order)
        self._ahead.follow(_PieceWindows(stored, windows, len(positions)), piece.shuffle is not None)

    def close(self) -> None:
        self._ahead.close()
