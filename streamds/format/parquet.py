"""The one reader of Parquet, for ``open``, ``index`` and ``convert``. Each of them brings the bytes in its own way.

A damaged file raises ValueError, OSError or an error of Arrow, which the caller words.
"""

import io
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import IO, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamds.columns.expressions import Condition
from streamds.columns.ragged import offsets_of
from streamds.columns.values import MSGPACK
from streamds.concurrency.forking import cached_property
from streamds.format.blocks import BlockTable
from streamds.format.expansion import ExpansionLimit
from streamds.format.schema import plain_array, plain_type
from streamds.storage.extents import PIECE_UNIT, Extent, ExtentFile

DAMAGE = (ValueError, OSError, pa.ArrowException)

Constants = Mapping[str, str | int | None]  # Columns that have one value in a whole file, which does not hold them.
TimeUnit = Literal["ns", "us"]
Bytes = IO[bytes] | io.RawIOBase

_MAGIC = b"PAR1"
_LARGEST_FOOTER = 256 << 20
# Arrow asks for 100 bytes beyond each chunk of parquet-mr before 1.2.9. It can do without them only where it buffers.
_OLD_WRITER = re.compile(r"parquet-mr(?! version 1\.([3-9]|\d\d))")
# These are part of the order.
_LARGEST_BLOCK = 8 << 20  # A larger row group is a part.
_BLOCK_BYTES = 1 << 20  # Of the blocks that a part is cut into.
_LEAST_VALUE_BYTES = 8  # Footers give sizes after encoding, in which a run of equal values takes almost nothing.
_PAGE_BYTES, _PAGE_ROWS = 1 << 20, 1024  # Writers end a page at this size, but look only after so many rows.


def footer_size(end: bytes | memoryview, size: int) -> int | None:
    """With the eight bytes that end a file of ``size`` bytes. None if it does not ``end`` as Parquet does."""
    length = int.from_bytes(end[-8:-4], "little") + 8
    return length if end[-4:] == _MAGIC and length <= min(size - len(_MAGIC), _LARGEST_FOOTER) else None


def with_constants(schema: pa.Schema, constants: Constants) -> pa.Schema:
    """A file's schema, followed by those of its constants that it does not hold."""
    added = [(name, pa.repeat(value, 1).type) for name, value in constants.items() if name not in schema.names]
    return pa.schema([*schema, *added])


