"""Any other column as batches: numbers as arrays, records as dicts, the rest as lists.

A column's Arrow type depends on which rows share a span, and a batch must not. So the fast way is taken only where
every batch's own values show that type; otherwise each batch is made from its Python values.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from streamds.columns import arrays as cols
from streamds.columns.arrays import Column
from streamds.columns.span import Span
from streamds.recipe.counters import Counters
from streamds.recipe.style import INPUT_IDS, LABELS
from streamds.stages.batch.model_inputs import TokenShape, no_pad_id
from streamds.stages.batch.padding import Grid, Nested, Padding


def as_numbers(values: Sequence[object]) -> Nested | None:
    """Python values as numbers, or None if they are anything else. Whole numbers beside floats become floats."""
    try:
        return Nested.from_arrow(pa.array(values))
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        return None


def typed_numbers(column: Column, bounds: np.ndarray) -> Nested | None:
    """The column's numbers, if each batch has one of its own and all fit the usual types."""
    nested = Nested.from_arrow(column) if isinstance(column, pa.Array) else None
    if nested is None or not nested.present(bounds).all():
        return None
    return None if nested.values.dtype == np.uint64 and nested.values.max() >= 2**63 else nested


def _holds_numbers(kind: pa.DataType) -> bool:
    return Nested.from_arrow(pa.array([], kind)) is not None


