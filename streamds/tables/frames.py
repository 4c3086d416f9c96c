"""All rows of a recipe, to be saved, held in memory or given to Arrow, pandas and Polars; and tables as datasets."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from itertools import chain
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns.arrays import is_number, is_text
from streamds.columns.extensions import NumpyType, ObjectType, present_type, storage_of
from streamds.columns.span import HIDDEN, Span
from streamds.columns.values import MSGPACK, UnstorableValue, decode_values, encode_values, record_batch
from streamds.display import type_name
from streamds.errors import StreamdsError, notice
from streamds.execution import run
from streamds.format import IDENTITY
from streamds.format.features import feature_metadata
from streamds.format.schema import conform, conform_batch, plain_batches, plain_schema, unify, unify_schemas
from streamds.ingest import objects
from streamds.ingest.exporting import json_encoder
from streamds.recipe.indexing import indexed_source
from streamds.recipe.nodes import Node, Recipe, Source
from streamds.sources import CountedReader, Run, SplitReader, memory_split
from streamds.sources.memory import split_of_rows
from streamds.stages.media.late import MakeArrays
from streamds.tables import cells
from streamds.tables.rows import require_rows

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

LabelNames = Mapping[str, Sequence[str]]

_JUDGED_ROWS = 10_000  # A stream of Arrow batches states its types first, so computed ones are judged by so many rows,
_JUDGED_BYTES = 32 << 20  # or so many bytes.


def stored_rows(reader: CountedReader, columns: list[str] | None = None) -> objects.RowSource:
    """A split in file order."""
    names = columns or reader.schema.names
    schema = pa.schema(reader.column_types(names))
    runs = [Run(shard, 0, blocks) for shard, blocks in enumerate(reader.shard_blocks.tolist())]
    asked = names or [IDENTITY]  # Without a column, a block's length would be unknown.
    blocks = (record_batch(block, 0).select(names) for block in reader.read(runs, asked))
    return objects.RowSource(
        blocks, True, reader.num_rows, schema, reader.label_names, True, reader.features, reader.holdouts
    )


def saved_rows(recipe: Recipe) -> objects.RowSource:
    """The rows as ``convert`` and ``export`` take them."""
    node = recipe.node
    require_rows(node, "Saving")
    source = indexed_source(node)
    size = None if source is None else source.count
    batches, traits = _stored_batches(_spans_to_keep(recipe)), node.traits
    rows = objects.RowSource(batches, True, size, _untyped_schema(node), traits.label_names, features=traits.features)
    return replace(rows, holdouts=traits.holdouts)


def in_memory(recipe: Recipe) -> Source:
    """A source that holds the recipe's rows, and knows of them what the recipe did."""
    require_rows(recipe.node, "in_memory")
    traits = recipe.node.traits
    # Rows keep their identities, so that a later holdout by origin agrees with one of the stored data.
    batches = _stored_batches(_spans_to_keep(recipe, identities=True), identities=True)
    source = Source.of(_split_of(batches, _schema_without_rows(recipe.node), traits.label_names))
    kept = replace(traits, columns=source.traits.columns, complete=True, label_names=source.traits.label_names)
    return replace(source, traits=replace(kept, late=None))


def _spans_to_keep(recipe: Recipe, identities: bool = False) -> Iterator[Span]:
    """A recipe's rows, unless they have arrays that only their processor can join into a batch."""
    late = recipe.node.traits.late
    for span in run.spans(recipe, identities=identities):
        if isinstance(late, MakeArrays) and (names := sorted(span.columns.keys() & late.processor.arrays)):
            raise StreamdsError(
                f"Rows with a processor's {names[0]!r} cannot be kept, since only the processor can batch them. Keep "
                "the rows before tokenize, as in ds.save(folder).tokenize(processor, ...); in_memory goes there too."
            )
        yield span


def _stored_batches(spans: Iterator[Span], identities: bool = False) -> Iterator[pa.RecordBatch]:
    """The visible columns of each span, and perhaps its identities, in the types that a shard stores."""
    for span in spans:
        columns: dict[str, pa.Array] = {}
        for name in [*span.visible, IDENTITY] if identities and IDENTITY in span.columns else span.visible:
            column = span.columns[name]
            try:
                columns[name] = column if isinstance(column, pa.Array) else encode_values(column.tolist())
            except UnstorableValue as error:
                where = span.locate(error.index)
                raise StreamdsError(f"{name!r} of {where} cannot be saved: {error.reason}.") from None
        yield record_batch(columns, len(span))


