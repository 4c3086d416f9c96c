"""What the rest of the library sees of a source of rows. There are two kinds.

A *counted* source has a length, and blocks of rows that can be read in any order.

A *sequential* source comes in *parts* that can only be read from their start: whole files, or sections of a plain JSON
Lines file. A part is a sequence of *records*, which are its lines or samples. A record is a row, unless it is blank or
bad.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from streamds.columns.expressions import Condition
from streamds.columns.file_map import FileMap
from streamds.columns.ragged import offsets_of
from streamds.columns.values import absent_array
from streamds.errors import StreamdsError, suggest
from streamds.format import IDENTITY, BlockTable, ColumnStatistics, RowGroups
from streamds.format.schema import conform, unify_schemas
from streamds.storage import Store

RECORD_BITS = 32  # In a sequential source, a row's number is its part's, shifted by so many bits, plus its record's.

Arrays = dict[str, pa.Array]


class SplitReader(ABC):
    """One version of one split, of either kind. Immutable, picklable, thread-safe and fork-safe."""

    url: str  # Safe to print.
    split: str
    splits: tuple[str, ...]
    version: int | str  # For files that are read where they lie, the Hub's commit or else 0.
    fingerprint: str  # Of this split's contents: equal for a copy elsewhere, and when only other splits change.
    former_fingerprint: str | None = None  # What states of version 1 have for the same contents, if that differs.
    revision = 0  # Rises when a place in its rows comes to mean another. A resumed run then begins the source again.
    schema: pa.Schema  # The columns that are known before any row is read.
    label_names: dict[str, tuple[str, ...]]
    features: Mapping[str, str] = MappingProxyType({})  # What else columns mean, such as images: see features.py.
    holdouts = 0  # How many the rows had been through when they were saved.
    num_rows: int
    shard_sizes: np.ndarray  # Uncompressed bytes of each shard or part, as int64.
    stored_size: int
    statistics: dict[str, ColumnStatistics]
    is_exact: bool  # If not, ``num_rows`` and ``shard_sizes`` are estimates, and rows may have more than ``schema``.
    is_local = False  # It is read with no request to a server.
    file_map: FileMap | None = None
    store: Store | None = None  # The folder of its files.
    copy_folder: str | None = None  # Where its files were converted to, if they are read from the disk cache.
    was_sequential = False  # It is such a copy, and stands in for a sequential source.
    has_ends = False  # Its ids were joined for training when they were stored, so they need no end token.
    running: tuple[range, ...] = ()  # The rows that are *running text*: ids that are cut anywhere, and no documents.
    bad_rows: Mapping[int, str] = MappingProxyType({})  # In such a copy, the rows that only hold a place, with errors.

    @abstractmethod
    def row(self, number: int, columns: Collection[str] | None) -> Arrays:
        """One row that is known to exist, with those of ``columns`` that it has."""

    @abstractmethod
    def row_numbers(self) -> Iterator[np.ndarray]:
        """The numbers of all rows, bad ones too, in order."""

    @abstractmethod
    def at_version(self, version: int | str) -> "SplitReader":
        """The same split as it was, or is, in another version."""

    def for_shuffling(self, required: bool) -> "SplitReader":
        """The same rows in blocks that can be read in any order. Unless ``required``, itself if that cannot be had."""
        return self

    @property
    def samples(self) -> Sequence[str]:
        """Hashes of ever larger samples of files that could be edited unseen by the fingerprint. They are read once.

        A copy elsewhere has the same ones, but may have more or fewer.
        """
        return ()

    @property
    def io_stats(self) -> Counter[str]:
        return self.store.stats if self.store else Counter()

    @property
    def file_count(self) -> int:
        return len(self.shard_sizes)

    def first_schema(self) -> pa.Schema:
        """The columns of the first rows, which may have to be read for it."""
        return self.schema

    def locate(self, row: int) -> str:
        """Words by which a user can find a row. Unlike ``file_map``, it may read a file to count lines."""
        return f"row {row:,}"

    def place_of(self, row: int) -> tuple[str, int]:
        """The file that a row came from, and its number there from 0. Where none is recorded, the split stands in."""
        if self.file_map is None:
            return self.url, row
        file, _, number = self.file_map.find(row)
        return file.url, number

    def origin_of(self, row: int) -> str | None:
        """Words for the file that a row was converted from, and its place there, if that was recorded."""
        return None


class Run(NamedTuple):
    """Adjacent blocks of one shard."""

    shard: int
    first: int
    stop: int


class CountedReader(SplitReader):
    """A split whose rows are numbered from 0, in shards of blocks. No shard is empty."""

    is_exact = True
    shard_rows: np.ndarray  # int64 per shard, like the next.
    shard_blocks: np.ndarray
    column_sizes: dict[str, int]  # Uncompressed.
    large_groups: RowGroups | None = None  # If set, a block is cheap to read only right after the one before it.
    table: pa.Table | None = None  # All rows, if they are in memory. They are then had without regard to blocks.

    @abstractmethod
    def block_tables(self, shards: Sequence[int]) -> list[BlockTable]:
        """The tables of these shards, fetched together if they are not at hand."""

    @abstractmethod
    def read(self, runs: Sequence[Run], columns: Sequence[str]) -> Iterator[Arrays]:
        """One dict per block, in order, in the types of ``schema``. IDENTITY may be among the columns."""

    def read_outlines(self, runs: Sequence[Run], column: str) -> Iterator[pa.Array]:
        """A column of lists, block by block, for its lengths alone: the items may be left undecoded, as nulls."""
        return (block[column] for block in self.read(runs, [column]))

    def for_one_lane(self, chains: int) -> Self:
        """The same rows, from a reader that keeps the ``large_groups`` of so many chains open between calls."""
        return self

    def skipping(self, condition: Condition) -> Self:
        """A reader for a caller that keeps only the rows which meet ``condition``.

        A block that statistics rule out is not fetched. Its rows hold only nulls, so that no other row moves.
        """
        return self

    def row(self, number: int, columns: Collection[str] | None) -> Arrays:
        shard, number = _find(self.shard_rows, number)
        block, number = _find(self.block_tables([shard])[0].rows, number)
        (arrays,) = self.read([Run(shard, block, block + 1)], self.schema.names if columns is None else list(columns))
        return {name: array.slice(number, 1) for name, array in arrays.items()}

    def row_numbers(self) -> Iterator[np.ndarray]:
        yield np.arange(self.num_rows)

    def column_types(self, columns: Sequence[str]) -> dict[str, pa.DataType]:
        known = dict(zip(self.schema.names, self.schema.types, strict=True)) | {IDENTITY: pa.uint64()}
        for name in columns:
            if name not in known:
                raise StreamdsError(f"{self.url} has no column {name!r}. {suggest(name, self.schema.names)}")
        return {name: known[name] for name in columns}


def conform_columns(arrays: Arrays, rows: int, types: Mapping[str, pa.DataType]) -> Arrays:
    """Exactly these columns in these types. All rows lack one that is not among the arrays."""
    return {
        name: conform(arrays[name], kind) if name in arrays else absent_array(rows, kind)
        for name, kind in types.items()
    }


def _find(counts: np.ndarray, row: int) -> tuple[int, int]:
    """Which of some stretches with these counts of rows holds a row, and its place there."""
    starts = offsets_of(counts)
    index = int(starts.searchsorted(row, "right")) - 1
    return index, row - int(starts[index])


class Parsed(NamedTuple):
    """The rows among some records."""

    batches: list[tuple[pa.RecordBatch, np.ndarray]]  # In stored types, each with its records' rising numbers.
    bad: dict[int, str]  # Why a record is no row, by its number.


class Segment(NamedTuple):
    """Consecutive records of a part. They are parsed only on demand, so that a resume passes over them quickly.

    ``sizes`` has each record's uncompressed bytes. They are part of the order, and the cuts of segments are not.
    """

    sizes: np.ndarray
    parse: Callable[[], Parsed]


class SequentialReader(SplitReader):
    """A split whose columns only the rows show. For its estimates, a sample is read on first use."""

    is_exact = False
    part_sizes: np.ndarray  # Stored bytes.

    @abstractmethod
    def segments(self, part: int, columns: Collection[str] | None, identities: bool = False) -> Iterator[Segment]:
        """A part from its start. Fetching begins at this call.

        Columns that are not among ``columns`` hold only nulls. With ``identities``, IDENTITY is among them.
        """

    def all_segments(self, columns: Collection[str] | None) -> Iterator[Segment]:
        return (segment for part in range(len(self.part_sizes)) for segment in self.segments(part, columns))

    def row(self, number: int, columns: Collection[str] | None) -> Arrays:
        part, record = divmod(number, 1 << RECORD_BITS)
        passed = 0
        segment = next(each for each in self.segments(part, None) if (passed := passed + len(each.sizes)) > record)
        (batch,) = (batch.filter(numbers == record) for batch, numbers in segment.parse().batches if record in numbers)
        return {name: batch[name] for name in batch.schema.names if columns is None or name in columns}

    def row_numbers(self) -> Iterator[np.ndarray]:
        for part in range(len(self.part_sizes)):
            for segment in self.segments(part, ()):
                batches, bad = segment.parse()
                records = np.concatenate([*(numbers for _, numbers in batches), np.array(list(bad), np.int64)])
                yield (part << RECORD_BITS) + np.sort(records)

    def first_schema(self) -> pa.Schema:
        batches = next(filter(None, (segment.parse().batches for segment in self.all_segments(None))), [])
        return unify_schemas(batch.schema for batch, _ in batches)
