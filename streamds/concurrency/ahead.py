"""Making a sequence's next items while its reader is busy with something else."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from math import inf
from typing import Generic, TypeVar

from streamds.concurrency.background import BackgroundTask
from streamds.concurrency.forking import new_lock
from streamds.concurrency.pacing import AWAY_SECONDS, pacer
from streamds.concurrency.waiting import SIGNAL_SECONDS

T = TypeVar("T")

# The thread looks for work several times between two items. Waking it would cost the reader more than an item does.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _LOOKS = 0.005, 0.05, 8
_IDLE_SECONDS = 2.0  # Then the thread ends, so that it keeps nothing alive. The next ``take`` starts another.
_RESERVE_SECONDS, _RESERVE_BYTES = 4.0, 64 << 20


class Ahead(Generic[T]):
    """Keeps up to ``room`` items ready. Either the reader or a thread makes an item, never both at once.

    A reader that finds nothing ready makes the item itself, so a quick one loses no time to handovers. ``items`` may
    give None, which means that the next item cannot be made yet.

    With ``size_of``, the pauses of a training loop also go into a *reserve* of a few seconds' items. That bridges a
    slow stretch, such as the start of a new pass.
    """

    def __init__(self, items: Iterator[T | None], room: int, size_of: Callable[[T], float] | None = None) -> None:
        self._items, self.room, self._size_of = items, room, size_of
        self.ready: deque[T] = deque()
        self._error: BaseException | None = None  # It is raised after the items that came before it.
        self._turn = new_lock()
        self._taken_at = self._interval = inf  # The second is the time between the last two takes.
        self._task: BackgroundTask[None] | None = None
        self._seen_at = -inf

    def take(self) -> T | None:
        earlier = self._taken_at
        pacer.loop_enters()
        if not self.ready:
            self._taken_at = inf  # So the thread begins nothing more.
            while not self._turn.acquire(timeout=SIGNAL_SECONDS):
                pass
            try:
                if not self.ready and self._error is not None:
                    raise self._error
                if not self.ready and not self._make():
                    return None
            finally:
                self._turn.release()
                self._taken_at = time.monotonic()
        item, self._taken_at = self.ready.popleft(), time.monotonic()
        if self.room:
            self._interval = max(self._taken_at - earlier, 0)
            pacer.loop_leaves(hurry=0 if self.ready else min(self._interval, _IDLE_SECONDS))
            if self._task is None or not self._task.thread.is_alive():
                self._task = BackgroundTask(self._work)
        return item

    def note_reader(self) -> None:
        """The reader is at work on what it took. A thread would only compete with it for the GIL."""
        self._seen_at = time.monotonic()

    def close(self, patience: float) -> bool:
        """Stop the thread, and say whether it has let go of ``items`` within so many seconds."""
        if self._task is None or not self._task.thread.is_alive():
            return True
        self._task.stop.set()
        # The garbage collector may close from the thread itself.
        if self._task.thread is threading.current_thread() or not self._turn.acquire(timeout=patience):
            return False
        self._items = iter(())
        self._turn.release()
        return True

    def _make(self) -> bool:
        if (item := next(self._items, None)) is not None:
            self.ready.append(item)
        return item is not None

    def _work(self, stop: threading.Event) -> None:
        while not stop.wait(self._pause) and time.monotonic() - self._taken_at < _IDLE_SECONDS:
            while self._has_room and self._is_reader_away:
                pacer.give_way()
                if not self._turn.acquire(blocking=False):
                    break
                try:
                    if stop.is_set() or self._error is not None or not self._make():
                        break
                except BaseException as error:  # A panic in Rust is no Exception.
                    self._error = error
                finally:
                    self._turn.release()

    @property
    def _pause(self) -> float:
        return min(max(self._interval / _LOOKS, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    @property
    def _has_room(self) -> bool:
        ready = tuple(self.ready)
        if len(ready) < self.room:
            return True
        is_short = pacer.is_pacing and 0 < len(ready) * self._interval < _RESERVE_SECONDS
        return is_short and self._size_of is not None and sum(map(self._size_of, ready)) < _RESERVE_BYTES

    @property
    def _is_reader_away(self) -> bool:
        return time.monotonic() - max(self._taken_at, self._seen_at) > AWAY_SECONDS