def _batches(recipe: Recipe, user: str) -> Iterable[pa.RecordBatch]:
    node = recipe.node
    require_rows(node, user)
    if node is indexed_source(node) and isinstance(node, Source) and not node.selection.steps and node.traits.columns:
        return stored_rows(node.counted, list(node.traits.columns)).items
    return (plain for batch in _stored_batches(run.spans(recipe)) for plain in plain_batches(batch))


def _untyped_schema(node: Node) -> pa.Schema:
    return pa.schema([(name, pa.null()) for name in node.traits.columns if not name.startswith(HIDDEN)])


def _schema_without_rows(node: Node) -> pa.Schema:
    """The columns of a recipe that gives no rows. Only a dataset's stored columns have a known type."""
    if (source := indexed_source(node)) is None:
        return _untyped_schema(node)
    stored = source.reader.schema
    kinds = dict(zip(stored.names, map(present_type, stored.types), strict=True))
    return plain_schema(pa.schema({name: kinds.get(name, pa.null()) for name in node.traits.columns}))


def _table(batches: Sequence[pa.RecordBatch]) -> pa.Table:
    names = dict.fromkeys(chain.from_iterable(batch.schema.names for batch in batches))
    return pa.table({name: cells.one_type([_cells(batch, name) for batch in batches], pa.null()) for name in names})


def _cells(batch: pa.RecordBatch, name: str) -> pa.Array:
    """A column in a plain type, with null where rows lack it."""
    return cells.typed(batch[name]) if batch.schema.get_field_index(name) >= 0 else pa.nulls(len(batch))


def to_arrow(recipe: Recipe, user: str = "to_arrow") -> pa.Table:
    batches = list(_batches(recipe, user))
    table = _table(batches) if batches else pa.Table.from_batches([], _schema_without_rows(recipe.node))
    traits = recipe.node.traits
    metadata = feature_metadata(table.schema, traits.label_names, traits.features)
    return table.replace_schema_metadata(metadata)  # type: ignore[arg-type]


def arrow_stream(recipe: Recipe) -> pa.RecordBatchReader:
    """Holds a few batches at a time. Values that share no type are JSON text, which other tools can read."""
    batches, first, rows, size = iter(_batches(recipe, "An Arrow stream")), [], 0, 0
    if recipe.node is not indexed_source(recipe.node):
        while rows < _JUDGED_ROWS and size < _JUDGED_BYTES and (batch := next(batches, None)) is not None:
            first.append(batch)
            rows, size = rows + len(batch), size + batch.nbytes
    judged = _table(first).schema if first else _schema_without_rows(recipe.node)
    kinds = (kind.storage_type if isinstance(kind, NumpyType) else kind for kind in judged.types)
    fields = [(name, pa.json_() if kind == MSGPACK else kind) for name, kind in zip(judged.names, kinds, strict=True)]
    traits = recipe.node.traits
    schema = pa.schema(fields).with_metadata(feature_metadata(judged, traits.label_names, traits.features) or {})
    encode = json_encoder(Counter())

    def fitted(batch: pa.RecordBatch, name: str) -> pa.Array:
        array = _cells(batch, name)
        kind = judged.field(name).type if judged.get_field_index(name) >= 0 else None
        if kind == MSGPACK:
            return pa.array([None if value is None else encode(value) for value in decode_values(array)], pa.json_())
        if kind is None or unify(kind, array.type) != kind:
            raise StreamdsError(
                f"Later rows have {type_name(array.type)} in {name!r}, which the first {rows:,} did not, and an Arrow "
                "stream cannot change its types. Use to_arrow() or in_memory(), which look at all rows."
            )
        return storage_of(conform(array, kind)) if isinstance(kind, NumpyType) else conform(array, kind)

    def made() -> Iterator[pa.RecordBatch]:
        for batch in chain(first, batches):
            names = dict.fromkeys([*schema.names, *batch.schema.names])
            yield record_batch({name: fitted(batch, name) for name in names}, len(batch))

    return pa.RecordBatchReader.from_batches(schema, made())


def _library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError:
        raise StreamdsError(f"to_{name} needs {name}. Run: pip install {name}") from None


def _classes(table: pa.Table, labels: LabelNames) -> dict[str, Sequence[str]]:
    """The columns whose every value has a name of its own."""
    found = {}
    for name, names in labels.items():
        if name in table.column_names and pa.types.is_integer(table[name].type) and len(set(names)) == len(names):
            low, high = pc.min(table[name]).as_py(), pc.max(table[name]).as_py()
            if low is None or 0 <= low <= high < len(names):
                found[name] = names
    return found


