"""The one ordered map: work is begun ahead, anywhere, and its results are given in the order of the items."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import Any, Protocol, TypeVar

from streamds.concurrency.background import BackgroundTask
from streamds.concurrency.forking import new_lock

Item = TypeVar("Item")
Result = TypeVar("Result", covariant=True)


class Pending(Protocol[Result]):
    """Work that has been begun, such as a ``Future``, a request to a store, or a job in a child process."""

    def result(self) -> Result: ...
    def cancel(self) -> object: ...


def ordered_map(
    begin: Callable[[Item], Pending[Result]],
    items: Iterable[Item],
    has_room: Callable[[Sequence[Item]], bool],
    eager: bool = False,
) -> Generator[tuple[Item, Result], None, None]:
    """Each item with its result. An error is raised at its item's turn. Closing cancels what is still under way.

    Args:
        has_room: Given the one or more items under way, whether to begin another.
        eager: Begin work now, and again before each result is given. Otherwise that waits until a result is asked for.
    """
    waiting, under_way, work = iter(items), deque[Item](), deque[Pending[Result]]()

    def fill() -> None:
        while (not under_way or has_room(under_way)) and (following := list(islice(waiting, 1))):
            work.append(begin(following[0]))
            under_way.append(following[0])

    def results() -> Generator[Any, None, None]:
        process = os.getpid()
        try:
            if eager:
                fill()
                yield None
            while True:
                if process != os.getpid():  # The threads that were at work on these did not come along in the fork.
                    process = os.getpid()
                    work.clear()
                    work.extend(map(begin, under_way))
                fill()
                if not work:
                    return
                done = [(under_way[0], work[0].result())]
                del under_way[0], work[0]
                if eager:
                    fill()
                yield done.pop()  # No name here keeps the result alive while the caller has it.
        finally:
            while work:  # The last first, or threads that are freed would begin on those that are still queued.
                work.pop().cancel()

    generator = results()
    if eager:
        next(generator)
    return generator


def in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int = 1
) -> Generator[Result, None, None]:
    """``map`` on so many threads, with at most ``ahead`` more items under way than there are threads.

    >>> list(in_threads(abs, [-1, 2, -3], threads=2))
    [1, 2, 3]
    """
    if threads < 2:
        yield from map(function, items)
        return
    pool = ThreadPool(threads)
    for _, result in ordered_map(
        lambda item: pool.submit(partial(function, item)), items, lambda begun: len(begun) < threads + ahead
    ):
        yield result


class ThreadPool:
    """Runs jobs in the order given, on up to ``size`` threads. A thread lives only while there are jobs for it.

    Unlike ``ThreadPoolExecutor``, it needs no closing, works after a fork, and lets a process with a stalled job exit.
    """

    def __init__(self, size: int) -> None:
        self.size, self._lock = size, new_lock()
        self._waiting: deque[tuple[Callable[[], object], Future]] = deque()
        self._threads: set[threading.Thread] = set()

    def submit(self, run: Callable[[], Result]) -> Future[Result]:
        job: Future[Result] = Future()
        with self._lock:
            self._waiting.append((run, job))
            self._threads = {thread for thread in self._threads if thread.is_alive()}  # None survives a fork.
            if len(self._threads) < self.size:
                self._threads.add(BackgroundTask(self._serve).thread)
        return job

    def _serve(self, stop: threading.Event) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._threads.discard(threading.current_thread())
                    return
                run, job = self._waiting.popleft()
            if stop.is_set():
                job.cancel()
            if job.set_running_or_notify_cancel():
                try:
                    job.set_result(run())
                except BaseException as error:  # A panic in Rust is no Exception.
                    job.set_exception(error)
