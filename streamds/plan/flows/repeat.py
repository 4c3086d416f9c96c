"""Repeating and cutting short those flows whose counts a layout cannot work out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from streamds.order.lanes import deal
from streamds.order.layouts import cannot_go_on, pass_reached
from streamds.order.quotas import ENDLESS
from streamds.plan.flows.apply import UnaryFlow
from streamds.plan.flows.base import Chunk, Cursor, Lane
from streamds.plan.flows.read import most_barren_turns, nothing_to_repeat


@dataclass(frozen=True, eq=False)
class Repetition(UnaryFlow):
    """Pass p reads share (lane + p) mod lanes, so that short shares are not oversampled."""

    times: int | None

    @property
    def seekable(self) -> bool:  # type: ignore[override]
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
        return bool(cursor["pass"] > self._first(lane))

    def turns(self, lane: Lane, cursor: Cursor) -> int:
        return int(cursor["pass"] // lane.lanes)

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        barren = 0
        for number in count(cursor["pass"]) if self.times is None else range(cursor["pass"], self.times):
            inner = self._in_pass(lane, number)
            barren += 1
            for chunk in self.input.read(
                inner, cursor["input"] if number == cursor["pass"] else self.input.seek(inner, 0)
            ):
                barren = 0
                yield chunk.inside(partial(_in_pass, number))
            if self.times is None and barren > most_barren_turns(lane) * lane.lanes:
                raise nothing_to_repeat(self.sources)

    def _first(self, lane: Lane) -> int:
        return pass_reached(lane.places, self.sources, len(lane.turn))

    def _in_pass(self, lane: Lane, number: int) -> Lane:
        places = lane.places if number == self._first(lane) else {}
        return replace(lane, share=(lane.share + number) % lane.lanes, turn=(*lane.turn, number), places=places)

    def _size(self, lane: Lane, number: int) -> int:
        return self.input.count(self._in_pass(lane, number)) or 0


def _in_pass(number: int, inner: Cursor, items: int) -> Cursor:
    return {"pass": number, "input": inner}


@dataclass(frozen=True, eq=False)
class Limit(UnaryFlow):
    """Items [start, stop) of all lanes together, counted as they are dealt: one from each lane in turn."""

    start: int
    stop: int
    _edges: list[Sequence[int]] = field(default_factory=list, init=False)

    @property
    def seekable(self) -> bool:  # type: ignore[override]
        return self.input.seekable

    def count(self, lane: Lane) -> int | None:
        low, high = self._range(lane)
        if self.input.count(lane) is None:
            return None
        return ENDLESS if high == ENDLESS else high - low

    def seek(self, lane: Lane, items: int) -> Cursor:
        at = self._range(lane)[0] + items if self.seekable else 0
        return {"at": at, "input": self.input.seek(lane, at)}

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        (low, high), at = self._range(lane), cursor["at"]
        chunks = self.input.read(lane, cursor["input"])
        while at < high and (chunk := next(chunks, None)) is not None:
            start, stop = max(low - at, 0), min(high - at, len(chunk))
            if start < stop:
                yield chunk.inside(partial(_counted, at)).slice(start, stop)
            at += len(chunk)

    def _range(self, lane: Lane) -> tuple[int, int]:
        if any(name in lane.places for name in self.sources):
            raise cannot_go_on("take or skip")
        if not self._edges:
            counts = [self.input.count(replace(lane, share=share, places={})) for share in range(lane.lanes)]
            known = [ENDLESS if size is None else size for size in counts]
            self._edges.extend(deal(edge, known) for edge in (self.start, self.stop))
        return self._edges[0][lane.share], self._edges[1][lane.share]


def _counted(before: int, inner: Cursor, items: int) -> Cursor:
    return {"at": before + items, "input": inner}
