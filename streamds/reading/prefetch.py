"""When a lane reads its next window, and how many it holds. It is the same for both kinds of source."""

import threading
import time
from functools import partial
from math import inf
from typing import ClassVar, Generic, Protocol, TypeVar
from weakref import WeakSet

import pyarrow as pa

from streamds.concurrency.background import BackgroundTask
from streamds.cores import cores_per_rank
from streamds.reading.shuffle_buffer import ShuffleBuffer

_MOST_THREADS = 4  # For a window that is waited for, or is likely to be. Any other takes one.
_FULL_PORTIONS = 8
# A local window that is so small, and has lately been read so quickly, costs less to wait for than a thread does.
_QUICK_BYTES, _QUICK_SECONDS = 2 << 20, 0.015
_LARGE_BYTES = 24 << 20  # Of all sources' windows in a lane.
_LEFT_AT_READ_AHEAD = 0.2
_RELEASED_BYTES, _SOON_SECONDS = 4 << 20, 1.0

Buffer = TypeVar("Buffer", bound=ShuffleBuffer, covariant=True)


def portion(sources: int) -> float:
    """Each source's fraction of a cache or span size. Beyond eight sources, they share what eight would have."""
    return min(1.0, _FULL_PORTIONS / sources)


class Supply(Protocol[Buffer]):
    """The windows of one lane over one stretch of a source. They are asked for at rising positions, one at a time."""

    def read(self, position: int, stop: threading.Event, threads: int) -> Buffer | None:
        """The window that holds a position, or None beyond the last. Once ``stop`` is set, it is of no use."""

    def goes_on(self, position: int) -> bool:
        """Whether more may be wanted after the latest window, which ends here."""


class ReadAhead(Generic[Buffer]):
    """The window at hand, and the next one on its way. ``sources`` counts those that the lane reads."""

    _holding_two_windows: ClassVar[WeakSet["ReadAhead"]] = WeakSet()  # At most one in a process.

    def __init__(self, is_local: bool, sources: int) -> None:
        self._is_local, self._sources = is_local, sources
        self._current: Buffer | None = None
        self._next: BackgroundTask[Buffer | None] | None = None
        self._arrived_at = -inf  # When the window at hand came.
        self._is_behind = False  # Whether a window that was read ahead has had to be waited for.
        self._usual_wait = 0.0  # A moving average of the seconds taken by windows that were not read ahead.

    def follow(self, supply: Supply[Buffer], is_shuffled: bool) -> None:
        """Go on to other windows. What was learned of the source's speed is kept."""
        self.close()
        self._supply, self._is_shuffled = supply, is_shuffled

    def at(self, position: int) -> Buffer | None:
        """The window that holds a position. The caller must let go of it before it asks again."""
        if (window := self._current) is not None and position < window.stop:
            # Only from the second visit on, so that a mere peek fetches one window.
            if self._next is None and self._supply.goes_on(window.stop) and not self._is_quick(window):
                self._make_room_and_begin(window, position)
            return window
        was_reading, self._current, window = window is not None, None, None
        if was_reading and self._next is not None and self._next.thread.is_alive():
            self._is_behind = True
        window, self._next = self._next.result() if self._next else None, None
        if window is None or position >= window.stop:
            window, began = None, time.perf_counter()
            window = self._read(self._supply, position, _most_threads(), threading.Event())
            self._usual_wait += (time.perf_counter() - began - self._usual_wait) / 4
        if window is None:
            return None
        self._current = window
        self._release_freed_memory(window)
        self._arrived_at = time.monotonic()
        return self.at(position) if was_reading else window

    def begin(self, position: int) -> None:
        """Read the window that holds a position in the background."""
        threads = _most_threads() if self._is_behind and self not in self._holding_two_windows else 1
        self._next = BackgroundTask(partial(self._read, self._supply, position, threads))

    def close(self) -> None:
        if self._next is not None:
            self._next.stop.set()
        self._current = self._next = None
        self._holding_two_windows.discard(self)

    def _is_quick(self, window: ShuffleBuffer) -> bool:
        """Whether to read the window after this one only when it is needed. A mounted bucket is local but slow."""
        return self._is_local and window.size <= _QUICK_BYTES and self._usual_wait < _QUICK_SECONDS

    def _make_room_and_begin(self, window: ShuffleBuffer, position: int) -> None:
        """The next window waits until most of a large one is used and freed, unless this lane may hold two."""
        is_large = window.size * self._sources > _LARGE_BYTES
        if self._is_shuffled and is_large and not self._may_hold_two_windows():
            if window.stop - position > _LEFT_AT_READ_AHEAD * (window.stop - window.start):
                return
            window.drop_before(position)
            self._release_freed_memory(window)
        self.begin(window.stop)

    def _release_freed_memory(self, window: ShuffleBuffer) -> None:
        """Arrow keeps what a thread has freed for that thread, but each window has a new one.

        Where windows follow each other quickly, their memory is soon used again. Fresh pages would cost a sixth more.
        """
        if window.size * self._sources > _RELEASED_BYTES and time.monotonic() - self._arrived_at > _SOON_SECONDS:
            pa.default_memory_pool().release_unused()

    def _may_hold_two_windows(self) -> bool:
        """A slow source that has kept the loop waiting needs more time. Only one lane gets it, to bound the memory."""
        if self._is_behind and not self._is_local and not self._holding_two_windows:
            self._holding_two_windows.add(self)
        return self in self._holding_two_windows

    def _read(self, supply: Supply[Buffer], position: int, threads: int, stop: threading.Event) -> Buffer | None:
        try:
            window = supply.read(position, stop, threads)
        except BaseException:
            stop.set()  # So that the threads that share the work give up too.
            raise
        if window is not None:
            self._release_freed_memory(window)
        return window


def _most_threads() -> int:
    return min(cores_per_rank(), _MOST_THREADS)
