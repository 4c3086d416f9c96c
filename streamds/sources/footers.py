"""What Parquet files' footers say, in brief. One process fetches them, and the others of a job hear from it."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import msgpack
import pyarrow as pa
import xxhash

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
from streamds.storage.backend import partial_name
from streamds.storage.extents import Extent, ExtentFile

_SUMMARY_VERSION = 1  # Remembered summaries of another version are not used.
_FIRST_GUESS = 16 << 10  # Of a footer's size. Later guesses follow the first file.
_FILES_AT_ONCE = 512
_GUESSED_BYTES_AT_ONCE = 64 << 20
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
            fetch = partial(_once_for_the_job, key, partial(_remembered, Path(folder, key), fetch) if folder else fetch)
        footers += [Footer(*fields) for fields in msgpack.unpackb(fetch())]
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
    return msgpack.packb(summaries)


def _whole_footers(files: FileSet, numbers: Sequence[int], guess: int) -> list[bytes]:
    sizes = [files.files[number].size for number in numbers]
    ends = list(files.fetch([(file, max(size - guess, 0), size) for file, size in zip(numbers, sizes, strict=True)]))
    lengths = [footer_size(end, size) or 0 for end, size in zip(ends, sizes, strict=True)]
    lacking = []
    for number, size, end, length in zip(numbers, sizes, ends, lengths, strict=True):
        if not length:
            with files.files[number].open():  # This words the error for a pointer of Git LFS.
                raise StreamdsError(
                    f"{files.files[number].url} does not end as a Parquet file does. It may be encrypted, cut short "
                    "or still being written."
                )
        if length > len(end):
            lacking.append((number, size - length, size - len(end)))
    starts = files.fetch(lacking)
    return [
        b"".join([next(starts), end]) if length > len(end) else bytes(end[-length:])
        for end, length in zip(ends, lengths, strict=True)
    ]


def _summary(files: FileSet, number: int, footer: bytes) -> Footer:
    try:
        size = files.files[number].size
        file = ParquetFile(footer, size).in_fitting_unit(ExtentFile([Extent(files, number, 0, 0)], size))
        rows, sizes = file.groups()
        schema, features = _described(file.schema.serialize().to_pybytes())
    except (*DAMAGE, StreamdsError) as error:
        url = files.files[number].url
        raise StreamdsError(f"{url} cannot be read as Parquet: {str(error).strip().rstrip('.')}.") from None
    return Footer(
        len(footer),
        xxhash.xxh3_64_intdigest(footer),
        schema,
        features,
        file.metadata.num_columns,
        rows,
        sizes,
        file.int96,
    )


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
    piece = 4 << 20  # The store refuses large values.
    if store.add(f"{key}/asked", 1) > 1:
        # The rank that asked first may be one from before a restart.
        deadline = time.monotonic() + _LONGEST_WAIT
        with Wait(lambda long: f"Waiting for another rank, which has been {_WORK} for {long}."):
            while not store.check([key]) and prefix() == start and time.monotonic() < deadline:
                time.sleep(0.02)
        if store.check([key]) and (count := int(store.get(key))):
            return b"".join(store.get(f"{key}/{number}") for number in range(count))
        return make()
    starts = range(0)
    try:
        made = make()
        starts = range(0, len(made), piece)
        for number, at in enumerate(starts):
            store.set(f"{key}/{number}", made[at : at + piece])
        return made
    finally:
        store.set(key, str(len(starts)))  # After an error this is 0, and each rank meets the error itself.


def _remembered(path: Path, make: Callable[[], bytes]) -> bytes:
    """From a file that all processes of a machine share. One that is unfinished or damaged fails its hash."""
    with taking_turns(f"{path}.lock", _WORK):
        with suppress(OSError):  # Nothing is remembered yet, or nothing can be, as on a read-only disk.
            stored = path.read_bytes()
            if stored[:16] == xxhash.xxh3_128_digest(stored[16:]):
                return stored[16:]
        made = make()
        with suppress(OSError):
            unfinished = Path(partial_name(str(path)))
            unfinished.write_bytes(xxhash.xxh3_128_digest(made) + made)
            unfinished.replace(path)
        return made
