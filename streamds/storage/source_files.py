"""The filesystems on which raw files are found and read: for the Hub, the web, and any store that fsspec can reach."""

import html
import io
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar
from urllib.parse import unquote, urljoin, urlsplit

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile
from fsspec.utils import glob_translate

from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError
from streamds.storage.backend import FsspecBackend, Info, uncounted
from streamds.storage.faults import Fault, Interrupted, Kind, Missing, diagnose
from streamds.storage.filesystems import as_stored, filesystem, scheme_of
from streamds.storage.hub import HubBackend, HubPath, resolved
from streamds.storage.retry import BRIEF, PATIENT, TRUSTING, Retry, retried
from streamds.storage.web import Address, WebBackend, quoted

T = TypeVar("T")
_LARGEST_PAGE = 256 << 20
_LIMIT_SECONDS = 300  # The longest that the Hub asks anyone to wait.


def source_filesystem(
    url: str, storage_options: Mapping[str, object] | None, retry: Retry | None = None
) -> tuple[AbstractFileSystem, str]:
    """Like ``filesystem``, for raw files. It gives their bytes as they are stored."""
    options = as_stored(url, storage_options)
    if where := HubPath.parse(url):
        if where.revision:  # Its present commit is pinned, so that a push changes nothing that is being read.
            commit = retried("list", url, options, HubBackend(where, options, uncounted).latest_commit, retry)
            where = where._replace(revision=commit)
        return HubFiles(url, retry, where, **options), url.partition("://")[2]
    if scheme_of(url) in WebFiles.protocol and options.keys() <= {"headers"}:
        return WebFiles(url, retry, **options), url
    files, path = filesystem(url, options)
    return files if isinstance(files, LocalFileSystem) else StoreFiles(url, retry, **options), path


class _RemoteFiles(AbstractFileSystem):
    """Asks by the one retry policy. Absence is a ``FileNotFoundError``, and other lasting failures are worded."""

    cachable = False
    is_thread_safe = True
    _patience = BRIEF

    def __init__(self, url: str, retry: Retry | None, backend: FsspecBackend | WebBackend) -> None:
        super().__init__()
        self.url, self._retry, self._backend = url, retry, backend

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path

    def info(self, path: str, **_: object) -> Info:
        try:
            return self._ask(path, partial(self._backend.describe, path))
        except Missing:
            raise FileNotFoundError(path) from None

    def cat_file(self, path: str, start: int = 0, end: int = 0, **_: object) -> bytes:
        def attempt() -> bytes:
            if len(data := self._backend.get(self._inside(path), start, end)) < end - start:
                raise Fault(Kind.DAMAGED, f"it ends after {start + len(data):,} bytes, sooner than when it was listed")
            return data

        url, retry = self.unstrip_protocol(path), self._retry or Retry()  # The address has answered, so it is right.
        try:
            return retried("read", url, self.storage_options, attempt, retry, PATIENT, end - start)
        except StreamdsError as error:
            raise Interrupted(str(error)) from None

    def _open(self, path: str, mode: str = "rb", *, block_size: int, size: int, **_: object) -> io.IOBase:
        if not block_size:
            return _Download(partial(self._backend.open, path), size)
        return AbstractBufferedFile(self, path, mode, block_size, size=size)

    def _inside(self, path: str) -> str:
        """What the back end calls a file."""
        return path

    def _ask(self, path: str, attempt: Callable[[], T]) -> T:
        return retried("read", self.unstrip_protocol(path), self.storage_options, attempt, self._retry, self._patience)


class StoreFiles(_RemoteFiles):
    """A filesystem of fsspec. Its listings can take any time, so they are left to its own retries."""

    _patience = TRUSTING

    def __init__(self, url: str, retry: Retry | None, /, **options: object) -> None:
        super().__init__(url, retry, FsspecBackend(url, options, uncounted, whole_paths=True))
        self._files = files = filesystem(url, options)[0]
        self.protocol, self.is_thread_safe = files.protocol, files.async_impl
        self.ls, self.find, self.glob, self.isdir = files.ls, files.find, files.glob, files.isdir
        files.invalidate_cache()  # Listings are kept for ever, and hide what others have written since.

    def unstrip_protocol(self, name: str) -> str:
        """fsspec's own drops the host, which for Azure, SFTP or HDFS says where the files are."""
        host = f"{scheme_of(self.url)}://{urlsplit(self.url).netloc}"
        top = self._files._strip_protocol(f"{host}/").rstrip("/")
        is_inside = "::" not in self.url and f"{name}/".startswith(f"{top}/")
        return host + name.removeprefix(top) if is_inside else self._files.unstrip_protocol(name)


