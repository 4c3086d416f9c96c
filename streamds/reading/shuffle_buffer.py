"""A window's rows in memory."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import ClassVar

import numpy as np
import pyarrow as pa

from streamds.columns.ragged import offsets_of
from streamds.concurrency.background import BackgroundTask
from streamds.order.windows import Window
from streamds.reading.block_cache import Arrays, BlockCache, gather
from streamds.reading.subset import Subset

_PART_BYTES = 4 << 20  # Columns are joined in parts, so that joining never doubles a window or overflows an offset.
_LONG_VALUE_BYTES = 1024  # Picking values this long out of their blocks one by one costs less than joining the blocks.
_BYTES_PER_THREAD = 2 << 20
_COPIED_AT_ONCE = 1 << 20
_VIEW = np.dtype([("length", "i4"), ("prefix", "i4"), ("buffer", "i4"), ("offset", "i4")])
_INLINE_BYTES = 12  # A value no longer than this lies in its view, in place of the last three fields.


class _Views:
    """Text or bytes that stay in their blocks, with 16 bytes for each value that say where it lies.

    Arrow has no ``take`` for such views, so NumPy picks them. One cast then copies the values, without the GIL.
    """

    _TYPES: ClassVar[dict[pa.DataType, pa.DataType]] = {pa.string(): pa.string_view(), pa.binary(): pa.binary_view()}

    @classmethod
    def can_hold(cls, blocks: Sequence[pa.Array]) -> bool:
        return blocks[0].type in cls._TYPES and not any(block.null_count for block in blocks)

    def __init__(self, blocks: Sequence[pa.Array]) -> None:
        self._type = blocks[0].type
        joined = pa.concat_arrays(pa.chunked_array(blocks).cast(self._TYPES[self._type]).chunks)
        _, views, *self._data = joined.buffers()
        assert views is not None
        self._views = np.frombuffer(memoryview(views), _VIEW, len(joined))

    def take(self, rows: np.ndarray) -> pa.Array:
        views = self._views[rows]
        # Only the buffers that are used are handed to Arrow, so that the cost does not grow with the window.
        outside = views["length"] > _INLINE_BYTES
        used, views["buffer"][outside] = np.unique(views["buffer"][outside], return_inverse=True)
        buffers = [None, pa.py_buffer(views), *map(self._data.__getitem__, used.tolist())]
        return pa.Array.from_buffers(self._TYPES[self._type], len(rows), buffers).cast(self._type)


class WindowColumn:
    """One column of a window, built from its blocks."""

    def __init__(self) -> None:
        self._parts: list[pa.Array] = []
        self._pending: list[pa.Array] = []
        self._pending_bytes = 0
        self._is_long: bool | None = None
        self._views: _Views | None = None

    def add(self, block: pa.Array, skipped: int, rows: int) -> None:
        size = block.get_total_buffer_size()
        if self._is_long is None:
            self._is_long = size >= _LONG_VALUE_BYTES * len(block)
        (self._parts if self._is_long else self._pending).append(block.slice(skipped, rows))
        self._pending_bytes += size
        if self._pending_bytes >= _PART_BYTES:
            self._join()

    def finish(self) -> None:
        self._join()
        self._starts = offsets_of(np.array(list(map(len, self._parts))))
        if self._is_long and len(self._parts) > 1 and _Views.can_hold(self._parts):
            self._views = _Views(self._parts)

    def take(self, rows: np.ndarray) -> pa.Array:
        if len(self._parts) == 1:
            return self._parts[0].take(rows)
        if self._views is not None:
            return self._views.take(rows)
        owners = np.searchsorted(self._starts, rows, "right") - 1
        return gather(self._parts, owners, rows - self._starts[owners], one_by_one=bool(self._is_long))

    def _join(self) -> None:
        if self._pending:
            self._parts.append(pa.concat_arrays(self._pending))
        self._pending, self._pending_bytes = [], 0


class ShuffleBuffer:
    """The decoded blocks of one window, which give their rows in the window's order."""

    def __init__(self, stored: BlockCache | Subset, window: Window, stop: threading.Event, threads: int = 1) -> None:
        """Reads the window, unless it is told to ``stop``, after which it is of no use."""
        self.stop, self.start, blocks = window.stop, window.start, window.blocks
        self.size = int(blocks.size.sum())  # In stored bytes, whichever columns are read.
        self._order = window.order().astype(np.min_scalar_type(window.stop - window.start))
        self._columns: dict[str, WindowColumn] = {}
        keys = list(zip(blocks.shard.tolist(), blocks.number.tolist(), strict=True))
        threads = max(1, min(threads, len(keys), self.size // _BYTES_PER_THREAD))
        bounds = np.arange(threads + 1) * len(keys) // threads
        if stored.large_groups is not None:  # A thread that began inside one would decode all before that again.
            groups = np.searchsorted(offsets_of(stored.large_groups.rows), blocks.first_row, "right")
            bounds = np.unique([0, *np.searchsorted(groups, groups[bounds[1:] - 1], "right")])
        read = _in_threads(stored, keys, stop, bounds.tolist())
        for block, skipped, rows in zip(read, blocks.skipped.tolist(), blocks.rows.tolist(), strict=False):
            for name, array in block.items():
                self._columns.setdefault(name, WindowColumn()).add(array, skipped, rows)
        for column in self._columns.values():
            column.finish()
        self._blocks = np.arange(len(keys), dtype=np.min_scalar_type(len(keys))).repeat(blocks.rows)
        self._shifts = blocks.first_row - offsets_of(blocks.rows)[:-1]  # From a place in the window to a row's number.
        release_freed_memory(self)

    def pick(self, positions: np.ndarray) -> tuple[Arrays, np.ndarray]:
        """The columns at these positions of the piece, and the rows' numbers in their split."""
        chosen = self._order[positions - self.start].astype(np.int64)
        rows = chosen + self._shifts[self._blocks[chosen]]
        return {name: column.take(chosen) for name, column in self._columns.items()}, rows

    def drop_before(self, position: int) -> None:
        """Frees the rows before a position. They lie among the others, so those are copied out."""
        rest = self._order[position - self.start :].astype(np.int64)
        self.size = self.size * len(rest) // len(self._order)
        pieces = np.array_split(rest, min(self.size // _COPIED_AT_ONCE + 1, len(rest)))
        for name in self._columns:
            kept = WindowColumn()
            for piece in pieces:
                kept.add(self._columns[name].take(piece), 0, len(piece))
            self._columns[name] = kept
            kept.finish()
        self.start, self._order = position, np.arange(len(rest), dtype=self._order.dtype)
        # From here on each row counts as a block of its own.
        self._blocks, self._shifts = self._order, rest + self._shifts[self._blocks[rest]] - self._order
        release_freed_memory(self)


def release_freed_memory(window: ShuffleBuffer) -> None:
    """Arrow keeps what a thread has freed for that thread, but each window is read by a new one."""
    if window.size > _PART_BYTES:
        pa.default_memory_pool().release_unused()


def _in_threads(
    stored: BlockCache | Subset, keys: Sequence[tuple[int, int]], stop: threading.Event, bounds: list[int]
) -> Iterator[Arrays]:
    """The blocks in order. This thread reads the first share of them, and one more thread each of the others."""

    def share(number: int) -> Iterator[Arrays]:
        for block in stored.blocks(keys[bounds[number] : bounds[number + 1]]):
            if stop.is_set():
                return
            yield block

    def whole_share(number: int, stop: threading.Event) -> deque[Arrays]:
        return deque(share(number))

    others = [BackgroundTask(partial(whole_share, number), stop) for number in range(1, len(bounds) - 1)]
    try:
        yield from share(0)
        for other in others:
            blocks = other.result()
            while blocks:
                yield blocks.popleft()
    except (Exception, KeyboardInterrupt):
        stop.set()
        raise
