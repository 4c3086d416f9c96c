"""Rows out again: as Parquet, JSON Lines, CSV or TSV."""

import base64
import datetime as dt
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import IO, Any, Literal

import numpy as np
import pyarrow as pa

from streamds.arguments import one_of
from streamds.columns.extensions import ObjectType
from streamds.columns.values import ABSENT, MSGPACK, count_absent, decode_values, encode_values, record_batch
from streamds.errors import StreamdsError, notice
from streamds.format.features import feature_metadata
from streamds.format.schema import conform, plain_batches, unify
from streamds.ingest.files import reading, replacing, size_if_present, suffix_of, without_compression
from streamds.ingest.objects import RowSource
from streamds.ingest.progress import ProgressBar
from streamds.ingest.readers.base import gather
from streamds.ingest.shuffling import Spool
from streamds.storage import filesystem, redact
from streamds.storage.filesystems import as_url

FORMATS = ("parquet", "jsonl", "csv", "tsv")

_SUFFIXES = {".pq": "parquet", ".ndjson": "jsonl", ".json": "jsonl"} | {f".{name}": name for name in FORMATS}
_Codec = Literal["gzip", "zstd", "bz2", "lz4"]
_CODECS: dict[str, _Codec] = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".lz4": "lz4"}
_ROW_GROUP_SIZE = 32 << 20
# What a spreadsheet would run. A signed number it only reads.
_FORMULA = re.compile(r"[\t\r]|\s*(?![+-]\d+(\.\d+)?\Z)[=+\-@＝＋－＠]")


def export(
    source: RowSource,
    dest: Any,
    format: str | None,
    raw: bool,
    overwrite: bool,
    storage_options: dict[str, object] | None,
    progress: bool | None = None,
) -> int:
    """Writes to a path or to a binary file, and returns the number of rows."""
    if isinstance(dest, io.TextIOBase):
        raise StreamdsError('Rows are exported to a path or to a binary file. Open the file with "wb".')
    name = "" if hasattr(dest, "write") else as_url(dest, "dest")
    format = one_of("format", format, FORMATS) if format else _SUFFIXES.get(suffix_of(name))
    if format is None:
        raise StreamdsError(
            f"The name {redact(name)!r} tells no format. End it in, or give as format, one of: {', '.join(FORMATS)}."
        )
    packing = name[len(without_compression(name)) :].lower()
    if packing and (packing not in _CODECS or format == "parquet"):
        raise StreamdsError(f"{format} is not written as {packing}. Text can end in .gz, .zst, .bz2 or .lz4.")
    if name and not overwrite:
        fs, path = filesystem(name, storage_options)
        with reading(name, fs, "written"):
            exists = size_if_present(fs, path) is not None
        if exists:
            raise StreamdsError(f"{redact(name)} exists. To replace it, give overwrite=True.")
    changes: Counter[str] = Counter()  # Sentences with "{}" for the number.
    rows = 0

    def counted() -> Iterator[pa.RecordBatch]:
        nonlocal rows
        with ProgressBar(progress, "Exporting", source.size, " rows") as bar:
            for batch in source.items:
                yield batch
                rows += len(batch)
                bar.advance(len(batch))

    with ExitStack() as stack:
        file = stack.enter_context(replacing(name, storage_options)) if name else dest
        if packing:
            packed = pa.CompressedOutputStream(file, _CODECS[packing])  # type: ignore[arg-type]
            file = stack.enter_context(packed)
        if format == "jsonl":
            for batch in counted():
                file.write("".join(f"{line}\n" for line in json_lines(batch, changes)).encode())
        else:
            schema, batches = source.schema, counted()
            has_objects = schema is not None and any(isinstance(kind, ObjectType) for kind in schema.types)
            if schema is None or not source.exact or (format == "parquet" and has_objects):
                spool = stack.enter_context(closing(Spool()))
                schema, batches = _one_schema(batches, schema, spool, changes)
            if format == "parquet":
                _write_parquet(file, schema, batches, source, changes)
            else:
                _write_csv(file, schema.names, batches, "," if format == "csv" else "\t", raw, changes)
    for text, count in (+changes).items():
        notice(text.replace("{}", f"{count:,}", 1))
    return rows


def json_lines(batch: pa.RecordBatch, changes: Counter[str]) -> Iterator[str]:
    encode, names = json_encoder(changes), batch.schema.names
    for row in zip(*map(decode_values, batch.columns), strict=True) if names else [()] * len(batch):
        yield encode({name: value for name, value in zip(names, row, strict=True) if value is not ABSENT})