class WebFiles(_RemoteFiles):
    """Paths are whole URLs. fsspec's client would pass over proxies, and ask the Hub anew for each range."""

    protocol = ("https", "http")

    def __init__(self, url: str, retry: Retry | None, headers: Mapping[str, str] | None = None) -> None:
        web = WebBackend(lambda url: resolved(Address(quoted(url), headers or {}), uncounted), uncounted)
        super().__init__(url, retry, web)

    def glob(self, path: str, **_: object) -> dict[str, Info]:
        """Follows the links of a server's index pages. A folder that matches gives all its files."""
        top = re.split(r"[*\[]", path)[0].rpartition("/")[0] + "/"
        pattern = unquote(path.removeprefix(top))
        matches = re.compile(glob_translate(pattern)).match

        def below(folder: str, is_wanted: bool) -> Iterator[str]:
            for url in self._links(folder):
                name = unquote(url.removeprefix(quoted(top))).rstrip("/")
                wanted = is_wanted or bool(matches(name))
                if not url.endswith("/"):
                    yield from [url] * wanted
                elif wanted or "**" in pattern or name.count("/") < pattern.count("/"):
                    yield from below(url, wanted)

        urls = (top + url.removeprefix(quoted(top)) for url in below(quoted(top), False))
        return {url: self.info(url) for url in urls}

    def _links(self, folder: str) -> list[str]:
        page = self._ask(folder, partial(self._backend.get_all, folder, _LARGEST_PAGE)).decode(errors="replace")
        urls = (quoted(urljoin(folder, html.unescape(link))) for _, link in re.findall(r"""href=(["'])(.*?)\1""", page))
        return sorted({url for url in urls if re.fullmatch(re.escape(folder) + r"[^/?]+/?", url)})


class HubFiles(_RemoteFiles):
    """A bucket of the Hub or one commit of a repository. Paths are as in the URL, such as ``datasets/owner/name/a``.

    The Hub's own filesystem resolves a file anew for each read, and takes a refused request for an absent file.
    """

    protocol = "hf"
    is_thread_safe = False  # Threads would each ask for the same listing.

    def __init__(self, url: str, retry: Retry | None, where: HubPath, /, **options: object) -> None:
        self._hub = HubBackend(where._replace(path=""), options, uncounted)
        super().__init__(url, retry, self._hub)
        self._pinned, self.commit = where, where.revision or None  # A bucket has none.
        self._top = url.removeprefix("hf://").rstrip("/").removesuffix(where.path).rstrip("/")
        self._listing = cache(self._list)

    def unstrip_protocol(self, name: str) -> str:
        return self._pinned._replace(path=self._inside(name)).url

    def ls(self, path: str, detail: bool = True, **_: object) -> list[Info] | list[str]:
        listing = self._listing(self._inside(path), False)
        return list(listing.values()) if detail else list(listing)

    def find(self, path: str, maxdepth: int | None = None, withdirs: bool = False, **_: object) -> dict[str, Info]:
        listing = self._listing(self._inside(path), maxdepth != 1)
        return {name: info for name, info in listing.items() if withdirs or info["type"] == "file"}

    def info(self, path: str, **_: object) -> Info:
        if not self._inside(path):
            return {"name": path, "type": "directory", "size": 0}
        if info := self._listing(posixpath.dirname(self._inside(path)), False).get(path):
            return info
        raise FileNotFoundError(path)

    def _inside(self, path: str) -> str:
        return path.removeprefix(self._top).strip("/")

    def _list(self, folder: str, recursive: bool) -> dict[str, Info]:
        retry = self._retry or Retry()  # HfApi sits out a rate limit by itself, which the deadline must allow for.
        retry = replace(retry, deadline=retry.deadline + _LIMIT_SECONDS)
        listing: dict[str, Info] = {}
        for entry in retried("list", self.url, self.storage_options, partial(self._hub.tree, folder, recursive), retry):
            path = f"{self._top}/{entry.path}"
            facts = {fact: getattr(entry, fact) for fact in ("size", "blob_id", "mtime") if hasattr(entry, fact)}
            listing[path] = {"name": path, "type": "file" if "size" in facts else "directory", "size": 0, **facts}
            while self._inside(path := posixpath.dirname(path)) != folder:  # A bucket may leave folders out.
                listing.setdefault(path, {"name": path, "type": "directory", "size": 0})
        return listing


class _Download(io.RawIOBase):
    """A file whose server can only send it from the start, so that no failure can be retried."""

    def __init__(self, start: Callable[[], AbstractContextManager[Any]], size: int) -> None:
        self._start, self._left, self._stack = start, size, ExitStack()

    @cached_property
    def _response(self) -> Any:
        return self._stack.enter_context(self._start())

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._response.read(len(buffer))
        except Exception as error:
            raise ConnectionError(diagnose(error).cause) from None
        if len(buffer) and not data and self._left > 0:
            raise ConnectionError(f"its last {self._left:,} bytes never came")
        buffer[: len(data)], self._left = data, self._left - len(data)
        return len(data)

    def close(self) -> None:
        self._stack.close()
        super().close()
