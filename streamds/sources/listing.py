"""From a URL to the files of one split, and a reader of them."""

import shlex
from collections import Counter
from dataclasses import replace
from urllib.parse import unquote

from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError, notice
from streamds.ingest.data_files import DataFiles, find_data
from streamds.ingest.file_tasks import fingerprint
from streamds.ingest.files import without_compression
from streamds.ingest.readers.base import Unit
from streamds.sources.fetching import FileSet
from streamds.sources.interface import SplitReader
from streamds.sources.opening import Opening
from streamds.sources.samples import hash_samples
from streamds.sources.stored import choose_split
from streamds.storage import Store, redact
from streamds.storage.filesystems import as_stored
from streamds.storage.hub import HubPath

_FAMILIES = {"parquet": "Parquet", "jsonl": "JSON Lines", "json": "JSON Lines", "webdataset": "WebDataset tars"}


def read_in_place(opening: Opening, every: bool) -> list[SplitReader]:
    """Readers of the split that is named; else of ``every`` split, or of the only one or ``train``."""
    url = redact(opening.url)
    data = find_data([opening.url], lambda _: opening.storage_options, subset=opening.subset, retry=opening.retry)
    splits = tuple(data.splits)
    readers: list[SplitReader] = []
    for split in splits if every and opening.split is None else [choose_split(url, splits, opening.split)]:
        if data.splits[split][0].format == "parquet":  # Each is imported only when it is needed, to start sooner.
            from streamds.sources.parquet import ParquetSplit

            readers.append(ParquetSplit(opening, data, split))
        else:
            from streamds.sources.records import RecordSplit

            readers.append(RecordSplit(opening, data, split))
    for note in data.notes:
        notice(f"{url}: {note}")
    return readers


class ListedSplit(SplitReader):
    """A split of files that are read where they lie. ``_units`` and ``_files`` are in the same order."""

    def __init__(self, opening: Opening, data: DataFiles, split: str) -> None:
        self._opening, self._units = opening, data.splits[split]
        self.url, self.split, self.splits, self.version = (
            redact(opening.url),
            split,
            tuple(data.splits),
            data.commit or 0,
        )
        self.stored_size, self.statistics = sum(unit.size for unit in self._units), {}
        subset = ["--subset", opening.subset] if opening.subset else []
        self._convert = shlex.join(["streamds", "convert", self.url, "DEST", *subset])
        _require_readable(self._units, self.url, self._convert)
        files, root, names = [unit.files[0] for unit in self._units], data.root, [unit.name for unit in self._units]
        if root.startswith(("http://", "https://")):  # The store quotes names itself, and adds the query to each.
            root, names = root + "".join(files[0].path.partition("?")[1:]), list(map(unquote, names))
        options = as_stored(root, opening.storage_options)
        store = Store(root, storage_options=options, cache=opening.cache, retry=opening.retry)
        self._files = FileSet(store, files, names, is_pinned=data.commit is not None)

    @property
    def io_stats(self) -> Counter[str]:  # type: ignore[override]
        return self._files.store.stats

    @cached_property
    def samples(self) -> list[str]:
        return [] if self.version else hash_samples(self._files)  # The files of a commit cannot be edited.

    def at_version(self, version: int | str) -> SplitReader:
        path = HubPath.parse(self.url)
        if path is None or isinstance(version, int) or version == self.version:
            return self
        return read_in_place(replace(self._opening, url=path._replace(revision=version).url, split=self.split), False)[
            0
        ]

    def _name_contents(self, evidence: object) -> None:
        """Set the fingerprint, from the files' relative names and sizes and other ``evidence`` of what they hold."""
        self.fingerprint = fingerprint([(unit.name, unit.size) for unit in self._units], evidence)


def _require_readable(units: list[Unit], url: str, convert: str) -> None:
    for unit in units:
        file = unit.files[0]
        if unit.format not in _FAMILIES:
            problem = f"{file.url} is in the format {unit.format!r}"
        elif file.member is not None:
            problem = f"{file.url} is inside a zip archive"
        elif unit.format == "parquet" and file.name != without_compression(file.name):
            problem = f"{file.url} is compressed as a whole"
        elif _FAMILIES[unit.format] != _FAMILIES[units[0].format]:
            problem = f"{url} holds both {_FAMILIES[units[0].format]} and {_FAMILIES[unit.format]}"
        else:
            continue
        raise StreamdsError(
            f"{problem}. Only files of Parquet, of JSON Lines or of WebDataset tars can be read where they lie, so "
            f"convert it first: {convert}"
        )
