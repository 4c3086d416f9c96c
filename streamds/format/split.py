"""What the rest of the library sees of stored data: shards of blocks of rows."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamds.columns.expressions import Condition
from streamds.columns.file_map import FileMap
from streamds.errors import StreamdsError, suggest
from streamds.format.identity import IDENTITY
from streamds.format.statistics import ColumnStatistics


@dataclass(frozen=True, eq=False)
class BlockTable:
    """The blocks of one shard, as int64. Sizes are uncompressed bytes of all columns, and at least 1."""

    rows: np.ndarray
    sizes: np.ndarray


class Run(NamedTuple):
    """Adjacent blocks of one shard."""

    shard: int
    first: int
    stop: int


class RowGroups(NamedTuple):
    """A split's row groups in file order, where they are so large that each is cut into blocks as it is decoded."""

    rows: np.ndarray
    sizes: np.ndarray  # Uncompressed.
    open_size: int  # About how much memory one takes while it is being read.


class SplitReader(ABC):
    """One version of one split. Immutable, picklable, thread-safe and fork-safe."""

    url: str  # Safe to print.
    split: str
    splits: tuple[str, ...]
    version: int | str  # For files that are read where they lie, the Hub's commit or else 0.
    fingerprint: str  # Of this split's contents: equal for a copy elsewhere, and when only other splits change.
    schema: pa.Schema
    label_names: dict[str, tuple[str, ...]]
    features: Mapping[str, str] = MappingProxyType({})  # What else columns mean, such as images: see features.py.
    num_rows: int
    shard_rows: np.ndarray  # int64 per shard, like the next two. No shard is empty.
    shard_sizes: np.ndarray
    shard_blocks: np.ndarray
    column_sizes: dict[str, int]  # Uncompressed.
    stored_size: int
    statistics: dict[str, ColumnStatistics]
    io_stats: Counter[str]
    is_local = False  # Its blocks are read with no request to a server.
    file_map: FileMap | None = None
    large_groups: RowGroups | None = None  # If set, a block is cheap to read only right after the one before it.

    @abstractmethod
    def block_tables(self, shards: Sequence[int]) -> list[BlockTable]:
        """The tables of these shards, fetched together if they are not at hand."""

    @abstractmethod
    def read(self, runs: Sequence[Run], columns: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        """One dict per block, in order, in the types of ``schema``. IDENTITY may be among the columns."""

    def read_outlines(self, runs: Sequence[Run], column: str) -> Iterator[pa.Array]:
        """A column of lists, block by block, for its lengths alone: the items may be left undecoded, as nulls."""
        return (block[column] for block in self.read(runs, [column]))

    def origin_of(self, row: int) -> str | None:
        """Words for the file that a row was converted from, and its place there, if that was recorded."""
        return None

    def for_one_lane(self) -> "SplitReader":
        """The same rows, from a reader that keeps its own ``large_groups`` open between calls."""
        return self

    def skipping(self, condition: Condition) -> "SplitReader":
        """A reader for a caller that keeps only the rows which meet ``condition``.

        A block that statistics rule out is not fetched. Its rows hold only nulls, so that no other row moves.
        """
        return self

    @abstractmethod
    def at_version(self, version: int | str) -> "SplitReader":
        """The same split as it was, or is, in another version."""

    def column_types(self, columns: Sequence[str]) -> dict[str, pa.DataType]:
        known = dict(zip(self.schema.names, self.schema.types, strict=True)) | {IDENTITY: pa.uint64()}
        for name in columns:
            if name not in known:
                raise StreamdsError(f"{self.url} has no column {name!r}. {suggest(name, self.schema.names)}")
        return {name: known[name] for name in columns}