class ParquetFile:
    """A file of ``size`` bytes, known by its footer, which is parsed when it is first needed."""

    largest_group: int | None = None  # Decoded bytes, if there is a limit beside that on expansion.

    def __init__(self, footer: bytes, size: int, int96: TimeUnit = "us", constants: Constants | None = None) -> None:
        self.footer, self.size, self.int96, self.constants = footer, size, int96, constants or {}
        self.nbytes = 8 * len(footer)  # About what Arrow makes of it.
        self._passing: dict[str, set[int] | None] = {}  # By condition: the row groups that may have a row for it.

    @classmethod
    def open(cls, source: Bytes, int96: TimeUnit = "us") -> Self:
        size = source.seek(0, io.SEEK_END)
        source.seek(max(size - 8, 0))
        if (length := footer_size(source.read(8) or b"", size)) is None:
            raise ValueError("it does not end as a Parquet file does, so it may be cut short or encrypted")
        source.seek(size - length)
        return cls(source.read(length) or b"", size, int96)

    def in_fitting_unit(self, source: Bytes) -> "ParquetFile":
        """The file, as opened in microseconds, with the unit in which to read its INT96 times.

        They hold nanoseconds. But in that unit a time outside 1677 to 2262 wraps around, so then it is microseconds.
        """
        columns = {
            name for leaf, name in enumerate(self._owners) if self.metadata.schema.column(leaf).physical_type == "INT96"
        }
        if not columns or any(key.startswith(b"org.apache.spark") for key in self.metadata.metadata or ()):
            return self  # Spark's times have no nanoseconds, so its files need not be read to tell.
        finer = ParquetFile(self.footer, self.size, "ns", self.constants)
        try:
            for group in range(self.metadata.num_row_groups):
                for batch in self.batches(source, group, columns, 1 << 16):
                    batch.validate(full=True)
                    batch.cast(pa.schema(map(finer.schema.field, batch.schema.names)))
        except pa.ArrowInvalid:
            return self
        return finer

    @cached_property
    def _parsed(self) -> pq.ParquetReader:
        return self._reader(pa.BufferReader(_MAGIC + self.footer), None, 0)

    @cached_property
    def metadata(self) -> pq.FileMetaData:
        return self._parsed.metadata

    @cached_property
    def schema(self) -> pa.Schema:
        return self._parsed.schema_arrow

    @cached_property
    def _limit(self) -> ExpansionLimit:
        return ExpansionLimit(self.metadata, [leaf for leaf in range(len(self._owners)) if leaf not in self._encrypted])

    @cached_property
    def _encrypted(self) -> set[int]:
        """The leaves that only a key opens. Asking Arrow for the metadata of one aborts the process."""
        found = set()
        is_signed = len(self.footer) - 8 > self.metadata.serialized_size  # The footer of such a file has a signature.
        for leaf in range(len(self._owners) if is_signed and self.metadata.num_row_groups else 0):
            try:
                self._parsed.read_row_group(0, [leaf], use_threads=False)  # It fails either way, as no page is there.
            except DAMAGE as error:
                found |= {leaf} if "decrypt" in str(error).lower() else set()
        return found

    @cached_property
    def _owners(self) -> list[str]:
        """The column of each leaf."""
        return [path[0] for path in self._parsed.column_paths]

    def groups(self) -> tuple[list[int], list[int]]:
        """The rows of each row group, and its uncompressed bytes."""
        groups = list(map(self.metadata.row_group, range(self.metadata.num_row_groups)))
        rows, sizes = [group.num_rows for group in groups], [group.total_byte_size for group in groups]
        if min(rows + sizes, default=0) < 0 or max(rows + sizes, default=0) > (1 << 40):
            raise ValueError("a row group is of an impossible size")
        return rows, sizes

    def extents(self, group: int, names: Collection[str]) -> list[tuple[int, int]]:
        """The start and the stop of each chunk of these columns, in file order."""
        if group >= self.metadata.num_row_groups:
            raise ValueError("the file has no such row group")
        extents = []
        for chunk in map(self.metadata.row_group(group).column, self._leaves(names)):
            start = min(filter(None, (chunk.data_page_offset, chunk.dictionary_page_offset)), default=0)
            start = min(max(start, 0), self.size)  # Arrow refuses a false place, once it comes to read there.
            extents.append((start, min(start + max(chunk.total_compressed_size, 0), self.size)))
        return sorted(extents)

    def may_pass(self, group: int, condition: Condition) -> bool:
        """False if statistics, or the names of the folders, show that no row of the group meets the condition."""
        if condition.spelled not in self._passing:
            self._passing[condition.spelled] = self.passing_groups(condition)
        return (passing := self._passing[condition.spelled]) is None or group in passing

    def passing_groups(self, condition: Condition) -> set[int] | None:
        """The row groups that may have a row which meets the condition. None if there is no telling."""
        import pyarrow.dataset

        for field in self.schema:
            # Statistics leave NaN out, and pyarrow 21 to 25 the nulls of dictionaries. JSON has those of its text.
            hides = field.name in condition.computed_with and re.search("float|double|dictionary", str(field.type))
            if hides or (field.name in condition.columns and plain_type(field.type) == MSGPACK):
                return None
        partition = pc.scalar(True)
        for name, value in self.constants.items():
            if name not in self.schema.names:
                partition &= pc.field(name).is_null() if value is None else pc.field(name) == value
        schema = with_constants(self.schema, {**self.constants, **dict.fromkeys(condition.sets, True)})
        with suppress(pa.ArrowException, OSError):  # Such as where this file lacks a column.
            parquet = pyarrow.dataset.ParquetFileFormat(coerce_int96_timestamp_unit=self.int96)
            whole = parquet.make_fragment(io.BytesIO(_MAGIC + self.footer), partition_expression=partition)
            return {group.id for group in whole.subset(condition.without_sets, schema).row_groups}  # type: ignore[attr-defined]
        return None

    def batches(
        self,
        source: Bytes,
        group: int,
        names: Collection[str] | None,
        rows: int | Callable[[], int],
        buffer: int = 1 << 20,
        measured: Bytes | None = None,
    ) -> Iterator[pa.RecordBatch]:
        """These columns of a row group, at most ``rows`` at a time, in the file's own types and not yet validated.

        Args:
            rows: A function is asked again before each batch.
            buffer: Arrow reads each chunk so many bytes or a page at a time, or with 0 all at once.
            measured: Stands in for ``source`` while the group is measured, which may read the start of its chunks.
        """
        leaves = self._leaves(names)
        self._limit.check(measured or source, group, leaves, self.largest_group)
        reader = self._reader(source, self.metadata, buffer)
        for batch in reader.iter_batches(rows() if callable(rows) else rows, [group], leaves, use_threads=False):
            yield batch
            if callable(rows):
                reader.set_batch_size(rows())

    def stored(self, name: str, column: pa.Array) -> pa.Array:
        """Values of a batch in their stored type."""
        return plain_array(column)

    def _leaves(self, names: Collection[str] | None) -> list[int]:
        wanted = set(self._owners if names is None else names)
        leaves = [leaf for leaf, owner in enumerate(self._owners) if owner in wanted]
        if locked := self._encrypted.intersection(leaves):
            name = self._owners[min(locked)]
            raise ValueError(f"its column {name!r} is encrypted. Decrypt the file, or open it with other columns=")
        return leaves

    def _reader(
        self, source: Bytes | pa.BufferReader, metadata: pq.FileMetaData | None, buffer: int
    ) -> pq.ParquetReader:
        return pq.ParquetFile(
            source,  # type: ignore[arg-type]
            metadata=metadata,
            buffer_size=buffer,
            pre_buffer=False,
            coerce_int96_timestamp_unit=self.int96,
            page_checksum_verification=True,
        ).reader


