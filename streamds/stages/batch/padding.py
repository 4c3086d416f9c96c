"""Padding nested lists for all the batches of a span at once: one buffer, of which each batch is a view."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, DTypeLike

from streamds.buffers import pooled
from streamds.columns.arrays import ListArray, is_number
from streamds.columns.ragged import copy_runs, offsets_of, ranges
from streamds.columns.span import Span
from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.stage import recorded
from streamds.recipe.style import LABELS, Side
from streamds.recipe.traits import IGNORED_LABEL
from streamds.stages.ids import list_lengths


class Nested(NamedTuple):
    """Numbers in lists of any depth. Level 0 has a list a row; a null list is an empty one."""

    values: np.ndarray
    lengths: tuple[np.ndarray, ...]
    valid: np.ndarray | None = None  # Which values are not null, if any is.
    has_null_lists: bool = False

    @classmethod
    def from_arrow(cls, array: pa.Array) -> "Nested | None":
        """None unless the array holds numbers, or nothing but nulls."""
        lengths, has_null_lists = [], False
        while isinstance(array, ListArray):
            lengths.append(list_lengths(array))
            has_null_lists |= array.null_count > 0
            array = array.flatten()
        if pa.types.is_null(array.type):
            array = array.cast(pa.int64())
        if not is_number(array.type):
            return None
        if not array.null_count:
            return cls(array.to_numpy(zero_copy_only=False), tuple(lengths), None, has_null_lists)
        valid = array.is_valid().to_numpy(zero_copy_only=False)
        present = array.drop_null().to_numpy(zero_copy_only=False)
        values = np.zeros(len(array), present.dtype)
        values[valid] = present
        return cls(values, tuple(lengths), valid, has_null_lists)

    def bounds_at(self, level: int, bounds: np.ndarray) -> np.ndarray:
        """Bounds among rows, as bounds among the lists of ``level``, or among the values below the last level."""
        for lengths in self.lengths[:level]:
            bounds = offsets_of(lengths)[bounds]
        return bounds

    def longest(self, level: int, bounds: np.ndarray) -> np.ndarray:
        """Each batch's longest list at ``level``."""
        bounds = self.bounds_at(level, bounds)
        return np.maximum.reduceat(np.append(self.lengths[level], 0), bounds)[:-1] * (bounds[1:] > bounds[:-1])

    def present(self, bounds: np.ndarray) -> np.ndarray:
        """How many values that are not null each batch has."""
        bounds = self.bounds_at(len(self.lengths), bounds)
        return np.diff(bounds if self.valid is None else offsets_of(self.valid)[bounds])

    def clipped(self, level: int, limit: int | np.ndarray) -> "Nested":
        """With the lists of ``level`` cut to their first ``limit`` items."""
        lengths = list(self.lengths)
        starts = offsets_of(lengths[level])[:-1]
        lengths[level] = np.minimum(lengths[level], limit)
        kept = ranges(starts, lengths[level])
        for deeper in range(level + 1, len(lengths)):
            starts, lengths[deeper] = offsets_of(lengths[deeper])[kept], lengths[deeper][kept]
            kept = ranges(starts, lengths[deeper])
        valid = None if self.valid is None else self.valid[kept]
        return Nested(self.values[kept], tuple(lengths), valid, self.has_null_lists)


class Grid:
    """Where the values of nested lists go when level ``k`` of batch ``i`` is padded to ``widths[k][i]``."""

    def __init__(
        self,
        bounds: np.ndarray,
        lengths: Sequence[np.ndarray],
        widths: Sequence[np.ndarray],
        left: bool | np.ndarray = False,
        tokens_level: int = 0,
    ) -> None:
        """``left`` pads ``tokens_level`` on the left, in all batches or in those it marks."""
        self._lengths, self.widths, self._left, self._tokens_level = lengths, widths, left, tokens_level
        self._rows = np.diff(bounds)
        self._strides = [np.ones_like(self._rows)]  # By batch, the size of a row, of an item in it, and so on.
        for width in reversed(widths):
            self._strides.insert(0, width * self._strides[0])
        self.offsets = offsets_of(self._rows * self._strides[0])
        self.size = int(self.offsets[-1])
        self.padding = self.size - int(lengths[-1].sum()) if lengths else 0

    @cached_property
    def row_starts(self) -> np.ndarray:
        return offsets_of(self._strides[0].repeat(self._rows))[:-1]

    @cached_property
    def _places(self) -> np.ndarray:
        """Where each innermost list begins."""
        starts, batches = self.row_starts, np.arange(len(self._rows)).repeat(self._rows)
        for level, (lengths, stride) in enumerate(zip(self._lengths, self._strides[1:], strict=True)):
            if level == self._tokens_level and self._left is not False:
                gaps = (self.widths[level][batches] - lengths) * (stride * self._left)[batches]
                starts = starts + gaps
            if level < len(self._lengths) - 1:
                batches = batches.repeat(lengths)
                starts = starts.repeat(lengths) + ranges(np.zeros_like(lengths), lengths) * stride[batches]
        return starts

    def place(self, values: ArrayLike, pad: float, dtype: DTypeLike) -> np.ndarray:
        """A new flat buffer of all batches. A single value stands for the same in every place."""
        buffer = pooled(self.size, dtype)
        if not self.padding:
            buffer[:] = values
            return buffer
        buffer.fill(pad)
        lengths = self._lengths[-1]
        if np.ndim(values):
            return copy_runs(np.asarray(values), offsets_of(lengths)[:-1], lengths, buffer, self._places)
        return copy_runs(np.full(lengths.max(initial=0), values), np.zeros_like(lengths), lengths, buffer, self._places)

    @cached_property
    def _parts(self) -> list[tuple[list[int], int]]:
        return list(zip(np.column_stack([self._rows, *self.widths]).tolist(), self.offsets.tolist(), strict=False))

    def split(self, buffer: np.ndarray) -> list[np.ndarray]:
        view, dtype, size = np.ndarray, buffer.dtype, buffer.itemsize
        return [view(shape, dtype, buffer, start * size) for shape, start in self._parts]


