"""The flow that reads parts of unknown length and has row stages run on their rows."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from streamds.columns.bad_rows import mark_bad
from streamds.columns.span import SLOT, SourceInfo, Span
from streamds.errors import StreamdsError
from streamds.hashing import derive
from streamds.order.lattice import GOLDEN
from streamds.order.layouts import cannot_go_on
from streamds.order.quotas import ENDLESS
from streamds.order.routes import Piece, Place, without_first_passes
from streamds.order.windows import SourceShuffle
from streamds.plan.chunk import Chunk, place_among
from streamds.plan.cursors import Cursor, PartsCursor
from streamds.plan.flows.base import Flow
from streamds.plan.flows.read import Pace, count_yield
from streamds.plan.lane import Lane
from streamds.plan.pipeline import Inputs, Pipeline
from streamds.reading.parts import LaneWindows, PartSource, PartWindow
from streamds.reading.prefetch import ReadAhead, portion

_LEAST_SPAN_ROOM = 1 / 32


@dataclass(frozen=True, eq=False)
class ReadParts(Flow):
    """The start of a plan over JSON Lines or tars. It begins at a cursor by reading the open parts up to there.

    It keeps rows [start, stop) of the whole stream. Lanes cannot know each other's counts, so if that leaves any row
    out, every lane reads what a single lane would, and they take ``unit`` rows of it in turn.
    """

    source: PartSource
    shuffle: SourceShuffle | None
    number: int  # The source's index in ``infos``, which lists all sources of the plan.
    infos: tuple[SourceInfo, ...]
    pipeline: Pipeline
    start: int = 0
    stop: int = ENDLESS
    unit: int = 1
    is_dealt: bool = False  # Lanes take rows in turn even of the whole stream, so that each has a part of every file.

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.infos[self.number].name,)

    def aligned(self, unit: int, whole_units: bool) -> Flow:
        return replace(self, unit=unit) if self.pipeline.one_to_one else self

    def sliced(self, start: int, stop: int) -> "ReadParts":
        """With only these of its stored rows."""
        return replace(self, start=min(self.start + start, ENDLESS), stop=min(self.start + stop, self.stop))

    def count(self, lane: Lane) -> int | None:
        return None

    def seek(self, lane: Lane, items: int) -> Cursor:
        (name,) = self.sources
        in_turns = lane.lanes > 1 and (self.start, self.stop) != (0, ENDLESS)
        place = lane.places.get(name)
        if place is not None and place.cursor is not None:
            carried: PartsCursor = {**place.cursor, "source": name, "done": 0}  # type: ignore[typeddict-item]
            if (in_turns and not carried["turns_of"]) or carried["skipped"] != self.source.skipped:
                raise cannot_go_on("take or skip")
            return carried
        cursor: PartsCursor = {
            "source": name,
            "shuffle": None if self.shuffle is None else self.shuffle.to_json(),
            "turn": list(lane.turn),
            "share": lane.share,
            "skipped": self.source.skipped,
            "turns_of": self.unit if in_turns else 0,
            "chains": [],
            "before": 0,
            "at": 0,
            "done": 0,
        }
        return cursor | {"turns_of": 1, "is_dealt": True} if self.is_dealt and not in_turns else cursor

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        assert "chains" in cursor
        (name,), at, done = self.sources, cursor["at"], cursor["done"]
        shuffle = SourceShuffle(*cursor["shuffle"]) if cursor["shuffle"] else None
        moment = (lane.epoch, without_first_passes(tuple(cursor["turn"])))
        dealt = (0, 1) if cursor["turns_of"] else (cursor["share"], lane.lanes)
        places = [(index, taken) for index, taken in cursor["chains"]]
        windows = ReadAhead[PartWindow](self.source.reader.is_local, len(self.infos))
        order = shuffle.moment(*moment) if shuffle else moment
        rows, room = range(cursor["before"], self.stop), portion(len(self.infos))
        windows.follow(LaneWindows(self.source, shuffle, order, dealt, rows, places, room), shuffle is not None)
        # Each task has spans of its own under way, and its mixture copies them, so they get less room than windows do.
        span_room = min(max(2 / len(self.infos), _LEAST_SPAN_ROOM), lane.room)
        pace = Pace(1, ENDLESS, span_room, self.pipeline.runs_user_code)
        jobs = self._jobs(lane, windows, cursor, derive("row", name, *moment), pace)
        try:
            for span, (window, read), seconds in lane.executor.results(self.pipeline, jobs, lane.counters):
                pace.learn(read, seconds, span)
                if not self.pipeline.one_to_one:
                    count_yield(lane, name, read, 0 if span is None else len(span))
                if span is not None:
                    slots = span.marks[:, SLOT].copy()
                    used = done if window["before"] + slots[0] == cursor["before"] + at else 0
                    if used < len(span):
                        yield Chunk(span, partial(_cursor_among, window, slots)).slice(used, len(span))
        finally:
            windows.close()

    def _jobs(
        self, lane: Lane, windows: ReadAhead[PartWindow], cursor: PartsCursor, key: int, pace: Pace
    ) -> Iterator[tuple[Inputs, tuple[PartsCursor, int]]]:
        """Each span with the cursor at the start of its window, and its count of rows."""
        first = position = max(cursor["before"] + cursor["at"], self.start)
        unit = cursor["turns_of"]
        while position < self.stop:
            began = time.perf_counter()
            window = windows.at(position)
            lane.counters.spend("read", time.perf_counter() - began)
            if window is None:
                return
            if position == first:
                pace.begin(max(window.size / window.rows, 1.0))
            sharers = lane.lanes if unit else 1
            stop = min(position + pace.rows_after((position - first) // sharers) * sharers, window.stop, self.stop)
            positions, position = np.arange(position, stop), stop
            if unit:
                turns = (positions - self.start) // unit
                if "is_dealt" in cursor:  # Else a filter of every other row would leave half of the lanes nothing.
                    turns += (turns // lane.lanes * GOLDEN % 1 * lane.lanes).astype(np.int64)
                positions = positions[turns % lane.lanes == cursor["share"]]
            if len(positions):
                start: PartsCursor = {**cursor, "chains": list(map(list, window.places)), "before": window.before}
                yield {self.sources[0]: self._span(window, positions, key)}, (start, len(positions))
            del window  # The next one must not arrive while this one is still held here.

    def _span(self, window: PartWindow, positions: np.ndarray, key: int) -> Span:
        arrays, rows = window.pick(positions)
        span = Span.of(arrays, rows, key, self.infos, self.number)
        span.marks[:, SLOT] = positions - window.before
        bad = [(index, row) for index, row in enumerate(rows.tolist()) if row in window.bad] if window.bad else []
        errors = {index: StreamdsError(f"{self.source.reader.locate(row)}: {window.bad[row]}") for index, row in bad}
        return mark_bad(span, errors) if errors else span


def place_of(cursor: PartsCursor) -> Place:
    """A cursor holds all that decides its lane's order, so under another recipe it can go on as it is."""
    return Place(Piece(cursor["source"], None, tuple(cursor["turn"]), 0, 0), 0, 0, cursor)


def _cursor_among(window: PartsCursor, slots: np.ndarray, items: int) -> Cursor:
    at, done = place_among(slots, items)
    return {**window, "at": at, "done": done}
