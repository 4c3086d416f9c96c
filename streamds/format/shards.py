"""What every kind of shard has: a record for its writer to commit, and a table of its blocks for readers."""

import builtins
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import NotRequired, TypedDict

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from streamds.columns.packing import packer, unpack
from streamds.format.blocks import MAX_BLOCK_ROWS, MAX_BLOCK_SIZE, BlockTable
from streamds.format.documents import INDEX, pack_numbers, require, unpack_hashes, unpack_numbers
from streamds.format.identity import STORED_IDENTITY, Segment
from streamds.format.schema import describe_schema, parse_schema
from streamds.format.statistics import ColumnStatistics
from streamds.storage import Range

SUFFIXES = {"arrow": "arrow", "parquet": "table", "parquet_parts": "table"}


class Shard(TypedDict):
    """A shard as its writer reports it and the ledger keeps it."""

    format: str
    name: str
    size: int  # As stored.
    rows: int
    bytes: int  # Uncompressed.
    blocks: int
    table: list[int]  # The start, stop and hash of its block table.
    schema: builtins.bytes
    columns: builtins.bytes  # The size and statistics of each column.
    segments: NotRequired[list[Segment]]
    parts: NotRequired[list[list[int]]]  # Rows, size and size while open of each row group, if any is large.
    # The rest is what conversion and indexing remember of its source.
    unit: NotRequired[str]
    indexed: NotRequired[str | None]
    labels: NotRequired[dict[str, list[str]]]
    features: NotRequired[dict[str, str]]


def shard_name(digest: str, kind: str) -> str:
    return f"shards/{digest}.{SUFFIXES[kind]}"


def pack_schema(schema: pa.Schema) -> bytes:
    return packer()(describe_schema(schema))


@lru_cache(maxsize=64)
def unpack_schema(packed: bytes) -> pa.Schema:
    require(len(packed) <= INDEX.structure, "its schema is too large")
    return parse_schema(unpack(packed))


def table_document(
    schema: pa.Schema, rows: np.ndarray, starts: np.ndarray, stops: np.ndarray, sizes: np.ndarray, hashes: ArrayLike
) -> dict[str, bytes]:
    """The part of a table that all formats share. The last four have a row for each block, and in it each column."""
    numbers = {"rows": rows, "starts": starts, "lengths": stops - starts, "sizes": sizes, "hashes": hashes}
    return {"schema": pack_schema(schema)} | {key: pack_numbers(value) for key, value in numbers.items()}


def shard_record(
    kind: str,
    file: bytes,
    table: slice,
    schema: pa.Schema,
    rows: np.ndarray,
    sizes: np.ndarray,
    statistics: Mapping[str, ColumnStatistics],
) -> Shard:
    """The record of ``file``, which holds its table at ``table``. The caller adds the segments."""
    column_sizes = dict(zip(schema.names, sizes.sum(axis=0).tolist(), strict=True))
    columns = {name: [column_sizes[name], *figures] for name, figures in statistics.items() if name != STORED_IDENTITY}
    return {
        "format": kind,
        "name": shard_name(xxh3_128_hexdigest(file), kind),
        "size": len(file),
        "rows": int(rows.sum()),
        "bytes": int(block_sizes(sizes).sum()),
        "blocks": len(rows),
        "table": [table.start, table.stop, xxh3_64_intdigest(memoryview(file)[table])],
        "schema": pack_schema(pa.schema([schema.field(name) for name in columns])),
        "columns": packer()(columns),  # Packed here, since a sum can pass what plain msgpack holds.
    }


def block_sizes(sizes: np.ndarray) -> np.ndarray:
    return np.maximum(sizes.sum(axis=1), 1)


def hashed_range(name: str, extents: Sequence[Sequence[int]]) -> Range:
    """One range over adjacent (start, stop, hash), which checks each."""
    return Range(name, extents[0][0], extents[-1][1], partial(_matches, extents), extents)


def _matches(extents: Sequence[Sequence[int]], data: memoryview) -> bool:
    base = extents[0][0]
    return all(xxh3_64_intdigest(data[start - base : stop - base]) == hashed for start, stop, hashed in extents)


class ShardTable:
    """Where each column of each block of one shard lies. The constructor is to be called under ``untrusted``."""

    advice = "If `streamds gc` ran since the dataset was opened, open it again. `streamds verify` lists all faults."

    def __init__(self, name: str, document: Mapping[str, bytes]) -> None:
        self.name = name  # Of the file that holds the blocks.
        self.packed_schema: bytes = document["schema"]
        self.schema = unpack_schema(self.packed_schema)
        rows = unpack_numbers(document["rows"], -1, low=1, high=MAX_BLOCK_ROWS)
        shape = len(rows), len(self.schema)
        self.sizes = unpack_numbers(document["sizes"], *shape, high=MAX_BLOCK_SIZE)
        self.lengths = unpack_numbers(document["lengths"], *shape, high=2 * MAX_BLOCK_SIZE)
        self.starts = unpack_numbers(document["starts"], *shape)
        self.hashes = unpack_hashes(document["hashes"], *shape)
        self.blocks = BlockTable(rows, block_sizes(self.sizes))
        require((self.blocks.sizes <= MAX_BLOCK_SIZE).all(), "a block is larger than 2 GiB")
        require((self.lengths.sum(axis=1) <= 2 * MAX_BLOCK_SIZE).all(), "a block is stored in more than 4 GiB")
        self.first_rows = rows.cumsum() - rows
        self.nbytes = 2000 + sum(len(value) for value in document.values() if isinstance(value, bytes))
