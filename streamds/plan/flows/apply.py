"""Flows that work on another flow's rows: row stages, fixed groups, packing and batching."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from streamds.columns.span import SLOT, Span
from streamds.order.quotas import ENDLESS
from streamds.plan.flows.base import Backlog, Chunk, Cursor, Flow, Lane, place_among
from streamds.plan.flows.read import most_barren_turns, nothing_to_repeat
from streamds.plan.pipeline import Inputs, Pipeline
from streamds.recipe.stage import BatchStage, CutStage


@dataclass(frozen=True, eq=False)
class UnaryFlow(Flow):
    """A flow with one input, and by default with a count that only reading tells."""

    input: Flow

    @property
    def sources(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.input.sources

    def count(self, lane: Lane) -> int | None:
        return ENDLESS if self.input.count(lane) == ENDLESS else None

    def seek(self, lane: Lane, items: int) -> Cursor:
        return {"input": self.input.seek(lane, items), "done": 0}

    def turns(self, lane: Lane, cursor: Cursor) -> int:
        return self.input.turns(lane, cursor["input"])

    def _seek_in_groups(self, lane: Lane, items: int, rows: int, outputs: int) -> Cursor:
        """The cursor after so many items, if each group of ``rows`` gives ``outputs``."""
        groups, done = divmod(items, outputs)
        return {"input": self.input.seek(lane, groups * rows), "done": done, "of": rows}


def _in_group(group: Chunk, span: Span, bounds: np.ndarray | None, done: int) -> Iterator[Chunk]:
    """What is left of a group's output. Until all of it is used, the cursor stays at the group's start."""
    start, end, rows = group.after(0), group.after(len(group)), len(group)
    total = len(span) if bounds is None else len(bounds) - 1

    def cursor_at(items: int) -> Cursor:
        return {"input": end, "done": 0} if items == total else {"input": start, "done": items, "of": rows}

    if done < total:
        yield Chunk(span, cursor_at, bounds).slice(done, total)


@dataclass(frozen=True, eq=False)
class Apply(UnaryFlow):
    """Runs ``work`` on the input's rows: on groups of a fixed size if it names one, else as they come."""

    pipeline: Pipeline

    @property
    def seekable(self) -> bool:  # type: ignore[override]
        return self.input.seekable and self.pipeline.one_to_one

    def aligned(self, unit: int, whole_units: bool) -> Flow:
        return replace(self, input=self.input.aligned(unit, whole_units)) if self.pipeline.one_to_one else self

    def count(self, lane: Lane) -> int | None:
        return self.input.count(lane) if self.pipeline.one_to_one else super().count(lane)

    def seek(self, lane: Lane, items: int) -> Cursor:
        rows = self.pipeline.group_rows
        return self._seek_in_groups(lane, items, rows, rows) if rows else super().seek(lane, items)

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        done, is_endless, barren_since = cursor["done"], self.count(lane) == ENDLESS, None
        orders = map(
            partial(self._order, lane), Backlog(self.input, lane, cursor["input"]).groups(self.pipeline.group_rows)
        )
        for span, group, _ in lane.executor.results(self.pipeline, orders, lane.counters, eager=False):
            if span is not None and self.pipeline.group_rows:
                yield from _in_group(group, span, None, done)
            elif span is not None and done < len(span):
                yield Chunk(span, partial(_among, group, span.marks[:, SLOT].copy())).slice(done, len(span))
            done = 0
            if span is not None or not is_endless:
                barren_since = None
            elif barren_since is None:
                barren_since = self.input.turns(lane, group.after(0))
            elif self.input.turns(lane, group.after(0)) > barren_since + most_barren_turns(lane):
                raise nothing_to_repeat(self.sources)

    def _order(self, lane: Lane, group: Chunk) -> tuple[Inputs, Chunk]:
        # A slice would be pickled with all of the buffers it is cut from.
        travels = lane.executor.workers and not self.pipeline.is_light
        span = group.span.take(np.arange(len(group))) if travels else replace(group.span, marks=group.span.marks.copy())
        span.marks[:, SLOT] = np.arange(len(span))
        return {"": span}, replace(group, span=group.span.only(()))


def _among(group: Chunk, slots: np.ndarray, items: int) -> Cursor:
    slot, done = place_among(slots, items)
    return {"input": group.after(slot), "done": done}


@dataclass(frozen=True, eq=False)
class Recut(UnaryFlow):
    stage: CutStage

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        backlog, offset = Backlog(self.input, lane, cursor["input"]), cursor["done"]
        while not backlog.ended and backlog.fill(backlog.rows + 1):
            began = time.perf_counter()
            held = backlog.peek(backlog.rows)
            span, rows, offsets = self.stage.cut(held.span, offset, backlog.ended, lane.counters)
            lane.counters.spend(self.stage.verb, time.perf_counter() - began)
            if len(span):
                backlog.drop(int(rows[-1]))
                offset = int(offsets[-1])
                yield Chunk(span, partial(_at_cut, replace(held, span=held.span.only(())), rows, offsets))


def _at_cut(held: Chunk, rows: np.ndarray, offsets: np.ndarray, items: int) -> Cursor:
    return {"input": held.after(rows[items - 1]), "done": int(offsets[items - 1])}


@dataclass(frozen=True, eq=False)
class Batches(UnaryFlow):
    """Decides which rows form each batch. Padding waits until a batch is known to be wanted."""

    stage: BatchStage

    @property
    def seekable(self) -> bool:  # type: ignore[override]
        return self.input.seekable and self.stage.size is not None

    @property
    def strides(self) -> bool:  # type: ignore[override]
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
            yield from self._in_order(lane, Backlog(self.input, lane, cursor))
            return
        done = cursor["done"]
        for group in Backlog(self.input, lane, cursor["input"]).groups(self.stage.group_rows):
            if rows := self._kept(lane, len(group)):
                yield from _in_group(group, *self.stage.arrange(group.span.slice(0, rows), lane.counters), done)
            done = 0

    def read_every(self, lane: Lane, first: int, step: int, width: int = 1) -> Iterator[Chunk]:
        chunks = self.input.read_every(lane, first, step, self.stage.size or 1)
        return self._in_order(lane, Backlog(self.input, lane, {}, chunks))

    def _in_order(self, lane: Lane, backlog: Backlog) -> Iterator[Chunk]:
        size = self.stage.size or 1
        while held := backlog.fill(size):
            if not (rows := held - held % size if held >= size else self._kept(lane, held)):
                return
            chunk, bounds = backlog.pop(rows), np.append(np.arange(0, rows, size), rows)
            yield Chunk(chunk.span, partial(_at_bound, chunk, bounds), bounds)

    def _kept(self, lane: Lane, rows: int) -> int:
        dropped = rows % self.stage.size if self.stage.drop_last and self.stage.size else 0
        lane.counters.count("dropped_rows", dropped)
        return rows - dropped


def _at_bound(rows: Chunk, bounds: np.ndarray, items: int) -> Cursor:
    return rows.after(bounds[items])
