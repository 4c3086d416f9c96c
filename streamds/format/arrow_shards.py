"""Shards that are Arrow IPC files: the kind that streamds writes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from streamds.arguments import describe_size
from streamds.columns.ragged import offsets_of, ranges
from streamds.errors import StreamdsError
from streamds.format import ipc
from streamds.format.blocks import MAX_BLOCK_SIZE, take_block
from streamds.format.documents import TABLE, pack_numbers, require, seal, unpack_numbers
from streamds.format.identity import IDENTITY, STORED_IDENTITY
from streamds.format.schema import has_outline
from streamds.format.shards import (
    Shard,
    ShardTable,
    hashed_range,
    pack_schema,
    shard_record,
    table_document,
    unpack_schema,
)
from streamds.format.statistics import measure
from streamds.storage import Range


class _ColumnStarts(NamedTuple):
    """Where each column's nodes and buffers begin among a block's, and where the last one's end."""

    nodes: np.ndarray
    buffers: np.ndarray
    never_null: list[int]  # The entries and keys of maps. Arrow aborts the process on a null there.

    def per_column(self, numbers: np.ndarray) -> np.ndarray:
        """Sums of a figure of each buffer."""
        return np.diff(np.pad(numbers.cumsum(axis=1), [(0, 0), (1, 0)])[:, self.buffers], axis=1)


@lru_cache(maxsize=64)
def _layout(packed_schema: bytes) -> _ColumnStarts:
    kinds = unpack_schema(packed_schema).types
    nodes = [ipc.nodes_of(kind) for kind in kinds]
    maps = [index for index, node in enumerate(node for column in nodes for node in column) if pa.types.is_map(node)]
    return _ColumnStarts(
        offsets_of(np.array(list(map(len, nodes)), np.int64)),
        offsets_of(np.array(list(map(ipc.count_buffers, kinds)), np.int64)),
        [index + step for index in maps for step in (1, 2)],
    )


