"""The two rules by which a lane chooses the tasks of a mixture's next rows. Neither depends on how rows arrive.

Each is given the tasks' rows as ``feeds``, and names as many turns as are sure, or None where the mixture ends.
"""

from bisect import bisect_left
from collections.abc import Sequence
from math import ceil, inf
from operator import add
from typing import Literal, NamedTuple

import numpy as np

from streamds.columns.ragged import offsets_of
from streamds.columns.span import Span
from streamds.order.lattice import GOLDEN, endless_lattice, seat_of
from streamds.plan.backlog import Backlog
from streamds.plan.chunk import Chunk
from streamds.plan.cursors import Balance, MixCursor
from streamds.plan.flows.base import Flow
from streamds.plan.flows.cut import Recut
from streamds.plan.isolation import sizes_past_holes
from streamds.plan.lane import Lane
from streamds.recipe.mixture import Weights
from streamds.stages.mix import counted_tokens

# "first": until a part ends. "all": until each has had a first pass; parts are then endless repetitions.
# "last": until no part has rows left.
Until = Literal["first", "all", "last"]

FIRST_TASKS = 16  # Tasks are first read as they fall due, a few more each time, so that a start waits for few of them.


class Turns(NamedTuple):
    """The next rows of a mixture. There may be none yet."""

    tasks: np.ndarray
    draws: np.ndarray  # The draws used before the first row, which is 0, and up to each row.
    passed: int = 0  # If there is no row, so many draws found their tasks ended.


