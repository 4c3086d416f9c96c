"""Rows in, shards out. Each task of a conversion has a writer of its own, and they share nothing."""

import contextlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np
import pyarrow as pa

from streamds.arguments import byte_size, whole_number
from streamds.errors import StreamdsError
from streamds.format.arrow_shards import encode_shard, most_blocks
from streamds.format.blocks import BLOCK_ROWS, MAX_BLOCK_ROWS, cut_blocks, row_ends, table_row_ends, usual_size
from streamds.format.identity import IDENTITY, STORED_IDENTITY, Segment, cut_segments, join_segments
from streamds.format.schema import conform_batch, plain_batches, unify_schemas
from streamds.format.shards import Shard
from streamds.storage import Store
from streamds.storage.retry import Call

SHARD_SIZE = 64 << 20
COMPRESSION_LEVEL = 1
# The sizes that a writer can be given, and the most that each may be.
SIZES = {"block_size": 1 << 30, "shard_size": 1 << 40, "block_rows": MAX_BLOCK_ROWS, "compression_level": 22}
FASTEST_LEVEL = -100  # It saves little more than repeats, at eight times the speed of level 1.
_LEAST = {"block_rows": 1, "compression_level": FASTEST_LEVEL}
_UPLOADS_AHEAD = 1


class ShardWriter:
    """Writes shards that no version names yet. What ``close`` returns goes to ``Destination.commit``.

    Sizes count uncompressed bytes. The shards depend on the rows and the options, not on how calls divide the rows.

    >>> with ShardWriter(Store("memory://writer-example")) as writer:
    ...     writer.write(pa.table({"text": ["a", "b"]}), "letters.txt")
    ...     [shard["segments"] for shard in writer.close()]
    [[['letters.txt', 0, 2]]]
    """

    def __init__(self, store: Store, **sizes: int | str | None) -> None:
        self._store, given = store, checked_sizes(sizes)
        self._block_size = given.get("block_size")  # None: as suits the schema.
        self._block_rows = given.get("block_rows", BLOCK_ROWS)
        self._shard_size = given.get("shard_size", SHARD_SIZE)
        self._level = given.get("compression_level", COMPRESSION_LEVEL)
        self._batches: list[pa.RecordBatch] = []
        self._segments: list[Segment] = []
        self._size = 0
        self._positions: dict[str | None, int] = {}
        self.shards: list[Shard] = []  # Those sent to the store so far.
        self._thread = ThreadPoolExecutor(1, "streamds-shards")
        self._encoding: Future[None] | None = None
        self._uploads: list[Call[None]] = []

    def write(self, data: pa.Table | pa.RecordBatch, origin: str | None = None, first: int | None = None) -> None:
        """Add rows that stood from position ``first`` on in the file ``origin``; None is the write itself.

        Rows that are out of their sources' order bring an IDENTITY column instead.
        """
        position = self._positions.get(origin, 0) if first is None else first
        for batch in plain_batches(data):
            if IDENTITY in batch.schema.names:
                batch = batch.drop_columns(IDENTITY).append_column(STORED_IDENTITY, batch[IDENTITY].cast(pa.uint64()))
            if self._batches and len({STORED_IDENTITY in each.schema.names for each in (batch, self._batches[0])}) > 1:
                self.cut()
            ends, start = row_ends(batch), 0
            ends = np.maximum(ends, np.arange(len(ends)))  # Rows of nulls must fill a shard too.
            while start < len(batch):
                stop = min(int(ends.searchsorted(ends[start] + self._shard_size - self._size)), len(batch))
                self._batches.append(batch.slice(start, stop - start))
                self._segments.append([origin, position + start, stop - start])
                self._size += int(ends[stop] - ends[start])
                if self._size >= self._shard_size:
                    self.cut()
                start = stop
            position += len(batch)
        self._positions[origin] = position

    def cut(self) -> None:
        """End the current shard. It is compressed, and the ones before it are uploaded, while the next one fills."""
        if self._batches:
            self._wait(_UPLOADS_AHEAD)
            self._encoding = self._thread.submit(self._save, self._batches, self._segments)
            self._batches, self._segments, self._size = [], [], 0

    def close(self) -> list[Shard]:
        """The records of all shards, once the store holds them."""
        self.cut()
        self._wait(0)
        self._thread.shutdown()
        return self.shards

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._thread.shutdown()
        try:
            if isinstance(error, Exception | None):  # So that the caller can delete ``shards``; but never on Ctrl-C.
                with contextlib.suppress(Exception):
                    self._wait(0)
        finally:
            for upload in self._uploads:
                upload.cancel()

    def _wait(self, uploads: int) -> None:
        """A failure stays in place, so that no later call can succeed without its rows."""
        if self._encoding is not None:
            self._encoding.result()
        while len(self._uploads) > uploads:
            self._uploads[0].result()
            del self._uploads[0]

    def _save(self, batches: list[pa.RecordBatch], segments: list[Segment]) -> None:
        schema = unify_schemas(batch.schema for batch in batches)
        batches = [conform_batch(batch, schema) for batch in batches]
        table = pa.Table.from_batches(batches, schema)
        bounds = list(cut_blocks(table_row_ends(batches), self._block_size or usual_size(schema), self._block_rows))
        step = most_blocks(schema)
        for part in (bounds[first : first + step] for first in range(0, len(bounds), step)):
            file, shard = encode_shard(table, part, self._level)
            self._uploads.append(self._store.start_write(shard["name"], file))
            self.shards.append(shard | {"segments": cut_segments(join_segments(segments), part[0][0], part[-1][1])})


def checked_sizes(given: Mapping[str, Any]) -> dict[str, int]:
    """Those of SIZES that are not None, as numbers."""
    sizes = {}
    for name, most in SIZES.items():
        if (value := given.get(name)) is not None:
            sizes[name] = byte_size(name, value) if name.endswith("_size") else whole_number(name, value, _LEAST[name])
            if sizes[name] > most:
                raise StreamdsError(f"{name} must be at most {most:,}, not {value!r}.")
    return sizes
