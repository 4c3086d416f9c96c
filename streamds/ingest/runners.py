"""Where the tasks of a conversion run: in this process, or in worker processes that it starts."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from multiprocessing.connection import wait
from typing import Any, TypeVar

from streamds.concurrency.ordered import ordered_map
from streamds.concurrency.processes import Child, Job, may_have_children, stop
from streamds.cores import usable_cores
from streamds.ingest.files import Interrupted

T = TypeVar("T")


class TaskRunner:
    """Runs each task at once, in this process. Subclasses run ``size`` at a time elsewhere."""

    size = 1

    def submit(self, task: Callable[[], T]) -> Any:
        """Something like a Future. Waits until there is room, so that tasks, which may carry data, do not pile up."""
        future: Future[T] = Future()
        future.set_result(task())
        return future

    def close(self) -> None:
        """Stop whatever still runs."""

    def run(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        """The tasks' results, in order. Tasks differ much in length, so any number may overtake a slow one."""
        jobs = map(self.submit, tasks)
        return (result for _, result in ordered_map(lambda job: job, jobs, lambda begun: not begun[0].done()))


def local_runner(workers: int | None, size: int) -> TaskRunner:
    """``workers`` processes, or by default as many as repay their start on ``size`` bytes of input."""
    if workers is None:
        workers = min(usable_cores(), size // ((4 if _may_fork() else 32) << 20))
    return _ProcessRunner(workers) if workers > 1 else TaskRunner()


def _may_fork() -> bool:
    """A fork starts at once, but a lock held by a thread that we do not know would stay taken in it for ever."""
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    harmless = all(thread.name == "streamds-io" or type(thread).__module__ == "tqdm._monitor" for thread in others)
    return sys.platform == "linux" and harmless and may_have_children()


class _ProcessRunner(TaskRunner):
    """Gives each worker process one task at a time."""

    def __init__(self, size: int) -> None:
        self.size, self._owner = size, os.getpid()
        self._workers: list[Any] = []

    def submit(self, task: Callable[[], T]) -> Job:
        while len(self._workers) < self.size:
            self._workers.append(_TaskWorker(_call, multiprocessing.get_context("fork") if _may_fork() else None))
        busy = [worker for worker in self._workers if worker.jobs]
        ready: list[Any] = wait(busy, None if len(busy) == self.size else 0)
        for worker in ready:
            worker.collect()
        return next(worker for worker in self._workers if not worker.jobs).submit(task)

    def close(self) -> None:
        stop(self._workers, self._owner)
        self._workers = []


class _TaskWorker(Child):
    def _died(self, how: str) -> None:
        raise Interrupted(
            f"A worker process died ({how}), perhaps for lack of memory. Run the conversion again, with fewer workers "
            "if need be: it goes on where it stopped."
        )


def _call(task: Callable[[], T], report: object) -> T:
    return task()
