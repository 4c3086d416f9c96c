"""Sources that are already in Python: tables, data frames, Hugging Face datasets and any iterable of dicts."""

import io
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from streamds.columns.values import UnstorableValue, encode_values
from streamds.errors import StreamdsError
from streamds.format.features import class_names, features_of, other_features
from streamds.format.schema import check_names, plain_batches

if TYPE_CHECKING:
    import datasets
    import pandas as pd
    import polars as pl

_FRAME_ROWS = 1 << 16


@dataclass(frozen=True)
class RowSource:
    """Rows to convert or export, with what is known of them beforehand."""

    items: Iterable[Any]  # Batches if ``tabular``, else rows.
    tabular: bool = True
    size: int | None = None
    schema: pa.Schema | None = None
    label_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    exact: bool = False  # Every batch has that very schema.
    features: Mapping[str, str] = field(default_factory=dict)  # As in format/features.py.
    holdouts: int = 0  # How many the rows have been through.


def as_source(source: Any) -> RowSource:
    if isinstance(source, RowSource):
        return source
    if _is(source, "pandas", "DataFrame"):
        return _frames([source], source.iloc[:0], len(source))
    if _is(source, "polars", "DataFrame"):
        return _frames([source], source[:0], len(source))
    if _is(source, "polars", "LazyFrame"):
        frames = source.collect_batches() if hasattr(source, "collect_batches") else [source.collect()]
        return _frames(frames, source.clear().collect(), None)
    if _is(source, "datasets", "Dataset") or _is(source, "datasets", "IterableDataset"):
        return _hugging_face(source)
    if isinstance(source, pa.Table | pa.RecordBatch):
        return _arrow([source], source.schema, len(source))
    if _is(source, "pyarrow.dataset", "Dataset"):
        return _arrow(source.to_batches(), source.schema, None)
    if hasattr(source, "__arrow_c_stream__") and not _is(source, "pandas", "Series"):
        try:
            reader = pa.RecordBatchReader.from_stream(source)
        except pa.ArrowException as error:
            raise StreamdsError(f"A {type(source).__name__} that is no table cannot be converted: {error}") from None
        return _arrow(reader, reader.schema, None)
    if isinstance(source, bytes | io.IOBase) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise StreamdsError(
            f"A {type(source).__name__} cannot be converted. Give a path, a table, or an iterable of dicts"
            + (", such as the result of calling this function." if callable(source) else ".")
        )
    return RowSource(source, tabular=False, size=len(source) if isinstance(source, list | tuple) else None)


def _is(source: object, module: str, kind: str) -> bool:
    """Imports nothing: an object cannot be of a library that is not loaded."""
    return isinstance(source, getattr(sys.modules.get(module), kind, ()))


def _arrow(tables: Iterable[pa.Table | pa.RecordBatch], schema: pa.Schema, size: int | None) -> RowSource:
    batches = (batch for table in tables for batch in plain_batches(table))
    features = features_of(schema)
    return RowSource(batches, True, size, schema, class_names(features), features=other_features(features))


def _hugging_face(dataset: "datasets.Dataset | datasets.IterableDataset") -> RowSource:
    """Read as Arrow, which leaves images and audio as their files' bytes, unless the rows come from Python code."""
    size = len(dataset) if isinstance(dataset, Sized) else None
    formatting = getattr(dataset, "format", {})
    if dataset.features is None or formatting.get("type") == "custom":
        return RowSource(dataset, tabular=False, size=size)
    tables = dataset.with_format("arrow").iter(batch_size=1000)
    if any(name in repr(dataset.features) for name in ("Image(", "Audio(", "Video(", "Pdf(")):
        from datasets.table import embed_table_storage

        tables = map(embed_table_storage, tables)  # A cell may hold only the path of its file.
    return _arrow(tables, dataset.features.arrow_schema, size)


def _frames(frames: Iterable[Any], empty: Any, size: int | None) -> RowSource:
    """Data frames, a slice at a time, so that no whole copy is made."""
    is_pandas = _is(empty, "pandas", "DataFrame")

    def table(part: Any, first: int) -> pa.Table:
        names, arrays = [], []
        for series in _pandas_columns(part) if is_pandas else part.get_columns():
            names.append(str(series.name))
            try:
                arrays.append(_pandas_column(series) if is_pandas else _polars_column(series))
            except UnstorableValue as error:
                raise StreamdsError(f"Row {first + error.index}, column {names[-1]!r}: {error.reason}.") from None
        check_names(names)
        return pa.table(arrays, names=names)

    def tables() -> Iterator[pa.Table]:
        before = 0
        for frame in frames:
            rows = frame.iloc if is_pandas else frame
            for start in range(0, len(frame), _FRAME_ROWS):
                yield table(rows[start : start + _FRAME_ROWS], before + start)
            before += len(frame)

    return _arrow(tables(), table(empty, 0).schema, size)


def _polars_column(series: "pl.Series") -> pa.Array:
    # As Arrow, Python objects would be their addresses, and 128-bit integers have no type.
    return encode_values(series.to_list()) if re.search("Object|Int128", str(series.dtype)) else series.to_arrow()


def _pandas_columns(frame: "pd.DataFrame") -> Iterator["pd.Series"]:
    if any(name is not None and name not in frame.columns for name in frame.index.names):  # Such an index is data.
        frame = frame.reset_index([name for name in frame.index.names if name not in (None, *frame.columns)])
    return (series for _, series in frame.items())


def _pandas_column(series: "pd.Series") -> pa.Array | pa.ChunkedArray:
    if series.dtype != object and not _is(series.dtype, "pandas", "PeriodDtype"):  # Arrow makes periods bare numbers.
        try:  # In a column of floats NaN is a value, and stays one.
            return pa.array(series, from_pandas=not (series.dtype.kind == "f" and isinstance(series.dtype, np.dtype)))
        except (pa.ArrowException, TypeError):
            pass
    # Arrow's inference would change Python objects. Among those, pandas marks what is missing by NaN, NA or NaT.
    values, missing = series.tolist(), series.isna().tolist()
    if any(isinstance(value, float) and not lacks for value, lacks in zip(values, missing, strict=True)):
        missing = [lacks and not isinstance(value, float) for value, lacks in zip(values, missing, strict=True)]
    return encode_values([None if lacks else value for value, lacks in zip(values, missing, strict=True)])
