"""From a URL to the files of one split, and a reader of them."""

import shlex
from dataclasses import replace
from urllib.parse import unquote

from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError, notice
from streamds.ingest.data_files import DataFiles, find_data
from streamds.ingest.file_tasks import fingerprint
from streamds.ingest.readers.base import Unit
from streamds.ingest.settings import READING_OPTIONS, Settings
from streamds.sources.fetching import FileSet
from streamds.sources.interface import SplitReader
from streamds.sources.opening import Opening
from streamds.sources.stored import choose_split
from streamds.storage import Store, redact
from streamds.storage.filesystems import as_stored
from streamds.storage.hub import HubPath

_FAMILIES = {"parquet": "Parquet", "jsonl": "JSON Lines", "json": "JSON Lines", "webdataset": "WebDataset tars"}


class NotInPlace(StreamdsError):
    """Files cannot be read where they lie."""

    def __init__(self, problem: str, convert: str = "") -> None:
        super().__init__(f"{problem}. Convert it first: {convert}" if convert else problem)
        self.problem = problem


def read_files(opening: Opening, every: bool) -> list[SplitReader]:
    """Readers of the split that is named; else of ``every`` split, or of the only one or ``train``."""
    url, data = redact(opening.url), _find(opening)
    splits = tuple(data.splits)
    chosen = splits if every and opening.split is None else [choose_split(url, splits, opening.split)]
    readers = [_reader(opening, data, split) for split in chosen]
    for note in data.notes:
        notice(f"{url}: {note}")
    return readers


def _find(opening: Opening) -> DataFiles:
    if opening.tokens is not None:
        from streamds.sources.tokens import find_tokens

        return find_tokens(opening, opening.tokens)
    return find_data(
        [opening.url],
        lambda _: opening.storage_options,
        subset=opening.subset,
        retry=opening.retry,
        reading=Settings.of(**opening.reading).reading,
        split="all" if opening.split == "all" else None,  # That name stands for every file, as one split.
    )


def _reader(opening: Opening, data: DataFiles, split: str) -> SplitReader:
    """Each kind is imported only when it is needed, to start sooner."""
    if opening.tokens is not None:
        from streamds.sources.tokens import TokenSplit

        return TokenSplit(opening, data, split, opening.tokens)
    try:
        _require_readable(opening, data.splits[split])
        if data.splits[split][0].format == "parquet":
            from streamds.sources.parquet import ParquetSplit

            return ParquetSplit(opening, data, split)
        from streamds.sources.records import RecordSplit

        return RecordSplit(opening, data, split)
    except NotInPlace as error:
        problem = error.problem
    from streamds.sources.converted import ConvertedSplit, obstacle

    if reason := obstacle(opening.cache, sum(unit.size for unit in data.units)):
        raise NotInPlace(f"{problem}, so it cannot be read where it lies, and {reason}", convert_line(opening))
    return ConvertedSplit(opening, data, split)


def convert_line(opening: Opening) -> str:
    """The command that converts what was to be opened."""
    words = ["streamds", "convert", redact(opening.url), "DEST"]
    for name, value in {"subset": opening.subset, **opening.reading}.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None and name in ("subset", *READING_OPTIONS):
            words += [f"--{flag}", ",".join(value) if isinstance(value, list | tuple) else str(value)]
    return shlex.join(words)


class ListedSplit(SplitReader):
    """A split of files with no index. Where they are read in place, each of ``_units`` is one of ``_files``."""

    def __init__(self, opening: Opening, data: DataFiles, split: str) -> None:
        self._opening, self._data, self._units = opening, data, data.splits[split]
        self.url, self.split, self.splits = redact(opening.url), split, tuple(data.splits)
        self.version, self._convert = data.commit or 0, convert_line(opening)
        self.stored_size, self.statistics = sum(unit.size for unit in self._units), {}
        files = [file for unit in self._units for file in unit.files]
        root, names = data.root, [file.name for file in files]
        if root.startswith(("http://", "https://")):  # The store quotes names itself, and adds the query to each.
            root, names = root + "".join(files[0].path.partition("?")[1:]), list(map(unquote, names))
        options = as_stored(root, opening.storage_options)
        self.store = Store(root, storage_options=options, cache=opening.cache, retry=opening.retry)
        self._files = FileSet(self.store, files, names, is_pinned=data.commit is not None)

    @cached_property
    def samples(self) -> list[str]:
        return [] if self.version else self._files.hash_samples()  # The files of a commit cannot be edited.

    def at_version(self, version: int | str) -> SplitReader:
        path = HubPath.parse(self.url)
        if path is None or isinstance(version, int) or version == self.version:
            return self
        opening = replace(self._opening, url=path._replace(revision=version).url, split=self.split)
        return read_files(opening, False)[0]

    def for_shuffling(self, required: bool) -> SplitReader:
        from streamds.sources.converted import ConvertedSplit, may_copy

        if not may_copy(self, required, self._convert):
            return self
        return ConvertedSplit(self._opening, replace(self._data, units=self._units), self.split, self)

    def _name_contents(self, evidence: object) -> None:
        """Set the fingerprint, from the files' relative names and sizes and other ``evidence`` of what they hold."""
        self.fingerprint = fingerprint([(unit.name, unit.size) for unit in self._units], evidence)


def _require_readable(opening: Opening, units: list[Unit]) -> None:
    if options := sorted(opening.reading.keys() - {"format"}):
        raise NotInPlace(f"{redact(opening.url)} is to be read with {options[0]}=")
    for unit in units:
        file = unit.files[0]
        if unit.format not in _FAMILIES:
            raise NotInPlace(f"{file.url} is in the format {unit.format!r}")
        if file.member is not None:
            raise NotInPlace(f"{file.url} is inside a zip archive")
        if unit.format == "parquet" and file.is_compressed:
            raise NotInPlace(f"{file.url} is compressed as a whole")
        if (family := _FAMILIES[unit.format]) != _FAMILIES[units[0].format]:
            raise NotInPlace(f"{redact(opening.url)} holds both {_FAMILIES[units[0].format]} and {family}")
