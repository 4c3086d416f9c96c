"""A window's rows in memory."""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa

from streamds.columns.ragged import offsets_of
from streamds.concurrency.pacing import pacer
from streamds.reading.block_cache import gather
from streamds.sources.interface import Arrays

_PART_BYTES = 4 << 20  # Columns are joined in parts, so that joining never doubles a window or overflows an offset.
_LONG_VALUE_BYTES = 1024  # Picking values this long out of their blocks one by one costs less than joining the blocks.
_COPIED_AT_ONCE = 1 << 20
_VIEW = np.dtype([("length", "i4"), ("prefix", "i4"), ("buffer", "i4"), ("offset", "i4")])
_INLINE_BYTES = 12  # A value no longer than this lies in its view, in place of the last three fields.


class _Views:
    """Text or bytes that stay in their blocks, with 16 bytes for each value that say where it lies.

    Arrow has no ``take`` for such views, so NumPy picks them. One cast then copies the values, without the GIL.
    """

    _TYPES: ClassVar[dict[pa.DataType, pa.DataType]] = {pa.string(): pa.string_view(), pa.binary(): pa.binary_view()}

    @classmethod
    def can_hold(cls, blocks: Sequence[pa.Array]) -> bool:
        return blocks[0].type in cls._TYPES and not any(block.null_count for block in blocks)

    def __init__(self, blocks: Sequence[pa.Array]) -> None:
        self._type = blocks[0].type
        joined = pa.concat_arrays(pa.chunked_array(blocks).cast(self._TYPES[self._type]).chunks)
        _, views, *self._data = joined.buffers()
        assert views is not None
        self._views = np.frombuffer(memoryview(views), _VIEW, len(joined))

    def take(self, rows: np.ndarray) -> pa.Array:
        views = self._views[rows]
        # Only the buffers that are used are handed to Arrow, so that the cost does not grow with the window.
        outside = views["length"] > _INLINE_BYTES
        used, views["buffer"][outside] = np.unique(views["buffer"][outside], return_inverse=True)
        buffers = [None, pa.py_buffer(views), *map(self._data.__getitem__, used.tolist())]
        return pa.Array.from_buffers(self._TYPES[self._type], len(rows), buffers).cast(self._type)


class WindowColumn:
    """One column of a window, built from its blocks."""

    def __init__(self) -> None:
        self._parts: list[pa.Array] = []
        self._pending: list[pa.Array] = []
        self._pending_bytes = 0
        self._is_long: bool | None = None
        self._views: _Views | None = None

    def add(self, block: pa.Array) -> None:
        if self._is_long is None:
            self._is_long = block.nbytes >= _LONG_VALUE_BYTES * len(block)
        (self._parts if self._is_long else self._pending).append(block)
        self._pending_bytes += block.get_total_buffer_size()
        if self._pending_bytes >= _PART_BYTES:
            self._join()

    def finish(self) -> None:
        self._join()
        self._starts = offsets_of(np.array(list(map(len, self._parts))))
        if self._is_long and len(self._parts) > 1 and _Views.can_hold(self._parts):
            self._views = _Views(self._parts)

    def take(self, rows: np.ndarray) -> pa.Array:
        if len(self._parts) == 1:
            return self._parts[0].take(rows)
        if self._views is not None:
            return self._views.take(rows)
        owners = np.searchsorted(self._starts, rows, "right") - 1
        return gather(self._parts, owners, rows - self._starts[owners], one_by_one=bool(self._is_long))

    def _join(self) -> None:
        if self._pending:
            self._parts.append(pa.concat_arrays(self._pending))
        self._pending, self._pending_bytes = [], 0


class ShuffleBuffer:
    """The decoded rows of one window, from either kind of source, which it gives in the window's order.

    Args:
        blocks: The columns of the rows as they were read.
        runs: The first row number and the count of each stretch of consecutive rows, as they were read.
        order: For each position from ``start`` on, which of the rows comes there.
        size: In bytes.
        bad: By row number, why a record is no row. These come last in ``runs`` and have no values, but they have
            positions, so that skipping one moves no other row.
    """

    def __init__(
        self,
        blocks: Iterable[Arrays],
        runs: tuple[np.ndarray, np.ndarray],
        order: np.ndarray,
        start: int,
        size: int,
        bad: Mapping[int, str] | None = None,
    ) -> None:
        self.start, self.stop, self.size, self.bad = start, start + len(order), size, bad or {}
        self._order = order.astype(np.min_scalar_type(len(order)))
        self.rows = len(order)  # Also those that have been dropped.
        del order
        self._columns: dict[str, WindowColumn] = {}
        for block in blocks:
            pacer.give_way()
            for name, array in block.items():
                self._columns.setdefault(name, WindowColumn()).add(array)
        for column in self._columns.values():
            column.finish()
        firsts, counts = runs
        self._with_values = len(self._order) - len(self.bad)
        self._runs = np.arange(len(counts), dtype=np.min_scalar_type(len(counts))).repeat(counts)
        self._shifts = firsts - offsets_of(counts)[:-1]  # From a place in the window to a row's number.

    def pick(self, positions: np.ndarray) -> tuple[Arrays, np.ndarray]:
        """The columns at these positions, and the rows' numbers in their split."""
        chosen, rows = self._find(positions)
        return {name: column.take(chosen) for name, column in self._columns.items()}, rows

    def drop_before(self, position: int) -> None:
        """Frees the rows before a position. They lie among the others, so those are copied out."""
        rest, rows = self._find(np.arange(position, self.stop))
        self.size = self.size * len(rest) // len(self._order)
        pieces = np.array_split(rest, min(self.size // _COPIED_AT_ONCE + 1, len(rest)))
        for name in self._columns:
            kept = WindowColumn()
            for piece in pieces:
                kept.add(self._columns[name].take(piece))
            self._columns[name] = kept
            kept.finish()
        self.start, self._order, self._with_values = position, np.arange(len(rest), dtype=self._order.dtype), len(rest)
        self._runs, self._shifts = self._order, rows - self._order  # From here on each row is a run of its own.

    def _find(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the values of these positions lie, and the numbers of their rows."""
        chosen = self._order[positions - self.start].astype(np.int64)
        rows = chosen + self._shifts[self._runs[chosen]]
        if self.bad:
            chosen[chosen >= self._with_values] = 0  # A bad record borrows the values of a row. Nothing looks at them.
        return chosen, rows
