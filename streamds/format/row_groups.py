"""How the row groups of a Parquet file are cut into blocks. A small one is a block, and a large one is a part."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamds.columns.ragged import offsets_of
from streamds.format.blocks import BlockTable

# These are part of the order.
_LARGEST_BLOCK = 8 << 20  # A larger row group is a part.
_BLOCK_BYTES = 1 << 20  # Of the blocks that a part is cut into.
_LEAST_VALUE_BYTES = 8  # Footers give sizes after encoding, in which a run of equal values takes almost nothing.
_PAGE_BYTES, _PAGE_ROWS = 1 << 20, 1024  # Writers end a page at this size, but look only after so many rows.


class Block(NamedTuple):
    """Where a block lies."""

    file: int
    group: int
    number: int  # Within its row group.
    first_row: int  # In the file.
    rows: int
    step: int  # The rows of each block of the group but the last. It is 0 if the group is one block.


class Groups(NamedTuple):
    """The row groups of one file that have rows, as parallel arrays."""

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
