"""A bucket of the Hub or one commit of a repository, as a read-only fsspec filesystem for finding and converting files.

The Hub's own filesystem resolves a file anew for each read, and takes a refused request for a file that is not there.
"""

import posixpath
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from fsspec import AbstractFileSystem
from fsspec.spec import AbstractBufferedFile

from streamds.errors import StreamdsError
from streamds.storage.backend import uncounted
from streamds.storage.faults import Interrupted
from streamds.storage.hub import HubBackend, HubPath
from streamds.storage.ranges import Range
from streamds.storage.retry import Retry, arriving, retried
from streamds.storage.store import Store

if TYPE_CHECKING:
    from huggingface_hub import HfApi

T = TypeVar("T")
_Info = dict[str, Any]
_LIMIT_SECONDS = 300  # The longest that the Hub asks anyone to wait.


class HubFiles(AbstractFileSystem):
    """Paths are as in the URL that the user gave, such as ``datasets/owner/name/data/a.parquet``.

    Every failure but absence is a ``StreamdsError``.
    """

    protocol = "hf"
    cachable = False

    def __init__(self, url: str, where: HubPath, options: Mapping[str, object], retry: Retry | None) -> None:
        super().__init__()
        self._url, self._pinned, self._options, self._retry = url, where._replace(path=""), options, retry
        self.commit = where.revision or None  # A bucket has none.
        self._top = url.removeprefix("hf://").rstrip("/").removesuffix(where.path).rstrip("/")
        self._store = Store(self._pinned.url, storage_options=options, retry=retry)
        self._listings: dict[tuple[str, bool], dict[str, _Info]] = {}

    @classmethod
    def at_latest_commit(cls, url: str, options: Mapping[str, object] | None, retry: Retry | None) -> Self:
        """Pins the commit that the URL's revision stands for now, so that a push changes nothing that is being read."""
        where = HubPath.parse(url)
        assert where is not None
        moving = cls(url, where, options or {}, retry)
        commit = where.revision and moving._ask(moving._latest_commit, retry)
        return cls(url, where._replace(revision=commit), options or {}, retry)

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
            return {"name": path, "type": "directory", "size": 0}
        if info := self._listing(posixpath.dirname(path), recursive=False).get(path):
            return info
        raise FileNotFoundError(path)

    def cat_file(self, path: str, start: int = 0, end: int = 0, **_: object) -> bytes:
        return bytes(next(self._store.read_ranges([Range(self._inside(path), start, end)])))

    def _open(self, path: str, mode: str = "rb", *, block_size: int, size: int, **_: object) -> AbstractBufferedFile:
        return RangedFile(self, path, mode, block_size, size=size)

    def _inside(self, path: str) -> str:
        return path.removeprefix(self._top).strip("/")

    def _listing(self, path: str, recursive: bool) -> dict[str, _Info]:
        """What lies in a folder. One that is not there holds nothing."""
        key = self._inside(path), recursive
        if key not in self._listings:
            retry = self._retry or Retry()  # HfApi sits out a rate limit by itself, which the deadline must allow for.
            retry = replace(retry, deadline=retry.deadline + _LIMIT_SECONDS)
            self._listings[key] = self._ask(partial(self._list, *key), retry)
        return self._listings[key]

    def _list(self, folder: str, recursive: bool, api: "HfApi") -> dict[str, _Info]:
        from huggingface_hub.errors import EntryNotFoundError

        listing: dict[str, _Info] = {}
        kind, name, commit, _ = self._pinned
        try:
            for entry in (
                api.list_repo_tree(name, folder, recursive=recursive, revision=commit, repo_type=kind.removesuffix("s"))
                if commit
                else api.list_bucket_tree(name, folder, recursive=recursive)
            ):
                arriving()
                if folder and not entry.path.startswith(f"{folder}/"):  # A bucket lists all names that begin alike.
                    continue
                path = f"{self._top}/{entry.path}"
                facts = {fact: getattr(entry, fact) for fact in ("size", "blob_id", "mtime") if hasattr(entry, fact)}
                listing[path] = {"name": path, "type": "file" if "size" in facts else "directory", "size": 0, **facts}
                while self._inside(path := posixpath.dirname(path)) != folder:  # A bucket may leave folders out.
                    listing.setdefault(path, {"name": path, "type": "directory", "size": 0})
        except EntryNotFoundError:
            if listing:  # Only the first page can tell of absence.
                raise
        return listing

    def _latest_commit(self, api: "HfApi") -> str:
        kind, name, revision, _ = self._pinned
        only_the_commit: Any = ["sha"]  # The library's annotation asks for one name, and its code for a list.
        return str(api.repo_info(name, revision=revision, repo_type=kind.removesuffix("s"), expand=only_the_commit).sha)

    def _ask(self, request: Callable[["HfApi"], T], retry: Retry | None) -> T:
        hub = HubBackend(self._pinned, self._options, uncounted)
        return retried("list", self._url, self._options, partial(hub.ask, request), retry)


class RangedFile(AbstractBufferedFile):
    """A file of a filesystem whose ``cat_file`` takes no range past the end."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        try:
            return self.fs.cat_file(self.path, start, min(end, self.size)) if start < self.size else b""
        except StreamdsError as error:
            raise Interrupted(str(error)) from None
