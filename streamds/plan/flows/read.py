"""The flow that reads stored rows along a layout and has row stages run on them."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from streamds.columns.ragged import ranges
from streamds.columns.span import COLUMN_BYTES, SLOT, SOURCE, Span
from streamds.concurrency.pacing import pacer
from streamds.order.lanes import Cut
from streamds.order.layouts import Layout, split_take
from streamds.order.quotas import ENDLESS
from streamds.order.routes import Located, Passes, Route
from streamds.plan.chunk import Chunk, place_among
from streamds.plan.cursors import Cursor, NoCursor, ReadCursor
from streamds.plan.flows.base import Drought, Flow
from streamds.plan.lane import Lane
from streamds.plan.pipeline import Inputs, Pipeline
from streamds.reading.counted import Fetcher, SourceReader
from streamds.reading.prefetch import portion

# Spans start small and grow until they meet one of these. No result depends on their size.
FIRST_SPAN_ROWS = 64  # If a user's function, which may be slow, sees them.
FIRST_SPAN_BYTES = 256 << 10
SPAN_ROWS = 8192
SPAN_BYTES = 4 << 20
SPAN_SECONDS = 0.05
SPAN_PASSES = 64
_FEWEST_WINDOW_ROWS = 64
# A larger span saves calls but touches fresh memory, which pays only in a long run. So beyond this size, a span is at
# most a sixteenth of what has been read.
_EARLY_SPAN_BYTES, _LATER_SPANS = 2 << 20, 16

READ, YIELDED = "\0read ", "\0yielded "  # With a source's name after them, these are keys in ``Counters.counts``.


class Pace:
    """How many rows go into the next span."""

    def __init__(self, row_size: float, pass_rows: int, room: float, runs_user_code: bool) -> None:
        self._pass_rows, self._room, self._runs_user_code = pass_rows, room, runs_user_code
        self.begin(row_size)

    def begin(self, row_size: float) -> None:
        """Start again. A sequential source shows how large its rows are only with its first window."""
        self._small, self._early, large = (
            int(size * self._room // row_size) + 1 for size in (FIRST_SPAN_BYTES, _EARLY_SPAN_BYTES, SPAN_BYTES)
        )
        self._most = max(1, min(SPAN_ROWS, large, SPAN_PASSES * self._pass_rows))
        first = FIRST_SPAN_ROWS if self._runs_user_code else self._small
        # Each pass has a cost of its own, and a mixture that begins again and again may never use a second.
        self._fitting = self._first = min(first, max(self._pass_rows, 1), self._most)

    def rows_after(self, read: int) -> int:
        """The next span's rows. Spans at most double, so that each is ready when the ones before it are used."""
        # Work that is to fit into the pauses of a training step comes in small spans.
        most = 2 * self._small if pacer.is_pacing else max(self._early, read // _LATER_SPANS)
        return min(self._fitting, max(self._first, read), most)

    def learn(self, rows: int, seconds: float, made: Span | None) -> None:
        """Adjust to a span of so many ``rows``, which took ``seconds`` and gave ``made``."""
        size = made.size if made is not None else 0
        load = max(max(seconds / SPAN_SECONDS, size / (2 * SPAN_BYTES)) / max(1, self._room), 1 / 8)
        fitting = max(1, min(self._most, int(rows / load)))
        self._fitting = fitting if load > 1 else max(self._fitting, fitting)


@dataclass(frozen=True, eq=False)
class Read(Flow):
    """The start of every plan. Its order is arithmetic on the index, so it can begin at any row at no cost."""

    layout: Layout
    pipeline: Pipeline
    readers: Mapping[str, SourceReader]
    unit: int = 1  # This and the next are as in ``Cut``.
    whole_units: bool = False
    _paces: dict[int, Pace] = field(default_factory=dict, init=False)  # By count of lanes; kept between epochs.

    @property
    def sources(self) -> tuple[str, ...]:
        return self.layout.sources

    @property
    def seekable(self) -> bool:
        return self.pipeline.one_to_one

    @property
    def strides(self) -> bool:
        return self.pipeline.one_to_one and self.pipeline.group_rows is None

    @property
    def rows_in_turn(self) -> tuple[int, int]:
        return min(self.layout.period, self.layout.count), sum(reader.source.count for reader in self.readers.values())

    def aligned(self, unit: int, whole_units: bool) -> Flow:
        return replace(self, unit=unit, whole_units=whole_units) if self.pipeline.one_to_one else self

    def count(self, lane: Lane) -> int | None:
        if self.layout.count == ENDLESS:
            return ENDLESS
        if not self.pipeline.one_to_one:
            return None
        if lane.places:
            return self._route(lane).length
        start, stop = self._cut(lane).share(self.layout.count, lane.share)
        return stop - start

    def seek(self, lane: Lane, items: int) -> Cursor:
        return self._cursor(lane, min(items, self.count(lane) or 0), 0)

    def has_repeated(self, lane: Lane, cursor: Cursor) -> bool:
        route = self._route(lane)
        assert isinstance(route, Passes) and "read" in cursor
        return cursor["at"] + (cursor["done"] > 0) > route.head.length

    def turns(self, lane: Lane, cursor: Cursor) -> int:
        assert "read" in cursor
        return cursor["at"] // self.layout.period

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        assert "read" in cursor
        at, done = cursor["at"], cursor["done"]
        for span in self._spans(lane, at - at % (self.pipeline.group_rows or 1), 1, 1):
            slots = span.marks[:, SLOT].copy()
            used = int(np.searchsorted(slots, at)) + (done if slots[0] <= at <= slots[-1] else 0)
            if used < len(span):
                yield Chunk(span, partial(self._cursor_among, lane, slots)).slice(used, len(span))

    def read_every(self, lane: Lane, first: int, step: int, width: int = 1) -> Iterator[Chunk]:
        for span in self._spans(lane, first * width, width, step):
            yield Chunk(span, lambda items: NoCursor())

    def _cursor(self, lane: Lane, at: int, done: int) -> Cursor:
        cursor: ReadCursor = {"read": self.sources[0], "at": at, "done": done}
        if lane.turn:
            cursor |= {"share": lane.share, "turn": list(lane.turn), "carried": bool(lane.places)}
        return cursor

    def _cursor_among(self, lane: Lane, slots: np.ndarray, items: int) -> Cursor:
        return self._cursor(lane, *place_among(slots, items))

    def _cut(self, lane: Lane) -> Cut:
        return Cut(lane.lanes, self.unit, self.whole_units)

    def _route(self, lane: Lane) -> Route:
        if lane.places:
            layout = split_take(self.layout)[0] if self in lane.takes else self.layout
            route = layout.go_on(lane.places, lane.share, lane.lanes, lane.turn, lane.earlier_batches // lane.lanes)
            route.length = min(route.length, lane.takes.get(self, ENDLESS))
            return route
        return self.layout.lane(lane.share, self._cut(lane), lane.turn)

    def _pace(self, lane: Lane) -> Pace:
        if lane.lanes not in self._paces:
            sources = [reader.source for reader in self.readers.values()]
            pass_rows = -(-sum(source.count for source in sources) // lane.lanes)
            room = min(lane.room, sum(portion(len(reader.infos)) for reader in self.readers.values()))
            columns = max(len(reader.stored.columns) for reader in self.readers.values())
            room *= max(1, COLUMN_BYTES * columns / _EARLY_SPAN_BYTES)
            row_size = max(source.row_size for source in sources)
            self._paces[lane.lanes] = Pace(row_size, pass_rows, room, self.pipeline.runs_user_code)
        return self._paces[lane.lanes]

    def _spans(self, lane: Lane, start: int, width: int, step: int) -> Iterator[Span]:
        """The pipeline's output for every ``step``-th group of ``width`` positions, from ``start`` on."""
        fetchers = {name: Fetcher(reader, lane.epoch, lane.lanes) for name, reader in self.readers.items()}
        route = self._route(lane)
        jobs = (
            self._fetch(lane, route, fetchers, at) for at in self._positions(lane, route, fetchers, start, width, step)
        )
        # Rows that gave nothing are counted from the last that gave something, so the size of spans does not matter.
        drought = Drought(self, lane) if route.length == ENDLESS and not self.pipeline.one_to_one else None
        barren_from = end = start
        try:
            for span, read, seconds in lane.executor.results(self.pipeline, jobs, lane.counters):
                self._pace(lane).learn(sum(read.values()), seconds, span)
                self._count(lane, read, span)
                end += sum(read.values())
                if drought is not None:
                    barren = (end if span is None else int(span.marks[0, SLOT])) - barren_from
                    drought.check(barren / self.layout.period, span is not None)
                if span is not None:
                    barren_from = int(span.marks[-1, SLOT]) + 1
                    yield span
        finally:
            for fetcher in fetchers.values():
                fetcher.close()

    def _positions(
        self, lane: Lane, route: Route, fetchers: Mapping[str, Fetcher], start: int, width: int, step: int
    ) -> Iterator[np.ndarray]:
        """The positions of each span along the route."""
        each_worker = -(-route.length // (2 * step * lane.executor.workers or 1))
        pace, first = self._pace(lane), start
        while start < route.length:
            # A span longer than a window would have to wait for one that is not yet read ahead.
            windows = max(sum(fetcher.window_rows for fetcher in fetchers.values()), _FEWEST_WINDOW_ROWS)
            rows = min(pace.rows_after((start - first) // step), each_worker, windows)
            if rows > self.unit:
                rows -= (start + rows) % self.unit  # So that the span ends with a batch.
            groups = max(1, (self.pipeline.group_rows or rows) // width)
            positions = ranges(start + np.arange(groups) * width * step, np.full(groups, width))
            yield positions[positions < route.length]
            start += groups * width * step

    def _fetch(
        self, lane: Lane, route: Route, fetchers: Mapping[str, Fetcher], positions: np.ndarray
    ) -> tuple[Inputs, dict[str, int]]:
        """A job's inputs, and its rows by source."""
        began = time.perf_counter()
        located: dict[str, list[Located]] = {}
        for found in route.locate(positions, positions):
            located.setdefault(found[0].source, []).append(found)
        if len(located) > 1:
            for name, ((piece, inside, _), *_) in located.items():
                fetchers[name].expect(piece, int(inside[0]))
        inputs = {}
        for name, parts in located.items():
            inputs[name] = fetchers[name].span([(piece, inside) for piece, inside, _ in parts])
            inputs[name].marks[:, SLOT] = np.concatenate([slots for _, _, slots in parts])
        lane.counters.spend("read", time.perf_counter() - began)
        return inputs, {name: len(span) for name, span in inputs.items()}

    def _count(self, lane: Lane, read: dict[str, int], made: Span | None) -> None:
        if not self.pipeline.one_to_one:
            for name, rows in read.items():
                yielded = 0 if made is None else np.count_nonzero(made.marks[:, SOURCE] == self.readers[name].number)
                count_yield(lane, name, rows, int(yielded))


def count_yield(lane: Lane, source: str, read: int, yielded: int) -> None:
    lane.counters.count(READ + source, read)
    lane.counters.count(YIELDED + source, yielded)
