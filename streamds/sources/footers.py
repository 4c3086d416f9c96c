"""What Parquet files' footers say, in brief. One process fetches them, and the others of a job hear from it."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import msgpack
import pyarrow as pa
import xxhash
import zstandard

from streamds.concurrency.job import job_prefix, torch_distributed
from streamds.concurrency.turns import taking_turns
from streamds.concurrency.waiting import Wait
from streamds.errors import StreamdsError, notice
from streamds.format.features import features_of
from streamds.format.parquet import DAMAGE, ParquetFile, TimeUnit, footer_size
from streamds.format.schema import plain_schema
from streamds.format.shards import pack_schema
from streamds.ingest.file_tasks import fingerprint
from streamds.sources.fetching import FileSet
from streamds.storage import Store
from streamds.storage.extents import Extent, ExtentFile

_SUMMARY_VERSION = 2  # Remembered summaries of another version are not used.
_FIRST_GUESS = 16 << 10  # Of a footer's size. Later guesses follow the first file.
_FILES_AT_ONCE = 512
_GUESSED_BYTES_AT_ONCE = 64 << 20
_LARGEST_SHARED = 7 << 20  # The store of a job refuses values of over 8 MiB.
_NOTICE_SECONDS = 10.0
_LONGEST_WAIT = 900.0  # For another rank's group of files. After that, this one fetches them itself.
_WORK = "reading the footers of the same Parquet files"


class Footer(NamedTuple):
    """The summary of one file."""

    size: int  # With the eight bytes that end the file.
    digest: int
    schema: bytes  # In stored types, as ``pack_schema`` gives it.
    features: dict[str, str]
    leaves: int  # Columns as Parquet counts them.
    rows: list[int]  # Of each row group.
    sizes: list[int]  # Uncompressed.
    int96: TimeUnit


def read_footers(files: FileSet, folder: str | None, keep: Callable[[int, bytes, TimeUnit], object]) -> list[Footer]:
    """The summaries of all files. Those of remote files are remembered in ``folder``, if there is one.

    ``keep`` is given each whole footer that this process fetches. Files go in groups, so that an interrupted run keeps
    what it has, and so that no wait for another process spans more than one window of a rate limit.
    """
    footers: list[Footer] = []
    said_at, total = time.monotonic(), len(files.files)
    while numbers := range(len(footers), min(len(footers) + _FILES_AT_ONCE, total)):
        fetch = partial(_fetch, files, numbers, keep)
        stamps = [(file.name, file.size, file.stamp) for file in files.files[numbers.start : numbers.stop]]
        if not files.store.is_local and all(stamp for _, _, stamp in stamps):
            key = fingerprint(_SUMMARY_VERSION, files.store.url, stamps)
            fetch = partial(_remembered, Store(folder), key, fetch) if folder else fetch
            fetch = partial(_once_for_the_job, key, fetch)
        footers += [Footer(*fields) for fields in msgpack.unpackb(zstandard.decompress(fetch()))]
        if time.monotonic() - said_at > _NOTICE_SECONDS and len(footers) < total:
            notice(f"Reading the footers of {files.store.url}: {len(footers):,} of {total:,} files.")
            said_at = time.monotonic()
    return footers


def _fetch(files: FileSet, left: range, keep: Callable[[int, bytes, TimeUnit], object]) -> bytes:
    summaries, guess, count = [], _FIRST_GUESS, 1
    while numbers := left[:count]:
        footers = _whole_footers(files, numbers, guess)
        for number, footer in zip(numbers, footers, strict=True):
            summaries.append(_summary(files, number, footer))
            keep(number, footer, summaries[-1].int96)
        left, guess = left[count:], max(map(len, footers)) * 9 // 8 + 256
        count = max(1, _GUESSED_BYTES_AT_ONCE // guess)
    return zstandard.compress(msgpack.packb(summaries))


def _whole_footers(files: FileSet, numbers: Sequence[int], guess: int) -> list[bytes]:
    sizes = {number: files.files[number].size for number in numbers}
    ends = files.fetch([(number, max(size - guess, 0), size) for number, size in sizes.items()])
    footers, longer = {}, []
    for (number, size), end in zip(sizes.items(), ends, strict=True):
        if (length := footer_size(end, size)) is None:
            with files.files[number].open():  # This words the error for a pointer of Git LFS.
                raise StreamdsError(
                    f"{files.files[number].url} does not end as a Parquet file does. It may be encrypted, cut short "
                    "or still being written."
                )
        footers[number] = bytes(end[-length:])
        if length > len(end):
            longer.append((number, size - length, size - len(end)))
    for (number, _, _), start in zip(longer, files.fetch(longer), strict=True):
        footers[number] = bytes(start) + footers[number]
    return list(footers.values())


def _summary(files: FileSet, number: int, footer: bytes) -> Footer:
    try:
        size = files.files[number].size
        file = ParquetFile(footer, size).in_fitting_unit(ExtentFile([Extent(files.fetch, number)], size))
        rows, sizes = file.groups()
        schema, features = _described(file.schema.serialize().to_pybytes())
    except (*DAMAGE, StreamdsError) as error:
        url = files.files[number].url
        raise StreamdsError(f"{url} cannot be read as Parquet: {str(error).strip().rstrip('.')}.") from None
    digest, leaves = xxhash.xxh3_64_intdigest(footer), file.metadata.num_columns
    return Footer(len(footer), digest, schema, features, leaves, rows, sizes, file.int96)


@lru_cache(maxsize=16)
def _described(serialized: bytes) -> tuple[bytes, dict[str, str]]:
    schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    return pack_schema(plain_schema(schema)), features_of(schema)


def _once_for_the_job(key: str, make: Callable[[], bytes]) -> bytes:
    """In a job of torch.distributed, the first rank to ask makes it. No rank waits for one that does not ask."""
    if (distributed := torch_distributed()) is None:
        return make()
    store = distributed.distributed_c10d._get_default_store()
    prefix = partial(job_prefix, store, distributed.get_rank(), distributed.get_world_size())
    start = prefix()
    key = f"{start}/footers/{key}"
    if store.add(f"{key}/asked", 1) > 1:
        # The rank that asked first may be one from before a restart.
        deadline = time.monotonic() + _LONGEST_WAIT
        with Wait(lambda long: f"Waiting for another rank, which has been {_WORK} for {long}."):
            while not store.check([key]) and prefix() == start and time.monotonic() < deadline:
                time.sleep(0.02)
        return (store.check([key]) and store.get(key)) or make()
    made = b""
    try:
        made = make()
        return made
    finally:  # After an error it is empty, and each rank meets the error itself.
        store.set(key, made if len(made) <= _LARGEST_SHARED else b"")


def _remembered(folder: Store, name: str, make: Callable[[], bytes]) -> bytes:
    """From a file that all processes of a machine share. One that is damaged fails its hash."""
    with taking_turns(folder.locate(f"{name}.lock"), _WORK):
        with suppress(StreamdsError):  # Nothing is remembered yet, or nothing can be, as on a read-only disk.
            stored = folder.read(name, limit=1 << 30)
            if stored[:16] == xxhash.xxh3_128_digest(stored[16:]):
                return stored[16:]
        made = make()
        with suppress(StreamdsError):
            folder.write(name, xxhash.xxh3_128_digest(made) + made)
        return made
