"""Holding a flow's rows back, so that another flow can take them in amounts of its own."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate

import numpy as np

from streamds.columns.span import Span
from streamds.plan.chunk import Chunk
from streamds.plan.cursors import Cursor
from streamds.plan.isolation import sizes_past_holes


class Backlog:
    """Rows that a flow has read from its input and not yet used."""

    def __init__(self, chunks: Iterator[Chunk], cursor: Cursor) -> None:
        """``chunks`` are the input's, read from ``cursor``."""
        self._chunks = chunks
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

    def groups_of_size(self, limit: int, measure: Callable[[Span], np.ndarray]) -> Iterator[Chunk]:
        """Chunks of as many rows as have sizes that add up to at most ``limit``, and of at least one."""
        sizes = np.zeros(0, np.int64)  # Of the rows held.
        while True:
            while sizes.sum() <= limit and self.fill(len(sizes) + 1) > len(sizes):
                sizes = np.append(sizes, np.maximum(sizes_past_holes(measure, self._held[-1].span), 1))
            if not len(sizes):
                return
            rows = max(1, int(np.searchsorted(sizes.cumsum(), limit, side="right")))
            yield self.pop(rows)
            sizes = sizes[rows:]
