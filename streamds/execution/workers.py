"""Worker processes. They hold no state, so one that dies is replaced and its spans are run again.

No thread of the training process serves them: each worker queues its own jobs and results, so that the only work left
on this side is to copy bytes through a socket when it wants to.
"""

import contextlib
import gc
import multiprocessing
import os
import queue
import signal
import socket
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import NamedTuple

import cloudpickle
import numpy as np

from streamds.columns.bad_rows import Failure
from streamds.columns.span import Span
from streamds.concurrency.forking import free_output_streams
from streamds.concurrency.waiting import Wait
from streamds.errors import StreamdsError, notice, starting_workers
from streamds.execution.messages import Message, decode, encode, receive, send
from streamds.execution.status import StatusReader, StatusWriter
from streamds.plan.pipeline import Inputs, Pipeline
from streamds.recipe.counters import Counters

ATTEMPTS = 3
_START_SECONDS = 300.0  # A spawned worker has this long to import the user's script, whatever the timeout.

Outcome = tuple[Span | None, Counters, float]  # A job's output, what its stages counted, and the seconds it took.

_parent_ends: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_parent_ends() -> None:
    # A worker learns of its parent's death from the end of its socket, which no other child may hold open.
    for end in list(_parent_ends):
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_parent_ends)


class Limits(NamedTuple):
    """What a run bears with. ``Loader`` documents both."""

    skip_errors: int = 0
    worker_timeout: float | None = None


DEFAULT_LIMITS = Limits()


def run_job(pipeline: Pipeline, inputs: Inputs, skip_errors: int, on_stage: Callable[[str], None]) -> Outcome:
    # The seconds decide the size of later spans. A built-in stage waits only for the processor or for a lock, and
    # smaller spans would make that worse. A user's function may wait for anything.
    clock = time.perf_counter if pipeline.runs_user_code else time.thread_time
    counters, began = Counters(), clock()
    return pipeline(inputs, counters, skip_errors, on_stage), counters, clock() - began


def rows_of(inputs: Inputs) -> str:
    """Which rows a job is for."""
    first, *others = inputs.values()
    return first.describe() + (f", and {sum(map(len, others))} rows of other tasks" if others else "")


@dataclass(eq=False)
class Job:
    """A span that was sent to a worker. The request is kept until the reply comes, in case the worker dies."""

    request: Message
    pipeline: Pipeline
    rows: str  # Which rows these are, for an error message.
    worker: "_Worker"
    attempts: int = 1
    reply: Message | None = None

    def result(self) -> Outcome:
        while self.reply is None:
            self.worker.collect()
        outcome: Outcome | Failure = decode(self.reply)
        if isinstance(outcome, Failure):
            raise outcome.error()
        return outcome

    def cancel(self) -> None:
        """A job that has been sent runs all the same."""


class _Pipelines:
    """Forked workers inherit these as they are. For the others they travel by cloudpickle, lambdas and all."""

    def __init__(self, pipelines: Sequence[Pipeline]) -> None:
        self.pipelines = pipelines

    def __reduce__(self) -> tuple[Callable[[bytes], object], tuple[bytes]]:
        try:
            return cloudpickle.loads, (cloudpickle.dumps(_SentPipelines(self.pipelines)),)
        except Exception as error:
            raise StreamdsError(
                f"A function of this stream cannot be sent to a worker ({type(error).__name__}: {error}). Open files "
                'and locks inside the function, or use multiprocessing_context="fork" or num_workers=0.'
            ) from error


@dataclass
class _SentPipelines:
    """What ``_Pipelines`` arrives as."""

    pipelines: Sequence[Pipeline]


class _Worker:
    """The training process's side of one worker process."""

    def __init__(self, context: BaseContext, pipelines: _Pipelines, counters: Counters, limits: Limits) -> None:
        self._context, self._pipelines, self._counters, self._limits = context, pipelines, counters, limits
        self.jobs: deque[Job] = deque()
        self.is_stopped = False  # For good. A thread that still waits for a reply must not replace the process.
        self._start()

    @starting_workers()
    def _start(self) -> None:
        (self._socket, far_end), (status, far_status) = socket.socketpair(), socket.socketpair()
        _parent_ends.update([self._socket, status])
        self._status = StatusReader(status)
        self._timed_out: str | None = None  # Where the process stood when it was killed for taking too long.
        with far_end, far_status:
            for end in (self._socket, far_end):
                end.setblocking(True)
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            new_process = self._context.Process  # type: ignore[attr-defined]  # The stubs lack it on the base class.
            arguments = far_end, far_status, self._pipelines, self._limits.skip_errors
            self._process = new_process(target=_serve, args=arguments, daemon=True)
            self._process.start()

    def send(self, job: Job) -> None:
        try:
            with self._waiting():
                send(self._socket, job.request)
        except OSError:
            self._process.kill()  # ``collect`` will find it dead.

    def collect(self) -> None:
        """Receive the oldest job's reply, or replace a dead process."""
        with self._waiting():
            reply = receive(self._socket)
        self._status.read()
        if reply is not None:
            self.jobs.popleft().reply = reply
            return
        if self.is_stopped:
            raise StreamdsError("The workers have been stopped.")
        self._process.join(1)
        job, timeout = self.jobs[0], self._limits.worker_timeout
        if job.attempts == ATTEMPTS and self._timed_out is not None:
            raise StreamdsError(
                f"A worker took longer than worker_timeout={timeout:g} s, {ATTEMPTS} times, {self._task()}. If that "
                f"work is only slow, raise worker_timeout. {self._timed_out}"
            )
        if job.attempts == ATTEMPTS:
            code = self._process.exitcode
            how = f"exit code {code}" if code is None or code >= 0 else signal.Signals(-code).name
            raise StreamdsError(
                f"A worker died {ATTEMPTS} times ({how}) {self._task()}. SIGKILL usually means that memory ran out; "
                'spawned workers also need the script\'s `if __name__ == "__main__":` guard. '
                "Run with num_workers=0 to see the fault in this process."
            )
        job.attempts += 1
        self._counters.count("worker_restarts", 1, "A worker died. It was replaced, and its rows are being made again.")
        self.kill()
        self.reap()
        self._start()
        for job in self.jobs:
            self.send(job)

    def _waiting(self) -> Wait:
        """Killing the process ends a wait for it, since its end of the socket closes."""
        return Wait(self._describe, timeout=self._limits.worker_timeout, give_up=self._give_up)

    def _task(self) -> str:
        job = self.jobs[0]
        return f"in {self._status.stage or ', '.join(dict.fromkeys(job.pipeline.verbs))}, on {job.rows}"

    def _describe(self, waited: str) -> str:
        where = self._status.where(self._process.pid)
        advice = "To have such a worker replaced, give the Loader worker_timeout=. "
        return (
            f"Waited {waited} for worker {self._process.pid}, which is {self._task()}. "
            f"{advice if self._limits.worker_timeout is None else ''}{where}"
        )

    def _give_up(self, waited: float) -> bool:
        process = self._process
        self._status.read()
        if self._status.stage is None and self._context.get_start_method() != "fork" and waited < _START_SECONDS:
            return False
        self._timed_out = self._status.where(process.pid)
        notice(f"Worker {process.pid} has passed worker_timeout {self._task()}, and is ended. {self._timed_out}")
        process.kill()
        return True

    def kill(self) -> None:
        self._process.kill()
        self._socket.close()
        self._status.channel.close()

    def reap(self) -> None:
        self._process.join()
        self._process.close()