class Rule:
    """What both rules work with."""

    def __init__(self, parts: Sequence[Flow], feeds: Sequence[Backlog], lane: Lane, until: Until) -> None:
        self._parts, self._feeds, self._lane, self._until = parts, feeds, lane, until

    def turns(self, cursor: MixCursor, shares: Weights, awaited: Sequence[int], most: int) -> Turns | None:
        """At most so many turns. Until "all", the mixture goes on until the ``awaited`` tasks have had a pass."""
        raise NotImplementedError

    def _fill(self, task: int, share: float) -> int:
        """Turns end where one task runs out, and cost time for each task. So each has rows for a round of them all."""
        feed = self._feeds[task]
        return feed.fill(max(feed.latest // 2, ceil(share * len(self._feeds))) + 1)

    def _fresh_rows(self, task: int, chunk: Chunk) -> int:
        """How many of a chunk's rows belong to the task's first pass."""
        part, lane = self._parts[task], self._lane
        if not part.has_repeated(lane, chunk.after(len(chunk))):
            return len(chunk)
        return bisect_left(range(len(chunk)), True, key=lambda row: part.has_repeated(lane, chunk.after(row + 1)))


class ByLattice(Rule):
    """Rows count alike, and the lanes together have the shares at every draw. See ``order/lattice.py``."""

    def turns(self, cursor: MixCursor, shares: Weights, awaited: Sequence[int], most: int) -> Turns | None:
        tasks = endless_lattice(shares, self._lane.share, self._lane.lanes, cursor["draws"]).turns(0, most)
        stop, has_row = most, np.ones(most, bool)
        for task in np.unique(tasks).tolist():
            own = np.flatnonzero(tasks == task)
            if own[0] < stop and len(lacking := own[self._fill(task, shares[task]) :]):
                if self._until == "last" and self._feeds[task].ended:
                    has_row[lacking] = False
                else:
                    stop = min(stop, int(lacking[0]))
        if self._until == "all":
            stop = self._end_of_passes(cursor, tasks[:stop], awaited)
        if not stop or all(feed.ended and not feed.rows for feed, on in zip(self._feeds, shares, strict=True) if on):
            return None
        draws = np.flatnonzero(has_row[:stop])
        return Turns(tasks[draws], np.append(0, draws + 1), stop)

    def _end_of_passes(self, cursor: MixCursor, tasks: np.ndarray, awaited: Sequence[int]) -> int:
        """How many of these turns it takes until every awaited task has had its pass, or else all of them."""
        end = 0
        for task in awaited:
            if not self._parts[task].has_repeated(self._lane, cursor["parts"][task]):
                own, feed = np.flatnonzero(tasks == task), self._feeds[task]
                feed.fill(len(own) + 1)
                # The pack in which the second pass begins also holds the end of the first.
                fresh = self._fresh_rows(task, feed.peek(len(own) + 1)) + isinstance(self._parts[task], Recut)
                if fresh > len(own):
                    return len(tasks)
                end = max(end, int(own[fresh - 1]) + 1 if fresh else 0)
        return end


class _Offer(NamedTuple):
    """The rows that a task has ready."""

    chunk: Chunk
    starts: np.ndarray  # The time at which each row begins, and the last one ends.
    times: np.ndarray


class ByBalance(Rule):
    """Each lane has the shares by itself, to within a row of each task, whatever the rows weigh.

    Time is what a task has sent, over its share. Rows come in order of time, and of task where times are equal.
    """

    def __init__(self, parts: Sequence[Flow], feeds: Sequence[Backlog], lane: Lane, until: Until, by_tokens: bool):
        super().__init__(parts, feeds, lane, until)
        self._by_tokens, self._unread = by_tokens, set(range(len(parts)))
        # How far into its own time a row falls due. Were this alike in all lanes, all would take a long row at once.
        self._due = (seat_of(lane.share, lane.lanes) / lane.lanes + np.arange(len(parts)) * GOLDEN) % 1
        if lane.lanes == 1:
            self._due[:] = 0 if by_tokens else 0.5

    def turns(self, cursor: MixCursor, shares: Weights, awaited: Sequence[int], most: int) -> Turns | None:
        balance, unread = cursor["balance"], self._unread
        sent = list(map(add, balance["lead"], balance["sent"]))
        now = [amount / share if share else inf for amount, share in zip(sent, shares, strict=True)]
        # A row weighs at least 1, which tells the earliest time at which an unread task can fall due.
        waiting = sorted(((sent[task] + self._due[task]) / shares[task], task) for task in unread if shares[task])
        begun = max(FIRST_TASKS, (len(shares) - len(unread)) // 2)
        unread.difference_update(task for _, task in waiting[:begun])
        offers = {
            task: self._offer(task, balance, share, most)
            for task, share in enumerate(shares)
            if share and task not in unread and self._fill(task, share)
        }
        end = self._end(cursor, offers, now, awaited)
        # Past the last row of an offer, a row of that task that is not yet read might come first.
        lasts = [*waiting[begun : begun + 1], *((offer.times[-1], task) for task, offer in offers.items())]
        horizon, last_task = min(lasts, default=(inf, 0))
        sure = {
            task: times[
                : min(times.searchsorted(horizon, "left" if task > last_task else "right"), times.searchsorted(end))
            ]
            for task, (_, _, times) in offers.items()
        }
        order = np.argsort(np.concatenate([[], *sure.values()]), kind="stable")[:most]
        tasks = np.repeat(np.array(list(sure), np.int64), [len(times) for times in sure.values()])[order]
        return Turns(tasks, np.arange(len(tasks) + 1)) if len(tasks) or waiting[begun:] else None

    def _offer(self, task: int, balance: Balance, share: float, most: int) -> _Offer:
        chunk = self._feeds[task].peek(min(self._feeds[task].rows, most + 1))
        sizes = weights_of(chunk.span, self._by_tokens)
        sent = balance["lead"][task] + (balance["sent"][task] + offsets_of(sizes))
        return _Offer(chunk, sent / share, (sent[:-1] + self._due[task] * sizes) / share)

    def _end(self, cursor: MixCursor, offers: dict[int, _Offer], now: list[float], awaited: Sequence[int]) -> float:
        """The time at which the mixture ends, if the rows at hand show it. An unread task may end where it stands."""
        if self._until != "all":
            ended = (time for task, time in enumerate(now) if task not in offers and self._until == "first")
            return min(ended, default=inf)
        end = -inf
        for task in awaited:
            if not self._parts[task].has_repeated(self._lane, cursor["parts"][task]):
                if (offer := offers.get(task)) is None:
                    end = max(end, now[task])
                elif (fresh := self._fresh_rows(task, offer.chunk)) < len(offer.chunk):
                    end = max(end, offer.starts[fresh])
                else:
                    return inf
        return end


def weights_of(span: Span, by_tokens: bool) -> np.ndarray:
    """What each row adds to its task's balance."""
    return np.maximum(sizes_past_holes(counted_tokens, span), 1) if by_tokens else np.ones(len(span), np.int64)


def leads_of(balance: Balance) -> list[float]:
    """How far each task is ahead of all that has been asked of it. It is negative for one that is behind."""
    total, amounts = sum(balance["sent"]), zip(balance["lead"], balance["sent"], balance["shares"], strict=True)
    return [lead + sent - share * total for lead, sent, share in amounts]
