"""Mixing within a lane, for counts that depend on the data, weights by tokens, and weights that change.

Each row has a time: what its task has sent before it, over the task's weight. Rows come in order of time, and of task
where times are equal, so the order does not depend on how they arrive.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Literal, NamedTuple

import numpy as np

from streamds.columns.ragged import offsets_of
from streamds.columns.span import Span
from streamds.order.lanes import batches_before
from streamds.order.quotas import ENDLESS
from streamds.plan.backlog import Backlog
from streamds.plan.chunk import Chunk
from streamds.plan.cursors import Cursor, MixCursor
from streamds.plan.flows.base import Flow
from streamds.plan.isolation import sizes_past_holes
from streamds.plan.lane import Lane
from streamds.recipe.mixture import Weights
from streamds.stages.mix import TOKEN_COUNT, counted_tokens

_FIRST_TASKS = 16


class Clock(NamedTuple):
    """How a mixture's output adds up to batches."""

    per_batch: int
    measure: Callable[[Span], np.ndarray] | None = None  # None counts rows.

    def ticks(self, span: Span) -> np.ndarray:
        return np.ones(len(span), np.int64) if self.measure is None else sizes_past_holes(self.measure, span)


class _Offer(NamedTuple):
    """The rows that a task has ready."""

    task: int
    chunk: Chunk
    sent: np.ndarray  # The task's rows or tokens before each row, and after the last.
    times: np.ndarray


