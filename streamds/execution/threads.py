"""Threads for built-in stages. They share the process's tokenizer and its table of words, and copy no span."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from streamds.concurrency.background import BackgroundTask
from streamds.concurrency.forking import new_lock
from streamds.execution.workers import Outcome


class ThreadPool:
    """Runs jobs in the order given, on up to ``size`` threads. A thread lives only while there are jobs for it."""

    def __init__(self, size: int) -> None:
        self.size, self._lock = size, new_lock()
        self._waiting: deque[tuple[Callable[[], Outcome], Future[Outcome]]] = deque()
        self._threads: set[threading.Thread] = set()

    def submit(self, run: Callable[[], Outcome]) -> Future[Outcome]:
        job: Future[Outcome] = Future()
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