class WorkerPool:
    """Worker processes that all know the same pipelines. They stop at ``close``, or when the pool is collected."""

    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        size: int,
        context: BaseContext | str | None,
        counters: Counters,
        limits: Limits,
    ) -> None:
        if multiprocessing.current_process().daemon:
            raise StreamdsError("A worker process cannot have workers of its own. Use num_workers=0 here.")
        if context is None or isinstance(context, str):
            # Asking for the default context would fix it, and a later ``set_start_method`` would then fail.
            method = context or multiprocessing.get_start_method(allow_none=True)
            context = multiprocessing.get_context(method or multiprocessing.get_all_start_methods()[0])
        self._numbers = {pipeline: number for number, pipeline in enumerate(pipelines)}
        self._workers: deque[_Worker] = deque()
        self.close = weakref.finalize(self, _stop, self._workers, os.getpid())
        try:
            for _ in range(size):
                self._workers.append(_Worker(context, _Pipelines(pipelines), counters, limits))
        except BaseException:
            self.close()  # The error's traceback would keep those that did start, and their open files.
            raise

    def submit(self, pipeline: Pipeline, inputs: Inputs) -> Job:
        self._workers.rotate()
        worker = min(self._workers, key=lambda worker: len(worker.jobs))
        job = Job(encode((self._numbers[pipeline], inputs)), pipeline, rows_of(inputs), worker)
        worker.jobs.append(job)
        worker.send(job)
        return job


def _stop(workers: deque[_Worker], owner: int) -> None:
    if os.getpid() == owner:
        for worker in workers:
            worker.is_stopped = True
            worker.kill()
        for worker in workers:
            worker.reap()


def _serve(
    channel: socket.socket, status_channel: socket.socket, pipelines: _Pipelines | _SentPipelines, skip_errors: int
) -> None:
    """A worker's life. Threads receive and send, so that neither side waits on a full socket while a job runs."""
    _reset_inherited_settings()
    status = StatusWriter(status_channel)
    channel.setblocking(True)
    requests: queue.SimpleQueue[Message] = queue.SimpleQueue()
    replies: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def listen() -> None:
        while (request := receive(channel)) is not None:
            requests.put(request)
        os._exit(0)

    def answer() -> None:
        try:
            while True:
                send(channel, replies.get())
        finally:
            os._exit(0)

    for loop in (listen, answer):
        threading.Thread(target=loop, daemon=True).start()
    while True:
        try:
            number, inputs = decode(requests.get())
            reply = encode(run_job(pipelines.pipelines[number], inputs, skip_errors, status.report))
        except StreamdsError as error:
            reply = encode(Failure(error))
        except Exception as error:
            wrapped = StreamdsError(f"A worker failed: {type(error).__name__}: {error}")
            wrapped.__cause__ = error
            reply = encode(Failure(wrapped))
        for stream in (sys.stdout, sys.stderr):  # Workers end by being killed, which flushes nothing.
            if stream is not None:
                stream.flush()
        status.report("")
        replies.put(reply)


def _reset_inherited_settings() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent stops its workers.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.setswitchinterval(0.001)  # The parent waits while ``listen`` waits for the GIL.
    with contextlib.suppress(AttributeError, OSError):  # Else, on waking, it would push the training loop off its core.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.freeze()  # A collection would touch, and so copy, every page that a forked worker shares with its parent.
    free_output_streams()
    # Else forked workers would all draw alike from the global generators. Seeding NumPy's would need its lock.
    np.random.set_bit_generator(np.random.MT19937())  # type: ignore[attr-defined]  # The stubs leave it out.
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)
        torch.default_generator.seed()
