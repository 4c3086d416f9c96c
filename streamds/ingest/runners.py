"""Where the tasks of a conversion run: in this process, in worker processes that it starts, or on a Ray cluster."""

import multiprocessing
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import wait
from typing import Any, TypeVar

from streamds.concurrency.ordered import ordered_map
from streamds.concurrency.processes import Child, Job, may_have_children, stop
from streamds.cores import usable_cores
from streamds.errors import StreamdsError, needs_extra
from streamds.storage.faults import Interrupted

T = TypeVar("T")

_GRACE_SECONDS = 5


class TaskRunner:
    """Runs each task at once, in this process. Subclasses run ``size`` at a time elsewhere."""

    size = 1

    def run(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        """The tasks' results, in order. A task is taken only when there is room, since it may carry data."""
        return (task() for task in tasks)

    def close(self) -> None:
        """Stop whatever still runs."""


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

    def run(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        # Tasks differ much in length, so any number may overtake a slow one.
        jobs = map(self.submit, tasks)
        return (result for _, result in ordered_map(lambda job: job, jobs, lambda begun: not begun[0].done()))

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


class RayRunner(TaskRunner):
    """Uses the cluster that this process has joined, else the one at RAY_ADDRESS, else the one on this machine."""

    def __init__(self, workers: int | None) -> None:
        try:
            import ray

            self._joined_here = not ray.is_initialized()
            if self._joined_here:
                ray.init(address="auto", logging_level="error")
        except ImportError:
            raise StreamdsError(needs_extra("The ray engine", "ray")) from None
        except ConnectionError:
            raise StreamdsError(
                "There is no Ray cluster to run on. Set RAY_ADDRESS, start one with `ray start --head`, or call "
                "ray.init() first. On one machine, the default engine uses all cores already."
            ) from None
        self._ray, self._workers, self._running = ray, workers, list[Any]()

    @property
    def size(self) -> int:  # type: ignore[override]
        return self._workers or max(int(self._ray.cluster_resources().get("CPU", 0)), 1)

    def run(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        ray, begun, remote = self._ray, deque[Any](), self._ray.remote(_call)
        try:
            for task in tasks:
                # Tasks that wait are what makes an autoscaler add machines.
                if len(self._running) >= (self._workers or 2 * self.size):
                    self._running = ray.wait(self._running)[1]
                begun.append(remote.remote(task, None))
                self._running.append(begun[-1])
                while begun[0] not in self._running:
                    yield ray.get(begun.popleft())
            yield from map(ray.get, begun)
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), StreamdsError):  # Ray wraps it in a traceback.
                raise cause from None
            raise Interrupted(f"A task failed on Ray. Does each node have this version of streamds?\n{error}") from None

    def close(self) -> None:
        # Ray can abort this process if a task is cancelled just as it ends. So short tasks are let finish.
        if self._running:
            for reference in self._ray.wait(self._running, num_returns=len(self._running), timeout=_GRACE_SECONDS)[1]:
                self._ray.cancel(reference, force=True)
        if self._joined_here:
            self._ray.shutdown()


def _call(task: Callable[[], T], report: object) -> T:
    return task()
