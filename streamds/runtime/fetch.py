"""One lane's rows from one source: the window at hand, and the next one on its way."""

import atexit
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from streamds.format.ragged import ranges
from streamds.order.hashing import derive, permute
from streamds.order.routes import Piece, Turn
from streamds.order.windows import Window, Windows
from streamds.runtime.recipe import Source
from streamds.runtime.stored import Arrays, StoredRows, gather, join
from streamds.stages.span import SourceInfo, Span

_PART_BYTES = 32 << 20  # A window is joined in parts, so that joining never doubles it or overflows an offset.
_IN_ORDER_BYTES = 8 << 20  # A window, if there is no shuffle.
_FULL_PORTIONS = 8


def portion(sources: int) -> float:
    """How much each source gets of the memory that the buffer does not set. Many share what a few would have."""
    return min(1.0, _FULL_PORTIONS / sources)


@dataclass(frozen=True, eq=False)
class Leaf:
    """A source as a plan reads it."""

    source: Source
    stored: StoredRows
    number: int
    infos: tuple[SourceInfo, ...]

    def key(self, epoch: int, turn: Turn) -> int:
        return derive("row", self.infos[self.number].name, epoch, turn)

    def take(self, epoch: int, passes: Sequence[tuple[Turn, np.ndarray]]) -> Span:
        """The rows at any positions of the source, in any of its passes."""
        selection, total = self.source.selection, self.source.reader.num_rows
        rows = np.concatenate([selection.rows(total, positions, epoch, turn) for turn, positions in passes])
        keys = np.array([self.key(epoch, turn) for turn, _ in passes], np.uint64)
        keys = keys.repeat([len(positions) for _, positions in passes])
        return Span.of(self.stored.take(rows), rows, keys, self.infos, self.number)


class _Load:
    """The window at a position, read in a thread of its own or in the one that first needs it."""

    running: set["_Load"] = set()  # noqa: RUF012

    def __init__(self, stored: StoredRows, windows: Windows, position: int) -> None:
        self._stored, self._windows, self.position = stored, windows, position
        self._thread: threading.Thread | None = None
        self._cancelled = False
        self._error: Exception | None = None
        self.window: Window

    def begin(self) -> "_Load":
        self._thread = threading.Thread(target=self._run_aside, name="streamds-read-ahead", daemon=True)
        self.running.add(self)
        self._thread.start()
        return self

    def finish(self) -> "_Load":
        if self._thread is None:
            self._run()
        else:
            self._thread.join()
        if self._error is not None:
            raise self._error
        return self

    def cancel(self, patience: float = 0.0) -> None:
        self._cancelled = True
        if self._thread is not None and patience > 0:
            self._thread.join(patience)

    def _run_aside(self) -> None:
        try:
            self._run()
        except Exception as error:
            self._error = error
        finally:
            self.running.discard(self)

    def _run(self) -> None:
        self.window = self._windows.at(self.position)
        blocks = self.window.blocks
        keys = list(zip(blocks.shard.tolist(), blocks.number.tolist(), strict=True))
        self._parts: list[Arrays] = []
        pending: list[Arrays] = []
        part_ends, size, rows = [0], 0, 0
        shapes = zip(blocks.skipped.tolist(), blocks.rows.tolist(), blocks.size.tolist(), strict=True)
        for block, (skipped, count, block_size) in zip(self._stored.blocks(keys), shapes, strict=True):
            if self._cancelled:
                return
            pending.append({name: array.slice(skipped, count) for name, array in block.items()})
            size, rows = size + block_size, rows + count
            if size >= _PART_BYTES or rows == self.window.stop - self.window.start:
                self._parts.append(join(pending))
                part_ends.append(rows)
                pending, size = [], 0
        self._part_starts = np.array(part_ends)
        self._order = self.window.order()
        self._rows = ranges(blocks.first_row, blocks.rows)

    def pick(self, positions: np.ndarray) -> tuple[Arrays, np.ndarray]:
        chosen = self._order[positions - self.window.start]
        owners = np.searchsorted(self._part_starts, chosen, "right") - 1
        return gather(self._parts, owners, chosen - self._part_starts[owners]), self._rows[chosen]


@atexit.register
def _stop_reading() -> None:
    # A thread caught inside Arrow as the interpreter ends can abort the process. One stalled on a socket cannot.
    deadline = time.monotonic() + 1
    for load in list(_Load.running):
        load.cancel()
    for load in list(_Load.running):
        load.cancel(deadline - time.monotonic())


class Fetcher:
    def __init__(self, leaf: Leaf, epoch: int, lanes: int) -> None:
        self._leaf, self._epoch, self._lanes = leaf, epoch, lanes
        self._range = leaf.source.windowed_rows
        self._piece: Piece | None = None
        self._windows: Windows
        self._current: _Load | None = None
        self._next: _Load | None = None
        self.windows_entered = 0

    def expect(self, piece: Piece, position: int) -> None:
        """Begin the first read, so that the sources of a mixture do not wait for one another."""
        if self._piece is None and self._range is not None:
            self._enter(piece, self._range)
            self._next = _Load(self._leaf.stored, self._windows, position).begin()

    def span(self, asked: Sequence[tuple[Piece, np.ndarray]]) -> Span:
        """The rows at rising positions of some pieces."""
        if self._range is None:
            return self._leaf.take(self._epoch, [(piece.plain_turn, self._scattered(piece, at)) for piece, at in asked])
        return Span.join([span for piece, at in asked for span in self._from_windows(piece, at, self._range)])

    def _from_windows(self, piece: Piece, positions: np.ndarray, source_rows: range) -> Iterator[Span]:
        if piece != self._piece:
            self._enter(piece, source_rows)
        leaf = self._leaf
        while len(positions):
            load = self._load_at(piece, int(positions[0]))
            inside = int(np.searchsorted(positions, load.window.stop))
            arrays, rows = load.pick(positions[:inside])
            del load  # The next window must not arrive while this one is still held here.
            yield Span.of(arrays, rows, leaf.key(self._epoch, piece.plain_turn), leaf.infos, leaf.number)
            positions = positions[inside:]

    def _scattered(self, piece: Piece, positions: np.ndarray) -> np.ndarray:
        # With no windows to keep to, the shuffle is a true one.
        if piece.shuffle is None:
            return piece.low + positions
        key = derive("shuffle", piece.shuffle.key, (self._epoch, piece.plain_turn))
        return permute(key, self._leaf.source.count, piece.low + positions)

    def _enter(self, piece: Piece, rows: range) -> None:
        self.close()
        self._piece, moment = piece, (self._epoch, piece.plain_turn)
        positions, in_order = range(piece.low, piece.high), int(_IN_ORDER_BYTES * portion(len(self._leaf.infos))) + 1
        self._windows = Windows(self._leaf.source.reader, rows, piece.shuffle, moment, self._lanes, positions, in_order)

    def _load_at(self, piece: Piece, position: int) -> _Load:
        if self._current is not None and position < self._current.window.stop:
            # Only from the second visit on, so that a mere peek fetches one window.
            if self._next is None and self._current.window.stop < piece.high - piece.low:
                self._next = _Load(self._leaf.stored, self._windows, self._current.window.stop).begin()
            return self._current
        was_reading, self._current = self._current is not None, None
        load, self._next = self._next, None
        if load is None or position >= load.finish().window.stop:
            load = _Load(self._leaf.stored, self._windows, position).finish()
        self._current = load
        self.windows_entered += 1
        return self._load_at(piece, position) if was_reading else load

    def close(self) -> None:
        if self._next is not None:
            self._next.cancel()
        self._current = self._next = None
