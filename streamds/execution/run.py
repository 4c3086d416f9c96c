"""The one way to run a recipe: in order, as spans or batches, or by row number."""

import threading
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from multiprocessing.context import BaseContext

import numpy as np

from streamds.columns.bad_rows import FailedRow, faults_of, sound_rows
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.execution.executor import Executor
from streamds.execution.workers import DEFAULT_LIMITS, FailureLimits
from streamds.plan.chunk import Chunk
from streamds.plan.cursors import NoCursor
from streamds.plan.flows.read import Read
from streamds.plan.lane import Lane
from streamds.plan.planner import Plan
from streamds.reading.block_cache import CACHE_BYTES
from streamds.recipe.counters import Counters
from streamds.recipe.nodes import Recipe
from streamds.stages import global_draws


class Execution:
    """A plan at work, with the executor that runs its stages and the counters that they report to.

    Workers start when they are first needed, and stop at ``close``.
    """

    def __init__(
        self,
        plan: Plan,
        workers: int = 0,
        context: BaseContext | str | None = None,
        counters: Counters | None = None,
        limits: FailureLimits = DEFAULT_LIMITS,
        seeds_globals: bool = False,
    ) -> None:
        self.plan, self.limits = plan, limits
        self.counters = counters or Counters()
        self.executor = Executor(plan.pipelines(), plan.tokenizers(), workers, context, limits, seeds_globals)

    def lane(self, number: int, epoch: int) -> Lane:
        """What the plan's flow needs in order to count, seek in and read one lane."""
        return Lane(self.plan.lanes, number, epoch, self.executor, self.counters)

    def chunks(self, epoch: int, is_sample: bool = False) -> Generator[Chunk, None, None]:
        """A whole epoch of a plan with one lane. The workers stop when it ends or is closed.

        A bad row is an error. If the caller wants only a sample of the rows, that is so only where no other is at hand.
        """
        lane, flow = self.lane(0, epoch), self.plan.flow
        try:
            for chunk in flow.read(lane, flow.seek(lane, 0)):
                self.counters.announce()
                if faults := faults_of(chunk.span):
                    if is_sample and len(sound := sound_rows(chunk.span, faults)[0]):
                        yield Chunk(sound, lambda items: NoCursor())
                        continue
                    if min(faults) and chunk.bounds is None:  # A caller that wants only the rows before is not stopped.
                        yield chunk.slice(0, min(faults))
                    raise error_of(self.plan, faults[min(faults)].bad_rows[0])
                yield chunk
        finally:
            self.close()

    def items(self, span: Span, bounds: np.ndarray | None, counters: Counters) -> Sequence[object]:
        """Part of a chunk as users get it: rows as dicts, or the batches between ``bounds``."""
        if self.plan.batching is None or bounds is None:
            return span.lazy_rows()
        began = time.perf_counter()
        earlier = global_draws.seeds_globals.set(threading.get_ident() == self.executor.loop_thread)
        try:
            batches = self.plan.batching.assemble(span, bounds, counters)
        finally:
            global_draws.seeds_globals.reset(earlier)
        counters.spend("batch", time.perf_counter() - began)
        return batches

    def close(self) -> None:
        self.executor.close()


def error_of(plan: Plan, bad: FailedRow, advice: str = "") -> StreamdsError:
    """The error of a bad row, with the file that the row was converted from if that is known."""
    origin = list(plan.sources.values())[bad.source].reader.origin_of(bad.row)
    notes = [f"Row {bad.row} came from {origin}." if origin else "", advice]
    return bad.failure.error("".join(f"\n{note}" for note in notes if note))


def spans(
    recipe: Recipe,
    *,
    columns: Iterable[str] | None = None,
    workers: int = 0,
    counters: Counters | None = None,
    identities: bool = False,
    is_sample: bool = False,
) -> Generator[Span, None, None]:
    """An epoch's rows, before they are padded into batches.

    Args:
        columns: Read and make only what these need. Spans have those of them that exist.
        identities: Bring along the hidden column ``IDENTITY``. Rows that were ever packed have none, so either all
            spans have it or none does.
        is_sample: Leave out bad rows, since any others will do.
    """
    plan = Plan(recipe.node, 1, None if columns is None else frozenset(columns), identities)
    with closing(Execution(plan, workers, counters=counters).chunks(recipe.epoch, is_sample)) as chunks:
        for chunk in chunks:
            yield chunk.span


class RowsByNumber:
    """Random access to a recipe that has one source, and only row stages."""

    def __init__(self, recipe: Recipe, columns: Iterable[str] | None = None) -> None:
        wanted, late = None if columns is None else frozenset(columns), recipe.node.traits.late
        self._plan = Plan(recipe.node, 1, wanted)
        read = self._plan.flow if late is None else self._plan.flow.inputs[0]
        assert isinstance(read, Read)
        reader = read.readers[""]
        self._reader = replace(reader, stored=reader.stored.with_cache(CACHE_BYTES))
        self._pipeline, self._epoch, self._counters = read.pipeline, recipe.epoch, Counters()
        if late is not None:
            self._pipeline = self._pipeline.then(late, wanted)

    def take(self, positions: np.ndarray) -> Span:
        """The rows at one or more positions, after all stages."""
        stored = self._reader.take(self._epoch, [((), positions)])
        span = self._pipeline({"": stored}, self._counters) or stored.slice(0, 0)
        self._counters.announce()
        if faults := faults_of(span):
            raise error_of(self._plan, faults[min(faults)].bad_rows[0])
        return span
