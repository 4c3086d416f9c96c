"""What flows yield: some items, and the cursor after each of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from streamds.columns.ragged import offsets_of, ranges
from streamds.columns.span import Span
from streamds.plan.cursors import Cursor


@dataclass(frozen=True, slots=True)
class Chunk:
    """One or more items: rows or, if there are ``bounds``, batches."""

    span: Span
    cursor_at: Callable[[int], Cursor]
    bounds: np.ndarray | None = None
    offset: int = 0  # Items cut from the front since ``cursor_at`` was made.

    def __len__(self) -> int:
        return len(self.span) if self.bounds is None else len(self.bounds) - 1

    def after(self, items: int) -> Cursor:
        """The cursor once so many of these items are used."""
        return self.cursor_at(self.offset + int(items))

    def slice(self, start: int, stop: int) -> "Chunk":
        span, bounds = self.pick(range(start, stop))
        return Chunk(span, self.cursor_at, bounds, self.offset + start)

    def pick(self, items: range) -> tuple[Span, np.ndarray | None]:
        """The rows and bounds of some items."""
        if items.step == 1:
            if self.bounds is None:
                return self.span.slice(items.start, items.stop), None
            bounds = self.bounds[items.start : items.stop + 1]
            return self.span.slice(int(bounds[0]), int(bounds[-1])), bounds - bounds[0]
        chosen = np.arange(items.start, items.stop, items.step)
        if self.bounds is None:
            return self.span.take(chosen), None
        sizes = np.diff(self.bounds)[chosen]
        return self.span.take(ranges(self.bounds[chosen], sizes)), offsets_of(sizes)

    def inside(self, wrap: Callable[[Cursor, int], Cursor]) -> "Chunk":
        """With cursors that an outer flow makes from this one's, and from the count of items."""
        inner, offset = self.cursor_at, self.offset
        return replace(self, cursor_at=lambda items: wrap(inner(offset + items), items), offset=0)


def place_among(slots: np.ndarray, items: int) -> tuple[int, int]:
    """After so many outputs, whose inputs were ``slots``: the next input, and how many of its outputs are used."""
    slot = int(slots[items - 1])
    if items == len(slots) or slots[items] != slot:
        return slot + 1, 0
    return slot, items - int(np.searchsorted(slots, slot))


def rest_of_group(group: Chunk, span: Span, bounds: np.ndarray | None, done: int) -> Iterator[Chunk]:
    """What is left of a group's output. Until all of it is used, the cursor stays at the group's start."""
    start, end, rows = group.after(0), group.after(len(group)), len(group)
    total = len(span) if bounds is None else len(bounds) - 1

    def cursor_at(items: int) -> Cursor:
        return {"input": end, "done": 0} if items == total else {"input": start, "done": items, "of": rows}

    if done < total:
        yield Chunk(span, cursor_at, bounds).slice(done, total)
