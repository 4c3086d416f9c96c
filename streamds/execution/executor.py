"""Where spans are worked on: here, in a thread, or in workers, with results in the order asked for."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from multiprocessing.context import BaseContext
from typing import TYPE_CHECKING, NamedTuple

from streamds.columns.span import Span
from streamds.concurrency.forking import cached_property, new_lock
from streamds.concurrency.ordered import Pending, ThreadPool, ordered_map
from streamds.concurrency.pacing import pacer
from streamds.concurrency.waiting import Wait, where_thread_stands
from streamds.cores import cores_per_rank
from streamds.execution.workers import DEFAULT_LIMITS, FailureLimits, Outcome, WorkerPool, rows_of, run_job
from streamds.plan.lane import Note, PipelineRunner
from streamds.plan.pipeline import Inputs, Pipeline
from streamds.recipe.counters import ROWS_IN_PYTHON, Counters

if TYPE_CHECKING:
    from streamds.text import Tokenizer

JOBS_PER_WORKER = 3
_BYTES_UNDER_WAY = 256 << 20  # Large results, such as pixels, are asked for only as far as keeps the workers busy.
_SHARE_IN_PYTHON = 0.05  # A row in Python costs about as much as twenty in columns.
DEFAULT_THREADS = 4  # At most. Beyond this, the rest of a batch's way, which holds the GIL, cannot keep up.


def _run_here(pipeline: Pipeline, skip_errors: int, loop_thread: int | None, inputs: Inputs) -> Outcome:
    """Run a job in this thread, with a notice if it takes long."""
    thread, verbs = threading.get_ident(), ["reading"]

    def describe(waited: str) -> str:
        return (
            f"After {waited}, {verbs[-1]} is still at work on {rows_of(inputs)}. It stands here, innermost call "
            f"first:\n{where_thread_stands(thread)}"
        )

    def begin(verb: str) -> None:
        pacer.give_way()
        verbs.append(verb)

    with Wait(describe):
        pacer.give_way()
        return run_job(pipeline, inputs, skip_errors, begin, thread == loop_thread)


class _InlineJob(NamedTuple):
    """A job that runs in the caller's thread, which is where users' functions expect to be."""

    result: Callable[[], Outcome]

    def cancel(self) -> None:
        pass


class Executor(PipelineRunner):
    """Runs a plan's pipelines on spans, each in the cheapest place.

    Light pipelines run in the caller's thread. With worker processes, all others go to them. Without, built-in stages
    run in threads, and users' functions in the caller's. Workers that were asked for are threads too, for as long as
    their work is done without the GIL, unless a way to start processes was named. Threads cost no copies.
    """

    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        tokenizers: Sequence["Tokenizer"],
        workers: int = 0,
        context: BaseContext | str | None = None,
        limits: FailureLimits = DEFAULT_LIMITS,
        seeds_globals: bool = False,
    ) -> None:
        self._pipelines = [pipeline for pipeline in pipelines if not pipeline.is_light]
        self._asked_workers = workers if self._pipelines else 0
        self.runs_user_code = any(pipeline.runs_user_code for pipeline in pipelines)
        self._tokenizers, self._context, self._limits = tokenizers, context, limits
        self._pool: WorkerPool | None = None
        self._starting = new_lock()
        self._has_met_python = False  # Whether the rows have shown that their templates need Jinja.
        # Global generators are seeded only in this thread. If another reads a loader, this one may draw meanwhile.
        self.loop_thread = threading.get_ident() if seeds_globals else None

    @cached_property
    def _releases_gil(self) -> bool:
        """Asking loads the tokenizers' engines."""
        stages_do = all(pipeline.releases_gil for pipeline in self._pipelines)
        return stages_do and all(tokenizer.releases_gil for tokenizer in self._tokenizers)

    @property
    def workers(self) -> int:
        """The number of worker processes."""
        if self._asked_workers and self._context is None and self._releases_gil and not self._has_met_python:
            return 0
        return self._asked_workers

    @cached_property
    def _threads(self) -> ThreadPool | None:
        """Shared by all lanes. There is none where it would only take turns with the caller on one core."""
        cores = cores_per_rank()
        if cores == 1 and not self._asked_workers:
            return None
        return ThreadPool(min(cores, self._asked_workers or DEFAULT_THREADS) if self._releases_gil else 1)

    def results(
        self, pipeline: Pipeline, jobs: Iterable[tuple[Inputs, Note]], counters: Counters, eager: bool = True
    ) -> Iterator[tuple[Span | None, Note, float]]:
        """Each job's output, its note, and the seconds it took.

        Unless ``eager``, the queue fills gradually, so that the first result does not wait for later jobs' inputs.
        """
        workers, (submit, most) = self.workers, self._place(pipeline, counters)
        depth = min(workers + 1, most) if eager else 1
        outcomes = ordered_map(lambda job: submit(job[0]), jobs, lambda begun: len(begun) < depth)
        with closing(outcomes):
            for (_, note), (span, counted, seconds) in outcomes:
                pacer.give_way()
                fitting = _BYTES_UNDER_WAY // (span.size + 1) if workers and span is not None else most
                depth = min(depth + 1, most, max(fitting, workers + 1))
                counters.add(counted)
                if counted.counts[ROWS_IN_PYTHON] > _SHARE_IN_PYTHON * len(span or ()):
                    self._has_met_python = True
                if workers != self.workers:
                    workers, (submit, most) = self.workers, self._place(pipeline, counters)
                yield span, note, seconds

    def _place(self, pipeline: Pipeline, counters: Counters) -> tuple[Callable[[Inputs], Pending[Outcome]], int]:
        """How to submit a job, and how many jobs may be under way."""
        run = partial(_run_here, pipeline, self._limits.skip_errors, self.loop_thread)
        if not pipeline.is_light and self.workers:
            return partial(self._started(counters).submit, pipeline), JOBS_PER_WORKER * self.workers
        if pipeline.is_light or pipeline.runs_user_code or (threads := self._threads) is None:
            return lambda inputs: _InlineJob(partial(run, inputs)), 1
        return lambda inputs: threads.submit(partial(run, inputs)), threads.size + JOBS_PER_WORKER - 1

    def _started(self, counters: Counters) -> WorkerPool:
        with self._starting:
            if self._pool is None:  # As early as possible: a fork is safest while few threads run.
                for tokenizer in self._tokenizers:
                    tokenizer.prepare()
                self._pool = WorkerPool(self._pipelines, self.workers, self._context, counters, self._limits)
            return self._pool

    def close(self) -> None:
        """Stop the workers. They start again when they are next needed, but ``results`` under way cannot go on."""
        if self._pool is not None:
            pool, self._pool = self._pool, None
            pool.close()
