"""The threads that wait for the network.

Threads, and not an event loop: beside a busy training loop each system call costs a wait for the GIL, which threads
sit out together and a loop one after another. They are daemons, so a stalled request cannot hold up exit.
"""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from streamds.concurrency.forking import new_lock

T = TypeVar("T")

CONCURRENCY = 64
IDLE_SECONDS = 10.0


class PerProcess(Generic[T]):
    """A value that each process makes for itself, since threads, locks and connections do not survive a fork."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # What a child inherits is kept, not dropped: finalizers would close connections that its parent still uses.
        self._values: dict[int, T] = {}

    def __call__(self) -> T:
        process = os.getpid()
        if process not in self._values:
            self._values.setdefault(process, self._make())
        return self._values[process]


class Mailbox(Generic[T]):
    """A queue whose ``put`` never waits, so that a finalizer may call it.

    ``queue.SimpleQueue`` is one too, but if its timeout runs out just as it wakes in vain, it waits for ever.
    """

    def __init__(self) -> None:
        self.items: deque[T] = deque()
        self._bell = new_lock()  # Released to wake one waiter.

    def put(self, item: T) -> None:
        self.items.append(item)
        self._ring()

    def get(self, timeout: float) -> T:
        """Raises ``queue.Empty`` once the time is up."""
        end = time.monotonic() + timeout
        while True:
            try:
                item = self.items.popleft()
            except IndexError:
                if not self._bell.acquire(timeout=max(0.0, end - time.monotonic())) and not self.items:
                    raise queue.Empty from None
            else:
                if self.items:  # Two rings may have counted as one.
                    self._ring()
                return item

    def _ring(self) -> None:
        with suppress(RuntimeError):
            self._bell.release()


class _IOThreads:
    """Threads start when there is work and end when there has been none for a while.

    ``ThreadPoolExecutor`` will not do: it joins its threads at exit, keeps idle ones, and has no urgent jobs.
    """

    def __init__(self) -> None:
        self._jobs: Mailbox[Callable[[], None]] = Mailbox()
        self._lock = new_lock()
        self._threads = 0
        self._unfinished = 0

    def submit(self, job: Callable[[], None], urgent: bool = False) -> None:
        """An urgent job never waits behind others. Jobs must not raise."""
        with self._lock:
            if urgent and self._unfinished >= CONCURRENCY:
                target = job  # It gets a thread of its own.
            else:
                self._unfinished += 1
                self._jobs.put(job)
                if self._threads >= min(self._unfinished, CONCURRENCY):
                    return
                self._threads += 1
                target = self._serve
        threading.Thread(target=target, name="streamds-io", daemon=True).start()

    def _serve(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=IDLE_SECONDS)()
            except queue.Empty:
                with self._lock:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self._unfinished -= 1


io_threads = PerProcess(_IOThreads)
