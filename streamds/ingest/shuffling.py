"""A shuffle of any number of rows in bounded memory: a sort, through a temporary file, by a hash of each identity."""

import io
import os
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import closing, suppress

import numpy as np
import pyarrow as pa

from streamds.columns.values import record_batch
from streamds.format import IDENTITY
from streamds.format.schema import conform_batch, join, unify_schemas
from streamds.hashing import derive, scramble
from streamds.storage.faults import Interrupted

MEMORY = 32 << 20  # Of rows held at once. Sorting them takes about three times as much.
_BITS = 6  # Of the hash, by which one pass deals rows out to piles.
_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class Spool:
    """Batches of any schemas, in numbered piles, in one temporary file. It has no name, so even a kill leaves none."""

    def __init__(self) -> None:
        self._file: io.BufferedIOBase = io.BytesIO()  # Until the first batch comes.
        self.piles: dict[int, array[int]] = {}  # Where each of a pile's batches begins.

    def add(self, batch: pa.RecordBatch, pile: int = 0) -> None:
        try:
            self._file = self._file if self.piles else tempfile.TemporaryFile()  # noqa: SIM115
            self.piles.setdefault(pile, array("q")).append(self._file.seek(0, os.SEEK_END))
            with pa.ipc.new_stream(self._file, batch.schema, options=_OPTIONS) as stream:
                stream.write_batch(batch)
            self._file.flush()
        except OSError as error:
            advice = "Set TMPDIR to a folder with room for the data, and check `ulimit -n`."
            raise Interrupted(f"A temporary file cannot be written: {error}. {advice}") from None

    def read(self, pile: int = 0) -> Iterator[pa.RecordBatch]:
        for start in self.piles.get(pile, ()):
            self._file.seek(start)
            yield pa.ipc.open_stream(self._file).read_next_batch()

    def close(self) -> None:
        with suppress(OSError):  # What could not be written before cannot be now.
            self._file.close()


class Shuffler:
    """Takes batches that have an IDENTITY column, then gives their rows back in an order fixed by the seed."""

    def __init__(self, seed: int, depth: int = 0) -> None:
        self._seed, self._depth = seed, depth
        self._held: list[pa.RecordBatch] = []
        self._size, self._spool = 0, Spool()

    def add(self, batch: pa.RecordBatch) -> None:
        self._held.append(batch)
        self._size += batch.nbytes
        if self._size > MEMORY and (len(self._held) > 1 or len(batch) > 1) and (self._depth + 1) * _BITS <= 64:
            self._deal()

    def batches(self) -> Iterator[pa.RecordBatch]:
        if self._held and self._spool.piles:
            self._deal()
        if self._held:
            yield self._sorted()[0]
        for number in sorted(self._spool.piles):
            with closing(Shuffler(self._seed, self._depth + 1)) as pile:
                for batch in self._spool.read(number):
                    pile.add(batch)
                yield from pile.batches()

    def close(self) -> None:
        self._held.clear()
        self._spool.close()

    def _deal(self) -> None:
        batch, keys = self._sorted()
        piles = (keys << np.uint64(self._depth * _BITS)) >> np.uint64(64 - _BITS)
        bounds = piles.searchsorted(np.arange((1 << _BITS) + 1, dtype=np.uint64))
        for pile in np.flatnonzero(np.diff(bounds)).tolist():
            self._spool.add(batch[bounds[pile] : bounds[pile + 1]], pile)

    def _sorted(self) -> tuple[pa.RecordBatch, np.ndarray]:
        """The rows held, which are given up, and their keys."""
        batches, self._held, self._size = self._held, [], 0
        keys = scramble(derive("write", self._seed), np.concatenate([batch[IDENTITY].to_numpy() for batch in batches]))
        order = keys.argsort(kind="stable")
        schema = unify_schemas(batch.schema for batch in batches)
        batches = [conform_batch(batch, schema) for batch in batches]
        columns = {name: join([batch[name] for batch in batches]).take(order) for name in schema.names}
        return record_batch(columns, len(order)), keys[order]
