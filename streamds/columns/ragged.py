"""Lists of numbers as one flat NumPy array and offsets: the shape in which token ids travel."""

from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from streamds.buffers import pooled

try:
    from streamds.compiled import core
except ImportError:
    core = None  # type: ignore[assignment]


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each list starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """``arange(start, start + length)`` for each pair, joined."""
    offsets = offsets_of(lengths)
    joined = (starts - offsets[:-1]).repeat(lengths)
    joined += np.arange(offsets[-1])
    return joined


def copy_runs(
    source: np.ndarray, starts: np.ndarray, lengths: np.ndarray, target: np.ndarray, places: np.ndarray
) -> np.ndarray:
    """``target``, with each run of ``source`` from ``starts[i]`` copied to ``places[i]``."""
    source = np.ascontiguousarray(source, target.dtype)
    if core is None or target.dtype.kind not in "biuf":
        target[ranges(places, lengths)] = source[ranges(starts, lengths)]
    else:
        starts, lengths, places = (np.ascontiguousarray(each, np.int64) for each in (starts, lengths, places))
        core.copy_runs(source.view(np.uint8), starts, lengths, target.view(np.uint8), places, target.itemsize)
    return target


def inserted(values: np.ndarray, places: np.ndarray, added: ArrayLike) -> np.ndarray:
    """``np.insert`` for numbers and for places that are in order."""
    result, starts = pooled(len(values) + len(places), values.dtype), np.append(0, places)
    moved = starts + np.arange(len(starts))
    result[moved[1:] - 1] = added
    return copy_runs(values, starts, np.append(places, len(values)) - starts, result, moved)


def as_lists(offsets: np.ndarray, items: pa.Array, is_null: pa.Array | None = None) -> pa.LargeListArray:
    """The Arrow lists ``items[offsets[i]:offsets[i + 1]]``, with no copy."""
    return pa.LargeListArray.from_arrays(offsets, items, mask=is_null)  # type: ignore[call-overload]


def list_offsets(lists: pa.ListArray | pa.LargeListArray) -> np.ndarray:
    """A view of where each list starts among ``lists.values``. A null list may cover some of them.

    Arrow's own functions release the GIL. Winning it back from a busy thread takes far longer than they do.
    """
    if not len(lists):
        return np.zeros(1, np.int64)
    dtype = np.dtype(np.int32 if isinstance(lists, pa.ListArray) else np.int64)
    return np.frombuffer(memoryview(lists.buffers()[1] or b""), dtype, len(lists) + 1, lists.offset * dtype.itemsize)


class Ragged(NamedTuple):
    """List ``i`` is ``values[offsets[i]:offsets[i + 1]]``. Offsets are int64, from 0 to ``len(values)``."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_arrow(cls, lists: pa.Array) -> "Ragged":
        """View an Arrow list array that has no nulls."""
        if not isinstance(lists, pa.ListArray | pa.LargeListArray):
            return cls.from_arrow(lists.cast(pa.large_list(lists.type.value_type)))
        offsets = list_offsets(lists)
        items = lists.values.slice(offsets[0], offsets[-1] - offsets[0])
        return cls(items.to_numpy(zero_copy_only=False), np.subtract(offsets, offsets[0], dtype=np.int64))

    def to_arrow(self) -> pa.LargeListArray:
        return as_lists(self.offsets, pa.array(self.values))

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def cut(self, starts: np.ndarray, lengths: np.ndarray) -> "Ragged":
        """New lists, each ``lengths[i]`` values from flat position ``starts[i]``."""
        offsets = offsets_of(lengths)
        values = np.empty(offsets[-1], self.values.dtype)
        return Ragged(copy_runs(self.values, starts, lengths, values, offsets[:-1]), offsets)

    def take(self, rows: np.ndarray) -> "Ragged":
        return self.cut(self.offsets[rows], self.lengths[rows])


class Part(NamedTuple):
    """One run of tokens a row, as a view: cutting it moves no token."""

    ids: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray | None = None  # Beside ``ids``.

    @classmethod
    def of(cls, ids: Ragged, labels: np.ndarray | None = None) -> "Part":
        return cls(ids.values, ids.offsets[:-1], ids.lengths, labels)

    def cut(self, lengths: np.ndarray, side: Literal["left", "right"]) -> "Part":
        starts = self.starts + (self.lengths - lengths) if side == "left" else self.starts
        return self._replace(starts=starts, lengths=lengths)

    def take(self, rows: np.ndarray | slice) -> "Part":
        return self._replace(starts=self.starts[rows], lengths=self.lengths[rows])

    def positions(self) -> np.ndarray | slice:
        """Where the tokens of all rows are in ``ids``."""
        is_whole = self.lengths.sum() == len(self.ids) and np.array_equal(self.starts, offsets_of(self.lengths)[:-1])
        return slice(None) if is_whole else ranges(self.starts, self.lengths)
