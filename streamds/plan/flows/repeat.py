"""The flow that repeats another, where the repetition cannot be part of a layout."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from streamds.order.layouts import pass_reached
from streamds.order.quotas import ENDLESS
from streamds.plan.chunk import Chunk
from streamds.plan.cursors import Cursor
from streamds.plan.flows.base import Drought, UnaryFlow, nothing_to_repeat
from streamds.plan.lane import Lane


@dataclass(frozen=True, eq=False)
class Repetition(UnaryFlow):
    """Pass p reads share (lane + p) mod lanes, so that short shares are not oversampled."""

    times: int | None

    @property
    def seekable(self) -> bool:
        return self.input.seekable

    def count(self, lane: Lane) -> int | None:
        if self.times is None:
            return ENDLESS
        if self.input.count(lane) is None:
            return None
        first = self._first(lane)
        head, *sizes = (self._size(lane, first + later) for later in range(lane.lanes + 1))
        turns, rest = divmod(self.times - first - 1, lane.lanes)
        return head + turns * sum(sizes) + sum(sizes[:rest]) if first < self.times else 0

    def seek(self, lane: Lane, items: int) -> Cursor:
        number = self._first(lane)
        if items and items > (head := self._size(lane, number)):
            items, number = items - head, number + 1
            sizes = [self._size(lane, number + later) for later in range(lane.lanes)]
            if not sum(sizes):
                raise nothing_to_repeat(self.sources)
            turns = (items - 1) // sum(sizes)
            items, number = items - turns * sum(sizes), number + turns * lane.lanes
            for size in sizes:
                if items <= size:
                    break
                items, number = items - size, number + 1
        return {"pass": number, "input": self.input.seek(self._in_pass(lane, number), items)}

    def has_repeated(self, lane: Lane, cursor: Cursor) -> bool:
        assert "pass" in cursor
        return cursor["pass"] > self._first(lane)

    def turns(self, lane: Lane, cursor: Cursor) -> int:
        assert "pass" in cursor
        return cursor["pass"] // lane.lanes

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        assert "pass" in cursor
        barren = -1  # Whole passes since the last item. The first may have been begun before the cursor.
        drought = Drought(self, lane)
        for number in range(cursor["pass"], ENDLESS if self.times is None else self.times):
            inner = self._in_pass(lane, number)
            start = cursor["input"] if number == cursor["pass"] else self.input.seek(inner, 0)
            barren += 1
            for chunk in self.input.read(inner, start):
                barren = 0
                yield chunk.inside(partial(_cursor_in_pass, number))
            if self.times is None:
                drought.check(barren / lane.lanes)

    def _first(self, lane: Lane) -> int:
        """The pass to begin with, which is 0 unless places were carried over from another recipe."""
        return pass_reached(lane.places, self.sources, len(lane.turn))

    def _in_pass(self, lane: Lane, number: int) -> Lane:
        if number != self._first(lane):
            lane = replace(lane, places={}, balances={}, takes={})
        return replace(lane, share=(lane.share + number) % lane.lanes, turn=(*lane.turn, number))

    def _size(self, lane: Lane, number: int) -> int:
        return self.input.count(self._in_pass(lane, number)) or 0


def _cursor_in_pass(number: int, inner: Cursor, items: int) -> Cursor:
    return {"pass": number, "input": inner}
