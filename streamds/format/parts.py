"""What the rest of the library sees of files that can only be read from their start, such as tars.

Such data comes in *parts*: whole files, or sections of a plain JSON Lines file. A part is a sequence of *records*,
which are its lines or samples. A record is a row, unless it is blank or bad.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamds.errors import StreamdsError
from streamds.format.schema import unify_schemas
from streamds.format.split import BlockTable, Run, SplitReader

RECORD_BITS = 32  # A row's number is its part's, shifted by so many bits, plus its record's in that part.


class Parsed(NamedTuple):
    """The rows among some records."""

    batches: list[tuple[pa.RecordBatch, np.ndarray]]  # In stored types, each with its records' rising numbers.
    bad: dict[int, str]  # Why a record is no row, by its number.


class Segment(NamedTuple):
    """Consecutive records of a part. They are parsed only on demand, so that a resume passes over them quickly."""

    sizes: (
        np.ndarray
    )  # Each record's bytes, uncompressed. They are part of the order, and the cuts of segments are not.
    parse: Callable[[], Parsed]


class PartReader(SplitReader):
    """A split whose rows can be neither counted nor reached by number, and whose columns only the rows show.

    Its schema is empty. ``num_rows`` and ``shard_sizes`` are estimates, for which a sample is read on first use.
    """

    part_sizes: np.ndarray  # Stored bytes.
    file_count: int

    @abstractmethod
    def segments(self, part: int, columns: Collection[str] | None, identities: bool = False) -> Iterator[Segment]:
        """A part from its start. Fetching begins at this call.

        Columns that are not among ``columns`` hold only nulls. With ``identities``, IDENTITY is among them.
        """

    @abstractmethod
    def locate(self, row: int) -> str:
        """The file and line of a record, for an error. Unlike ``file_map``, it may read the file to count lines."""

    def row_numbers(self) -> Iterator[np.ndarray]:
        """The numbers of all rows, bad ones too, in order. Each segment is read as its numbers are asked for."""
        for part in range(len(self.part_sizes)):
            for segment in self.segments(part, ()):
                batches, bad = segment.parse()
                records = np.concatenate([*(numbers for _, numbers in batches), np.array(list(bad), np.int64)])
                yield (part << RECORD_BITS) + np.sort(records)

    def first_schema(self) -> pa.Schema:
        """The columns of the first rows. Later ones may have others."""
        segments = (segment for part in range(len(self.part_sizes)) for segment in self.segments(part, None))
        batches = next(filter(None, (segment.parse().batches for segment in segments)), [])
        return unify_schemas(batch.schema for batch, _ in batches)

    def block_tables(self, shards: Sequence[int]) -> list[BlockTable]:
        raise self._no_blocks()

    def read(self, runs: Sequence[Run], columns: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        raise self._no_blocks()

    def _no_blocks(self) -> StreamdsError:
        return StreamdsError(f"The rows of {self.url} cannot be reached by number. Convert it, or use in_memory().")