def json_encoder(changes: Counter[str]) -> Callable[[object], str]:
    encoder = json.JSONEncoder(ensure_ascii=False, default=lambda value: _plain(value, changes))

    def encode(value: object) -> str:
        try:
            return encoder.encode(value)
        except (TypeError, ValueError) as error:
            raise StreamdsError(f"A value has no form in JSON ({error}). Leave its column out.") from None

    return encode


def _plain(value: object, changes: Counter[str]) -> object:
    """What stands in a text file for a value that JSON has no type for."""
    if isinstance(value, np.ndarray | np.generic):
        changes["NumPy arrays written as lists: {}"] += 1
        return value.tolist()
    if isinstance(value, bytes):
        changes["Binary values written as base64 text: {}"] += 1
        return base64.b64encode(value).decode()
    changes[f"Values of type {type(value).__name__} written as text: {{}}"] += 1
    return value.isoformat() if isinstance(value, dt.date | dt.time) else str(value)


def _one_schema(
    batches: Iterable[pa.RecordBatch], known: pa.Schema | None, spool: Spool, changes: Counter[str]
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """A header must be written first but is known last, so the rows wait in a file.

    Absent cells become null, and arrays become lists.
    """
    kinds: dict[str, pa.DataType] = {}
    for batch in (plain for given in batches for plain in plain_batches(given)):
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        for name, column in columns.items():
            if isinstance(column.type, ObjectType):
                changes["Missing keys written as null: {}"] += count_absent(column)
                values = (None if value is ABSENT else value for value in decode_values(column))
                columns[name] = encode_values([_plain(v, changes) if type(v) is np.ndarray else v for v in values])
            kinds[name] = unify(kinds.get(name, pa.null()), columns[name].type)
        spool.add(record_batch(columns, len(batch)))
    if not spool.piles:
        return known or pa.schema([]), iter(())

    def conformed(batch: pa.RecordBatch) -> pa.RecordBatch:
        own = dict(zip(batch.schema.names, batch.columns, strict=True))
        columns = {name: conform(own.get(name, pa.nulls(len(batch))), kind) for name, kind in kinds.items()}
        return record_batch(columns, len(batch))

    return pa.schema(kinds), map(conformed, spool.read())


def _write_parquet(
    file: IO[bytes], schema: pa.Schema, batches: Iterable[pa.RecordBatch], source: RowSource, changes: Counter[str]
) -> None:
    import pyarrow.parquet as pq

    fields = [pa.field(f.name, pa.json_()) if f.type == MSGPACK else f for f in schema]
    written = pa.schema(fields, feature_metadata(schema, source.label_names, source.features))
    encode = json_encoder(changes)

    def column(name: str, array: pa.Array) -> pa.Array:
        if array.type != MSGPACK:
            return array
        changes[f"Values of {name!r} written as JSON text, since Parquet gives a column one type: {{}}"] += len(array)
        return pa.array([None if value is None else encode(value) for value in decode_values(array)], pa.json_())

    with pq.ParquetWriter(file, written, compression="zstd") as writer:
        for group, _ in gather(((batch, batch.nbytes + len(batch)) for batch in batches), _ROW_GROUP_SIZE):
            parts = [pa.record_batch(list(map(column, schema.names, batch.columns)), schema=written) for batch in group]
            writer.write_table(pa.Table.from_batches(parts, written))


def _write_csv(
    file: IO[bytes],
    names: list[str],
    batches: Iterable[pa.RecordBatch],
    delimiter: str,
    raw: bool,
    changes: Counter[str],
) -> None:
    # Spreadsheets in much of the world cut at semicolons, which would free the rest of a cell to be a formula.
    encode, needs_quotes = json_encoder(changes), re.compile(r'[",;\t\r\n]|^\s|\s$|^$').search

    def cell(value: object) -> str:
        if value is None or value is ABSENT:
            return ""
        if isinstance(value, int | float | list | dict | tuple | np.ndarray):
            text = repr(value) if type(value) is int else encode(value)
        else:
            text = value if isinstance(value, str) else str(_plain(value, changes))
            if not raw and _FORMULA.match(text):
                changes["Cells given a leading ' so that no spreadsheet runs them (--raw leaves them): {}"] += 1
                text = f"'{text}"
        return '"' + text.replace('"', '""') + '"' if needs_quotes(text) else text

    file.write(f"{delimiter.join(map(cell, names))}\n".encode())
    for batch in batches:
        columns = [map(cell, decode_values(column)) for column in batch.columns]
        rows = (row if any(row) else ('""', *row[1:]) for row in zip(*columns, strict=True))  # Or it would be no row.
        file.write("".join(f"{delimiter.join(row)}\n" for row in rows).encode())
