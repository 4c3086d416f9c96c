"""The flow that runs stages on another flow's rows, where they cannot be run as the rows are read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

import numpy as np

from streamds.columns.span import SLOT
from streamds.order.quotas import ENDLESS
from streamds.plan.backlog import Backlog
from streamds.plan.chunk import Chunk, place_among, rest_of_group
from streamds.plan.cursors import Cursor
from streamds.plan.flows.base import Drought, Flow, UnaryFlow
from streamds.plan.lane import Lane
from streamds.plan.pipeline import Inputs, Pipeline


@dataclass(frozen=True, eq=False)
class Apply(UnaryFlow):
    """Runs ``pipeline`` on the input's rows: on groups of a fixed size if it names one, else as they come."""

    pipeline: Pipeline
    grouper: Callable[[Backlog], Iterator[Chunk]] | None = None  # Cuts the groups, if they are not of a fixed size.

    @property
    def seekable(self) -> bool:
        return self.input.seekable and self.pipeline.one_to_one

    def aligned(self, unit: int, whole_units: bool) -> Flow:
        return replace(self, input=self.input.aligned(unit, whole_units)) if self.pipeline.one_to_one else self

    def count(self, lane: Lane) -> int | None:
        return self.input.count(lane) if self.pipeline.one_to_one else super().count(lane)

    def seek(self, lane: Lane, items: int) -> Cursor:
        rows = self.pipeline.group_rows
        return self._seek_in_groups(lane, items, rows, rows) if rows else super().seek(lane, items)

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        assert "done" in cursor and "input" in cursor
        done, is_endless = cursor["done"], self.count(lane) == ENDLESS
        # Finds the input's cursor after the last row that gave something. A mixture's cursors are costly to make.
        fruitful: Callable[[], Cursor] = partial(itemgetter("input"), cursor)
        drought, was_barren = Drought(self, lane), False
        backlog = self.input.backlog(lane, cursor["input"])
        groups = self.grouper(backlog) if self.grouper else backlog.groups(self.pipeline.group_rows)
        jobs = (self._job(lane, group) for group in groups)
        for span, group, _ in lane.executor.results(self.pipeline, jobs, lane.counters, eager=False):
            first, last = 0, len(group) - 1
            if span is not None and not self.pipeline.group_rows:
                first, last = span.marks[[0, -1], SLOT].tolist()
            if is_endless and (was_barren or span is None):
                reached = group.after(len(group) if span is None else first)
                drought.check(self.input.turns(lane, reached) - self.input.turns(lane, fruitful()), span is not None)
            was_barren = span is None
            if span is not None:
                fruitful = partial(group.after, last + 1)
            if span is not None and self.pipeline.group_rows:
                yield from rest_of_group(group, span, None, done)
            elif span is not None and done < len(span):
                yield Chunk(span, partial(_cursor_among, group, span.marks[:, SLOT].copy())).slice(done, len(span))
            done = 0

    def _job(self, lane: Lane, group: Chunk) -> tuple[Inputs, Chunk]:
        """The pipeline's input, and the group without its columns, which is kept for its cursors."""
        # A slice would be pickled with all of the buffers it is cut from.
        travels = lane.executor.workers and not self.pipeline.is_light
        span = group.span.take(np.arange(len(group))) if travels else replace(group.span, marks=group.span.marks.copy())
        span.marks[:, SLOT] = np.arange(len(span))
        return {"": span}, replace(group, span=group.span.only(()))


def _cursor_among(group: Chunk, slots: np.ndarray, items: int) -> Cursor:
    slot, done = place_among(slots, items)
    return {"input": group.after(slot), "done": done}
