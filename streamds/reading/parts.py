"""One lane's windows over a sequential source, each of which begins where the one before it left its parts.

``order/parts.py`` says which parts a lane reads, and how its windows are filled from them.
"""

import threading
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from streamds.columns.extensions import ALL_ABSENT
from streamds.columns.ragged import offsets_of
from streamds.concurrency.forking import cached_property
from streamds.concurrency.ordered import in_threads
from streamds.concurrency.pacing import pacer
from streamds.format.schema import unify_schemas
from streamds.hashing import derive, permutation
from streamds.order.parts import WHOLE, Share, deal, most_chains, pass_key, rotated
from streamds.order.windows import SourceShuffle
from streamds.reading.shuffle_buffer import ShuffleBuffer
from streamds.sources.interface import RECORD_BITS, Parsed, Segment, SequentialReader, conform_columns

_IN_ORDER_BYTES = 2 << 20  # A window, if there is no shuffle. Cursors count from its start, so states depend on it.
_THREADS = 4
_BYTES_AHEAD = 2 << 20  # A chain of small parts opens the next ones early, or it would wait a round trip for each.
_PARTS_AHEAD = 8

ChainPlace = tuple[int, int]  # The open part's index in its chain, and the records taken from it.


@dataclass(frozen=True)
class PartSource:
    """What is read of a source, and what is kept of it for later passes. All lanes share it."""

    reader: SequentialReader
    columns: Collection[str] | None  # None for all.
    identities: bool
    only: tuple[str, ...] | None  # If set, spans have exactly these columns, also where no row has them.
    skipped: int = 0  # So many of the first rows are left out.
    room: int = 0  # A source of no more bytes is read only once.
    _kept: dict[int, list[Segment]] = field(default_factory=dict, init=False)
    # If every pass is the same rows of one window, as under a short take, that window by the order that it is of.
    only_window: dict[object, "PartWindow"] = field(default_factory=dict, init=False)

    def segments(self, part: int) -> Iterator[Segment]:
        if part in self._kept:
            return iter(self._kept[part])
        is_small = self.reader.stored_size < self.room and self.reader.shard_sizes.sum() < self.room
        segments = self.reader.segments(part, self.columns, self.identities)
        return self._keeping(part, segments) if is_small else segments

    def _keeping(self, part: int, segments: Iterator[Segment]) -> Iterator[Segment]:
        self._kept[part] = [Segment(each.sizes, partial(Parsed, *each.parse())) for each in segments]
        yield from self._kept[part]

    @cached_property
    def first_row(self) -> int:
        """The number of the first row that is kept. The rows before it are read to find it."""
        left, parts = self.skipped, len(self.reader.part_sizes)
        if not left:
            return 0
        for rows in self.reader.row_numbers():
            if left < len(rows):
                return int(rows[left])
            left -= len(rows)
        return parts << RECORD_BITS


class _Chain:
    """Parts that are read one after another."""

    def __init__(self, source: PartSource, shares: Sequence[Share], place: ChainPlace, by_rows: bool) -> None:
        self._source, self._shares, self._by_rows = source, shares, by_rows
        self.index, self.taken = place
        self._opened: deque[Iterator[Segment]] = deque()  # From ``index`` on.
        self._segment: Segment | None = None
        self._parsed: Parsed | None = None
        self._first = self._stop = 0  # The segment's records.
        self._open_ahead()

    @property
    def has_ended(self) -> bool:
        return self.index == len(self._shares)

    def take(self, quota: int, stop: threading.Event) -> Parsed:
        """The next records, as many as begin within ``quota``. They are numbered as rows of the split."""
        taken = Parsed([], {})
        while quota > 0 and not self.has_ended and not stop.is_set():
            pacer.give_way()
            records = self._shares[self.index].records
            self.taken = max(self.taken, records.start)
            if self._segment is None or self.taken >= min(self._stop, records.stop):
                self._advance(self.taken < records.stop)
                continue
            sizes = self._segment.sizes[self.taken - self._first : records.stop - self._first]
            filled = np.arange(len(sizes) + 1) if self._by_rows else offsets_of(sizes)
            count = min(int(np.searchsorted(filled, quota)), len(sizes))
            self._parsed = self._parsed or self._segment.parse()
            self._collect(self._parsed, range(self.taken, self.taken + count), taken)
            self.taken, quota = self.taken + count, quota - int(filled[count])
        return taken

    def _advance(self, wants_more: bool) -> None:
        """Go on to the part's next segment, or else to the next part."""
        self._segment, self._parsed = next(self._opened[0], None) if wants_more else None, None
        if self._segment is not None:
            self._first, self._stop = self._stop, self._stop + len(self._segment.sizes)
        else:
            self._opened.popleft()
            self.index, self.taken, self._stop = self.index + 1, 0, 0
            self._open_ahead()

    def _open_ahead(self) -> None:
        source, size = self._source, 0
        for ahead, share in enumerate(self._shares[self.index : self.index + _PARTS_AHEAD]):
            if ahead == len(self._opened):
                self._opened.append(source.segments(share.part))
            if (size := size + source.reader.part_sizes[share.part]) >= _BYTES_AHEAD:
                break

    def _collect(self, parsed: Parsed, records: range, taken: Parsed) -> None:
        """Add to ``taken`` those of ``records`` that are this lane's."""
        share = self._shares[self.index]
        shift = share.part << RECORD_BITS
        records = range(min(max(records.start, self._source.first_row - shift), records.stop), records.stop)
        for batch, numbers in parsed.batches:
            low, high = np.searchsorted(numbers, [records.start, records.stop]).tolist()
            batch, numbers = batch.slice(low, high - low), numbers[low:high]
            if share.high - share.low < WHOLE:
                owned = share.owns(numbers)
                batch, numbers = batch.filter(pa.array(owned)), numbers[owned]
            if len(numbers):
                taken.batches.append((batch, numbers + shift))
        for number, reason in parsed.bad.items():
            if number in records and share.owns(np.array([number]))[0]:
                taken.bad[number + shift] = reason


