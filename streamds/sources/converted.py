"""Files that cannot be streamed well as they are, read from a converted copy in the disk cache."""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import pyarrow as pa

from streamds.arguments import describe_size
from streamds.columns.file_map import FileMap, FileRows
from streamds.columns.values import record_batch
from streamds.concurrency.turns import taking_turns
from streamds.errors import StreamdsError, notice
from streamds.format import IDENTITY, Contents, Destination, ShardWriter
from streamds.format.commit import read_contents
from streamds.format.writer import FASTEST_LEVEL
from streamds.ingest.conversion import BadRowMet, Conversion
from streamds.ingest.convert_files import convert_files
from streamds.ingest.data_files import DataFiles
from streamds.ingest.file_tasks import fingerprint
from streamds.ingest.manifest import entries_of, stamp_of
from streamds.ingest.settings import Settings
from streamds.sources.interface import CountedReader, Run, SplitReader
from streamds.sources.listing import ListedSplit, convert_line
from streamds.sources.opening import Opening
from streamds.sources.records import RecordSplit
from streamds.sources.stored import StoredSplit, read_split
from streamds.storage import Cache, Store, redact
from streamds.storage.cache import Copies, as_cache

LARGEST = 8 * 10**9  # Stored bytes. More is converted only when the user asks, and says where to.
_BAD_ROWS = "bad_rows"  # The key of a copy's metadata that lists their numbers and errors.


def obstacle(cache: Cache | str | os.PathLike[str] | bool | None, size: int) -> str | None:
    """In words, why no copy may be made of so many stored bytes, if that is so."""
    limit = (as_cache(cache) or Cache()).limit
    if cache is False:
        return "cache=False allows no converted copy"
    if size > LARGEST:
        return f"{describe_size(size)} is too much to convert unasked"
    return "a converted copy may not fit the cache's limit" if limit is not None and size > limit else None


def may_copy(reader: SplitReader, required: bool, convert: str) -> bool:
    """Whether a shuffle may have a copy of a split. If one is ``required``, the error gives the line ``convert``."""
    assert reader.store is not None
    if (reason := obstacle(reader.store.cache, reader.stored_size)) and required:
        raise StreamdsError(
            f"{reader.url} is in too few pieces for shuffle to mix it, and {reason}. If its rows are in a random "
            f'order already, name a buffer, as in shuffle(buffer="64MiB"). Or convert it first: {convert}'
        )
    return reason is None


class ConvertedSplit(ListedSplit, StoredSplit):  # type: ignore[misc]  # Its versions are those of the files.
    """To a state it is the files, wherever the copy lies. A pickle that reaches another machine converts them there.

    All of ``data`` is converted together, so that its splits agree on types and classes.

    Args:
        in_place: The reader that it replaces for a shuffle, whose fingerprint it takes over.
        name: Of the copy, if that was chosen before.
    """

    def __init__(
        self, opening: Opening, data: DataFiles, split: str, in_place: ListedSplit | None = None, name: str = ""
    ) -> None:
        settings = Settings.of(**opening.reading)
        self._arguments = opening, data, split, in_place, (name := name or _copy_name(opening, data, settings))
        cache, size = as_cache(opening.cache) or Cache(), sum(unit.size for unit in data.units)
        make = partial(_convert, data, settings, in_place)
        stored = _copy(self, cache, name, size, redact(opening.url), split, convert_line(opening), make)
        StoredSplit.__init__(self, stored._store, stored._source, stored.index, split, stored.splits)
        ListedSplit.__init__(self, opening, data, split)
        self.stored_size, self.statistics = stored.stored_size, stored.statistics
        self.copy_folder, self.was_sequential = stored.url, in_place is not None and not in_place.is_exact
        self.revision = _revision(stored)
        checksums = [file.stamp for file in self._files.files if file.member is not None]
        if checksums or not all(file.ranged for file in self._files.files):
            self.samples = []  # No part of these files can be fetched by itself.
        if in_place is None:
            self._name_contents((data.commit, settings.recipe(), checksums))
        else:
            self.fingerprint, self.former_fingerprint = in_place.fingerprint, in_place.former_fingerprint
        contents = read_contents(self._store, self._source, self.split)
        self.file_map, self.bad_rows = self._map_files(contents), dict(contents.metadata.get(_BAD_ROWS, ()))

    def __reduce__(self) -> tuple[object, ...]:
        return ConvertedSplit, self._arguments

    def _map_files(self, contents: Contents) -> FileMap:
        urls = {unit.name: unit.files[0].url if len(unit.files) == 1 else self.url for unit in self._units}
        files, row = [], 0
        for shard in contents.shards:
            for origin, first, count in shard["segments"]:
                files += [] if first else [FileRows(row, urls[origin], "row")]
                row += count
        return FileMap(files)


