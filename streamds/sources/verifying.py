"""Whether every byte of a stored dataset is as it was written."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import xxhash

from streamds.errors import StreamdsError
from streamds.format.commit import ledger_name
from streamds.format.documents import untrusted
from streamds.format.identity import IDENTITY
from streamds.format.versions import require_index
from streamds.sources.interface import Run
from streamds.sources.stored import stored_split
from streamds.storage import Damaged, Range, Store

_HASHED_AT_ONCE = 8 << 20


class Verified(NamedTuple):
    version: int
    shards: int
    rows: int
    size: int
    problems: list[str]


def verify(store: Store, version: int | None = None, progress: Callable[[int, int], object] | None = None) -> Verified:
    """Check every byte of one version against its hash, and go on past faults to list them all.

    ``progress`` is called with the shards done and their total. The store should have no cache.
    """
    index = require_index(store, version)
    readers = [stored_split(store, index, name, ()) for name in index.entries]
    total, done = sum(len(reader.shard_rows) for reader in readers), 0
    problems: list[str] = []

    @contextlib.contextmanager
    def noted() -> Iterator[None]:
        try:
            yield
        except StreamdsError as error:
            problems.append(str(error))

    for reader in readers:
        with noted(), untrusted(index.where):
            _check_digest(store, ledger_name(index.entries[reader.split]))
        for shard, blocks in enumerate(reader.shard_blocks.tolist()):
            with noted():
                _check_digest(store, reader.index.name(shard))
                # The digest covers all of an Arrow shard, but only the table of one whose blocks lie elsewhere.
                stop = 1 if reader.index.format(shard) == "arrow" else blocks
                for _ in reader.read([Run(shard, 0, stop)], [*reader.schema.names, IDENTITY]):
                    pass
            done += 1
            if progress:
                progress(done, total)
    rows, size = sum(reader.num_rows for reader in readers), sum(reader.stored_size for reader in readers)
    return Verified(index.version, total, rows, size, list(dict.fromkeys(problems)))


def _check_digest(store: Store, name: str) -> None:
    size, digest = store.info(name).size, xxhash.xxh3_128()
    starts = range(0, size, _HASHED_AT_ONCE)
    for piece in store.read_ranges([Range(name, start, min(start + _HASHED_AT_ONCE, size)) for start in starts]):
        digest.update(piece)
    if digest.hexdigest() not in name:
        raise Damaged(f"{store.locate(name)} is damaged: its contents do not match the hash in its name.")
