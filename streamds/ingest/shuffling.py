"""A shuffle of any number of rows in bounded memory: a sort, through temporary files, by a hash of each identity."""

import os
import tempfile
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from streamds.columns.values import absent_array, record_batch
from streamds.format import IDENTITY
from streamds.format.schema import conform, join, unify_schemas
from streamds.hashing import derive, scramble
from streamds.ingest.files import Interrupted

MEMORY = 32 << 20  # Of rows held at once. Sorting them takes about three times as much.
_BITS = 6  # Of the hash, by which one pass deals rows out to files.
_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


def write_spool(path: str, batch: pa.RecordBatch) -> None:
    """Adds a batch of any schema to a temporary file."""
    try:
        with open(path, "ab") as file, pa.ipc.new_stream(file, batch.schema, options=_OPTIONS) as stream:
            stream.write_batch(batch)
    except OSError as error:
        raise Interrupted(
            f"{path} cannot be written: {error}. Set TMPDIR to a folder with room for the data."
        ) from None


def read_spool(path: str) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(path, "rb") as file:
        while file.tell() < file.size():
            yield from pa.ipc.open_stream(file)


class Shuffler:
    """Takes batches that have an IDENTITY column, then gives their rows back in an order fixed by the seed."""

    def __init__(self, seed: int, depth: int = 0) -> None:
        self._seed, self._depth = seed, depth
        self._held: list[pa.RecordBatch] = []
        self._size = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def add(self, batch: pa.RecordBatch) -> None:
        self._held.append(batch)
        self._size += batch.nbytes
        if self._size > MEMORY and (len(self._held) > 1 or len(batch) > 1) and (self._depth + 1) * _BITS <= 64:
            self._deal()

    def batches(self) -> Iterator[pa.RecordBatch]:
        if self._folder is None:
            if self._held:
                yield self._sorted()[0]
            return
        self._deal()
        with self._folder as folder:
            for name in sorted(os.listdir(folder), key=int):
                pile, path = Shuffler(self._seed, self._depth + 1), os.path.join(folder, name)
                for batch in read_spool(path):
                    pile.add(batch)
                os.remove(path)
                yield from pile.batches()

    def close(self) -> None:
        self._held.clear()
        if self._folder is not None:
            self._folder.cleanup()

    def _deal(self) -> None:
        if not self._held:
            return
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="streamds-shuffle-")
        batch, keys = self._sorted()
        piles = (keys << np.uint64(self._depth * _BITS)) >> np.uint64(64 - _BITS)
        bounds = piles.searchsorted(np.arange((1 << _BITS) + 1, dtype=np.uint64))
        for pile in np.flatnonzero(np.diff(bounds)):
            write_spool(os.path.join(self._folder.name, str(pile)), batch[bounds[pile] : bounds[pile + 1]])

    def _sorted(self) -> tuple[pa.RecordBatch, np.ndarray]:
        """The rows held, which are given up, and their keys."""
        batches, self._held, self._size = self._held, [], 0
        keys = scramble(derive("write", self._seed), np.concatenate([batch[IDENTITY].to_numpy() for batch in batches]))
        order = keys.argsort(kind="stable")
        columns = {}
        for field in unify_schemas(batch.schema for batch in batches):
            parts = [b[field.name] if field.name in b.schema.names else absent_array(len(b)) for b in batches]
            columns[field.name] = join([conform(part, field.type) for part in parts]).take(order)
        return record_batch(columns, len(order)), keys[order]