class RecutSplit(StoredSplit):
    """The rows of an indexed split, from a copy in small blocks. In all else it is the ``original``."""

    def __init__(self, original: StoredSplit, convert: str) -> None:
        assert original.store is not None
        self._original, self._convert = original, convert
        name = f"{fingerprint(original.url, original.split)}-{fingerprint(_release(), original.fingerprint)}"
        cache, size = as_cache(original.store.cache) or Cache(), original.stored_size
        stored = _copy(self, cache, name, size, original.url, original.split, convert, self._recut)
        super().__init__(stored._store, stored._source, stored.index, original.split, original.splits)
        self.url, self.store, self.version = original.url, original.store, original.version
        self.fingerprint, self.copy_folder, self.revision = original.fingerprint, stored.url, _revision(stored)
        self._source_files = original._source_files

    def __reduce__(self) -> tuple[object, ...]:
        return RecutSplit, (self._original, self._convert)

    def at_version(self, version: int | str) -> CountedReader:
        return self if version == self.version else self._original.at_version(version)

    def _recut(self, folder: Path) -> list[str]:
        original = self._original
        runs = [Run(shard, 0, blocks) for shard, blocks in enumerate(original.shard_blocks.tolist())]
        blocks = original.read(runs, [*original.schema.names, IDENTITY])
        _write(folder, original, ((record_batch(block, 0), None) for block in blocks), [])
        return []


def _revision(copy: StoredSplit) -> int:
    """A place in the rows holds only while they are cut as they were, which another release may do otherwise."""
    layout = [each.tolist() for each in (copy.shard_rows, copy.shard_blocks, copy.shard_sizes)]
    return 2 + int(fingerprint(layout)[:8], 16)


def _release() -> str:
    """It is in a copy's name, since another release may read the same files better."""
    return import_module("streamds").__version__


def _copy_name(opening: Opening, data: DataFiles, settings: Settings) -> str:
    source = fingerprint(data.root, opening.url, opening.subset, list(data.splits), settings.recipe())
    # A file whose server tells of no change is converted anew each time.
    stamps = [(unit.split, unit.name, stamp_of(unit) or os.urandom(16)) for unit in data.units]
    return f"{source}-{fingerprint(_release(), stamps)}"


def _finished(folder: Path, split: str) -> StoredSplit | None:
    """None too for a copy that has lost files, as to a program that tidies the disk."""
    with suppress(StreamdsError):
        stored = read_split(Store(folder), split)
        read_contents(stored._store, stored._source, split)
        if all((folder / name).exists() for name in stored.index.names()):
            return stored
    return None


def _copy(
    user: object, cache: Cache, name: str, size: int, url: str, split: str, line: str, make: Callable[[Path], list[str]]
) -> StoredSplit:
    """A copy that stays while ``user`` lives. If there is none, one process calls ``make``, which returns its notes.

    A conversion that was killed goes on where it stopped. Its commit makes the copy whole, all at once.
    """
    copies = Copies(cache.folder)
    if stored := _finished(folder := copies.hold(name, user), split):
        return stored
    with taking_turns(f"{folder}.lock", f"converting {url} into the cache"):
        if stored := _finished(folder, split):
            return stored
        if (folder / "versions").exists():
            shutil.rmtree(folder, ignore_errors=True)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            copies.make_room(name, size, cache.limit)
            for note in make(folder):
                notice(f"{url}: {note}")
        except (StreamdsError, OSError) as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise StreamdsError(
                f"{error}\nThis came up as {url} was converted into the cache {cache.folder}. "
                f"cache= names another folder, and this converts it with any options: {line}"
            ) from None
        return read_split(Store(folder), split)


def _convert(data: DataFiles, settings: Settings, in_place: ListedSplit | None, folder: Path) -> list[str]:
    if not any(file.is_packed for unit in data.units for file in unit.files):
        # The copy is then about as large as the files. Compressing it would take a third of the time.
        settings = replace(settings, sizes={"compression_level": FASTEST_LEVEL})
    try:
        with Conversion(folder, "create", settings) as conversion:
            convert_files(conversion, entries_of(data.units, settings), False, None, "local")
            return conversion.commit().notes
    except BadRowMet:
        if not isinstance(in_place, RecordSplit):
            raise
    # Only a loader may leave a bad row out, so this copy keeps its place and its error.
    bad_rows: list[tuple[int, str]] = []
    _write(folder, in_place, in_place.with_stand_ins(bad_rows), bad_rows)
    return []


def _write(
    folder: Path,
    reader: SplitReader,
    tables: Iterable[tuple[pa.Table | pa.RecordBatch, str | None]],
    bad_rows: list[tuple[int, str]],
) -> None:
    """Commit the rows of ``reader``. Each table comes with its origin, and ``bad_rows`` is whole after the last."""
    with ShardWriter(store := Store(folder)) as writer:
        for table, origin in tables:
            writer.write(table, origin)
        shards = writer.close()
    contents = Contents(shards, dict(reader.label_names), {_BAD_ROWS: bad_rows}, features=dict(reader.features))
    Destination(store).commit({reader.split: contents})
