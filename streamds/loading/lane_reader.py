"""One lane's items as one rank needs them: by number, a little ahead, and with the cursor at any of them.

A flow yields *chunks*, whose batches are not yet padded. They are held until the training loop is past them, since a
state may ask for the cursor inside one. This rank's items are *assembled* from a chunk many at a time. While the
loop works, one thread reads the next chunks and another assembles the next items, so a slow chunk holds up nothing.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from streamds.columns.span import COLUMN_BYTES, Span
from streamds.concurrency.ahead import Ahead
from streamds.concurrency.waiting import Wait, where_thread_stands
from streamds.errors import StreamdsError, notice
from streamds.execution.items import first_items
from streamds.execution.run import Execution
from streamds.loading.state import Bookmark
from streamds.plan.chunk import Chunk
from streamds.plan.lane import Lane
from streamds.recipe.counters import Counters
from streamds.stages.batch.batch import Batch

# Each assembly has a fixed cost, so as many batches are made at once as fill a processor's cache, within these bounds.
_ASSEMBLED_BYTES = 4 << 20
_FIRST_BATCHES, _FEWEST_BATCHES, _MOST_BATCHES = 2, 16, 256
_ROWS_AT_ONCE = 8192
_AHEAD = 2  # Of chunks, and of assemblies. One would not do, since it may be the small rest of a larger one.
_LARGE_CHUNK_BYTES = 32 << 20  # Of larger ones, such as pixels, only one is read ahead, and none kept for filler.
_PATIENCE_SECONDS = 1.0
_CHUNK_BYTES = 1 << 18  # Added to each kept chunk's size, so that many small ones are bounded too.

Tally = Callable[[Span], Callable[[], None]]  # Counts rows, and gives what adds them to the statistics.


class _Assembled(NamedTuple):
    """This rank's items from number ``first`` on, ready to deliver."""

    first: int
    items: Sequence[object]
    span: Span
    bounds: np.ndarray  # Item i is made of the span's rows from ``bounds[i]`` to ``bounds[i + 1]``.
    counters: Counters  # What assembling them has counted.
    report_all: Callable[[], None]
    reported: int = 0  # So many of the items are in the statistics.