def to_pandas(recipe: Recipe, label_names: bool) -> "pd.DataFrame":
    pandas, table, labels = _library("pandas"), to_arrow(recipe, "to_pandas"), recipe.node.traits.label_names
    classes = _classes(table, labels) if label_names else {}

    def series(name: str, column: pa.ChunkedArray) -> object:
        kind = column.type
        if name in classes:
            codes = column.cast(pa.int64()).fill_null(pa.scalar(-1))
            return pandas.Categorical.from_codes(codes.to_numpy(), list(classes[name]))
        if isinstance(kind, ObjectType):
            return pandas.Series(cells.as_numpy(column), dtype=object)
        is_usual = is_text(kind) or pa.types.is_timestamp(kind) or pa.types.is_duration(kind)
        if is_usual or (is_number(kind) and not column.null_count):
            return column.to_pandas()
        return pandas.arrays.ArrowExtensionArray(column)  # NumPy has no type that holds these unchanged.

    frame = pandas.DataFrame({name: series(name, table[name]) for name in table.column_names})
    if labels:
        frame.attrs["label_names"] = {name: list(names) for name, names in labels.items()}
    return frame


def to_polars(recipe: Recipe, label_names: bool) -> "pl.DataFrame":
    polars, table = _library("polars"), to_arrow(recipe, "to_polars")
    labels = recipe.node.traits.label_names if label_names else {}
    classes = _classes(table, labels)
    for name in labels.keys() - classes.keys():
        notice(f"{name!r} stays numbers in Polars, without its label names: not every value is one named class.")

    def series(name: str, column: pa.ChunkedArray) -> object:
        if name in classes:
            named = pa.array(classes[name], pa.string()).take(column)
            return polars.Series(name, named).cast(polars.Enum(list(classes[name])))
        if isinstance(column.type, ObjectType):
            return polars.Series(name, decode_values(column), dtype=polars.Object)
        return polars.Series(name, column)

    return polars.DataFrame([series(name, table[name]) for name in table.column_names])


def read_into_memory(given: object) -> SplitReader:
    """Rows, or anything else in Python that ``convert`` takes."""
    if isinstance(given, str | bytes | os.PathLike):
        raise StreamdsError("from_rows takes rows or a table. For files, use sds.convert and then sds.open.")
    if isinstance(given, Mapping):
        raise StreamdsError("from_rows takes a list of rows or a table. For a dict of columns, pass pa.table(columns).")
    given, labels = _with_class_numbers(given)
    source = objects.as_source(given)
    if not source.tabular:
        return split_of_rows(list(source.items))
    reader = _split_of(source.items, source.schema, {**source.label_names, **labels})
    reader.features = source.features
    return reader


def _split_of(batches: Iterable[pa.RecordBatch], if_empty: pa.Schema | None, labels: LabelNames) -> SplitReader:
    plain = [each for batch in batches for each in plain_batches(batch)]
    schema = unify_schemas(batch.schema for batch in plain) if plain else plain_schema(if_empty or pa.schema([]))
    table = pa.Table.from_batches([conform_batch(batch, schema) for batch in plain], schema)
    if IDENTITY in schema.names and schema.field(IDENTITY).type != pa.uint64():
        table = table.drop_columns(IDENTITY)
    return memory_split(table, {name: names for name, names in labels.items() if name in schema.names})


def _with_class_numbers(frame: Any) -> tuple[object, dict[str, Sequence[str]]]:
    """Undoes what ``to_pandas`` and ``to_polars`` do to labels, and to values that share no type."""
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    labels: dict[str, Sequence[str]] = {}
    if pandas and isinstance(frame, pandas.DataFrame) and frame.columns.is_unique:
        for name, names in frame.attrs.get("label_names", {}).items():
            if name in frame.columns and isinstance(frame[name].dtype, pandas.CategoricalDtype):
                # By name, since a class keeps its number however the categories were reordered or thinned out.
                labels[name] = list(dict.fromkeys([*names, *map(str, frame[name].cat.categories)]))
                codes = frame[name].cat.rename_categories(str).cat.set_categories(labels[name]).cat.codes
                frame = frame.assign(**{name: codes.astype("Int64").mask(codes < 0)})
            elif name in frame.columns and (frame[name].dtype.kind in "iu" or "list<" in str(frame[name].dtype)):
                labels[name] = names
    elif polars and isinstance(frame, polars.DataFrame):
        for name, kind in frame.schema.items():
            if isinstance(kind, polars.Enum):
                labels[name] = kind.categories.to_list()
                frame = frame.with_columns(frame[name].to_physical().cast(polars.Int64))
        if polars.Object in frame.dtypes:  # Arrow would get their addresses.
            columns = {
                each.name: cells.typed(each.to_numpy()) if each.dtype == polars.Object else each.to_arrow()
                for each in frame
            }
            frame = pa.table(columns)
    return frame, labels