@dataclass(frozen=True, eq=False)
class Mixer(Flow):
    """Merges its parts' rows in rounds. Each round takes the rows that no unread row can come before."""

    parts: tuple[Flow, ...]
    phases: tuple[tuple[int, Weights], ...]  # Weights, by the global batch at which they begin.
    by_tokens: bool  # If so, weights count the column ``TOKEN_COUNT`` of the parts, and not their rows.
    # "first": until a part ends. "all": until each has had a first pass; parts are then endless repetitions.
    # "last": until no part has rows left.
    until: Literal["first", "all", "last"]
    clock: Clock

    @property
    def inputs(self) -> tuple[Flow, ...]:
        return self.parts

    def count(self, lane: Lane) -> int | None:
        return ENDLESS if self.until != "all" and all(part.count(lane) == ENDLESS for part in self.parts) else None

    def seek(self, lane: Lane, items: int) -> Cursor:
        parts = [part.seek(lane, 0) for part in self.parts]
        return {"parts": parts, "sent": [0] * len(parts), "phase": 0, "clock": 0}

    def turns(self, lane: Lane, cursor: Cursor) -> int:
        assert "parts" in cursor
        # By the last weights: a task that is yet to come has not been tried.
        parts = zip(self.parts, cursor["parts"], self.phases[-1][1], strict=True)
        return min(part.turns(lane, place) for part, place, weight in parts if weight)

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        assert "parts" in cursor
        feeds = [part.backlog(lane, start) for part, start in zip(self.parts, cursor["parts"], strict=True)]
        # The value of the clock at which each phase begins in this lane.
        changes = [
            batches_before(batch - lane.earlier_batches, lane.share, lane.lanes) * self.clock.per_batch
            for batch, _ in self.phases
        ]
        unread = set(range(len(feeds)))
        while True:
            if (phase := bisect_right(changes, cursor["clock"]) - 1) != cursor["phase"]:
                cursor = MixCursor(parts=cursor["parts"], sent=[0] * len(feeds), phase=phase, clock=cursor["clock"])
            weights, sent = self.phases[phase][1], cursor["sent"]
            # Tasks are first read as they fall due, a few more in each round, so that a start waits for few of them.
            due = sorted((sent[task] / weights[task], task) for task in unread if weights[task])
            begun = max(_FIRST_TASKS, (len(feeds) - len(unread)) // 2)
            unread.difference_update(task for _, task in due[:begun])
            offers = [
                self._offer(task, feeds[task], sent[task], weight)
                for task, weight in enumerate(weights)
                # A round ends when one task runs out, so many tasks with a few rows left would make many rounds.
                if weight and task not in unread and feeds[task].fill(feeds[task].latest // 2 + 1)
            ]
            room = changes[phase + 1] - cursor["clock"] if phase + 1 < len(changes) else ENDLESS
            merged = self._merge(offers, due[begun : begun + 1], self._end(lane, offers, unread, cursor), room, cursor)
            if merged is None:
                if due[begun:]:
                    continue
                return
            chunk, taken = merged
            for offer, rows in zip(offers, taken, strict=True):
                feeds[offer.task].drop(rows)
            cursor = chunk.after(len(chunk))
            assert "parts" in cursor
            yield chunk

    def _offer(self, task: int, feed: Backlog, before: int, weight: float) -> _Offer:
        chunk = feed.peek(feed.rows)
        if self.by_tokens:
            columns = {name: column for name, column in chunk.span.columns.items() if name != TOKEN_COUNT}
            sent = before + offsets_of(np.maximum(sizes_past_holes(counted_tokens, chunk.span), 1))
            return _Offer(task, replace(chunk, span=replace(chunk.span, columns=columns)), sent, sent[:-1] / weight)
        sent = before + np.arange(len(chunk) + 1)
        return _Offer(task, chunk, sent, (sent[:-1] + 0.5) / weight)

    def _end(self, lane: Lane, offers: list[_Offer], unread: set[int], cursor: MixCursor) -> float:
        """The time at which the mixture ends, if the rows at hand show it. An unread task may end where it stands."""
        weights = self.phases[cursor["phase"]][1]
        ready = {offer.task: offer for offer in offers}
        if self.until == "first":
            ended = [task for task, weight in enumerate(weights) if weight and task not in ready]
            return min((cursor["sent"][task] / weights[task] for task in ended), default=inf)
        if self.until == "last":
            return inf
        end = 0.0
        for task, part in enumerate(self.parts):
            still_wanted = any(later[task] for _, later in self.phases[cursor["phase"] :])
            if still_wanted and not part.has_repeated(lane, cursor["parts"][task]):
                if task in unread and weights[task]:
                    end = max(end, cursor["sent"][task] / weights[task])
                    continue
                offer = ready.get(task)
                if offer is None or (fresh := _fresh_rows(part, lane, offer.chunk)) == len(offer.chunk):
                    return inf
                end = max(end, offer.sent[fresh] / weights[task])
        return end

    def _merge(
        self, offers: list[_Offer], unread: list[tuple[float, int]], end: float, room: int, cursor: MixCursor
    ) -> tuple[Chunk, list[int]] | None:
        """As many rows as are sure to come next, and how many each offer gave.

        ``unread`` has the time and the number of the first task to fall due that has not been read, if there is one.
        """
        if not offers:
            return None
        # Past the last row of an offer, a row of that task that is not yet read might come first.
        horizon, last_task = min([*unread, *((offer.times[-1], offer.task) for offer in offers)])
        sure = [
            min(
                int(np.searchsorted(offer.times, horizon, "right" if offer.task <= last_task else "left")),
                int(np.searchsorted(offer.times, end)),
            )
            for offer in offers
        ]
        if not any(sure):
            return None
        taken = [(offer, rows) for offer, rows in zip(offers, sure, strict=True) if rows]
        order = np.argsort(np.concatenate([offer.times[:rows] for offer, rows in taken]), kind="stable")
        span = Span.join([offer.chunk.span.slice(0, rows) for offer, rows in taken]).take(order)
        ticks = offsets_of(self.clock.ticks(span))
        rows = min(len(span), int(np.searchsorted(ticks, room)))
        owners = np.repeat(np.arange(len(offers)), sure)[order[:rows]]
        chunk = Chunk(span.slice(0, rows), partial(_cursor_after, cursor, offers, owners, ticks))
        return chunk, np.bincount(owners, minlength=len(offers)).tolist()


def _fresh_rows(part: Flow, lane: Lane, chunk: Chunk) -> int:
    """How many of a chunk's rows belong to the first pass."""
    if not part.has_repeated(lane, chunk.after(len(chunk))):
        return len(chunk)
    return bisect_left(range(len(chunk)), True, key=lambda row: part.has_repeated(lane, chunk.after(row + 1)))


def _cursor_after(before: MixCursor, offers: list[_Offer], owners: np.ndarray, ticks: np.ndarray, items: int) -> Cursor:
    parts, sent = list(before["parts"]), list(before["sent"])
    for offer, rows in zip(offers, np.bincount(owners[:items], minlength=len(offers)).tolist(), strict=True):
        if rows:
            parts[offer.task], sent[offer.task] = offer.chunk.after(rows), int(offer.sent[rows])
    return {"parts": parts, "sent": sent, "phase": before["phase"], "clock": before["clock"] + int(ticks[items])}