class LaneReader:
    """Reads a lane from ``start``. Every ``stride``-th item is this rank's, and all numbers count the lane's items."""

    def __init__(self, run: Execution, lane: Lane, stride: int, start: Bookmark | None, tally: Tally) -> None:
        self._run, self._flow, self._lane, self._tally = run, run.plan.flow, lane, tally
        self._stride = stride
        # A flow that strides leaves other ranks' items out of its chunks, so their numbers lie this far apart.
        self._spacing = stride if self._flow.strides else 1
        self._chunks: Ahead[tuple[int, Chunk]] | None = None
        self._held: deque[tuple[int, Chunk]] = deque()  # Each with the number of its first item.
        self._before_held = start or (0, self._flow.seek(lane, 0))
        self._floor = 0  # Items before this will not be asked for again.
        self._assembled: _Assembled | None = None
        self._following: tuple[int, Ahead[_Assembled]] | None = None  # With the number of its next item.
        self._batches_at_once = _FIRST_BATCHES
        self._early: list[tuple[int, Chunk]] = []  # The lane's first chunks, kept for filler.
        self.early_bytes = 0  # How much more of them to keep.
        self.may_work_ahead = False
        self.on_read: Callable[[int, bool], None] | None = None  # Is given the next two after each chunk.
        self.items_read = self._before_held[0]
        self.ended = False

    @property
    def is_open(self) -> bool:
        return self._chunks is not None

    def has(self, number: int) -> bool:
        """Whether the lane has this item. It is read up to there, or jumps there if the flow can seek."""
        gap = number - self.items_read
        if self._flow.seekable and gap >= 0 and (self._chunks is None or gap >= self._stride):
            self._jump(number)
        while number >= self.items_read and not self.ended:
            self._read_chunk()
        return number < self.items_read

    def items(self, number: int) -> Sequence[object]:
        """This rank's items from ``number`` on: at least one. One that is ``Faulty`` comes alone."""
        if (ready := self._assembled) is not None:
            index = (number - ready.first) // self._stride
            if 0 <= index < len(ready.items):
                return ready.items[index:]
        self.report_delivered(number)
        self._assembled = self._assemble_from(number)
        return self._assembled.items

    def rows(self, number: int) -> Span:
        """The rows of an item, before they are assembled."""
        first, chunk = self._chunk_with(number)
        at = (number - first) // self._spacing
        return chunk.pick(range(at, at + 1))[0]

    def early_item(self, number: int) -> Sequence[object]:
        """One of the lane's first items, assembled anew and not counted. The list is empty if it was not kept."""
        for first, chunk in self._early:
            if number < first + len(chunk):
                span, bounds = chunk.pick(range(number - first, number - first + 1))
                return first_items(self._run.items, span, bounds, Counters(), self._run.limits.skip_errors).items
        return []

    def bookmark(self, items: int) -> Bookmark:
        """The place after so many items, or at the lane's end if it has fewer."""
        if items > self._before_held[0]:
            self.has(items - 1)
        for first, chunk in reversed(self._held):
            if first < items:
                used = min(items - first, len(chunk))
                return first + used, chunk.after(used)
        return self._before_held

    def release(self, floor: int) -> None:
        """Free the chunks whose items all lie before ``floor``."""
        self._floor = floor
        while self._held:
            first, chunk = self._held[0]
            end = first + len(chunk) * self._spacing
            if end > floor:
                break
            self._held.popleft()
            self._before_held = end, chunk.after(len(chunk))

    def report_delivered(self, number: int) -> None:
        """Report the rows of the assembled items before ``number``, each only once."""
        if (ready := self._assembled) is not None:
            count = min(len(range(ready.first, number, self._stride)), len(ready.items))
            if count > ready.reported:
                self._assembled = ready._replace(reported=count)
                if count - ready.reported == len(ready.items):
                    ready.report_all()
                elif len(ready.span):
                    self._tally(ready.span.slice(int(ready.bounds[ready.reported]), int(ready.bounds[count])))()

    def forget_undelivered(self) -> None:
        """Drop the assembled items, so that those which are skipped are never reported."""
        self._assembled = None

    def drain(self) -> None:
        """Read to the lane's end, and hold nothing."""
        while not self.ended:
            self.release(self.items_read)
            self._read_chunk()

    def close(self) -> None:
        """Stop reading ahead. What is held stays, so reading can go on later."""
        chunks, self._chunks = self._chunks, None
        self._stop_assembling()
        if chunks is not None and not chunks.close(_PATIENCE_SECONDS):
            self._run.close()  # The thread is stalled, and must not share the workers with whatever comes next.

    def _stop_assembling(self) -> None:
        following, self._following = self._following, None
        if following is not None:
            following[1].close(0)

    def _jump(self, number: int) -> None:
        self.close()
        self._held.clear()
        self.items_read, self.ended = number, False
        if self._spacing > 1:
            self._open(self._flow.read_every(self._lane, number, self._spacing))
        else:
            self._open(self._flow.read(self._lane, self._flow.seek(self._lane, number)))

    def _open(self, chunks: Iterator[Chunk]) -> Ahead[tuple[int, Chunk]]:
        numbered, room = _numbered(chunks, self.items_read, self._spacing), self._lane.room
        self._chunks = Ahead(numbered, _AHEAD * self.may_work_ahead, lambda read: _size_of(read[1]) / room)
        return self._chunks

    def _read_chunk(self) -> None:
        if (chunks := self._chunks) is None:
            last = self._held[-1][1] if self._held else None
            cursor = self._before_held[1] if last is None else last.after(len(last))
            chunks = self._open(self._flow.read(self._lane, cursor))
        try:
            with nullcontext() if chunks.ready else self._waiting("the next rows to be read"):
                read = chunks.take()
            if read is None:
                self.ended = True
                self._chunks = None
                chunks.close(0)
            else:
                if read[1].span.size > _LARGE_CHUNK_BYTES:
                    chunks.room, self.early_bytes = min(chunks.room, 1), 0
                self._hold(read[1])
        except BaseException:
            self.close()  # A generator that has raised would look as if it had ended.
            raise
        if self.on_read is not None:
            self.on_read(self.items_read, self.ended)

    def _hold(self, chunk: Chunk) -> None:
        first = self.items_read
        self._held.append((first, chunk))
        # Early chunks are of use only while they run from item 0 without a gap.
        if self.early_bytes > 0 and self._spacing == 1 and first == sum(len(kept) for _, kept in self._early):
            self._early.append((first, chunk))
            self.early_bytes -= _size_of(chunk)
        self.items_read += len(chunk) * self._spacing
        self.release(self._floor)

    def _find(self, number: int) -> tuple[int, Chunk] | None:
        """The chunk that has an item, with the number of its first, if that has been read. Any thread may ask."""
        reading = self._chunks
        for first, chunk in (*self._held, *(reading.ready if reading else ())):
            if first <= number < first + len(chunk) * self._spacing:
                return first, chunk
        return None

    def _chunk_with(self, number: int) -> tuple[int, Chunk]:
        if not self.has(number) or (found := self._find(number)) is None:
            raise StreamdsError(
                f"The stream ended before item {number} of lane {self._lane.share}, which it counted on."
            )
        return found

    def _assemble_from(self, number: int) -> _Assembled:
        self._chunk_with(number)
        if self._following is None or self._following[0] != number:
            self._stop_assembling()
            batching = self._run.plan.batching
            has_room = self.may_work_ahead and (batching is None or batching.collate is None)
            self._following = number, Ahead(self._assembled_in_turn(number), _AHEAD * has_room)
        # It is taken out while it runs, for the same reason as a generator of chunks is dropped after an error.
        (_, ahead), self._following = self._following, None
        note_reader = self._chunks.note_reader if self._chunks else lambda: None
        note_reader()
        with nullcontext() if ahead.ready else self._waiting("the next batches to be put together"):
            made = ahead.take()
        note_reader()
        assert made is not None
        self._following = number + len(made.items) * self._stride, ahead
        self._lane.counters.add(made.counters)
        return made

    def _assembled_in_turn(self, number: int) -> Iterator[_Assembled | None]:
        """This rank's items from ``number`` on, or None while their chunk is not read. It may run in any thread."""
        while True:
            made = self._assemble(number)
            number += len(made.items) * self._stride if made else 0
            yield made

    def _assemble(self, number: int) -> _Assembled | None:
        if (found := self._find(number)) is None:
            return None
        first, chunk = found
        own = range((number - first) // self._spacing, len(chunk), self._stride // self._spacing)
        most = _ROWS_AT_ONCE if chunk.bounds is None else self._batches_at_once
        span, bounds = chunk.pick(own if len(own) < 1.5 * most else own[:most])
        made = first_items(self._run.items, span, bounds, counters := Counters(), self._run.limits.skip_errors)
        if isinstance(batch := made.items[0], Batch):
            size = sum(value.nbytes for value in batch.values() if isinstance(value, np.ndarray))
            room = max(_ASSEMBLED_BYTES, COLUMN_BYTES * len(batch))
            fitting = min(max(room // (size or 1), _FEWEST_BATCHES), _MOST_BATCHES)
            # The first few come in growing steps, so that each is ready by the time that the one before is used.
            self._batches_at_once = fitting if 2 * most >= _FEWEST_BATCHES else 2 * most
        return _Assembled(number, *made, counters, self._tally(made.span) if len(made.span) else lambda: None)

    def _waiting(self, what: str) -> Wait:
        thread, counts = threading.get_ident(), self._lane.counters.counts
        filtered_before = counts["filtered_rows"]

        def describe(waited: str) -> str:
            filtered = counts["filtered_rows"] - filtered_before
            meanwhile = f" Meanwhile a filter has turned down {filtered} rows." if filtered else ""
            return (
                f"Waited {waited} for {what}, in lane {self._lane.share}.{meanwhile} The loader stands here, innermost "
                f"call first:\n{where_thread_stands(thread)}"
            )

        return Wait(describe, is_vague=True)


def _size_of(chunk: Chunk) -> int:
    return chunk.span.size + _CHUNK_BYTES


def _numbered(chunks: Iterator[Chunk], first: int, spacing: int) -> Iterator[tuple[int, Chunk]]:
    for chunk in chunks:
        yield first, chunk
        first += len(chunk) * spacing


def replay_bar(lane: int, total: int) -> Callable[[int, bool], None]:
    from tqdm.auto import tqdm

    notice(
        f"The state has no place for lane {lane}, so its {total} steps are being made again to find it. "
        "To resume at once, give the loader its group=, or load the list of all ranks' states."
    )
    bar = tqdm(total=total, desc=f"Replaying lane {lane}", unit="batch", leave=False)

    def show(items_read: int, ended: bool) -> None:
        bar.update(min(items_read, total) - bar.n)
        if ended or items_read >= total:
            bar.close()

    return show
