"""A window's rows in memory, and the threads that read them."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import ClassVar, Generic, TypeVar

import numpy as np
import pyarrow as pa

from streamds.format.ragged import offsets_of
from streamds.order.windows import Window
from streamds.runtime.stored import Arrays, StoredRows, gather

_PART_BYTES = 32 << 20  # Columns are joined in parts, so that joining never doubles a window or overflows an offset.
_LONG_VALUE_BYTES = 1024  # Picking values this long out of their blocks one by one costs less than joining the blocks.
_BYTES_PER_THREAD = 2 << 20

T = TypeVar("T")


class Aside(Generic[T]):
    """A task in a thread of its own. It is given an event that tells it to stop."""

    running: ClassVar[set["Aside"]] = set()

    def __init__(self, task: Callable[[threading.Event], T], stop: threading.Event | None = None) -> None:
        self.stop = stop or threading.Event()
        self._error: Exception | None = None
        self.thread = threading.Thread(target=self._run, args=(task,), name="streamds-read-ahead", daemon=True)
        self.thread.start()

    def result(self) -> T:
        self.thread.join()
        if self._error is not None:
            raise self._error
        return self._result

    def _run(self, task: Callable[[threading.Event], T]) -> None:
        self.running.add(self)
        try:
            self._result = task(self.stop)
        except Exception as error:
            self._error = error
        finally:
            self.running.discard(self)


@atexit.register
def _stop_reading() -> None:
    # A thread caught inside Arrow as the interpreter ends can abort the process. One stalled on a socket cannot.
    deadline, tasks = time.monotonic() + 1, list(Aside.running)
    for task in tasks:
        task.stop.set()
    for task in tasks:
        task.thread.join(max(0.0, deadline - time.monotonic()))


class _Column:
    def __init__(self) -> None:
        self._parts: list[pa.Array] = []
        self._pending: list[pa.Array] = []
        self._pending_bytes = 0
        self._is_long: bool | None = None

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

    def take(self, rows: np.ndarray) -> pa.Array:
        if len(self._parts) == 1:
            return self._parts[0].take(rows)
        owners = np.searchsorted(self._starts, rows, "right") - 1
        return gather(self._parts, owners, rows - self._starts[owners], one_by_one=bool(self._is_long))

    def _join(self) -> None:
        if self._pending:
            self._parts.append(pa.concat_arrays(self._pending))
        self._pending, self._pending_bytes = [], 0


class HeldWindow:
    def __init__(self, stored: StoredRows, window: Window, stop: threading.Event, threads: int = 1) -> None:
        """Reads the window, unless it is told to ``stop``, after which it is of no use."""
        self.stop, self._start, blocks = window.stop, window.start, window.blocks
        self._columns: dict[str, _Column] = {}
        keys = list(zip(blocks.shard.tolist(), blocks.number.tolist(), strict=True))
        threads = max(1, min(threads, len(keys), int(blocks.size.sum()) // _BYTES_PER_THREAD))
        read = _in_threads(stored, keys, stop, threads)
        for block, skipped, rows in zip(read, blocks.skipped.tolist(), blocks.rows.tolist(), strict=False):
            for name, array in block.items():
                self._columns.setdefault(name, _Column()).add(array, skipped, rows)
        for column in self._columns.values():
            column.finish()
        order = window.order()
        self._order = order.astype(np.min_scalar_type(len(order)))
        self._block_starts, self._first_rows = offsets_of(blocks.rows), blocks.first_row

    def pick(self, positions: np.ndarray) -> tuple[Arrays, np.ndarray]:
        """The columns at these positions of the piece, and the rows' numbers in their split."""
        chosen = self._order[positions - self._start].astype(np.int64)
        blocks = np.searchsorted(self._block_starts, chosen, "right") - 1
        rows = self._first_rows[blocks] + chosen - self._block_starts[blocks]
        return {name: column.take(chosen) for name, column in self._columns.items()}, rows


def _in_threads(
    stored: StoredRows, keys: Sequence[tuple[int, int]], stop: threading.Event, threads: int
) -> Iterator[Arrays]:
    """The blocks in order. This thread reads the first share of them, and one more thread each of the others."""

    def share(number: int) -> Iterator[Arrays]:
        for block in stored.blocks(keys[len(keys) * number // threads : len(keys) * (number + 1) // threads]):
            if stop.is_set():
                return
            yield block

    others = [Aside(partial(lambda number, _: deque(share(number)), number), stop) for number in range(1, threads)]
    try:
        yield from share(0)
        for other in others:
            blocks = other.result()
            while blocks:
                yield blocks.popleft()
    except (Exception, KeyboardInterrupt):
        stop.set()
        raise
