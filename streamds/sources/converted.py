"""Files that cannot be streamed well as they are, read from a converted copy in the disk cache."""

import os
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from streamds.arguments import describe_size
from streamds.columns.file_map import FileMap, FileRows
from streamds.concurrency.turns import taking_turns
from streamds.errors import StreamdsError, notice
from streamds.format.commit import read_contents
from streamds.format.writer import FASTEST_LEVEL
from streamds.ingest.conversion import Conversion
from streamds.ingest.convert_files import convert_files
from streamds.ingest.data_files import DataFiles
from streamds.ingest.file_tasks import fingerprint
from streamds.ingest.manifest import SourceEntry, UnitRecord, stamp_of
from streamds.ingest.settings import Settings
from streamds.sources.listing import ListedSplit, convert_line
from streamds.sources.opening import Opening
from streamds.sources.stored import StoredSplit, read_split
from streamds.storage import Cache, Store, redact
from streamds.storage.cache import as_cache
from streamds.storage.copies import Copies

LARGEST = 8 * 10**9  # Stored bytes. More is converted only when the user asks, and says where to.


def obstacle(opening: Opening, data: DataFiles) -> str | None:
    """In words, why no copy may be made, if that is so."""
    size, limit = sum(unit.size for unit in data.units), _cache(opening).limit
    if opening.cache is False:
        return "cache=False allows no converted copy"
    if size > LARGEST:
        return f"{describe_size(size)} is too much to convert unasked"
    return "a converted copy may not fit the cache's limit" if limit is not None and size > limit else None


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
        copies = Copies(_cache(opening).folder)
        folder = copies.hold(name, self)
        if (stored := _finished(folder, split)) is None:
            with taking_turns(f"{folder}.lock", f"converting {redact(opening.url)} into the cache"):
                stored = _finished(folder, split) or _convert(opening, data, split, settings, copies, folder)
        StoredSplit.__init__(self, stored._store, stored._source, stored.index, split, stored.splits)
        ListedSplit.__init__(self, opening, data, split)
        self.stored_size, self.statistics = stored.stored_size, stored.statistics
        self.copy_folder, self.was_sequential = str(folder), in_place is not None and not in_place.is_exact
        # A place in the rows holds only while they are cut as they were, which another release may do otherwise.
        layout = [each.tolist() for each in (self.shard_rows, self.shard_blocks, self.shard_sizes)]
        self.revision = 2 + int(fingerprint(layout)[:8], 16)
        checksums = [file.stamp for file in self._files.files if file.member is not None]
        if checksums or not all(file.ranged for file in self._files.files):
            self.samples = []  # No part of these files can be fetched by itself.
        if in_place is None:
            self._name_contents((data.commit, settings.recipe(), checksums))
        else:
            self.fingerprint, self.former_fingerprint = in_place.fingerprint, in_place.former_fingerprint
        self.file_map = self._map_files()

    def __reduce__(self) -> tuple[object, ...]:
        return ConvertedSplit, self._arguments

    @property
    def io_stats(self) -> Counter[str]:  # type: ignore[override]
        return self._store.stats

    def origin_of(self, row: int) -> None:
        """The file map has said it."""

    def _map_files(self) -> FileMap:
        urls = {unit.name: unit.files[0].url if len(unit.files) == 1 else self.url for unit in self._units}
        files, row = [], 0
        for shard in read_contents(self._store, self._source, self.split).shards:
            for origin, first, count in shard["segments"]:
                files += [] if first else [FileRows(row, urls[origin], "row")]
                row += count
        return FileMap(files)


def _cache(opening: Opening) -> Cache:
    return as_cache(opening.cache) or Cache()


def _copy_name(opening: Opening, data: DataFiles, settings: Settings) -> str:
    source = fingerprint(data.root, opening.url, opening.subset, list(data.splits), settings.recipe())
    # A file whose server tells of no change is converted anew each time.
    stamps = [(unit.split, unit.name, stamp_of(unit) or os.urandom(16)) for unit in data.units]
    release = import_module("streamds").__version__  # Another one may read the same files better.
    return f"{source}-{fingerprint(release, stamps)}"


def _finished(folder: Path, split: str) -> StoredSplit | None:
    """None too for a copy that has lost files, as to a program that tidies the disk."""
    with suppress(StreamdsError):
        stored = read_split(Store(folder), split)
        read_contents(stored._store, stored._source, split)
        if all((folder / name).exists() for name in stored.index.names()):
            return stored
    return None


def _convert(
    opening: Opening, data: DataFiles, split: str, settings: Settings, copies: Copies, folder: Path
) -> StoredSplit:
    """A conversion that was killed goes on where it stopped. Its commit makes the copy whole, all at once."""
    if (folder / "versions").exists():
        shutil.rmtree(folder, ignore_errors=True)
    if not any(file.is_packed for unit in data.units for file in unit.files):
        # The copy is then about as large as the files. Compressing it would take a third of the time.
        settings = replace(settings, sizes={"compression_level": FASTEST_LEVEL})
    shared = UnitRecord(recipe=settings.recipe(), place=None, chosen=False)
    entries = [
        SourceEntry(unit, unit.split, shared | UnitRecord(stamp=stamp_of(unit), files=len(unit.files)))
        for unit in data.units
    ]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        copies.make_room(folder.name, sum(unit.size for unit in data.units), _cache(opening).limit)
        with Conversion(folder, "create", settings) as conversion:
            convert_files(conversion, entries, False, None, "local")
            summary = conversion.commit()
    except (StreamdsError, OSError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise StreamdsError(
            f"{error}\nThis came up as {redact(opening.url)} was converted into the cache {_cache(opening).folder}. "
            f"cache= names another folder, and this converts it with any options: {convert_line(opening)}"
        ) from None
    for note in summary.notes:
        notice(f"{redact(opening.url)}: {note}")
    return read_split(Store(folder), split)
