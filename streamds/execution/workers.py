"""The loader's worker processes. They hold no state, so one that dies is replaced and its spans are run again."""

import multiprocessing
import os
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from multiprocessing.context import BaseContext
from typing import NamedTuple

from streamds.columns.span import Span
from streamds.concurrency.forking import Lock, new_lock
from streamds.concurrency.messages import ReusedMemory
from streamds.concurrency.processes import Answer, Child, Job, may_have_children, stop
from streamds.concurrency.waiting import Wait
from streamds.errors import StreamdsError, notice
from streamds.plan.pipeline import Inputs, Pipeline
from streamds.recipe.counters import Counters
from streamds.stages.global_draws import seeds_globals

ATTEMPTS = 3
_START_SECONDS = 300.0  # A spawned worker has this long to import the user's script, whatever the timeout.

Outcome = tuple[Span | None, Counters, float]  # A job's output, what its stages counted, and the seconds it took.


class FailureLimits(NamedTuple):
    """What a run bears with. ``Loader`` documents both."""

    skip_errors: int = 0
    worker_timeout: float | None = None


DEFAULT_LIMITS = FailureLimits()


def run_job(
    pipeline: Pipeline, inputs: Inputs, skip_errors: int, on_stage: Callable[[str], None], seeds: bool
) -> Outcome:
    """With ``seeds``, the global generators are seeded for each row that a user's function sees."""
    # The seconds decide the size of later spans. A built-in stage waits only for the processor or for a lock, and
    # smaller spans would make that worse. A user's function may wait for anything.
    clock = time.perf_counter if pipeline.runs_user_code else time.thread_time
    counters, began, earlier = Counters(), clock(), seeds_globals.set(seeds)
    try:
        return pipeline(inputs, counters, skip_errors, on_stage), counters, clock() - began
    finally:
        seeds_globals.reset(earlier)


def rows_of(inputs: Inputs) -> str:
    """Which rows a job is for."""
    first, *others = inputs.values()
    return first.describe() + (f", and {sum(map(len, others))} rows of other tasks" if others else "")


def _answer(
    pipelines: Sequence[Pipeline], skip_errors: int, request: tuple[int, Inputs], report: Callable[[str], None]
) -> Outcome:
    try:
        return run_job(pipelines[request[0]], request[1], skip_errors, report, seeds=True)
    except StreamdsError:
        raise
    except Exception as error:
        raise StreamdsError(f"A worker failed: {type(error).__name__}: {error}") from error


class _Worker(Child):
    """A child that is watched while it is waited for, and replaced when it dies. A job is about its verbs and rows."""

    def __init__(
        self, answer: Answer, context: BaseContext, memory: ReusedMemory, counters: Counters, timeout: float | None
    ) -> None:
        self._counters, self._timeout = counters, timeout
        self._timed_out: str | None = None  # Where the process stood when it was killed for taking too long.
        super().__init__(answer, context, memory)

    def _died(self, how: str) -> None:
        job = self.jobs[0]
        if job.attempts == ATTEMPTS and self._timed_out is not None:
            raise StreamdsError(
                f"A worker took longer than worker_timeout={self._timeout:g} s, {ATTEMPTS} times, {self._task()}. If "
                f"that work is only slow, raise worker_timeout. {self._timed_out}"
            )
        if job.attempts == ATTEMPTS:
            raise StreamdsError(
                f"A worker died {ATTEMPTS} times ({how}) {self._task()}. SIGKILL usually means that memory ran out. "
                "Run with num_workers=0 to see the fault in this process."
            )
        self._counters.count("worker_restarts", 1, "A worker died. It was replaced, and its rows are being made again.")
        self._timed_out = None
        self._replace()

    def _waiting(self) -> Wait:
        return Wait(self._describe, timeout=self._timeout, give_up=self._give_up)

    def _task(self) -> str:
        verbs, rows = self.jobs[0].about
        return f"in {self._status.stage or ', '.join(dict.fromkeys(verbs))}, on {rows}"

    def _describe(self, waited: str) -> str:
        where = self._status.where(self._process.pid)
        return f"Waited {waited} for worker {self._process.pid}, which is {self._task()}. {where}"

    def _give_up(self, waited: float) -> bool:
        process = self._process
        self._status.read()
        if self._is_starting and waited < _START_SECONDS:
            return False
        self._timed_out = self._status.where(process.pid)
        notice(f"Worker {process.pid} has passed worker_timeout {self._task()}, and is ended. {self._timed_out}")
        process.kill()
        return True


class _SharedJob(NamedTuple):
    """A job of workers that the threads of several lanes use. One at a time talks to them."""

    job: Job
    turn: Lock

    def result(self) -> Outcome:
        with self.turn:
            return self.job.result()

    def cancel(self) -> None:
        self.job.cancel()


class WorkerPool:
    """Worker processes that all know the same pipelines. They stop at ``close``, or when the pool is collected."""

    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        size: int,
        context: BaseContext | str | None,
        counters: Counters,
        limits: FailureLimits,
    ) -> None:
        if not may_have_children():
            raise StreamdsError("A worker process cannot have workers of its own. Use num_workers=0 here.")
        if context is None or isinstance(context, str):
            # Asking for the default context would fix it, and a later ``set_start_method`` would then fail.
            method = context or multiprocessing.get_start_method(allow_none=True)
            context = multiprocessing.get_context(method or multiprocessing.get_all_start_methods()[0])
        self._numbers = {pipeline: number for number, pipeline in enumerate(pipelines)}
        self._workers: list[_Worker] = []
        self._turn = new_lock()
        self.close = weakref.finalize(self, stop, self._workers, os.getpid())
        answer, memory = partial(_answer, pipelines, limits.skip_errors), ReusedMemory()
        try:
            for _ in range(size):
                self._workers.append(_Worker(answer, context, memory, counters, limits.worker_timeout))
        except BaseException:
            self.close()  # The error's traceback would keep those that did start, and their open files.
            raise
        # Each pipeline deals its own jobs round, or one worker might get the quick ones and another the slow ones.
        self._rounds = {pipeline: cycle(self._workers) for pipeline in pipelines}

    def submit(self, pipeline: Pipeline, inputs: Inputs) -> _SharedJob:
        with self._turn:
            worker = next(self._rounds[pipeline])
            job = worker.submit((self._numbers[pipeline], inputs), about=(pipeline.verbs, rows_of(inputs)))
        return _SharedJob(job, self._turn)
