"""One lane's items as one rank needs them: by number, a little ahead, and with the cursor at any of them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np

from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.plan.flows.base import Chunk, Cursor, Lane
from streamds.plan.planner import Plan
from streamds.reading.background import BackgroundTask
from streamds.recipe.counters import Counters

_BATCHES_AT_ONCE = 64
_ROWS_AT_ONCE = 2048
_SLOW_LOOP_SECONDS = 0.015  # If the loop spends this long on a chunk, the next is prepared meanwhile.
_PATIENCE_SECONDS = 1.0
_CHUNK_BYTES = 1 << 18  # Added to each kept chunk's size, so that many small ones are bounded too.


class _Made(NamedTuple):
    """This rank's items from number ``first`` on, ready to deliver."""

    first: int
    items: Sequence[Any]
    span: Span
    bounds: np.ndarray
    reported: int = 0


class _Next(NamedTuple):
    chunk: Chunk | None
    made: _Made | None = None  # Its first batches, if they were made ahead.


class LaneReader:
    """Of the lane's items, every ``stride``-th is this rank's. ``delivered`` is told of the rows that were."""

    def __init__(
        self, plan: Plan, lane: Lane, stride: int, start: tuple[int, Cursor] | None, delivered: Callable[[Span], None]
    ) -> None:
        self._plan, self._flow, self._lane, self._stride, self._delivered = plan, plan.flow, lane, stride, delivered
        self._step = stride if self._flow.strides else 1  # From one item of a chunk to the next.
        self._chunks: Iterator[Chunk] | None = None
        self._held: deque[tuple[int, Chunk]] = deque()  # Each with the number of its first item.
        self._before = start or (0, self._flow.seek(lane, 0))  # The place before the first chunk held.
        self._made: _Made | None = None
        self._made_ahead: _Made | None = None
        self._ahead: BackgroundTask[_Next] | None = None  # While it runs, it alone uses ``_chunks`` and the workers.
        self._last_read = inf
        self.may_work_ahead = False
        self._floor = 0
        self._head: list[tuple[int, Chunk]] = []
        self.head_bytes = 0  # How much more of the lane's beginning to keep, for ``again``.
        self.read = self._before[0]  # The number of the first item not yet read.
        self.ended = False
        self.progress: Callable[[int], None] | None = None

    def release(self, floor: int) -> None:
        """Items before ``floor`` will not be asked for again."""
        self._floor = floor
        while self._held and (end := self._held[0][0] + len(self._held[0][1]) * self._step) <= floor:
            _, chunk = self._held.popleft()
            self._before = end, chunk.after(len(chunk))

    def has(self, number: int) -> bool:
        if self._flow.seekable and (self._chunks is None or number - self.read >= self._stride) and number >= self.read:
            self._jump(number)
        while number >= self.read and not self.ended:
            self._read_on()
        return number < self.read

    def cursor(self, items: int) -> tuple[int, Cursor]:
        """The place after so many items, or at the lane's end if it has fewer."""
        if items > self._before[0]:
            self.has(items - 1)
        for first, chunk in reversed(self._held):
            if first < items:
                used = min(items - first, len(chunk))
                return first + used, chunk.after(used)
        return self._before

    def items(self, number: int) -> Sequence[Any]:
        """This rank's items from ``number`` on: at least one."""
        made = self._made
        if made is None or not 0 <= (index := (number - made.first) // self._stride) < len(made.items):
            self.settle(number)
            made = self._made = self._make(number)
            index = 0
        return made.items[index:]

    def again(self, number: int) -> Sequence[Any]:
        """One of the lane's first items, made anew and not counted; or none, if it was not kept."""
        for first, chunk in self._head:
            if number < first + len(chunk):
                return self._items(*chunk.pick(range(number - first, number - first + 1)), Counters())
        return []

    def settle(self, items: int) -> None:
        """Report what was made of the first so many items as delivered, unless it has been already."""
        if (made := self._made) is not None:
            count = min(-(-(items - made.first) // self._stride), len(made.items))
            if count > made.reported:
                self._delivered(made.span.slice(int(made.bounds[made.reported]), int(made.bounds[count])))
                self._made = made._replace(reported=count)

    def forget(self) -> None:
        """What was made and not yet reported will not be delivered."""
        self._made = None

    def drain(self) -> int:
        """Read to the end, so that all that is dropped there is counted. Returns the number after the last item."""
        while not self.ended:
            self.release(self.read)
            self._read_on()
        return self.read

    def close(self) -> None:
        """Stop reading ahead. What is held stays, so reading can go on later."""
        ahead, self._ahead, self._chunks = self._ahead, None, None
        if ahead is not None:
            if ahead.thread is not threading.current_thread():  # The garbage collector may close from any thread.
                ahead.thread.join(_PATIENCE_SECONDS)
            if ahead.thread.is_alive():  # It is stalled, and must not share the workers with whatever comes next.
                self._lane.executor.close()

    @property
    def is_open(self) -> bool:
        return self._chunks is not None

    def _jump(self, number: int) -> None:
        self.close()
        self._held.clear()
        self.read, self.ended = number, False
        if self._step > 1:
            self._chunks = self._flow.read_every(self._lane, number, self._step)
        else:
            self._chunks = self._flow.read(self._lane, self._flow.seek(self._lane, number))

    def _read_on(self) -> None:
        if self._chunks is None:
            self.close()  # An error or Ctrl-C may have cut short the wait for a chunk.
        # Taken out while it runs: a generator that has raised would look as if it had ended.
        chunks, self._chunks = self._chunks, None
        if chunks is None:
            last = self._held[-1][1] if self._held else None
            chunks = self._flow.read(self._lane, self._before[1] if last is None else last.after(len(last)))
        loop_is_slow = time.perf_counter() - self._last_read > _SLOW_LOOP_SECONDS
        chunk, self._made_ahead = self._ahead.result() if self._ahead else _Next(next(chunks, None))
        self._ahead, self._last_read = None, time.perf_counter()
        if chunk is None:
            self.ended = True
        else:
            self._held.append((self.read, chunk))
            if self.head_bytes > 0 and self._step == 1 and self.read == sum(len(kept) for _, kept in self._head):
                self._head.append(self._held[-1])
                self.head_bytes -= chunk.span.size + _CHUNK_BYTES
            self.read += len(chunk) * self._step
            self._chunks = chunks
            self.release(self._floor)
            if self.may_work_ahead and loop_is_slow:
                self._ahead = BackgroundTask(partial(self._prepare, chunks, self.read))
        if self.progress is not None:
            self.progress(self.read if not self.ended else -1)

    def _prepare(self, chunks: Iterator[Chunk], first: int, stop: threading.Event) -> _Next:
        chunk, batching = next(chunks, None), self._plan.batching
        if chunk is None or batching is None or batching.collate is not None or self._step != self._stride:
            return _Next(chunk)
        return _Next(chunk, self._made_from(chunk, first, first))

    def _make(self, number: int) -> _Made:
        if not self.has(number):
            raise StreamdsError(
                f"The stream ended before item {number} of lane {self._lane.share}, which it counted on."
            )
        ready, self._made_ahead = self._made_ahead, None
        if ready is not None and ready.first == number:
            return ready
        first, chunk = next((first, chunk) for first, chunk in reversed(self._held) if first <= number)
        return self._made_from(chunk, first, number)

    def _made_from(self, chunk: Chunk, first: int, number: int) -> _Made:
        mine = range((number - first) // self._step, len(chunk), self._stride // self._step)
        span, bounds = chunk.pick(mine[: _ROWS_AT_ONCE if chunk.bounds is None else _BATCHES_AT_ONCE])
        items = self._items(span, bounds, self._lane.counters)
        return _Made(number, items, span, np.arange(len(span) + 1) if bounds is None else bounds)

    def _items(self, span: Span, bounds: np.ndarray | None, counters: Counters) -> Sequence[Any]:
        if self._plan.batching is None or bounds is None:
            return span.rows()
        began = time.perf_counter()
        batches = self._plan.batching.assemble(span, bounds, counters)
        counters.spend("batch", time.perf_counter() - began)
        return batches
