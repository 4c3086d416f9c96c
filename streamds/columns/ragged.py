"""Lists of numbers as one flat NumPy array and offsets: the shape in which token ids travel."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each list starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """``arange(start, start + length)`` for each pair, joined."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def as_lists(offsets: np.ndarray, items: pa.Array, is_null: pa.Array | None = None) -> pa.LargeListArray:
    """The Arrow lists ``items[offsets[i]:offsets[i + 1]]``, with no copy."""
    return pa.LargeListArray.from_arrays(offsets, items, mask=is_null)  # type: ignore[call-overload]


class Ragged(NamedTuple):
    """List ``i`` is ``values[offsets[i]:offsets[i + 1]]``. Offsets are int64, from 0 to ``len(values)``."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_arrow(cls, lists: pa.Array) -> "Ragged":
        """View an Arrow list array that has no nulls."""
        if not isinstance(lists, pa.ListArray | pa.LargeListArray):
            return cls.from_arrow(lists.cast(pa.large_list(lists.type.value_type)))
        offsets = lists.offsets.to_numpy().astype(np.int64)
        return cls(lists.flatten().to_numpy(zero_copy_only=False), offsets - offsets[0])

    def to_arrow(self) -> pa.LargeListArray:
        return as_lists(self.offsets, pa.array(self.values))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def cut(self, starts: np.ndarray, lengths: np.ndarray) -> "Ragged":
        """New lists, each ``lengths[i]`` values from flat position ``starts[i]``."""
        return Ragged(self.values[ranges(starts, lengths)], offsets_of(lengths))

    def take(self, rows: np.ndarray) -> "Ragged":
        return self.cut(self.offsets[rows], self.lengths[rows])
