"""From the arguments of ``batch`` to its stage, refusing those that contradict each other."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import TypeVar

import numpy as np

from streamds.arguments import listed_names, one_of, whole_number
from streamds.errors import StreamdsError
from streamds.recipe.style import INPUT_IDS
from streamds.recipe.traits import Traits
from streamds.stages.batch.grouping import Grouping
from streamds.stages.batch.padding import Padding
from streamds.stages.batch.stage import Batcher
from streamds.stages.styles import style_of

# Default windows decide the order of batches, so changing one would change what saved states mean.
_WINDOW_BATCHES = 100
_WINDOW_ROWS = 4096
_MEDIA_WINDOW_ROWS = 512

_Checked = TypeVar("_Checked")


def batch_stage(traits: Traits, given: SimpleNamespace) -> Batcher:
    """The stage of ``Stream.batch``, which describes the arguments."""
    side, length, collate = given.side, given.length, given.collate
    if side is None:
        side = traits.tokens.padding_side if traits.tokens and collate is None else "right"
    padding = Padding(
        _by_name("pad_values", given.pad_values, _pad_value),
        _by_name("dtypes", given.dtypes, _dtype),
        _by_name("length", length, _positive) if isinstance(length, Mapping) else _optional("length", length),
        _optional("lines", given.lines),
        _positive("multiple_of", given.multiple_of),
        one_of("side", side, ("right", "left")),
        one_of("too_long", given.too_long, ("error", "truncate")),
        traits.pad_values,
    )
    kept, table = None if given.keep is None else listed_names("keep", given.keep), listed_names("table", given.table)
    if collate is not None and (padding != Padding() or table):
        raise StreamdsError(
            "With collate, padding is up to your function. Leave out pad_values, length, multiple_of, side, "
            "too_long, dtypes, table and lines."
        )
    dropped = listed_names("drop", given.drop or ())
    for name in dropped:
        if name in (*(kept or ()), *table):
            raise StreamdsError(f"batch was told both to hold {name!r} and to drop it. Leave out one of the two.")
    return Batcher(traits, _grouping(traits, given), padding, kept, dropped, table, collate)


def lists_of_rows(traits: Traits, size: int, drop_last: bool) -> Batcher:
    """The stage of ``batch(size, collate=list)``."""
    grouping = Grouping(size, bool(drop_last), style_of(traits.tokens))
    return Batcher(traits, grouping, Padding(), keep=None, drop=(), table=(), collate=list)


def _grouping(traits: Traits, given: SimpleNamespace) -> Grouping:
    size, max_tokens, window = (_optional(name, getattr(given, name)) for name in ("size", "max_tokens", "window"))
    bucket, group_by, drop_last = given.bucket, given.group_by, bool(given.drop_last)
    distinct = listed_names("distinct", given.distinct or ())
    if size is None and max_tokens is None:
        raise StreamdsError("batch needs a size, as in batch(32), or a budget, as in batch(max_tokens=4096).")
    if max_tokens is not None and drop_last:
        raise StreamdsError("With max_tokens batches vary in size, so none is the short one. Leave out drop_last.")
    if not isinstance(bucket, bool | str):
        raise StreamdsError(f"bucket is True or a column's name, not {bucket!r}. Its reach in rows is window=.")
    if not isinstance(group_by, str | None):
        raise StreamdsError(f"group_by is a column's name, not {group_by!r}. Make such a column with map.")
    if group_by in distinct:
        raise StreamdsError(f"The rows of a batch cannot both share {group_by!r} and differ in it. Choose one.")
    style = style_of(traits.tokens)
    sorted_by: tuple[str, ...] = ()
    if isinstance(bucket, str):
        sorted_by = (bucket,)
    elif bucket:
        sorted_by = style.sequences
    measured: tuple[str, ...] = ()
    if max_tokens is not None:
        # Rows without ids, such as audio, are measured by the column that they are sorted by.
        measured = sorted_by if sorted_by and INPUT_IDS not in traits.columns else style.sequences
    if INPUT_IDS in (*measured, *sorted_by) and INPUT_IDS not in traits.columns and traits.complete:
        raise StreamdsError(
            'bucket and max_tokens measure input_ids. Call tokenize first, or name a column, as in bucket="audio".'
        )
    if not measured and not sorted_by and group_by is None and not distinct:
        if window is not None:
            raise StreamdsError("window has no effect without bucket, group_by, distinct or max_tokens.")
    elif max_tokens is not None or size is None:
        window = window or (_WINDOW_ROWS if traits.late is None else _MEDIA_WINDOW_ROWS)
    else:
        # A window holds whole batches, so it is rounded up.
        window = -(-(window or _WINDOW_BATCHES * size) // size) * size
    return Grouping(size, drop_last, style, max_tokens, measured, sorted_by, group_by, distinct, window)


def _positive(name: str, value: object) -> int:
    return whole_number(name, value, 1)


def _optional(name: str, value: object) -> int | None:
    return None if value is None else _positive(name, value)


def _by_name(
    name: str, values: Mapping[str, object] | None, check: Callable[[str, object], _Checked]
) -> dict[str, _Checked]:
    if values is not None and not (isinstance(values, Mapping) and all(isinstance(key, str) for key in values)):
        raise StreamdsError(f'{name} must be a dict by column, as in {{"input_ids": ...}}, not {values!r}.')
    return {key: check(f"{name}[{key!r}]", value) for key, value in sorted((values or {}).items())}


def _pad_value(name: str, value: object) -> float:
    value = value.item() if isinstance(value, np.generic) else value
    if name.endswith("_ids']"):
        return whole_number(name, value, None)
    if not isinstance(value, int | float):
        raise StreamdsError(f"{name} must be a number, not {value!r}.")
    return value


def _dtype(name: str, value: object) -> str:
    # The types of torch and TensorFlow go by NumPy's names.
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    try:
        dtype = np.dtype(getattr(value, "as_numpy_dtype", value))  # type: ignore[call-overload]
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "biuf":
        raise StreamdsError(f'{name} must be a NumPy type of numbers, such as "int32" or "float16", not {value!r}.')
    return dtype.name
