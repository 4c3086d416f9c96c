"""Where spans are worked on: here, in a thread, or in workers, with results in the order asked for."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from multiprocessing.context import BaseContext
from typing import TYPE_CHECKING, NamedTuple, Protocol

from streamds.columns.span import Span
from streamds.cores import usable_cores
from streamds.execution.workers import DEFAULT_LIMITS, Limits, Outcome, WorkerPool, rows_of, run_job
from streamds.forking import new_lock
from streamds.plan.lane import Note
from streamds.plan.pipeline import Inputs, Pipeline
from streamds.reading.background import BackgroundTask
from streamds.recipe.counters import Counters
from streamds.waiting import Wait, where_thread_stands

if TYPE_CHECKING:
    from streamds.text import Tokenizer

JOBS_PER_WORKER = 3


class _Pending(Protocol):
    def result(self) -> Outcome: ...


def _run_here(pipeline: Pipeline, skip_errors: int, inputs: Inputs) -> Outcome:
    """Run a job in this thread, with a notice if it takes long."""
    thread, verbs = threading.get_ident(), ["reading"]

    def describe(waited: str) -> str:
        return (
            f"After {waited}, {verbs[-1]} is still at work on {rows_of(inputs)}. It stands here, innermost call "
            f"first:\n{where_thread_stands(thread)}"
        )

    with Wait(describe):
        return run_job(pipeline, inputs, skip_errors, verbs.append)


class _InlineJob(NamedTuple):
    """A job that runs in the caller's thread, which is where users' functions expect to be."""

    run: Callable[[Inputs], Outcome]
    inputs: Inputs

    def result(self) -> Outcome:
        return self.run(self.inputs)


class _ThreadQueue:
    """Jobs that run one after another in a thread. Built-in stages spend much of their time without the GIL."""

    def __init__(self, run: Callable[[Inputs], Outcome]) -> None:
        self._run, self._lock = run, new_lock()
        self._jobs: deque[tuple[Inputs, Future[Outcome]]] = deque()  # The thread lives while there are any.

    def submit(self, inputs: Inputs) -> Future[Outcome]:
        job: Future[Outcome] = Future()
        with self._lock:
            self._jobs.append((inputs, job))
            if len(self._jobs) == 1:
                BackgroundTask(self._serve)
        return job

    def _serve(self, stop: threading.Event) -> None:
        while True:
            inputs, job = self._jobs[0]
            try:
                if stop.is_set():
                    job.cancel()
                else:
                    job.set_result(self._run(inputs))
            except BaseException as error:  # A panic in Rust is no Exception.
                job.set_exception(error)
            with self._lock:
                self._jobs.popleft()
                if not self._jobs:
                    return


class Executor:
    """Runs a plan's pipelines on spans, each in the cheapest place.

    With workers, all but light pipelines go to them. Without, built-in stages run in a thread, and light pipelines and
    users' functions in the caller's.
    """

    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        tokenizers: Sequence["Tokenizer"],
        workers: int = 0,
        context: BaseContext | str | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        self._pipelines = [pipeline for pipeline in pipelines if not pipeline.is_light]
        self.workers = workers if self._pipelines else 0
        self.runs_user_code = any(pipeline.runs_user_code for pipeline in pipelines)
        self._tokenizers, self._context, self._limits = tokenizers, context, limits
        self._pool: WorkerPool | None = None

    def results(
        self, pipeline: Pipeline, jobs: Iterable[tuple[Inputs, Note]], counters: Counters, eager: bool = True
    ) -> Iterator[tuple[Span | None, Note, float]]:
        """Each job's output, its note, and the seconds it took.

        Unless ``eager``, the queue fills gradually, so that the first result does not wait for later jobs' inputs.
        """
        submit: Callable[[Inputs], _Pending]
        run = partial(_run_here, pipeline, self._limits.skip_errors)
        if self.workers and not pipeline.is_light:
            submit, most = partial(self._started(counters).submit, pipeline), JOBS_PER_WORKER * self.workers
        elif pipeline.is_light or pipeline.runs_user_code or usable_cores() == 1:
            submit, most = partial(_InlineJob, run), 1
        else:
            submit, most = _ThreadQueue(run).submit, JOBS_PER_WORKER
        waiting, depth = iter(jobs), min(self.workers + 1, most) if eager else 1
        running: deque[tuple[_Pending, Note]] = deque()
        while True:
            while len(running) < depth and (following := next(waiting, None)) is not None:
                inputs, note = following
                running.append((submit(inputs), note))
            if not running:
                return
            depth = min(depth + 1, most)
            job, note = running.popleft()
            span, counted, seconds = job.result()
            counters.add(counted)
            yield span, note, seconds

    def _started(self, counters: Counters) -> WorkerPool:
        if self._pool is None:  # Before any reading: a fork is safest while few threads run.
            for tokenizer in self._tokenizers:
                tokenizer.prepare()
            self._pool = WorkerPool(self._pipelines, self.workers, self._context, counters, self._limits)
        return self._pool

    def close(self) -> None:
        """Stop the workers. They start again when they are next needed, but ``results`` under way cannot go on."""
        if self._pool is not None:
            pool, self._pool = self._pool, None
            pool.close()
