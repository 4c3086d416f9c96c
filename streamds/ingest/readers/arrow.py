"""Parquet and Arrow files, which bring their own types."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns.values import UnstorableValue, decode_values, encode_values
from streamds.errors import StreamdsError
from streamds.format.schema import plain_batches
from streamds.ingest.files import too_large
from streamds.ingest.reader import MIB, Piece, Reader, Report, Rows, gather

_BATCH_BYTES = 4 * MIB
# Marks a field of an exported Parquet file whose values, being of mixed types, had to be written as JSON text.
MIXED = {b"streamds": b"json"}


def label_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The class names that Hugging Face datasets keeps in a schema, for columns of a label or of a list of them."""
    found = {}
    try:
        for name, feature in json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"].items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and name in schema.names:
                found[name] = [str(label) for label in feature["names"]]
    except (LookupError, ValueError, TypeError, AttributeError):
        pass  # Metadata is a courtesy: the values are whole without it.
    return found


def _spread_size(batch: pa.RecordBatch) -> int:
    """In bytes, with each value of a dictionary counted as often as it is used."""
    texts = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    return sum(
        column.indices.nbytes + (pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0)
        if pa.types.is_dictionary(column.type) and column.type.value_type in texts
        else column.nbytes
        for column in batch.columns
    )


def _from_json(texts: pa.Array) -> pa.Array:
    try:
        return encode_values([None if text is None else json.loads(text) for text in decode_values(texts)])
    except (ValueError, TypeError, RecursionError, UnstorableValue):
        return texts  # Another tool has changed the column and kept its mark.


class _Columnar(Reader):
    def _describe(self, schema: pa.Schema, sizes: Iterable[int] | None) -> None:
        """``sizes`` are those of the parts that can be read alone, in bytes."""
        if labels := label_names(schema):
            self.plan["labels"] = labels
        groups = gather(enumerate(sizes or ()), self.piece_size)
        self.plan["stops"] = [0] if sizes is None else [group[-1] + 1 for group, _ in groups]

    def pieces(self) -> Iterator[Piece]:
        stops = self.plan["stops"]
        return (Piece(start, stop, share=1 / len(stops)) for start, stop in zip([0, *stops], stops, strict=False))

    @contextmanager
    def _seekable(self) -> Iterator[IO[bytes]]:
        """These files are read from their end, so a compressed one is first spread out on disk."""
        with self.file.open() as stream:
            if stream.seekable():
                yield stream
            else:
                self.plan["seekable"] = False
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(stream, copy, MIB)
                    copy.seek(0)
                    yield copy

    def _rows(self, batch: pa.RecordBatch, report: Report) -> Iterator[Rows]:
        """``batch`` is valid, and of any size."""
        size = _spread_size(batch)
        if size > min(2 * _BATCH_BYTES, self.options.row_limit) and len(batch) > 1:
            halves = batch.slice(0, len(batch) // 2), batch.slice(len(batch) // 2)
            if sum(map(_spread_size, halves)) < 1.5 * size:  # Slices of some types all count the whole buffer.
                yield from chain.from_iterable(self._rows(half, report) for half in halves)
                return
        elif size > self.options.row_limit:
            report.reject(report.advance(1)[0], f"it {too_large(self.options.row_limit)}")
            return
        try:
            for plain in plain_batches(batch):
                columns = dict(zip(plain.schema.names, plain.columns, strict=True))
                for field in batch.schema:
                    if field.metadata and MIXED.items() <= field.metadata.items():
                        columns[field.name] = _from_json(columns[field.name])
                for name, value in self.unit.details.get("constants", {}).items():
                    columns.setdefault(name, pa.repeat(value, len(plain)))
                yield Rows(columns, len(plain), report.advance(len(plain)).__getitem__)
        except StreamdsError as error:
            raise StreamdsError(f"{self.file.url}: {error}") from None


class ParquetRows(_Columnar):
    @contextmanager
    def _parquet(self) -> Iterator[Any]:
        import pyarrow.parquet as pq

        with self._seekable() as stream:
            yield pq.ParquetFile(stream, buffer_size=MIB, pre_buffer=False, page_checksum_verification=True)

    def inspect(self) -> None:
        with self._parquet() as parquet:
            sizes = [parquet.metadata.row_group(group).total_byte_size for group in range(parquet.num_row_groups)]
            self._describe(parquet.schema_arrow, sizes if self.plan.get("seekable", True) else None)

    def schema(self) -> pa.Schema:
        with self._parquet() as parquet:
            return parquet.schema_arrow

    def read(self, piece: Piece, report: Report) -> Iterator[Rows]:
        with self._parquet() as parquet:
            # Stored sizes say little of decoded ones, since a dictionary holds a value once. So batches start small.
            count = 1
            for group in range(piece.start, piece.stop or parquet.num_row_groups):
                for batch in parquet.iter_batches(count, [group], use_threads=False):
                    batch.validate(full=True)
                    fitting = _BATCH_BYTES * len(batch) // max(_spread_size(batch), 1)
                    count = max(1, min(count * 16, fitting, 1 << 16))
                    parquet.reader.set_batch_size(count)
                    yield from self._rows(batch, report)


class ArrowRows(_Columnar):
    """Both the file format (Feather 2) and the stream format, which Hugging Face datasets writes."""

    def inspect(self) -> None:
        with self.file.open() as stream:
            self.plan["stream"] = stream.read(6) != b"ARROW1"
        with self._batches() as batches:
            count = 0 if self.plan["stream"] or not self.plan.get("seekable", True) else batches.num_record_batches
            self._describe(batches.schema, [self.file.size // count] * count if count else None)

    @contextmanager
    def _batches(self) -> Iterator[Any]:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        with self.file.open() if self.plan["stream"] else self._seekable() as stream:
            try:
                yield (pa.ipc.open_stream if self.plan["stream"] else pa.ipc.open_file)(stream, options=options)
            except MemoryError:
                raise StreamdsError(f"{self.file.url} is damaged, or has a batch larger than memory.") from None

    def schema(self) -> pa.Schema:
        with self._batches() as batches:
            return batches.schema

    def read(self, piece: Piece, report: Report) -> Iterator[Rows]:
        with self._batches() as batches:
            if not self.plan["stream"]:
                batches = map(batches.get_batch, range(piece.start, piece.stop or batches.num_record_batches))
            for batch in batches:
                batch.validate(full=True)  # Arrow trusts offsets, and a false one would crash the process.
                yield from self._rows(batch, report)
