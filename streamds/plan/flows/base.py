"""Flows: the steps of a plan, as one lane sees them.

A flow keeps no position. It reads from a cursor, and each chunk that it yields can name the cursor after any of its
items. So one flow serves all lanes and epochs, and can begin again anywhere.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from streamds.errors import StreamdsError
from streamds.order.quotas import ENDLESS
from streamds.plan.backlog import Backlog
from streamds.plan.chunk import Chunk
from streamds.plan.cursors import Cursor
from streamds.plan.lane import Lane

_SURE_TURNS = 24
_SURE_ROWS = 10_000
# These three keep the error from taking long, as each turn has a cost of its own.
_MOST_TURNS = 20_000
_MANY_TURNS = 200
_MOST_SECONDS = 3  # Of CPU time, once there have been many turns.


class Flow:
    """A sequence of items, which are rows or batches, for each lane."""

    @property
    def inputs(self) -> tuple["Flow", ...]:
        return ()

    @property
    def sources(self) -> tuple[str, ...]:
        """The names of the sources that it reads."""
        return tuple(name for flow in self.inputs for name in flow.sources)

    @property
    def seekable(self) -> bool:
        """Whether ``seek`` finds any item by arithmetic."""
        return False

    @property
    def strides(self) -> bool:
        """Whether it has ``read_every``."""
        return False

    @property
    def rows_in_turn(self) -> tuple[int, int]:
        """How many stored rows one turn reads, and how many there are to choose from. Both are 0 if unknown."""
        sizes = [flow.rows_in_turn for flow in self.inputs]
        return sum(rows for rows, _ in sizes), sum(stored for _, stored in sizes)

    def count(self, lane: Lane) -> int | None:
        """How many items the lane has: ENDLESS, or None if only reading tells."""
        raise NotImplementedError

    def seek(self, lane: Lane, items: int) -> Cursor:
        """The cursor after so many items. Every flow can seek to 0."""
        raise NotImplementedError

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        """The lane's items after ``cursor``, in chunks that are never empty."""
        raise NotImplementedError

    def backlog(self, lane: Lane, cursor: Cursor) -> Backlog:
        return Backlog(self.read(lane, cursor), cursor)

    def read_every(self, lane: Lane, first: int, step: int, width: int = 1) -> Iterator[Chunk]:
        """Groups ``first``, ``first + step``, ... of ``width`` items, with no work on those between. No cursors."""
        raise NotImplementedError

    def aligned(self, unit: int, whole_units: bool) -> "Flow":
        """With lanes cut at multiples of ``unit``, where counts allow it."""
        return self

    def has_repeated(self, lane: Lane, cursor: Cursor) -> bool:
        """For an endless repetition: whether the item before ``cursor`` came after the first pass."""
        raise NotImplementedError

    def turns(self, lane: Lane, cursor: Cursor) -> int:
        """For an endless flow: how often the lane has been through all of its rows at ``cursor``."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class UnaryFlow(Flow):
    """A flow with one input, and by default with a count that only reading tells."""

    input: Flow

    @property
    def inputs(self) -> tuple[Flow, ...]:
        return (self.input,)

    def count(self, lane: Lane) -> int | None:
        return ENDLESS if self.input.count(lane) == ENDLESS else None

    def seek(self, lane: Lane, items: int) -> Cursor:
        return {"input": self.input.seek(lane, items), "done": 0}

    def turns(self, lane: Lane, cursor: Cursor) -> int:
        assert "input" in cursor
        return self.input.turns(lane, cursor["input"])

    def _seek_in_groups(self, lane: Lane, items: int, rows: int, outputs: int) -> Cursor:
        """The cursor after so many items, if each group of ``rows`` gives ``outputs``."""
        groups, done = divmod(items, outputs)
        return {"input": self.input.seek(lane, groups * rows), "done": done, "of": rows}


class Drought:
    """Tells when an endless flow has yielded nothing for so many turns in a row that it is taken to be empty.

    One empty turn proves nothing where turns differ. The limit is so high that chance all but never reaches it.
    """

    def __init__(self, flow: Flow, lane: Lane) -> None:
        turns = 2 if lane.lanes == 1 else _SURE_TURNS  # A lane's share of a shuffled pass differs from pass to pass.
        (rows, stored), self._many_turns = flow.rows_in_turn, _MANY_TURNS
        if 0 < rows < stored:  # So does a slice of it, which is drawn often before every row has had its chance.
            turns = max(turns, min(_SURE_TURNS * stored // rows, _MOST_TURNS))
            self._many_turns = max(_MANY_TURNS // lane.lanes, 2)  # A turn is then a pass for each lane.
        if rows:  # A filter may draw at random, and so turn down all of a few rows many times over.
            turns = max(turns, min(_SURE_ROWS // rows, _MANY_TURNS))
        self._sources, self._most_turns, self._began = flow.sources, turns, inf

    def check(self, turns: float, is_over: bool = False) -> None:
        """Raise if so many turns without an item are too many. ``is_over`` says that an item has come after them."""
        now = time.process_time()
        self._began = inf if is_over or turns < self._many_turns else min(self._began, now)
        if turns > self._most_turns or now - self._began > _MOST_SECONDS:
            raise nothing_to_repeat(self._sources)


def nothing_to_repeat(sources: tuple[str, ...]) -> StreamdsError:
    what = f"task {', '.join(map(repr, sources))}" if any(sources) else "the stream"
    way_out = " To leave a task out, give it the weight 0." if any(sources) else ""
    return StreamdsError(
        f"Pass after pass over {what} gave nothing, so repeating it would never end. "
        f"Check its filter, and that it has rows enough for a batch.{way_out}"
    )
