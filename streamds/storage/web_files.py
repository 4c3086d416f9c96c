"""The filesystem on which raw files are found and read, and the one for the web.

fsspec's own client of the web passes over proxies, decodes what it reads, and asks the Hub anew for each range.
"""

import io
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from fsspec import AbstractFileSystem

from streamds.storage.faults import Missing, diagnose
from streamds.storage.filesystems import as_stored, filesystem, scheme_of
from streamds.storage.hub import HubPath, resolved
from streamds.storage.hub_files import HubFiles, RangedFile
from streamds.storage.ranges import Range, Request
from streamds.storage.redaction import redact, scrub
from streamds.storage.retry import BRIEF, Call, Retry, RetryContext
from streamds.storage.web import Address, WebBackend, quoted

T = TypeVar("T")


def source_filesystem(
    url: str, storage_options: Mapping[str, object] | None, retry: Retry | None = None
) -> tuple[AbstractFileSystem, str]:
    """Like ``filesystem``, for raw files. It gives their bytes as they are stored."""
    options = as_stored(url, storage_options)
    if HubPath.parse(url):
        return HubFiles.at_latest_commit(url, options, retry), url.partition("://")[2]
    if scheme_of(url) in WebFiles.protocol and options.keys() <= {"headers"}:
        return WebFiles(retry, **options), url
    return filesystem(url, options)


class WebFiles(AbstractFileSystem):
    """Paths are whole URLs. Every failure but absence is a ``StreamdsError``, or a ``ConnectionError`` in a stream."""

    protocol = ("https", "http")
    cachable = False

    def __init__(self, retry: Retry | None, headers: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self._retry = retry
        self._sizes: dict[str, int] = {}
        self._web = WebBackend(lambda url: resolved(Address(quoted(url), headers or {}), _uncounted), _uncounted)

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path

    def info(self, path: str, **_: object) -> dict[str, Any]:
        try:
            size, ranged, headers = self._ask(path, partial(self._web.describe, path))
        except Missing:
            raise FileNotFoundError(path) from None
        self._sizes[path] = size
        stamps = {name: headers.get(name) for name in ("ETag", "Last-Modified")}
        return {"name": path, "type": "file", "size": size, "ranged": ranged, **stamps}

    def glob(self, path: str, **_: object) -> dict[str, dict[str, Any]]:
        """Follows the links of a server's index pages, by fsspec's client."""
        pages = filesystem(path, self.storage_options)[0]
        matches = pages.glob(path, detail=True).items()
        urls = (url for match, info in matches for url in (pages.find(match) if info["type"] != "file" else [match]))
        return {url: self.info(url) for url in urls if not url.endswith("/")}

    def cat_file(self, path: str, start: int = 0, end: int = 0, **_: object) -> bytes:
        request = Request(path, start, end, [Range(path, start, end)])
        return bytes(self._ask(path, lambda: request.cut(self._web.get(path, start, end)), request.size)[0])

    def _open(self, path: str, mode: str = "rb", *, block_size: int, **_: object) -> io.IOBase:
        if not block_size:
            return _WebStream(self._web, path)
        return RangedFile(self, path, mode, block_size, size=self._sizes.get(path))

    def _ask(self, url: str, attempt: Callable[[], T], size: int = 0) -> T:
        context = RetryContext(self._retry, Counter(), partial(scrub, url=url, storage_options=self.storage_options))
        return Call(context, "read", redact(url), attempt, BRIEF, size).result()


class _WebStream(io.RawIOBase):
    """A file whose server can only send it from the start."""

    def __init__(self, web: WebBackend, url: str) -> None:
        self._stack = ExitStack()
        with _as_connection_error():
            self._response = self._stack.enter_context(web.open(url, {}))

    def read(self, size: int = -1) -> bytes:
        with _as_connection_error():
            return self._response.read(size)

    def close(self) -> None:
        self._stack.close()
        super().close()


@contextmanager
def _as_connection_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ConnectionError(diagnose(error).cause) from None


def _uncounted(**_: int) -> None:
    pass
