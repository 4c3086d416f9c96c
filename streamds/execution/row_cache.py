"""A small dataset's rows after all stages, kept in memory for a ``DataLoader`` that asks for a few at a time."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from streamds.columns.ragged import Ragged
from streamds.columns.span import Span
from streamds.columns.values import decode_values, records
from streamds.errors import StreamdsError
from streamds.reading.block_cache import CACHE_BYTES

_WARM_UP_CALLS = 8  # A mere look at a few rows prepares no others.
_PART_BYTES = 256 << 10
_PART_ROWS = 4096
_LEAST_GAIN = 2  # How many times cheaper a row must be in bulk. Each worker of a ``DataLoader`` makes all of them.

Make = Callable[[np.ndarray], Span]
Pick = Callable[[np.ndarray], list[Any]]


class RowCache:
    """Short rows cost far less by the thousand than by the batch. So each call also finishes one more part of the
    dataset, until all of it is at hand, or it turns out not to fit or not to pay. Either way the rows are the same.
    """

    def __init__(self, count: int, row_size: float) -> None:
        self._count = count
        self._part_rows = int(min(_PART_ROWS, _PART_BYTES // row_size + 1))
        self._parts: dict[int, Span] | None = {} if count * row_size <= CACHE_BYTES else None  # By first row.
        self._whole: dict[str, Pick] = {}
        self._calls = 0
        self._spent = np.zeros((2, 2))  # Seconds and rows, for calls and for parts.

    def take(self, positions: np.ndarray, make: Make) -> list[dict[str, Any]]:
        if self._whole:
            return records(list(self._whole), [pick(positions) for pick in self._whole.values()])
        span = self._timed(make, positions, 0)
        self._calls += 1
        if (parts := self._parts) is not None and self._calls > _WARM_UP_CALLS and not self._finish_a_part(make, parts):
            self._parts = None
        return span.rows()

    def _finish_a_part(self, make: Make, parts: dict[int, Span]) -> bool:
        """Whether to go on."""
        start = len(parts) * self._part_rows
        if start >= self._count:
            whole = Span.join([parts[first] for first in sorted(parts)])
            if _is_arrow(whole):
                self._whole = {name: _picker(whole.columns[name]) for name in whole.visible}
            return False
        try:
            part = self._timed(make, np.arange(start, min(start + self._part_rows, self._count)), 1)
        except StreamdsError:
            return False  # A bad row is an error only for whoever asks for it.
        if not _is_arrow(part):  # Callers may change the Python objects that they are given.
            return False
        parts[start] = part
        size = part.marks.nbytes + sum(column.nbytes for column in part.columns.values())
        by_call, in_bulk = self._spent[:, 0] / self._spent[:, 1]
        return size / len(part) * self._count <= CACHE_BYTES and (len(parts) < 4 or in_bulk * _LEAST_GAIN < by_call)

    def _timed(self, make: Make, positions: np.ndarray, kind: int) -> Span:
        began = time.process_time()
        span = make(positions)
        self._spent[kind] += time.process_time() - began, len(positions)
        return span


def _picker(column: pa.Array) -> Pick:
    """For a few whole numbers or lists of them, such as labels and ids, NumPy is far quicker than a call of Arrow."""
    is_list = pa.types.is_large_list(column.type)
    numbers = column.flatten() if is_list else column
    if column.null_count or numbers.null_count or not pa.types.is_integer(numbers.type):
        return lambda rows: decode_values(column.take(rows))
    values, offsets = Ragged.from_arrow(column) if is_list else (column.to_numpy(), None)
    if offsets is None:
        return lambda rows: values[rows].tolist()
    return lambda rows: [values[at].tolist() for at in map(slice, offsets[rows].tolist(), offsets[rows + 1].tolist())]


def _is_arrow(span: Span) -> bool:
    return all(isinstance(column, pa.Array) for column in span.columns.values())
