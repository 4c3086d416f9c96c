"""Flows: the steps of a plan, as one lane sees them.

A flow keeps no position. It reads from a *cursor*, and each chunk that it yields can name the cursor after any of its
items. Cursors are JSON, and depend on neither the sizes of chunks nor how far anything has read ahead. In a cursor,
``done`` counts what has been used of something begun, and ``of`` the input rows that this stands for, if not one.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from streamds.columns.span import Span
from streamds.plan.chunk import Chunk
from streamds.plan.cursors import Cursor
from streamds.plan.lane import Lane


class Flow:
    sources: tuple[str, ...]
    seekable: bool = False  # ``seek`` finds any item by arithmetic.
    strides: bool = False  # It has ``read_every``.

    def count(self, lane: Lane) -> int | None:
        """How many items the lane has: ENDLESS, or None if only reading tells."""
        raise NotImplementedError

    def seek(self, lane: Lane, items: int) -> Cursor:
        """The cursor after so many items. Every flow can seek to 0."""
        raise NotImplementedError

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        raise NotImplementedError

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


class Backlog:
    """Rows that a flow has read from its input and not yet used."""

    def __init__(self, flow: Flow, lane: Lane, cursor: Cursor, chunks: Iterator[Chunk] | None = None) -> None:
        self._chunks = chunks or flow.read(lane, cursor)
        self._held: list[Chunk] = []
        self.cursor = cursor  # Before the first row held.
        self.rows = 0
        self.latest = 0  # The rows of the last chunk read.
        self.ended = False

    def fill(self, rows: int) -> int:
        """Hold at least so many rows, unless the input ends first. Returns how many are held."""
        while self.rows < rows and not self.ended:
            chunk = next(self._chunks, None)
            if chunk is None:
                self.ended = True
            else:
                self._held.append(chunk)
                self.rows, self.latest = self.rows + len(chunk), len(chunk)
        return self.rows

    def peek(self, rows: int) -> Chunk:
        """The first rows as one chunk, which also has a cursor after 0 items."""
        starts = [0, *accumulate(map(len, self._held))]
        used = list(zip(self._held, starts[: bisect_left(starts, rows)], strict=False))
        before, finders = self.cursor, [(chunk.cursor_at, chunk.offset - start) for chunk, start in used]

        def cursor_at(items: int) -> Cursor:
            if items == 0:
                return before
            finder, offset = finders[bisect_left(starts, items) - 1]
            return finder(offset + items)

        return Chunk(Span.join([chunk.span.slice(0, min(len(chunk), rows - at)) for chunk, at in used]), cursor_at)

    def drop(self, rows: int) -> None:
        self.rows -= rows
        while rows:
            chunk = self._held.pop(0)
            used = min(rows, len(chunk))
            if used < len(chunk):
                self._held.insert(0, chunk.slice(used, len(chunk)))
            self.cursor, rows = chunk.after(used), rows - used

    def pop(self, rows: int) -> Chunk:
        chunk = self.peek(rows)
        self.drop(rows)
        return chunk

    def groups(self, rows: int | None) -> Iterator[Chunk]:
        """Chunks of exactly so many rows but for the last, or as they come."""
        while held := self.fill(rows or 1):
            yield self.pop(min(held, rows or held))


def place_among(slots: np.ndarray, items: int) -> tuple[int, int]:
    """After so many outputs, whose inputs were ``slots``: the next input, and how many of its outputs are used."""
    slot = int(slots[items - 1])
    if items == len(slots) or slots[items] != slot:
        return slot + 1, 0
    return slot, items - int(np.searchsorted(slots, slot))
