"""The flow that groups rows into batches."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from streamds.arguments import describe_size
from streamds.columns.bad_rows import with_faults
from streamds.columns.span import BAD, Span
from streamds.order.quotas import ENDLESS
from streamds.plan.backlog import Backlog
from streamds.plan.chunk import Chunk, rest_of_group
from streamds.plan.cursors import Cursor, NoCursor
from streamds.plan.flows.base import UnaryFlow
from streamds.plan.isolation import Work
from streamds.plan.lane import Lane
from streamds.plan.pipeline import Inputs, Pipeline
from streamds.recipe.counters import Counters
from streamds.recipe.stage import LARGE_GROUP_BYTES, BatchStage


@dataclass(frozen=True, eq=False)
class Batches(UnaryFlow):
    """Decides which rows form each batch. Padding waits until a batch is known to be wanted.

    Batches of consecutive rows use the input's cursor as it is.
    """

    stage: BatchStage

    @property
    def seekable(self) -> bool:
        return self.input.seekable and self.stage.size is not None

    @property
    def strides(self) -> bool:
        return self.input.strides and self.stage.group_rows is None

    def count(self, lane: Lane) -> int | None:
        rows, size = self.input.count(lane), self.stage.size
        if rows is None or rows == ENDLESS or size is None:
            return super().count(lane)
        return rows // size if self.stage.drop_last else -(-rows // size)

    def seek(self, lane: Lane, items: int) -> Cursor:
        rows, size = self.stage.group_rows, self.stage.size or 1
        return self._seek_in_groups(lane, items, rows, rows // size) if rows else self.input.seek(lane, items * size)

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        if self.stage.group_rows is None:
            yield from self._in_order(lane, self.input.backlog(lane, cursor))
            return
        assert "done" in cursor and "input" in cursor
        done = cursor["done"]
        for group in self.input.backlog(lane, cursor["input"]).groups(self.stage.group_rows):
            if group.span.size > LARGE_GROUP_BYTES:
                lane.counters.notices["large window"] = (
                    f"batch holds {len(group):,} rows at once, which take {describe_size(group.span.size)}. For less "
                    "memory, lower window=; or use decode, and bucket by a stored column such as a duration."
                )
            if rows := self._kept(lane, len(group)):
                yield from rest_of_group(group, *self._arranged(group.span.slice(0, rows), lane.counters), done)
            done = 0

    def read_every(self, lane: Lane, first: int, step: int, width: int = 1) -> Iterator[Chunk]:
        chunks = self.input.read_every(lane, first, step, self.stage.size or 1)
        return self._in_order(lane, Backlog(chunks, NoCursor()))

    def _arranged(self, span: Span, counters: Counters) -> tuple[Span, np.ndarray]:
        """A group's rows and bounds. Its bad rows come first, since all of its batches depend on which they are."""
        if BAD not in span.columns:
            with contextlib.suppress(Exception):  # It is raised again below, by the rows that are at fault.
                return self.stage.arrange(span, counters)
        faults = Work(self.stage.verb, self.stage.arrange).attempt(span, Counters()).faults
        span, size = with_faults(span, faults), self.stage.size
        holes = np.array([row for row, each in faults.items() if each.is_hole], np.int64)
        order = np.concatenate([holes, np.delete(np.arange(len(span)), holes)])
        # Where batches have one size, the holes take up places in them, so that their number stays.
        lead = min(len(holes) + (-len(holes) % size if size else 0), len(span))
        first = span.take(order[:lead])
        if lead == len(span):
            return first, np.append(np.arange(0, lead, size or lead), lead)
        rest, bounds = self.stage.arrange(span.take(order[lead:]), counters)
        starts = np.arange(0, lead, size) if size else np.zeros(1, np.int64)
        later = bounds[1:] if not size and len(bounds) > 1 else bounds
        return Span.join([first, rest]), np.concatenate([starts, lead + later]) if lead else bounds

    def _in_order(self, lane: Lane, backlog: Backlog) -> Iterator[Chunk]:
        size = self.stage.size or 1
        while held := backlog.fill(size):
            rows = held - held % size if held >= size else self._kept(lane, held)
            if not rows:
                return
            chunk, bounds = backlog.pop(rows), np.append(np.arange(0, rows, size), rows)
            yield Chunk(chunk.span, partial(_at_bound, chunk, bounds), bounds)

    def _kept(self, lane: Lane, rows: int) -> int:
        """How many of a lane's last rows are left after ``drop_last``. The others are counted."""
        dropped = rows % self.stage.size if self.stage.drop_last and self.stage.size else 0
        lane.counters.count("dropped_rows", dropped)
        return rows - dropped


@dataclass(frozen=True, eq=False)
class BatchesBeforeStages(Batches):
    """A window of buckets holds encoded images or sounds, and only a few batches at a time are decoded."""

    pipeline: Pipeline

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        return self._through_stages(lane, super().read(lane, cursor))

    def read_every(self, lane: Lane, first: int, step: int, width: int = 1) -> Iterator[Chunk]:
        return self._through_stages(lane, super().read_every(lane, first, step, width))

    def _through_stages(self, lane: Lane, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        # One job for each batch, so that a batched function gets the same rows after a resume.
        batches = (chunk.slice(at, at + 1) for chunk in chunks for at in range(len(chunk)))
        for span, batch, _ in lane.executor.results(self.pipeline, map(_job, batches), lane.counters):
            assert span is not None
            yield replace(batch, span=span)


def _job(batch: Chunk) -> tuple[Inputs, Chunk]:
    # A slice would be sent to a worker with all of the buffers that it is cut from.
    return {"": batch.span.take(np.arange(len(batch.span)))}, batch


def _at_bound(rows: Chunk, bounds: np.ndarray, items: int) -> Cursor:
    return rows.after(bounds[items])
