"""One lane's windows over parts of unknown length: the one at hand, and the next on its way.

``order/parts.py`` says which parts a lane reads, and how its windows are filled from them.
"""

import threading
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from streamds.columns.extensions import ALL_ABSENT
from streamds.columns.ragged import offsets_of
from streamds.columns.values import absent_array
from streamds.concurrency.background import BackgroundTask
from streamds.concurrency.forking import cached_property
from streamds.format.schema import conform, unify_schemas
from streamds.hashing import derive, permutation
from streamds.order.parts import WHOLE, Share, deal, pass_key
from streamds.order.windows import SourceShuffle
from streamds.reading.block_cache import Arrays
from streamds.reading.shuffle_buffer import WindowColumn
from streamds.sources.interface import RECORD_BITS, Parsed, Segment, SequentialReader

_IN_ORDER_BYTES = 2 << 20  # A window, if there is no shuffle. Cursors count from its start, so it is part of the order.
_THREADS = 4
_BYTES_AHEAD = 2 << 20  # A chain of small parts opens the next ones early, or it would wait a round trip for each.
_PARTS_AHEAD = 8

ChainPlace = tuple[int, int]  # The open part's index in its chain, and the records taken from it.


@dataclass(frozen=True)
class PartSource:
    """What is read of a source."""

    reader: SequentialReader
    columns: Collection[str] | None  # None for all.
    identities: bool
    only: tuple[str, ...] | None  # If set, spans have exactly these columns, also where no row has them.
    skipped: int = 0  # So many of the first rows are left out.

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
            if self._segment is None or self.taken >= self._stop:
                self._advance()
                continue
            sizes = self._segment.sizes[self.taken - self._first :]
            filled = np.arange(len(sizes) + 1) if self._by_rows else offsets_of(sizes)
            count = min(int(np.searchsorted(filled, quota)), len(sizes))
            self._parsed = self._parsed or self._segment.parse()
            self._collect(self._parsed, range(self.taken, self.taken + count), taken)
            self.taken, quota = self.taken + count, quota - int(filled[count])
        return taken

    def _advance(self) -> None:
        self._segment, self._parsed = next(self._opened[0], None), None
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
                self._opened.append(source.reader.segments(share.part, source.columns, source.identities))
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


class PartWindow:
    """The rows of one window in memory. A bad record has a position too, so that skipping it moves no other row."""

    def __init__(self, source: PartSource, places: list[ChainPlace], taken: list[Parsed], key: int | None) -> None:
        self.places = places  # Where the chains stood before it.
        self._bad = {row: reason for each in taken for row, reason in each.bad.items()}
        batches = deque(batch for each in taken for batch, _ in each.batches)
        numbers = [numbers for each in taken for _, numbers in each.batches]
        taken.clear()  # Each batch is freed as soon as it is copied.
        self._good = sum(map(len, numbers))
        self._rows = np.concatenate([*numbers, np.array(list(self._bad), np.int64)])
        self._order = np.argsort(self._rows, kind="stable")
        if key is not None:
            self._order = self._order[permutation(key, len(self._rows))]
        self.row_size = max(sum(batch.nbytes for batch in batches) / max(self._good, 1), 1.0)
        schema = unify_schemas(batch.schema for batch in batches)
        types = dict(zip(schema.names, schema.types, strict=True))
        self._columns = {name: WindowColumn() for name in (types if source.only is None else source.only)}
        while batches:
            batch = batches.popleft()
            own = dict(zip(batch.schema.names, batch.columns, strict=True))
            for name, column in self._columns.items():
                kind = types.get(name, ALL_ABSENT)
                array = conform(own[name], kind) if name in own else absent_array(len(batch), kind)
                column.add(array, 0, len(batch))
        for column in self._columns.values():
            column.finish()

    def __len__(self) -> int:
        return len(self._rows)

    def pick(self, positions: np.ndarray) -> tuple[Arrays, np.ndarray, dict[int, str]]:
        """The columns at these positions, the rows' numbers, and by index what is wrong with those that are bad."""
        chosen = self._order[positions]
        rows = self._rows[chosen]
        bad = {index: self._bad[int(rows[index])] for index in np.flatnonzero(chosen >= self._good).tolist()}
        if not self._good:
            return {}, rows, bad
        chosen[chosen >= self._good] = 0  # A bad record borrows the values of a row. Nothing looks at them.
        return {name: column.take(chosen) for name, column in self._columns.items()}, rows, bad


class LaneWindows:
    """The windows of one lane in one pass, from the one before which its chains stand at ``places``."""

    def __init__(
        self,
        source: PartSource,
        shuffle: SourceShuffle | None,
        moment: object,
        lane: tuple[int, int],  # Its number, and the count of lanes.
        places: Sequence[ChainPlace],  # Empty at the start of the pass.
    ) -> None:
        self._source, self._key, self._lane = source, pass_key(shuffle, moment), lane
        first_part, sizes = source.first_row >> RECORD_BITS, source.reader.part_sizes
        dealt = deal(sizes, range(first_part, len(sizes)), self._key, *lane)
        weights = [sum(max(int(sizes[share.part]), 1) for share in shares) for shares in dealt]
        buffer = _IN_ORDER_BYTES if shuffle is None else shuffle.buffer
        self._quotas = [max(buffer * weight // sum(weights), 1) for weight in weights]
        by_rows = shuffle is not None and shuffle.unit == "rows"
        starts = places or [(0, 0)] * len(dealt)
        self._chains = [_Chain(source, shares, place, by_rows) for shares, place in zip(dealt, starts, strict=True)]
        self._next: BackgroundTask[PartWindow] | None = None

    def next(self) -> PartWindow | None:
        """None after the last. A window may be empty."""
        ahead, self._next = self._next, None
        if ahead is not None:
            return ahead.result()
        return None if self._has_ended else self._read(threading.Event())

    def read_ahead(self) -> None:
        if self._next is None and not self._has_ended:
            self._next = BackgroundTask(self._read)

    def close(self) -> None:
        if self._next is not None:
            self._next.stop.set()

    @property
    def _has_ended(self) -> bool:
        return all(chain.has_ended for chain in self._chains)

    def _read(self, stop: threading.Event) -> PartWindow:
        places = [(chain.index, chain.taken) for chain in self._chains]

        def take(first: int, end: int, stop: threading.Event) -> list[Parsed]:
            return [self._chains[chain].take(self._quotas[chain], stop) for chain in range(first, end)]

        threads = min(_THREADS, len(places))
        own, *shares = pairwise(len(places) * thread // threads for thread in range(threads + 1))
        others = [BackgroundTask(partial(take, *share), stop) for share in shares]
        try:
            taken = take(*own, stop)
            while others:
                taken += others.pop(0).result()
        except (Exception, KeyboardInterrupt):
            stop.set()
            raise
        key = None if self._key is None else derive(self._key, "rows", self._lane, places)
        return PartWindow(self._source, places, taken, key)
