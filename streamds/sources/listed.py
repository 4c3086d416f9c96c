"""What the readers of all formats know from the listing."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from streamds.errors import StreamdsError
from streamds.ingest.file_tasks import fingerprint
from streamds.ingest.readers.base import Unit
from streamds.sources.fetching import FileSet
from streamds.sources.interface import SplitReader
from streamds.storage.hub import HubPath

T = TypeVar("T")


@dataclass(frozen=True)
class Listing:
    """The files of one split. ``units`` and ``files`` are in the same order."""

    url: str  # As the user named it. Safe to print.
    split: str
    splits: tuple[str, ...]
    units: Sequence[Unit]
    files: FileSet
    convert: str  # The command that would convert them.
    commit: str | None
    reopen: Callable[[str, str], SplitReader]  # Opens a split at another URL, with the same options.


class ListedSplit(SplitReader):
    """A split of files that are read where they lie."""

    def __init__(self, listing: Listing) -> None:
        self._listing, self._files, self._units = listing, listing.files, listing.units
        self.url, self.split, self.splits = listing.url, listing.split, listing.splits
        self.version = listing.commit or 0
        self.stored_size, self.statistics = sum(unit.size for unit in self._units), {}

    @property
    def io_stats(self) -> Counter[str]:  # type: ignore[override]
        return self._files.store.stats

    def at_version(self, version: int | str) -> SplitReader:
        path = HubPath.parse(self.url)
        if path is None or isinstance(version, int) or version == self.version:
            return self
        return self._listing.reopen(path._replace(revision=version).url, self.split)

    def _name_contents(self, evidence: object) -> None:
        """Set the fingerprint, from the files' relative names and sizes and other ``evidence`` of what they hold."""
        self.fingerprint = fingerprint([(unit.name, unit.size) for unit in self._units], evidence)

    def _agreed(self, by_file: Iterable[Mapping[str, T]], what: str) -> dict[str, T]:
        """What the files say of their columns, which must be the same in all that say anything."""
        agreed: dict[str, tuple[T, Unit]] = {}
        for unit, own in zip(self._units, by_file, strict=True):
            for name, value in own.items():
                first, its_unit = agreed.setdefault(name, (value, unit))
                if first != value:
                    raise StreamdsError(
                        f"{its_unit.files[0].url} and {unit.files[0].url} give the column {name!r} different {what}. "
                        f"Leave it out with columns=, or join the files with: {self._listing.convert}"
                    )
        return {name: value for name, (value, _) in agreed.items()}