@dataclass(frozen=True)
class Stacker:
    """Stacks the columns of one span."""

    padding: Padding
    span: Span
    bounds: np.ndarray
    tokens: TokenShape | None
    counters: Counters
    has_classes: bool  # ``labels`` is known not to have a value for each token.

    def stack(self, name: str, column: Column) -> Sequence[object]:
        """A value for each batch."""
        if isinstance(column, pa.StructArray) and column.type.num_fields and not column.null_count:
            return self._records(name, dict(zip(column.type.names, column.flatten(), strict=True)))
        nested = typed_numbers(column, self.bounds)
        if nested is not None and self._can_fill(name, nested):
            return self._numbers(name, nested)
        values, cuts = cols.with_nulls(column), list(pairwise(self.bounds.tolist()))
        is_plain = isinstance(column, pa.Array) and not (pa.types.is_struct(column.type) or _holds_numbers(column.type))
        if is_plain and not self._is_declared(name):
            return [values[start:stop] for start, stop in cuts]
        return [self._alone(index)._from_values(name, values[start:stop]) for index, (start, stop) in enumerate(cuts)]

    def _alone(self, index: int) -> "Stacker":
        """The stacker of one of the batches."""
        start, stop = self.bounds[index : index + 2]
        marks, bounds = Span({}, self.span.marks[start:stop], self.span.sources), np.array([0, stop - start])
        tokens = self.tokens and TokenShape(self.tokens.lengths[start:stop], self.tokens.widths[[index]], marks, bounds)
        return replace(self, span=marks, bounds=bounds, tokens=tokens)

    def _records(self, name: str, fields: dict[str, Column]) -> list[dict[str, object]]:
        stacked = [self.stack(f"{name}.{key}", column) for key, column in fields.items()]
        return [dict(zip(fields, values, strict=True)) for values in zip(*stacked, strict=True)]

    def _from_values(self, name: str, values: Sequence[object]) -> object:
        """The one batch of these values."""
        present = [value for value in values if value is not None]
        if present and all(isinstance(value, dict) for value in present):
            records = [value if isinstance(value, dict) else {} for value in values]
            keys = dict.fromkeys(key for record in records for key in record)
            fields: dict[str, Column] = {
                key: cols.object_column([record.get(key) for record in records]) for key in keys
            }
            return self._records(name, fields)[0] if fields else values
        if present and all(_is_array(value) for value in present):
            return self._from_arrays(name, values)
        nested = as_numbers(values)
        if nested is None or not (nested.present(self.bounds)[0] or self._is_declared(name)):
            return values
        if nested.values.dtype == np.uint64 and nested.values.max(initial=0) >= 2**63:
            return values
        return self._numbers(name, nested)[0] if self._can_fill(name, nested) else self._with_holes(name, values)

    def _from_arrays(self, name: str, values: Sequence[object]) -> object:
        """Arrays keep their type. They are padded along their first axis, and stay a list if another one differs."""
        try:
            arrays = [None if value is None else np.asarray(value) for value in values]
        except (TypeError, RuntimeError):  # Tensors that NumPy cannot hold, such as bfloat16.
            return values
        present = [array for array in arrays if array is not None]
        if len({(array.ndim, array.shape[1:]) for array in present}) > 1:
            return values
        if any(array.dtype.kind not in "biufc" for array in present):
            return values
        if len(present) < len(arrays) and name not in self.padding.pad_values:
            return self._with_holes(name, values)
        item, pad = present[0].shape[1:], self.padding.pad_value(name)
        items = np.concatenate([np.atleast_1d(array) for array in present])
        items = items.astype(items.dtype.newbyteorder("="), copy=False)
        # The first axis is laid out as a list of numbers into ``items``, with -1 for padding.
        lengths = np.array([0 if array is None else len(np.atleast_1d(array)) for array in arrays])
        places = Nested(np.arange(len(items)), (lengths,))
        if present[0].ndim:
            grid, places = self._lay_out(name, places, is_sequence=not item, scores=items.dtype.kind == "f")
        else:
            grid = Grid(self.bounds, places.lengths, [np.ones(1, np.int64)])
        if grid.padding or len(places.values) < len(items):
            dtype = items.dtype if _holds(items.dtype, pad) else np.result_type(items, np.asarray(pad))
            items = np.concatenate([items, np.full((1, *item), pad, dtype)])[grid.place(places.values, -1, np.int64)]
        shape = (len(arrays), grid.widths[0][0], *item)[: present[0].ndim + 1]
        return self.padding.cast(name, items).reshape(shape)

    def _with_holes(self, name: str, values: Sequence[object]) -> Sequence[object]:
        notice = (
            f"{name!r} is null or missing in some rows, so in their batches it is a list and not an array. "
            f"To fill the gaps, give batch pad_values={{{name!r}: ...}}."
        )
        self.counters.notices.setdefault(f"nulls in {name}", notice)
        return values

    def _is_declared(self, name: str) -> bool:
        return name in self.padding.pad_values or name in self.padding.dtypes

    def _can_fill(self, name: str, nested: Nested) -> bool:
        """Whether nulls, if there are any, have a stand-in. A loss ignores -100 as a class, but not as a score."""
        is_whole = nested.valid is None and not nested.has_null_lists
        return is_whole or name in self.padding.pad_values or (name == LABELS and nested.values.dtype.kind != "f")

    def _numbers(self, name: str, nested: Nested) -> list[np.ndarray]:
        if nested.valid is not None:
            pad = self.padding.pad_value(name)
            notice = f"batch put {pad} where {name!r} is null or missing; see filled_nulls in Loader.stats."
            filled = np.count_nonzero(~nested.valid)
            self.counters.count("filled_nulls", filled, None if name in self.padding.pad_values else notice)
        grid, nested = self._lay_out(
            name, nested, is_sequence=len(nested.lengths) == 1, scores=nested.values.dtype.kind == "f"
        )
        if name == INPUT_IDS and grid.padding and name not in self.padding.pad_values:
            raise no_pad_id(name, "these ids do not come from tokenize", None)
        pad = self.padding.pad_value(name) if nested.lengths or nested.valid is not None or name != LABELS else 0
        return self.padding.numbers(name, grid, nested, pad)

    def _lay_out(self, name: str, nested: Nested, is_sequence: bool, scores: bool) -> tuple[Grid, Nested]:
        """Beside ``input_ids``, only lists as long as they are follow ``length``, ``multiple_of`` and ``side``."""
        padding, left = self.padding, self.padding.side == "left"
        if not nested.lengths:
            return Grid(self.bounds, (), ()), nested
        follows: bool | np.ndarray = is_sequence
        fixed = padding.own_length(name)
        if fixed is None and self.tokens is not None:
            follows = np.logical_and.reduceat(nested.lengths[0] == self.tokens.lengths, self.bounds[:-1])
            if name == LABELS and (self.has_classes or scores):
                # A value for each of six classes must not be taken for one for each of six tokens.
                is_ragged = np.minimum.reduceat(nested.lengths[0], self.bounds[:-1]) < nested.longest(0, self.bounds)
                follows &= is_ragged
            outer = np.where(follows, self.tokens.widths, nested.longest(0, self.bounds))
            nested = nested.clipped(0, outer.repeat(np.diff(self.bounds))) if padding.too_long == "truncate" else nested
        elif fixed is None and not is_sequence:
            outer = nested.longest(0, self.bounds)
        else:
            nested = padding.fit(nested, 0, padding.fixed_length(name), name, self.span, self.counters)
            outer = padding.widths(nested.longest(0, self.bounds), padding.fixed_length(name))
            follows = True
        inner = [nested.longest(level, self.bounds) for level in range(1, len(nested.lengths))]
        return Grid(self.bounds, nested.lengths, [outer, *inner], left and follows), nested


def _is_array(value: object) -> bool:
    """Arrays and tensors of any framework, which need not be installed."""
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def _holds(dtype: np.dtype, value: object) -> bool:
    with np.errstate(invalid="ignore"):
        return dtype.kind in "fc" or bool(np.asarray(value).astype(dtype) == value)