class PartWindow(ShuffleBuffer):
    """A window that begins after ``before`` rows of the lane, with its chains at ``places``."""

    def __init__(
        self, source: PartSource, before: int, places: list[ChainPlace], taken: list[Parsed], key: int | None
    ) -> None:
        self.before, self.places = before, places
        bad = {row: reason for each in taken for row, reason in each.bad.items()}
        batches = deque(batch for each in taken for batch, _ in each.batches)
        rows = np.concatenate(
            [*(numbers for each in taken for _, numbers in each.batches), np.array(list(bad), np.int64)]
        )
        taken.clear()  # Each batch is freed as soon as it is copied.
        order = np.argsort(rows, kind="stable")
        if key is not None:
            order = order[permutation(key, len(rows))]
        firsts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        schema, size = unify_schemas(batch.schema for batch in batches), sum(batch.nbytes for batch in batches)
        types = dict(zip(schema.names, schema.types, strict=True))
        if source.only is not None:
            types = {name: types.get(name, ALL_ABSENT) for name in source.only}
        popped = (batches.popleft() for _ in range(len(batches)))
        blocks = (
            conform_columns(dict(zip(each.schema.names, each.columns, strict=True)), len(each), types)
            for each in popped
        )
        super().__init__(blocks, (rows[firsts], np.diff(firsts, append=len(rows))), order, before, size, bad)


class LaneWindows:
    """The ``Supply`` of one lane in one pass, for its positions ``rows``. Its chains begin at ``places``."""

    def __init__(
        self,
        source: PartSource,
        shuffle: SourceShuffle | None,
        moment: object,
        lane: tuple[int, int],  # Its number, and the count of lanes.
        rows: range,
        places: Sequence[ChainPlace],  # Empty at the start of the pass.
        portion: float,  # Of a window with no shuffle.
    ) -> None:
        self._source, self._key, self._lane = source, pass_key(shuffle, moment), lane
        self._reached, self._wanted = rows.start, rows.stop
        is_alike = source.room and not rows.start and (shuffle is None or shuffle.fixed == "pass")
        self._order = (shuffle, lane) if is_alike else None
        self._only = source.only_window.get(self._order)
        first_part, sizes = source.first_row >> RECORD_BITS, source.reader.part_sizes
        parts = range(0) if self._only else range(first_part, len(sizes))
        dealt = deal(sizes, parts, self._key, *lane, most_chains(shuffle))
        weights = [sum(max(int(sizes[share.part]), 1) for share in shares) for shares in dealt]
        if shuffle and shuffle.is_rotated and self._key is not None:
            density = source.reader.num_rows / max(source.reader.stored_size, 1)
            dealt = [rotated(chain, self._key, int(sizes[chain[0].part] * density)) for chain in dealt]
        buffer = int(_IN_ORDER_BYTES * portion) if shuffle is None else shuffle.buffer
        self._quotas = [max(buffer * weight // sum(weights), 1) for weight in weights]
        by_rows = shuffle is not None and shuffle.unit == "rows"
        starts = places if places and not self._only else [(0, 0)] * len(dealt)
        self._chains = [_Chain(source, shares, place, by_rows) for shares, place in zip(dealt, starts, strict=True)]

    def goes_on(self, position: int) -> bool:
        return position < self._wanted and not all(chain.has_ended for chain in self._chains)

    def read(self, position: int, stop: threading.Event, threads: int) -> PartWindow | None:
        """Parsing is slow, so it takes its own count of threads. Beside a loop, those would keep the GIL from it."""
        if self._only is not None:
            return self._only
        while self.goes_on(position) and not stop.is_set():
            places = [(chain.index, chain.taken) for chain in self._chains]
            chains = zip(self._chains, self._quotas, strict=True)
            threads = 1 if pacer.is_pacing else min(_THREADS, len(places))
            taken = list(in_threads(lambda each: each[0].take(each[1], stop), chains, threads, len(places)))
            key = None if self._key is None else derive(self._key, "rows", self._lane, places)
            window = PartWindow(self._source, self._reached, places, taken, key)
            self._reached = window.stop
            if self._order and not window.before and window.stop >= self._wanted and not stop.is_set():
                self._source.only_window[self._order] = window
            if position < window.stop:
                return window
            del window
        return None
