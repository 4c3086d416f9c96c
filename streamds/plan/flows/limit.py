"""The flow for ``take``, ``skip`` and a mixture's cap, where the range cannot be part of a layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from streamds.order.lanes import deal
from streamds.order.layouts import cannot_go_on
from streamds.order.quotas import ENDLESS
from streamds.plan.chunk import Chunk
from streamds.plan.cursors import Cursor
from streamds.plan.flows.base import UnaryFlow
from streamds.plan.lane import Lane


@dataclass(frozen=True, eq=False)
class Limit(UnaryFlow):
    """Items [start, stop) of all lanes together, counted as they are dealt: one from each lane in turn."""

    start: int
    stop: int
    _edges: list[Sequence[int]] = field(default_factory=list, init=False)  # Each lane's start, and each lane's stop.

    @property
    def seekable(self) -> bool:
        return self.input.seekable

    @property
    def rows_in_turn(self) -> tuple[int, int]:
        rows, stored = self.input.rows_in_turn
        return min(rows, self.stop), stored

    def count(self, lane: Lane) -> int | None:
        low, high = self._range(lane)
        if self.input.count(lane) is None:
            return None
        return ENDLESS if high == ENDLESS else high - low

    def seek(self, lane: Lane, items: int) -> Cursor:
        at = self._range(lane)[0] + items if self.seekable else 0
        return {"at": at, "input": self.input.seek(lane, at)}

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        assert "at" in cursor and "input" in cursor
        (low, high), at = self._range(lane), cursor["at"]
        chunks = self.input.read(lane, cursor["input"])
        while at < high and (chunk := next(chunks, None)) is not None:
            start, stop = max(low - at, 0), min(high - at, len(chunk))
            if start < stop:
                yield chunk.inside(partial(_counted, at)).slice(start, stop)
            at += len(chunk)

    def _range(self, lane: Lane) -> tuple[int, int]:
        """The lane's own items that lie in the range."""
        if self in lane.takes or any(name in lane.places for name in self.sources):
            # The recipe was changed, and a source has a place only if its lane had come to the range by then.
            if self not in lane.takes and self.stop < ENDLESS:
                raise cannot_go_on("a take that is repeated, or that another take follows")
            available = self.input.count(lane)
            return 0, min(lane.takes.get(self, ENDLESS), ENDLESS if available is None else available)
        if not self._edges:
            fresh = replace(lane, places={}, takes={})
            counts = [self.input.count(replace(fresh, share=share)) for share in range(lane.lanes)]
            known = [ENDLESS if size is None else size for size in counts]
            self._edges.extend(deal(edge, known) for edge in (self.start, self.stop))
        return self._edges[0][lane.share], self._edges[1][lane.share]


def _counted(before: int, inner: Cursor, items: int) -> Cursor:
    return {"at": before + items, "input": inner}
