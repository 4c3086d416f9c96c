"""Where spans are worked on: in this process, or in workers, with results in the order asked for."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from streamds.runtime.work import Inputs, Work
from streamds.runtime.workers import Job, Pool, run
from streamds.stages.span import Span
from streamds.stages.stage import Tally

if TYPE_CHECKING:
    from streamds.text import Tokenizer

JOBS_PER_WORKER = 3

Note = TypeVar("Note")


class Workshop:
    def __init__(
        self, works: Sequence[Work] = (), tokenizers: Sequence["Tokenizer"] = (), workers: int = 0, context: Any = None
    ) -> None:
        self._works = [work for work in works if not work.is_light]
        self.workers = workers if self._works else 0
        self._tokenizers, self._context = tokenizers, context
        self._pool: Pool | None = None

    def results(
        self, work: Work, orders: Iterable[tuple[Inputs, Note]], tally: Tally, eager: bool = True
    ) -> Iterator[tuple[Span | None, Note, float]]:
        """Each order's output, its note, and the seconds it took.

        Unless ``eager``, the queue fills gradually, so that the first result does not wait for later orders' inputs.
        """
        if not self.workers or work.is_light:
            for inputs, note in orders:
                span, counted, seconds = run(work, inputs)
                tally.add(counted)
                yield span, note, seconds
            return
        if self._pool is None:  # Before any reading: a fork is safest while few threads run.
            for tokenizer in self._tokenizers:
                tokenizer.prepare()
            self._pool = Pool(self._works, self.workers, self._context, tally)
        pool, waiting = self._pool, iter(orders)
        jobs: deque[tuple[Job, Note]] = deque()
        depth = self.workers + 1 if eager else 1
        while True:
            while len(jobs) < depth and (order := next(waiting, None)) is not None:
                jobs.append((pool.submit(work, order[0]), order[1]))
            if not jobs:
                return
            depth = min(depth + 1, JOBS_PER_WORKER * self.workers)
            job, note = jobs.popleft()
            span, counted, seconds = job.result()
            tally.add(counted)
            yield span, note, seconds

    def close(self) -> None:
        """Stop the workers. They start again when they are next needed, but ``results`` under way cannot go on."""
        if self._pool is not None:
            pool, self._pool = self._pool, None
            pool.close()