class Block(NamedTuple):
    """Where a block lies."""

    file: int
    group: int
    number: int  # Within its row group.
    first_row: int  # In the file.
    rows: int
    step: int  # The rows of each block of the group but the last. It is 0 if the group is one block.


class Groups(NamedTuple):
    """The row groups of one file that have rows, as parallel arrays. A small one is a block, a large one a part."""

    numbers: np.ndarray
    rows: np.ndarray
    sizes: np.ndarray  # Uncompressed.
    steps: np.ndarray  # The rows of each block but the last.

    @classmethod
    def of(cls, rows: Sequence[int], sizes: Sequence[int], leaves: int) -> "Groups":
        """From the figures of a footer."""
        numbers = np.flatnonzero(rows)
        counts = np.array(rows, np.int64)[numbers]
        least = counts * max(leaves, 1) * _LEAST_VALUE_BYTES
        return cls(numbers, counts, np.maximum(np.array(sizes, np.int64)[numbers], least), counts).cut()

    def cut(self) -> "Groups":
        """With steps that are no longer than its sizes call for."""
        blocks = np.where(self.sizes > _LARGEST_BLOCK, self.sizes // _BLOCK_BYTES, 1)
        return self._replace(steps=np.minimum(self.steps, -(-self.rows // blocks)))

    @property
    def counts(self) -> np.ndarray:
        """The blocks of each."""
        return -(-self.rows // self.steps)

    def open_size(self, leaves: int) -> int:
        """About the most memory that one takes while it is being read."""
        pages = np.maximum(leaves * _PAGE_BYTES, _PAGE_ROWS * (self.sizes // self.rows))
        return int(np.minimum(self.sizes, pages).max())

    def table(self) -> BlockTable:
        counts = self.counts
        rows = self.steps.repeat(counts)
        rows[counts.cumsum() - 1] = self.rows - self.steps * (counts - 1)
        sizes = rows * (self.sizes / self.rows).repeat(counts)
        return BlockTable(rows, np.maximum(sizes.round().astype(np.int64), 1))

    def blocks(self, file: int, first: int, stop: int) -> Iterator[Block]:
        first_rows, first_blocks = offsets_of(self.rows), offsets_of(self.counts)
        for block in range(first, stop):
            at = int(first_blocks.searchsorted(block, "right")) - 1
            number, step, rows = block - int(first_blocks[at]), int(self.steps[at]), int(self.rows[at])
            first_row, count = int(first_rows[at]) + number * step, min(step, rows - number * step)
            yield Block(file, int(self.numbers[at]), number, first_row, count, step if step < rows else 0)


class Decoder:
    """Columns of a row group as blocks of ``rows``. It holds the latest block, and can only go forward."""

    def __init__(
        self, file: ParquetFile, group: int, names: Collection[str], rows: int, chunks: Sequence[Extent]
    ) -> None:
        self._file, self._rows, self._total = file, rows, file.metadata.row_group(group).num_rows
        source, measured = ExtentFile(chunks, file.size), ExtentFile(chunks, file.size, keep=True)
        buffer = PIECE_UNIT if rows < self._total or _OLD_WRITER.match(file.metadata.created_by or "") else 0
        self._batches = file.batches(source, group, names, rows, buffer, measured) if chunks else None
        self._arrays: dict[str, pa.Array] = {}
        self.reached = -1  # The number of the latest block.

    def block(self, number: int) -> dict[str, pa.Array]:
        """Validated, and in stored types."""
        while self._batches is not None and self.reached < number:
            self._arrays, self.reached = {}, self.reached + 1
            left = self._total - self.reached * self._rows
            batches, lacking = [], min(self._rows, left)
            while lacking > 0 and (batch := next(self._batches, None)) is not None:  # A new dictionary ends a batch.
                batches.append(batch)
                lacking -= len(batch)
            if lacking:
                raise ValueError("it has another count of rows than the footer says")
            if left <= self._rows:
                self._batches = None  # This frees the pages.
            if self.reached == number:
                for batch in batches:
                    batch.validate(full=True)
                for place, name in enumerate(batches[0].schema.names):
                    pieces = [self._file.stored(name, batch.column(place)) for batch in batches]
                    self._arrays[name] = pieces[0] if len(pieces) == 1 else pa.concat_arrays(pieces)
        return self._arrays
