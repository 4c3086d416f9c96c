"""Parquet and Arrow files, which bring their own types."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from streamds.errors import StreamdsError
from streamds.format.features import class_names, features_of, other_features
from streamds.format.schema import plain_batches
from streamds.ingest.files import too_large
from streamds.ingest.readers.base import MIB, Findings, Reader, Report, Rows, Section, gather

if TYPE_CHECKING:
    from streamds.format.parquet import ParquetFile, TimeUnit

_BATCH_BYTES = 4 * MIB


def _decoded_size(batch: pa.RecordBatch) -> int:
    """In bytes, with each value of a dictionary counted as often as it is used."""
    texts = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    size = 0
    for column in batch.columns:
        if isinstance(column, pa.DictionaryArray) and column.dictionary.type in texts:
            lengths = pc.binary_length(column.dictionary).take(column.indices)  # type: ignore[call-overload]
            size += column.indices.nbytes + (pc.sum(lengths).as_py() or 0)
        else:
            size += column.nbytes
    return size


class _ColumnarFindings(Findings, total=False):
    stops: list[int]  # The row group or batch before which each section ends. [0] makes the whole file one section.
    int96: "TimeUnit"  # The unit of a Parquet file's INT96 times, if it is not microseconds.
    stream: bool  # Whether an Arrow file is in the stream format.


class _Columnar(Reader):
    findings: _ColumnarFindings

    def _describe(self, schema: pa.Schema, sizes: Iterable[int] | None) -> None:
        """``sizes`` are those of the parts that can be read alone, in bytes."""
        if labels := class_names(features_of(schema)):
            self.findings["labels"] = labels
        if features := other_features(features_of(schema)):
            self.findings["features"] = features
        groups = gather(enumerate(sizes or ()), self.section_size)
        self.findings["stops"] = [0] if sizes is None else [group[-1] + 1 for group, _ in groups]

    def first_columns(self) -> dict[str, bool]:
        return dict.fromkeys((self.schema() or pa.schema([])).names, True)

    def sections(self) -> Iterator[Section]:
        stops = self.findings["stops"]
        return (Section(start, stop, share=1 / len(stops)) for start, stop in zip([0, *stops], stops, strict=False))

    @contextmanager
    def _seekable(self) -> Iterator[IO[bytes]]:
        """These files are read from their end, so a compressed one is first spread out on disk."""
        with self.file.open() as stream:
            if stream.seekable():
                yield stream
            else:
                self.findings["seekable"] = False
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(stream, copy, MIB)
                    copy.seek(0)
                    yield copy

    def _rows(self, batch: pa.RecordBatch, report: Report) -> Iterator[Rows]:
        """``batch`` is valid, and of any size."""
        size = _decoded_size(batch)
        if size > min(2 * _BATCH_BYTES, self.options.row_limit) and len(batch) > 1:
            halves = batch.slice(0, len(batch) // 2), batch.slice(len(batch) // 2)
            if sum(map(_decoded_size, halves)) < 1.5 * size:  # Slices of some types all count the whole buffer.
                yield from chain.from_iterable(self._rows(half, report) for half in halves)
                return
        elif size > self.options.row_limit:
            report.reject(report.advance(1)[0], f"it {too_large(self.options.row_limit)}")
            return
        try:
            for plain in plain_batches(batch):
                yield Rows.of(plain, report.advance(len(plain)))
        except StreamdsError as error:
            raise StreamdsError(f"{self.file.url}: {error}") from None


class ParquetRows(_Columnar):
    @contextmanager
    def _parquet(self) -> Iterator[tuple["ParquetFile", IO[bytes]]]:
        from streamds.format.parquet import ParquetFile  # Only here, as it is slow to import.

        with self._seekable() as stream:
            try:
                yield ParquetFile.open(stream, self.findings.get("int96", "us")), stream
            except pa.ArrowException:
                raise
            except ValueError as error:
                raise StreamdsError(f"{self.file.url} cannot be read: {error}.") from None

    def inspect(self) -> None:
        with self._parquet() as (file, stream):
            if file.in_fitting_unit(stream).int96 == "ns":
                self.findings["int96"] = "ns"
            self._describe(file.schema, file.groups()[1] if self.findings.get("seekable", True) else None)

    def schema(self) -> pa.Schema:
        with self._parquet() as (file, _):
            return file.schema

    def read(self, section: Section, report: Report) -> Iterator[Rows]:
        # Stored sizes say little of decoded ones, since a dictionary holds a value once. So batches start small.
        count = 1
        with self._parquet() as (file, stream):
            for group in range(section.start, section.stop or file.metadata.num_row_groups):
                for batch in file.batches(stream, group, None, lambda: count):  # noqa: B023
                    batch.validate(full=True)
                    fitting = _BATCH_BYTES * len(batch) // max(_decoded_size(batch), 1)
                    count = max(1, min(count * 16, fitting, 1 << 16))
                    yield from self._rows(batch, report)


class ArrowRows(_Columnar):
    """Both the file format (Feather 2) and the stream format, which Hugging Face datasets writes."""

    def inspect(self) -> None:
        with self._open() as file:
            count = 0
            if isinstance(file, pa.RecordBatchFileReader) and self.findings.get("seekable", True):
                count = file.num_record_batches
            self._describe(file.schema, [self.file.size // count] * count if count else None)

    @contextmanager
    def _open(self) -> Iterator[pa.RecordBatchFileReader | pa.RecordBatchStreamReader]:
        if "stream" not in self.findings:
            with self.file.open() as stream:
                self.findings["stream"] = stream.read(6) != b"ARROW1"
        options = pa.ipc.IpcReadOptions(use_threads=False)
        with self.file.open() if self.findings["stream"] else self._seekable() as stream:
            try:
                open_ipc = pa.ipc.open_stream if self.findings["stream"] else pa.ipc.open_file
                yield open_ipc(stream, options=options)  # type: ignore[arg-type]
            except MemoryError:
                raise StreamdsError(f"{self.file.url} is damaged, or has a batch larger than memory.") from None

    def schema(self) -> pa.Schema:
        with self._open() as file:
            return file.schema

    def read(self, section: Section, report: Report) -> Iterator[Rows]:
        with self._open() as file:
            batches: Iterable[pa.RecordBatch]
            if isinstance(file, pa.RecordBatchFileReader):
                batches = map(file.get_batch, range(section.start, section.stop or file.num_record_batches))
            else:
                batches = file
            for batch in batches:
                batch.validate(full=True)  # Arrow trusts offsets, and a false one would crash the process.
                yield from self._rows(batch, report)
