"""Where the tasks of a conversion run: in this process, or in worker processes that it starts.

No library's pool is used. ``multiprocessing`` runs the user's main script again in each fresh process, and a script
that only converts a file rarely has a ``__main__`` guard. loky needs no guard, but starts a fresh interpreter for each
worker, which takes over a second where a fork takes 20 ms, and it leaves two resource trackers running.
"""

import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, NoReturn, TypeVar

from streamds.cores import usable_cores
from streamds.errors import StreamdsError, starting_workers
from streamds.ingest.files import Interrupted

T = TypeVar("T")

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from streamds.ingest.runners import serve_stdio; serve_stdio()"
)


class TaskRunner:
    """Runs each task at once, in this process. Subclasses run ``size`` at a time elsewhere."""

    size = 1

    def submit(self, task: Callable[[], T]) -> Future[T]:
        """Waits until there is room, so that tasks, which may carry data, do not pile up."""
        future: Future[T] = Future()
        future.set_result(task())
        return future

    def close(self) -> None:
        """Stop whatever still runs."""

    def run(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        """The tasks' results, in order."""
        running: deque[Future[T]] = deque()
        for task in tasks:
            running.append(self.submit(task))
            while running and running[0].done():
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def local_runner(workers: int | None, size: int) -> TaskRunner:
    """``workers`` processes, or by default as many as repay their start on ``size`` bytes of input."""
    if workers is None:
        workers = min(usable_cores(), size // ((4 if _may_fork() else 32) << 20))
    return _ProcessRunner(workers) if workers > 1 else TaskRunner()


def _may_fork() -> bool:
    """A fork starts at once, but a lock held by a thread that we do not know would stay taken in it for ever."""
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    harmless = all(thread.name == "streamds-io" or type(thread).__module__ == "tqdm._monitor" for thread in others)
    return sys.platform == "linux" and harmless


class _ProcessRunner(TaskRunner):
    """Gives each worker process one task at a time. A thread for each waits for the result."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._workers: list[_Worker] = []
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._waiters = ThreadPoolExecutor(size, "streamds-convert")

    def submit(self, task: Callable[[], T]) -> Future[T]:
        if not self._workers:  # All start before the first waiting thread does.
            for _ in range(self.size):
                self._workers.append(_Worker(self._workers))
                self._idle.put(self._workers[-1])
        worker = self._idle.get()
        worker.send(task)
        future = self._waiters.submit(worker.receive)
        future.add_done_callback(lambda _: self._idle.put(worker))
        return future

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        self._waiters.shutdown()
        for worker in self._workers:
            worker.release()


class _Worker:
    """A forked or a fresh process, which takes pickled tasks from one pipe and puts results in another."""

    @starting_workers()
    def __init__(self, siblings: list["_Worker"]) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        if not _may_fork():
            command = [sys.executable, "-c", _START, json.dumps(list(map(str, sys.path)))]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert self._process.stdin and self._process.stdout
            self._pid, self._tasks, self._results = self._process.pid, self._process.stdin, self._process.stdout
            return
        (task_in, task_out), (result_in, result_out) = os.pipe(), os.pipe()
        self._tasks, self._results = open(task_out, "wb"), open(result_in, "rb")  # noqa: SIM115
        with warnings.catch_warnings():  # Python counts Arrow's and NumPy's own threads too, which survive a fork.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._pid = os.fork()
        with open(task_in, "rb") as tasks, open(result_out, "wb") as results:
            if not self._pid:
                _serve(tasks, results, [end for w in (*siblings, self) for end in (w._tasks, w._results)])

    def send(self, task: Callable[[], object]) -> None:
        with contextlib.suppress(BrokenPipeError):  # ``receive`` will find it dead.
            pickle.dump(task, self._tasks, pickle.HIGHEST_PROTOCOL)
            self._tasks.flush()

    def receive(self) -> Any:
        try:
            error, result = pickle.load(self._results)
        except (EOFError, pickle.UnpicklingError):
            raise Interrupted(
                "A worker process died, perhaps for lack of memory. Run the conversion again, with fewer workers if "
                "need be: it goes on where it stopped."
            ) from None
        if error is not None:
            raise error
        return result

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            if self._process:
                self._process.kill()
                self._process.wait()
            else:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)

    def release(self) -> None:
        self._results.close()
        with contextlib.suppress(BrokenPipeError):
            self._tasks.close()


def serve_stdio() -> NoReturn:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not land among the results.
    _serve(sys.stdin.buffer, results, [])


def _serve(tasks: IO[bytes], results: IO[bytes], inherited: list[IO[bytes]]) -> NoReturn:
    try:
        for end in inherited:
            end.close()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C too, and ends its workers.
        threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
        while True:
            results.write(_reply(tasks))
            results.flush()
    finally:
        os._exit(0)  # A fork must not return into its parent's code, nor run its exit handlers.


def _reply(tasks: IO[bytes]) -> bytes:
    task = pickle.load(tasks)
    try:
        return pickle.dumps((None, task()))
    except Exception as error:
        if not isinstance(error, StreamdsError):
            error.add_note(f"In a worker process:\n{traceback.format_exc()}")
        try:
            reply = pickle.dumps((error, None))
            pickle.loads(reply)
        except Exception:
            failure = StreamdsError(f"A worker process failed:\n{''.join(traceback.format_exception(error))}")
            reply = pickle.dumps((failure, None))
        return reply


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
