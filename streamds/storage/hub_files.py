"""One commit of a repository of the Hub, as a read-only fsspec filesystem for finding and converting its files.

The Hub's own filesystem resolves a file anew for each read, and takes a refused request for a file that is not there.
"""

import posixpath
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Self, TypedDict, TypeVar

from fsspec import AbstractFileSystem
from fsspec.spec import AbstractBufferedFile

from streamds.storage.faults import Missing
from streamds.storage.hub import HubPath, Repository
from streamds.storage.ranges import Range
from streamds.storage.redaction import scrub
from streamds.storage.retry import TRUSTING, Call, Retry, RetryContext
from streamds.storage.store import Store
from streamds.storage.web import Address

T = TypeVar("T")


class _Info(TypedDict):
    name: str
    type: str
    size: int
    blob_id: str


class HubFiles(AbstractFileSystem):
    """Paths are as in the URL that the user gave, such as ``datasets/owner/name/data/a.parquet``.

    Every failure but absence is a ``StreamdsError``.
    """

    protocol = "hf"
    cachable = False

    def __init__(self, url: str, commit: str, options: Mapping[str, object], retry: Retry | None) -> None:
        super().__init__()
        self.commit, self._url = commit, url
        where = _parsed(url)
        self._top = url.removeprefix("hf://").rstrip("/").removesuffix(where.path).rstrip("/")
        self._pinned = where._replace(revision=commit, path="")
        self._context = _context(url, options, retry)
        self._repository = Repository(self._pinned, options, self._context.count)
        self._store = Store(self._pinned.url, storage_options=options, retry=retry)
        self._listings: dict[tuple[str, bool], dict[str, _Info]] = {}

    @classmethod
    def at_latest_commit(cls, url: str, options: Mapping[str, object] | None, retry: Retry | None) -> Self:
        """Pins the commit that the URL's revision stands for now, so that a push changes nothing that is being read."""
        options = dict(options or {})
        context = _context(url, options, retry)
        return cls(url, _ask(context, url, Repository(_parsed(url), options, context.count).commit), options, retry)

    def unstrip_protocol(self, name: str) -> str:
        return self._pinned._replace(path=self._inside(name)).url

    def ls(self, path: str, detail: bool = True, **_: object) -> list[_Info] | list[str]:
        listing = self._listing(path, recursive=False)
        return list(listing.values()) if detail else list(listing)

    def find(
        self, path: str, maxdepth: int | None = None, withdirs: bool = False, detail: bool = False, **_: object
    ) -> dict[str, _Info] | list[str]:
        listing = self._listing(path, recursive=maxdepth != 1)
        found = {name: info for name, info in listing.items() if withdirs or info["type"] == "file"}
        return found if detail else list(found)

    def info(self, path: str, **_: object) -> _Info:
        if not self._inside(path):
            return _Info(name=path, type="directory", size=0, blob_id=self.commit)
        if info := self._listing(posixpath.dirname(path), recursive=False).get(path):
            return info
        raise FileNotFoundError(path)

    def cat_file(self, path: str, start: int = 0, end: int = 0, **_: object) -> bytes:
        return bytes(next(self._store.read_ranges([Range(self._inside(path), start, end)])))

    def _open(self, path: str, mode: str = "rb", *, block_size: int, size: int, **_: object) -> AbstractBufferedFile:
        return _HubFile(self, path, mode, block_size, size=size)

    def _inside(self, path: str) -> str:
        return path.removeprefix(self._top).strip("/")

    def _listing(self, path: str, recursive: bool) -> dict[str, _Info]:
        """What lies in a folder. One that is not there holds nothing."""
        folder = self._inside(path)
        if (folder, recursive) not in self._listings:
            listing: dict[str, _Info] = {}
            page: Address | None = self._repository.first_page(folder, recursive)
            while page is not None:
                try:
                    entries, page = _ask(self._context, self._url, partial(self._repository.list_page, page))
                except Missing:
                    if listing:  # Only the first page can tell of absence.
                        raise
                    break
                for entry in entries:
                    name, size = f"{self._top}/{entry['path']}", int(str(entry.get("size") or 0))
                    listing[name] = _Info(name=name, type=str(entry["type"]), size=size, blob_id=str(entry.get("oid")))
            self._listings[folder, recursive] = listing
        return self._listings[folder, recursive]


class _HubFile(AbstractBufferedFile):
    def _fetch_range(self, start: int, end: int) -> bytes:
        return self.fs.cat_file(self.path, start, min(end, self.size))


def _parsed(url: str) -> HubPath:
    where = HubPath.parse(url)
    assert where is not None
    return where


def _context(url: str, options: Mapping[str, object], retry: Retry | None) -> RetryContext:
    return RetryContext(retry, Counter(), partial(scrub, url=url, storage_options=options))


def _ask(context: RetryContext, url: str, attempt: Callable[[], T]) -> T:
    return Call(context, "list", url, attempt, TRUSTING).result()
