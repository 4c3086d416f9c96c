"""One Parquet file by its footer: where its columns lie, which row groups a filter can skip, and their decoding."""

import io
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamds.columns.expressions import Condition
from streamds.columns.values import MSGPACK
from streamds.concurrency.forking import cached_property
from streamds.format.expansion import ExpansionLimit
from streamds.format.parquet import TimeUnit
from streamds.format.schema import plain_array, plain_type
from streamds.ingest.in_place.fetching import PIECE_BYTES, Extent, ExtentFile, FileSet
from streamds.ingest.in_place.footers import MAGIC, open_parquet

Arrays = dict[str, pa.Array]

_SMALLEST_PIECE = 64 << 10
_BUFFER_BYTES = 64 << 10  # Arrow reads a page's header through this, and a larger page in one piece.


class ParquetFile:
    """A file of ``size`` bytes, whose folders give the ``constants``. Its footer is parsed when it is first needed."""

    def __init__(self, footer: bytes, size: int, int96: TimeUnit, constants: Mapping[str, str | int | None]) -> None:
        self.footer, self.size, self.int96, self._constants = footer, size, int96, constants
        self._passing: dict[str, set[int] | None] = {}  # By condition: the row groups that may have a row for it.

    @cached_property
    def _file(self) -> pq.ParquetFile:
        return open_parquet(pa.BufferReader(MAGIC + self.footer), self.int96)

    @cached_property
    def metadata(self) -> pq.FileMetaData:
        return self._file.metadata

    @cached_property
    def expansion_limit(self) -> ExpansionLimit:
        return ExpansionLimit(self.metadata)

    @cached_property
    def _owners(self) -> list[str]:
        """The column of each leaf."""
        return [path[0] for path in self._file.reader.column_paths]

    def leaves(self, names: Sequence[str]) -> list[int]:
        wanted = set(names)
        return [leaf for leaf, owner in enumerate(self._owners) if owner in wanted]

    def extents(self, group: int, names: Sequence[str]) -> list[tuple[int, int]]:
        """The start and the stop of each chunk of these columns."""
        extents, about = [], self.metadata.row_group(group)
        for chunk in map(about.column, self.leaves(names)):
            start = min(filter(None, (chunk.data_page_offset, chunk.dictionary_page_offset)), default=0)
            start = min(max(start, 0), self.size)  # Arrow refuses a false place, once it comes to read there.
            extents.append((start, min(start + max(chunk.total_compressed_size, 0), self.size)))
        return sorted(extents)

    def fetching(self, files: FileSet, number: int, group: int, names: Sequence[str]) -> list[Extent]:
        """Begin to fetch these columns. Each is read ahead in proportion to its size, since they advance together."""
        extents = self.extents(group, names)
        total = max(sum(stop - start for start, stop in extents), 1)
        return [
            Extent(files, number, start, stop, max(PIECE_BYTES * (stop - start) // total, _SMALLEST_PIECE))
            for start, stop in extents
        ]

    def may_pass(self, group: int, conditions: Sequence[Condition]) -> bool:
        """False if statistics, or the names of the folders, show that no row of the group meets all conditions."""
        for condition in conditions:
            if condition.spelled not in self._passing:
                self._passing[condition.spelled] = self._groups_for(condition)
            if (passing := self._passing[condition.spelled]) is not None and group not in passing:
                return False
        return True

    def _groups_for(self, condition: Condition) -> set[int] | None:
        """None if there is no telling."""
        import pyarrow.dataset

        schema = self._file.schema_arrow
        constants = {name: value for name, value in self._constants.items() if name not in schema.names}
        kinds = [plain_type(field.type) for field in schema if field.name in condition.columns]
        has_floats = any("float" in str(kind) or "double" in str(kind) for kind in kinds)
        # Statistics leave NaN out, and those of a column of JSON are of its text.
        if (has_floats and condition.may_pass_nan) or MSGPACK in kinds:
            return None
        known = [
            pc.field(name).is_null() if value is None else pc.field(name) == value for name, value in constants.items()
        ]
        for name, value in constants.items():
            schema = schema.append(pa.field(name, pa.repeat(value, 1).type))
        with suppress(pa.ArrowException, OSError):  # Such as where this file lacks a column.
            parquet = pyarrow.dataset.ParquetFileFormat(coerce_int96_timestamp_unit=self.int96)
            partition = reduce(operator.and_, known, pc.scalar(True))
            whole = parquet.make_fragment(io.BytesIO(MAGIC + self.footer), partition_expression=partition)
            return {group.id for group in whole.subset(condition.expression, schema).row_groups}  # type: ignore[attr-defined]
        return None


class Decoder:
    """Some columns of a row group in blocks of ``rows``. It holds the latest block, and can only go forward."""

    def __init__(
        self, file: ParquetFile, group: int, names: Sequence[str], rows: int, extents: Sequence[Extent]
    ) -> None:
        self._rows, self._total = rows, file.metadata.row_group(group).num_rows
        self._batches: Iterator[pa.RecordBatch] | None = (
            _batches(file, group, names, rows, extents) if extents else None
        )
        self._arrays: Arrays = {}
        self.reached = -1  # The number of the latest block.

    def block(self, number: int) -> Arrays:
        """In stored types. Columns that the file lacks are left out."""
        while self._batches is not None and self.reached < number:
            self._arrays, batch = {}, next(self._batches, None)
            self.reached += 1
            left = self._total - self.reached * self._rows
            if batch is None or batch.num_rows != min(self._rows, left):
                raise ValueError("it has another count of rows than the footer says")
            if left <= self._rows:
                self._batches = None  # This frees the pages.
            if self.reached == number:
                batch.validate(full=True)
                self._arrays = dict(zip(batch.schema.names, map(plain_array, batch.columns), strict=True))
        return self._arrays


def _batches(
    file: ParquetFile, group: int, names: Sequence[str], rows: int, extents: Sequence[Extent]
) -> Iterator[pa.RecordBatch]:
    source = ExtentFile(extents, file.size)
    with ExitStack() as stack:
        for extent in extents:
            stack.enter_context(extent.peeking())
        file.expansion_limit.check(source, group, file.leaves(names))
    is_whole = rows == file.metadata.row_group(group).num_rows
    parquet = open_parquet(source, file.int96, file.metadata, 0 if is_whole else _BUFFER_BYTES)
    yield from parquet.reader.iter_batches(rows, [group], file.leaves(names), use_threads=False)
