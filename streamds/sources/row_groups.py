"""One Parquet file by its footer: where its columns lie, which row groups a filter can skip, and their decoding."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.parquet as pq

from streamds.columns.expressions import Condition
from streamds.concurrency.forking import cached_property
from streamds.format.expansion import ExpansionLimit
from streamds.format.parquet import TimeUnit
from streamds.format.pruning import passing_groups
from streamds.format.schema import plain_array
from streamds.sources.fetching import PIECE_BYTES, Extent, ExtentFile, FileSet
from streamds.sources.footers import MAGIC, open_parquet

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
                self._passing[condition.spelled] = passing_groups(
                    self.footer, self._file.schema_arrow, self.int96, self._constants, condition
                )
            if (passing := self._passing[condition.spelled]) is not None and group not in passing:
                return False
        return True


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