def most_blocks(schema: pa.Schema) -> int:
    """How many blocks a shard may hold before its table grows too large."""
    layout = _layout(pack_schema(schema))
    numbers = 1 + 4 * len(schema) + 2 * layout.nodes[-1] + layout.buffers[-1]
    return max(1, int(TABLE.size // 2 // (8 * numbers)))


def encode_shard(table: pa.Table, bounds: Sequence[tuple[int, int]], level: int) -> tuple[bytes, Shard]:
    """The file and the record of a shard whose blocks are these adjacent rows of a table of stored types."""
    schema, layout = table.schema, _layout(pack_schema(table.schema))
    file = ipc.write_file(schema, (take_block(table, *pair) for pair in bounds), level)
    bodies, nodes, buffers = map(np.array, zip(*ipc.messages(file), strict=True))
    offsets, lengths = buffers[:, :, 0], buffers[:, :, 1]
    if not np.array_equal(offsets + ipc.padded(lengths), ipc.padded(lengths).cumsum(axis=1)):
        raise StreamdsError(f"pyarrow {pa.__version__} lays out buffers in a way that streamds does not know.")
    sizes = layout.per_column(ipc.decoded_sizes(file, bodies[:, None] + offsets, lengths))
    if (largest := sizes.sum(axis=1).max()) > MAX_BLOCK_SIZE:
        raise StreamdsError(f"A row of {describe_size(largest)} cannot be stored: the limit is 2 GiB. Split it up.")
    stored = layout.per_column(ipc.padded(lengths))
    stops = bodies[:, None] + stored.cumsum(axis=1)
    starts = stops - stored
    hashes = [xxh3_64_intdigest(file[piece]) for piece in map(slice, starts.ravel().tolist(), stops.ravel().tolist())]
    rows = np.diff(bounds).ravel()
    document = table_document(schema, rows, starts, stops, sizes, hashes)
    sealed = seal(document | {"nodes": pack_numbers(nodes), "buffers": pack_numbers(lengths)}, TABLE, "A shard's table")
    data, place = ipc.with_trailer(file, sealed)
    held = table.slice(bounds[0][0], rows.sum())
    statistics = dict(zip(schema.names, map(measure, held.columns), strict=True))
    return data, shard_record("arrow", data, slice(place, place + len(sealed)), schema, rows, sizes, statistics)


class ArrowTable(ShardTable):
    """The block table of an Arrow shard. It also repeats each block's header, so that none has to be fetched."""

    def __init__(self, name: str, document: Mapping[str, bytes]) -> None:
        super().__init__(name, document)
        layout, count = _layout(self.packed_schema), len(self.blocks.rows)
        self.nodes = unpack_numbers(document["nodes"], count, layout.nodes[-1], 2, high=MAX_BLOCK_SIZE)
        self.buffers = unpack_numbers(document["buffers"], count, layout.buffers[-1], high=2 * MAX_BLOCK_SIZE)
        require((layout.per_column(ipc.padded(self.buffers)) == self.lengths).all(), "buffers do not fill a column")
        require((self.starts[:, 1:] == (self.starts + self.lengths)[:, :-1]).all(), "columns are not adjacent")
        require(not self.nodes[:, layout.never_null, 1].any(), "a map has a null key")


class Selection:
    """Some columns of the shards that have one schema, in stored order.

    With ``outline``, a lone column of lists is decoded without its items.
    """

    def __init__(self, packed_schema: bytes, names: Sequence[str], outline: bool) -> None:
        stored, layout = unpack_schema(packed_schema), _layout(packed_schema)
        wanted = {STORED_IDENTITY if name == IDENTITY else name for name in names}
        self._columns = columns = np.array([at for at, name in enumerate(stored.names) if name in wanted], np.intp)
        schema = pa.schema(map(stored.field, columns.tolist()))
        self.names = [IDENTITY if name == STORED_IDENTITY else name for name in schema.names]
        self._nodes, self._buffers = (
            ranges(at[columns], np.diff(at)[columns]) for at in (layout.nodes, layout.buffers)
        )
        self.outline = outline and len(schema) == 1 and has_outline(schema.field(0).type)
        if self.outline:  # A list's own two buffers come first, and items of type null have none.
            schema = pa.schema([("", pa.list_(pa.null()))])
            self._nodes, self._buffers = self._nodes[:2], self._buffers[:2]
        self._schema = schema.serialize()
        adjacent = (list(group) for _, group in groupby(range(len(columns)), lambda place: columns[place] - place))
        self._groups = [slice(places[0], places[-1] + 1) for places in adjacent]

    def ranges(self, table: ShardTable, first: int, stop: int) -> Iterator[list[Range]]:
        """For each of these blocks, a range for each group of adjacent columns that has any bytes."""
        starts, lengths, hashes = (
            numbers[first:stop].take(self._columns, 1) for numbers in (table.starts, table.lengths, table.hashes)
        )
        for extents in map(list, map(zip, starts.tolist(), (starts + lengths).tolist(), hashes.tolist())):
            groups = map(extents.__getitem__, self._groups)
            yield [hashed_range(table.name, group) for group in groups if group[0][0] < group[-1][1]]

    def decode(self, blocks: Sequence[tuple[ArrowTable, int]], bodies: list[list[memoryview]]) -> list[list[pa.Array]]:
        """The valid columns of blocks, from the bytes of their ``ranges``. To be called under ``untrusted``."""
        if not self.names:
            return [[] for _ in blocks]
        nodes = np.array([table.nodes[block] for table, block in blocks])[:, self._nodes]
        lengths = np.array([table.buffers[block] for table, block in blocks])[:, self._buffers]
        if self.outline:
            nodes[:, 1, 1] = nodes[:, 1, 0]
            ends = ipc.padded(lengths).sum(axis=1).tolist()
            bodies = [[piece[:end] for piece in body] for body, end in zip(bodies, ends, strict=True)]
        rows = np.array([table.blocks.rows[block] for table, block in blocks])
        size = int(np.array([table.sizes[block] for table, block in blocks])[:, self._columns].sum())
        return [batch.columns for batch in ipc.read_blocks(self._schema, rows, nodes, lengths, bodies, size)]
