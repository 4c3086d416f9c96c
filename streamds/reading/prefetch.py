"""One lane's rows from one source: the window at hand, and the next one on its way."""

import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar
from weakref import WeakSet

import numpy as np

from streamds.columns.span import SourceInfo, Span
from streamds.concurrency.background import BackgroundTask
from streamds.cores import cores_per_rank
from streamds.hashing import derive, permute
from streamds.order.parts import PartWindows
from streamds.order.quotas import ENDLESS
from streamds.order.routes import Piece, Turn
from streamds.order.windows import Windows
from streamds.reading.block_cache import BlockCache
from streamds.reading.shuffle_buffer import ShuffleBuffer, release_freed_memory
from streamds.reading.subset import Subset
from streamds.recipe.nodes import Source

_MOST_THREADS = 4  # For a window that is waited for, or is likely to be. Any other takes one.
_IN_ORDER_BYTES = 8 << 20  # A window, if there is no shuffle.
_FULL_PORTIONS = 8
# A local window that is so small, and has lately been read so quickly, costs less to wait for than a thread does.
_QUICK_BYTES, _QUICK_SECONDS = 2 << 20, 0.015
_LARGE_BYTES = 24 << 20  # Of all sources' windows in a lane.
_LEFT_AT_READ_AHEAD = 0.2


def portion(sources: int) -> float:
    """Each source's fraction of a cache or span size. Beyond eight sources, they share what eight would have."""
    return min(1.0, _FULL_PORTIONS / sources)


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
        return Span.of(self.stored.take(rows), rows, keys, self.infos, self.number)


class Fetcher:
    """Serves one lane's rising positions in one source, and reads the next window in the background."""

    _holding_two_windows: ClassVar[WeakSet["Fetcher"]] = WeakSet()  # At most one in a process.

    def __init__(self, reader: SourceReader, epoch: int, lanes: int) -> None:
        self._reader, self._epoch, self._lanes = reader, epoch, lanes
        self._range = reader.source.windowed_rows
        self._subset = reader.source.selection.subset
        stored = reader.stored.for_one_lane()
        self._stored = stored if self._subset is None else Subset(stored, self._subset)
        self._piece: Piece | None = None
        self._windows: Windows | PartWindows
        self._current: ShuffleBuffer | None = None
        self._next: BackgroundTask[ShuffleBuffer] | None = None
        self._is_behind = False  # Whether a window that was read ahead has had to be waited for.
        self._usual_wait = 0.0  # A moving average of the seconds taken by windows that were not read ahead.
        self.window_rows = reader.source.count if self._range else ENDLESS  # Of the latest window, once there is one.

    def expect(self, piece: Piece, position: int) -> None:
        """Begin the first read, so that the sources of a mixture do not wait for one another."""
        if self._piece is None and self._range is not None:
            self._enter(piece, self._range)
            self._read_ahead(position)

    def span(self, asked: Sequence[tuple[Piece, np.ndarray]]) -> Span:
        """The rows at rising positions of some pieces."""
        if self._range is None:
            return self._reader.take(
                self._epoch, [(piece.plain_turn, self._scattered(piece, at)) for piece, at in asked]
            )
        return Span.join([span for piece, at in asked for span in self._from_windows(piece, at, self._range)])

    def _from_windows(self, piece: Piece, positions: np.ndarray, source_rows: range) -> Iterator[Span]:
        if piece != self._piece:
            self._enter(piece, source_rows)
        reader = self._reader
        while len(positions):
            window = self._window_at(piece, int(positions[0]))
            inside = int(np.searchsorted(positions, window.stop))
            arrays, rows = window.pick(positions[:inside])
            if self._subset is not None:
                rows = self._subset[rows].astype(np.int64)
            del window  # The next one must not arrive while this one is still held here.
            yield Span.of(arrays, rows, reader.key(self._epoch, piece.plain_turn), reader.infos, reader.number)
            positions = positions[inside:]

    def _scattered(self, piece: Piece, positions: np.ndarray) -> np.ndarray:
        # With no windows to keep to, the shuffle is a true one.
        if piece.shuffle is None:
            return piece.low + positions
        key = derive("shuffle", piece.shuffle.key, (self._epoch, piece.plain_turn))
        return permute(key, self._reader.source.count, piece.low + positions)

    def _enter(self, piece: Piece, rows: range) -> None:
        self.close()
        self._piece, moment = piece, (self._epoch, piece.plain_turn)
        positions, in_order = range(piece.low, piece.high), int(_IN_ORDER_BYTES * portion(len(self._reader.infos))) + 1
        shards = self._stored if isinstance(self._stored, Subset) else self._stored.reader
        if shards.large_groups is not None and piece.shuffle is not None:
            self._windows = PartWindows(shards, shards.large_groups, rows, piece.shuffle, moment, positions)
        else:
            self._windows = Windows(shards, rows, piece.shuffle, moment, self._lanes, positions, in_order)

    def _window_at(self, piece: Piece, position: int) -> ShuffleBuffer:
        if self._current is not None and position < self._current.stop:
            # Only from the second visit on, so that a mere peek fetches one window.
            if self._next is None and self._current.stop < piece.high - piece.low and not self._is_quick(self._current):
                self._make_room_and_read_ahead(piece, self._current, position)
            return self._current
        was_reading, self._current = self._current is not None, None
        if was_reading and self._next is not None and self._next.thread.is_alive():
            self._is_behind = True
        window, self._next = self._next.result() if self._next else None, None
        if window is None or position >= window.stop:
            wanted, began = self._windows.at(position), time.perf_counter()
            window = ShuffleBuffer(self._stored, wanted, threading.Event(), _most_threads())
            self._usual_wait += (time.perf_counter() - began - self._usual_wait) / 4
        self._current, self.window_rows = window, window.stop - window.start
        release_freed_memory(window)
        return self._window_at(piece, position) if was_reading else window

    def _is_quick(self, window: ShuffleBuffer) -> bool:
        """Whether to read the window after this one only when it is needed. A mounted bucket is local but slow."""
        return self._reader.source.reader.is_local and window.size <= _QUICK_BYTES and self._usual_wait < _QUICK_SECONDS

    def _make_room_and_read_ahead(self, piece: Piece, window: ShuffleBuffer, position: int) -> None:
        """The next window waits until most of a large one is used and freed, unless this lane may hold two."""
        is_large = window.size * min(len(self._reader.infos), _FULL_PORTIONS) > _LARGE_BYTES
        if piece.shuffle is not None and is_large and not self._may_hold_two_windows():
            if window.stop - position > _LEFT_AT_READ_AHEAD * (window.stop - window.start):
                return
            window.drop_before(position)
        self._read_ahead(window.stop)

    def _may_hold_two_windows(self) -> bool:
        """A network that has kept the loop waiting needs more time. Only one lane gets it, to bound the memory."""
        if self._is_behind and not self._reader.source.reader.is_local and not self._holding_two_windows:
            self._holding_two_windows.add(self)
        return self in self._holding_two_windows

    def _read_ahead(self, position: int) -> None:
        stored, windows = self._stored, self._windows
        threads = _most_threads() if self._is_behind and self not in self._holding_two_windows else 1
        self._next = BackgroundTask(lambda stop: ShuffleBuffer(stored, windows.at(position), stop, threads))

    def close(self) -> None:
        if self._next is not None:
            self._next.stop.set()
        self._current = self._next = None
        self._holding_two_windows.discard(self)


def _most_threads() -> int:
    return min(cores_per_rank(), _MOST_THREADS)
