"""A small dataset's rows after all stages, kept in memory for a ``DataLoader`` that asks for a few at a time.

Running the stages has a fixed cost for each call, which for a batch of short rows is most of the work. With this cache
an epoch of SST-2 in a stock ``DataLoader`` takes half the CPU time. The ``map_style`` benchmark depends on it.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamds.columns import arrays as cols
from streamds.columns.arrays import Column
from streamds.columns.ragged import Ragged
from streamds.columns.rows import iterate_records
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.reading.block_cache import CACHE_BYTES

_WARM_UP_CALLS = 8  # Someone who only looks at a few rows should not pay for the others.
_FILL_BYTES = 256 << 10  # The most stored bytes, and rows, that one call adds to the cache.
_FILL_ROWS = 4096
_TRIAL_FILLS = 4  # After so many, the cost of a row in bulk is known well enough.
_LEAST_GAIN = 2  # How many times cheaper a row must be in bulk. Each worker of a ``DataLoader`` makes all of them.

MakeRows = Callable[[np.ndarray], Span]
PickValues = Callable[[np.ndarray], list[object]]


@dataclass
class _Cost:
    """The CPU time that it has taken to make rows in one way."""

    seconds: float = 0.0
    rows: int = 0
    calls: int = 0

    def measure(self, make: MakeRows, positions: np.ndarray) -> Span:
        began = time.process_time()
        span = make(positions)
        self.seconds += time.process_time() - began
        self.rows += len(positions)
        self.calls += 1
        return span

    @property
    def per_row(self) -> float:
        return self.seconds / self.rows


class RowCache:
    """Answers requests for rows, and with each one makes a few thousand more, until it holds the whole dataset.

    It gives up if the rows do not fit in memory, or are hardly cheaper in bulk. Either way the rows are the same.
    """

    def __init__(self, count: int, row_size: float) -> None:
        self._count = count
        self._fill_rows = int(min(_FILL_ROWS, _FILL_BYTES // row_size + 1))
        self._is_filling = count * row_size <= CACHE_BYTES
        self._spans: dict[int, Span] = {}  # By first row, so that no row is there twice if two threads make it.
        self._columns: dict[str, PickValues] = {}  # Empty until all rows are made.
        self._on_request, self._in_bulk = _Cost(), _Cost()

    def take(self, positions: np.ndarray, make: MakeRows) -> list[dict[str, object]]:
        """The rows at ``positions``. ``make`` runs the stages for any that are not held."""
        if self._columns:
            return list(iterate_records(list(self._columns), [pick(positions) for pick in self._columns.values()]))
        span = self._on_request.measure(make, positions)
        if self._is_filling and self._on_request.calls > _WARM_UP_CALLS and not self._fill(make, self._spans):
            self._is_filling, self._spans = False, {}
        return span.rows()

    def _fill(self, make: MakeRows, spans: dict[int, Span]) -> bool:
        """Add the next rows to ``spans``, and say whether to go on."""
        start = len(spans) * self._fill_rows
        if start >= self._count:
            whole = Span.join([spans[first] for first in sorted(spans)])
            if _is_arrow(whole):
                self._columns = {name: _picker(whole.columns[name]) for name in whole.visible}
            return False
        try:
            span = self._in_bulk.measure(make, np.arange(start, min(start + self._fill_rows, self._count)))
        except StreamdsError:
            return False  # A bad row is an error only for whoever asks for it.
        if not _is_arrow(span):
            return False  # Python objects cannot be handed out twice, since callers may change them.
        spans[start] = span
        size = span.marks.nbytes + sum(column.nbytes for column in span.columns.values())
        fits = size / len(span) * self._count <= CACHE_BYTES
        pays = self._in_bulk.per_row * _LEAST_GAIN < self._on_request.per_row
        return fits and (pays or len(spans) < _TRIAL_FILLS)


def _picker(column: Column) -> PickValues:
    """For a few whole numbers or lists of them, such as labels and ids, NumPy is far quicker than a call of Arrow."""
    if _is_whole_numbers(column):
        numbers = np.asarray(column)
        return lambda rows: numbers[rows].tolist()
    if isinstance(column, pa.LargeListArray) and not column.null_count and _is_whole_numbers(column.flatten()):
        values, offsets = Ragged.from_arrow(column)

        def pick_lists(rows: np.ndarray) -> list[object]:
            edges = zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True)
            return [values[start:stop].tolist() for start, stop in edges]

        return pick_lists
    return lambda rows: cols.to_values(column.take(rows))


def _is_whole_numbers(column: Column) -> bool:
    return isinstance(column, pa.Array) and pa.types.is_integer(column.type) and not column.null_count


def _is_arrow(span: Span) -> bool:
    return all(isinstance(column, pa.Array) for column in span.columns.values())
