"""From a URL to the files of one split, and a reader of them."""

import os
import shlex
from collections.abc import Collection
from dataclasses import dataclass, replace
from urllib.parse import unquote

from streamds.errors import StreamdsError, notice
from streamds.ingest.data_files import DataFiles, find_data
from streamds.ingest.files import without_compression
from streamds.ingest.readers.base import Unit
from streamds.sources.fetching import FileSet
from streamds.sources.interface import SplitReader
from streamds.sources.listed import Listing
from streamds.sources.stored import choose_split
from streamds.storage import Cache, Retry, Store, redact
from streamds.storage.cache import as_cache, footers_folder
from streamds.storage.filesystems import as_stored

_FAMILIES = {"parquet": "Parquet", "jsonl": "JSON Lines", "json": "JSON Lines", "webdataset": "WebDataset tars"}


@dataclass(frozen=True)
class ListedData:
    """The files at a URL. The fields are arguments of ``open``."""

    url: str
    subset: str | None
    columns: Collection[str] | None
    storage_options: dict[str, object] | None
    cache: Cache | str | os.PathLike[str] | bool | None
    retry: Retry | None

    def readers(self, split: str | None, every: bool = False) -> list[SplitReader]:
        """Of the split that is named; else of ``every`` split, or of the only one or ``train``."""
        data = find_data([self.url], lambda _: self.storage_options, subset=self.subset, retry=self.retry)
        splits = tuple(data.splits)
        names = splits if every and split is None else [choose_split(redact(self.url), splits, split)]
        readers = [self._reader(data, name) for name in names]
        for note in data.notes:
            notice(f"{redact(self.url)}: {note}")
        return readers

    def _reader(self, data: DataFiles, split: str) -> SplitReader:
        url, units = redact(self.url), data.splits[split]
        convert = shlex.join(["streamds", "convert", url, "DEST", *(["--subset", self.subset] if self.subset else [])])
        _require_readable(units, url, convert)
        files, root, names = [unit.files[0] for unit in units], data.root, [unit.name for unit in units]
        if root.startswith(("http://", "https://")):  # The store quotes names itself, and adds the query to each.
            root, names = root + "".join(files[0].path.partition("?")[1:]), list(map(unquote, names))
        store = Store(root, storage_options=as_stored(root, self.storage_options), cache=self.cache, retry=self.retry)
        fetched = FileSet(store, files, names, is_pinned=data.commit is not None)
        listing = Listing(url, split, tuple(data.splits), units, fetched, convert, data.commit, self._reopen)
        if units[0].format != "parquet":
            from streamds.sources.records import RecordSplit

            return RecordSplit(listing, self.columns)
        from streamds.sources.parquet import ParquetSplit

        folder = None if self.cache is False else footers_folder(as_cache(self.cache) or Cache())
        return ParquetSplit(listing, self.columns, folder)

    def _reopen(self, url: str, split: str) -> SplitReader:
        return replace(self, url=url).readers(split)[0]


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
