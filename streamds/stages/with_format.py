"""``with_format``: the numbers of each row as NumPy arrays or torch tensors."""

from collections.abc import Callable
from itertools import pairwise
from typing import Literal

import numpy as np
import pyarrow as pa

from streamds.arguments import one_of
from streamds.columns import arrays as cols
from streamds.columns.arrays import Column, ListArray, is_list, is_number, is_text
from streamds.columns.ragged import Ragged
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.nodes import Node, batching_of
from streamds.recipe.stage import RowStage, Wanted

Format = Literal["numpy", "torch"]
_FORMATS: dict[str, Format] = {"numpy": "numpy", "np": "numpy", "torch": "torch", "pytorch": "torch", "pt": "torch"}


class WithFormat(RowStage):
    """Turns each row's numbers, and lists of them, into arrays."""

    verb = "with_format"
    is_light = True
    records = ("format",)

    def __init__(self, before: Node, format: str) -> None:
        if batching_of(before) is not None:
            raise StreamdsError('with_format is for rows. For batches, use Loader(stream, format="numpy").')
        self.format = _FORMATS[one_of("format", format, tuple(_FORMATS))]
        tokens = before.traits.tokens
        self.ids = tokens.inputs if tokens else ()  # These become int64, as a model's loss needs them.

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        finish: Callable[[np.ndarray], object] = _numpy
        if self.format == "torch":
            import torch

            finish = torch.from_numpy
        span = span.only(wanted)
        return span.with_columns({name: _column(span.columns[name], name in self.ids, finish) for name in span.visible})


def _numpy(array: np.ndarray) -> object:
    return array if array.ndim else array[()]


def _column(column: Column, is_ids: bool, finish: Callable[[np.ndarray], object]) -> Column:
    if isinstance(column, pa.Array) and is_text(column.type):
        return column
    if isinstance(column, ListArray) and is_list(column.type) and not column.null_count:
        items = column.flatten()
        if is_number(items.type) and not items.null_count:
            values, offsets = Ragged.from_arrow(column)
            dtype = np.int64 if is_ids else values.dtype
            return cols.object_column([finish(values[a:b].astype(dtype)) for a, b in pairwise(offsets.tolist())])
    kind = column.type if isinstance(column, pa.Array) and not is_ids else None
    return cols.object_column([_value(value, kind, finish) for value in cols.to_values(column)])


def _value(value: object, kind: pa.DataType | None, finish: Callable[[np.ndarray], object]) -> object:
    """Ragged lists become lists of arrays. What holds no numbers, or has nulls among them, stays as it is."""
    if isinstance(value, dict):
        kinds = {field.name: field.type for field in kind} if isinstance(kind, pa.StructType) else {}
        return {key: _value(item, kinds.get(key), finish) for key, item in value.items()}
    if not isinstance(value, int | float | list | np.ndarray | np.generic):
        return value
    inner = kind
    while inner is not None and is_list(inner):
        inner = inner.value_type
    try:
        array = np.array(value)
    except ValueError:  # The lists are ragged.
        array = np.array(None)
    if array.dtype.kind in "biuf" and (inner is None or is_number(inner)):
        return finish(array if inner is None else np.array(value, inner.to_pandas_dtype()))
    if not isinstance(value, list):
        return value
    item_kind = kind.value_type if kind is not None and is_list(kind) else None
    return [_value(item, item_kind, finish) if isinstance(item, list | dict | np.ndarray) else item for item in value]