@dataclass(frozen=True)
class Padding:
    """What the user asked of ``batch``'s shapes and types."""

    pad_values: Mapping[str, float] = field(default_factory=dict)
    dtypes: Mapping[str, str] = field(default_factory=dict)
    length: int | Mapping[str, int] | None = None
    lines: int | None = None
    multiple_of: int = 1
    side: Side = "right"
    too_long: Literal["error", "truncate"] = "error"
    defaults: Mapping[str, int] = field(default_factory=dict, compare=False)  # ``Traits.pad_values``.

    def arguments(self) -> dict[str, object]:
        pad_values = {name: repr(value) for name, value in self.pad_values.items()}  # JSON has no NaN.
        others = recorded(self, "dtypes", "length", "lines", "multiple_of", "side", "too_long")
        return {"pad_values": pad_values, **others}

    def pad_value(self, name: str) -> float:
        """What fills the padding of a column that holds no token ids."""
        return self.pad_values.get(name, self.defaults.get(name, IGNORED_LABEL if name == LABELS else 0))

    def own_length(self, name: str) -> int | None:
        """The length that the user set for this column by name."""
        return self.length.get(name) if isinstance(self.length, Mapping) else None

    def fixed_length(self, name: str) -> int | None:
        """The length that the user set for this column, or for all."""
        return self.length if isinstance(self.length, int) else self.own_length(name)

    def widths(self, longest: np.ndarray, fixed: int | None) -> np.ndarray:
        """The padded lengths of batches whose longest lists are ``longest``."""
        return -(-longest // self.multiple_of) * self.multiple_of if fixed is None else np.full_like(longest, fixed)

    def fit(self, nested: Nested, level: int, limit: int | None, name: str, span: Span, counters: Counters) -> Nested:
        """``nested`` with no list of ``level`` longer than ``limit``."""
        if limit is None or nested.lengths[level].max(initial=0) <= limit:
            return nested
        longest = nested.longest(level, np.arange(len(span) + 1))
        row = int(np.argmax(longest > limit))
        found = f"{span.locate(row)} has {longest[row]} items in {name!r}, more than the {limit} that batch pads to"
        if self.too_long == "error":
            raise StreamdsError(f'{found}. Raise that, give tokenize a max_length, or pass too_long="truncate".')
        clipped = nested.clipped(level, limit)
        notice = f"{found}. Such lists are cut short, and Loader.stats counts the loss as truncated_values."
        counters.count("truncated_values", len(nested.values) - len(clipped.values), notice)
        return clipped

    def cast(self, name: str, values: ArrayLike) -> np.ndarray:
        """In the type that the user chose for the output ``name``, if any. Whole numbers never change."""
        values = np.asarray(values)
        with np.errstate(invalid="ignore"):
            cast = values.astype(self.dtypes.get(name, values.dtype), copy=False)
        if cast is not values and cast.dtype.kind in "biu" and (changed := values[cast != values]).size:
            raise StreamdsError(f"dtypes makes {name!r} {cast.dtype}, which cannot hold {changed[0]}. Widen it.")
        return cast

    def arrays(self, name: str, grid: Grid, values: ArrayLike, pad: float, dtype: DTypeLike) -> list[np.ndarray]:
        """The batches of the output ``name``, whose type is ``dtype`` unless the user chose one."""
        if name in self.dtypes:
            values, pad, dtype = self.cast(name, values), self.cast(name, pad).item(), self.dtypes[name]
        return grid.split(grid.place(values, pad, dtype))

    def masks(self, name: str, grid: Grid, dtype: DTypeLike = np.bool_) -> list[np.ndarray]:
        return grid.split(grid.place(True, False, self.dtypes.get(name, dtype)))

    def numbers(self, name: str, grid: Grid, nested: Nested, pad: float) -> list[np.ndarray]:
        """As ``arrays``, with nulls as ``pad``, in the usual type for these values and this ``pad``."""
        kinds = nested.values.dtype.kind + (np.asarray(pad).dtype.kind if pad or isinstance(pad, float) else "")
        dtype = np.float32 if "f" in kinds else np.bool_ if set(kinds) == {"b"} else np.int64
        values = nested.values
        if nested.valid is not None:
            values = np.where(nested.valid, values.astype(np.float64 if "f" in kinds else dtype), pad)
        return self.arrays(name, grid, values, pad, dtype)
