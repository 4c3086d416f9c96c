"""A folder at a URL."""

import builtins
import functools
import os
import re
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from typing import TypeVar
from urllib.parse import urlsplit

from streamds.arguments import describe_size
from streamds.concurrency.threads import CONCURRENCY, PerProcess
from streamds.errors import StreamdsError
from streamds.storage.backend import Backend, Entry
from streamds.storage.cache import Cache, StoreCache, as_cache
from streamds.storage.faults import Fault, Kind, Missing, diagnose
from streamds.storage.filesystems import as_options, as_url, scheme_of
from streamds.storage.local import LocalBackend
from streamds.storage.ranges import Range, Request, join, read_ahead
from streamds.storage.redaction import redact, scrub
from streamds.storage.remotes import connect
from streamds.storage.retry import BRIEF, PATIENT, TRUSTING, Call, Patience, Retry, RetryContext, Verb, failure

T = TypeVar("T")

_COUNTERS = "requests retries races bytes_fetched bytes_written cache_hits cache_misses bytes_from_cache"
_OUTSIDE = re.compile(r"^/|^[A-Za-z]:/|://|::|\\|(^|/)\.\.(/|$)")
_LARGEST_LOCAL_JOIN = 1 << 20  # Larger reads save no time here, and fall out of the processor's cache.


class Store:
    """Files under one folder, local or remote. Picklable, thread-safe and fork-safe.

    Names are relative and may not leave the folder, since they come from an index that anyone may have written. With
    ``allow_outside`` they may, and may be URLs. ``pickling.py`` keeps its credentials out of a pickled stream.

    Example::

        store = Store("s3://lab/reviews", cache="/scratch/cache")
        first, second = store.read_ranges([Range("a", 0, 100), Range("a", 100, 300)])  # One request.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, object] | None = None,
        cache: Cache | str | os.PathLike[str] | bool | None = None,
        retry: Retry | None = None,
        allow_outside: bool = False,
    ) -> None:
        if retry is not None and not isinstance(retry, Retry):
            raise StreamdsError(f"retry must be a streamds.Retry, such as Retry(deadline=600), not {retry!r}.")
        url = re.sub(r"^(file|local)://", "", as_url(url))
        self.is_local = not scheme_of(url)
        self.can_list = scheme_of(url) not in ("http", "https")
        self._url = os.path.abspath(os.path.expanduser(url)) if self.is_local else url
        self.url = self._url if self.is_local else redact(url).rstrip("/")  # For printing: it may not open the store.
        self.stats: Counter[str] = Counter(dict.fromkeys(_COUNTERS.split(), 0))
        self._options, self._allow_outside = as_options(storage_options), allow_outside
        scrubbed = functools.partial(scrub, url=self._url, storage_options=self._options)
        self._context = RetryContext(retry, self.stats, scrubbed)
        self.cache, disk = cache, as_cache(cache)
        self._cache = StoreCache(disk, self.url) if disk else None
        self._backends: PerProcess[dict[str, Backend]] = PerProcess(dict)
        self._backend(self._url)  # A missing package or a wrong option shows now.

    def __repr__(self) -> str:
        return f"Store({self.url!r})"

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_backends": PerProcess(dict)}

    def locate(self, name: str) -> str:
        """Where a file is, safe to print."""
        if scheme_of(name) or name.startswith("/"):
            return redact(name)
        folder, mark, query = (self.url, "", "") if self.can_list else self.url.partition("?")
        return f"{folder.rstrip('/')}/{name}{mark}{query}"

    def read(
        self, name: str, *, limit: int, check: Callable[[bytes], bool] | None = None, confirm: bool = True
    ) -> bytes:
        """A whole file of at most ``limit`` bytes, never from the cache. What fails ``check`` is fetched again.

        Stores now and then deny that a file exists, so that answer is confirmed unless ``confirm`` is false.
        """
        return self._run("read", name, functools.partial(_read_whole, limit, check), BRIEF if confirm else TRUSTING)

    def start_read(
        self, name: str, *, limit: int, check: Callable[[bytes], bool] | None = None, confirm: bool = True
    ) -> Call[bytes]:
        """Like ``read``, in the background. Call ``result()`` to wait for it, or ``cancel()``."""
        return self._start("read", name, functools.partial(_read_whole, limit, check), BRIEF if confirm else TRUSTING)

    def read_ranges(self, ranges: Iterable[Range]) -> Generator[memoryview, None, None]:
        """The checked bytes of each range, in order.

        From a remote store they are fetched together and ahead of need, from now until the generator is closed.
        """
        if self.is_local and not self._allow_outside:
            return self._read_in_turn(join(ranges, _LARGEST_LOCAL_JOIN))
        return read_ahead(join(ranges), self._start_fetch)

    def write(self, name: str, data: bytes | memoryview, *, exclusive: bool = False) -> None:
        """Publish a buffer, whole or not at all. If ``exclusive``, a name that is taken raises ``AlreadyExists``."""
        self._run("write", name, self._writer(data, exclusive), BRIEF, memoryview(data).nbytes)

    def start_write(self, name: str, data: bytes | memoryview) -> Call[None]:
        """Like ``write``, in the background. Call ``result()`` to wait for it, or ``cancel()``."""
        return self._start("write", name, self._writer(data, False), BRIEF, memoryview(data).nbytes)

    def list(self, folder: str = "") -> builtins.list[Entry]:
        """All files under a folder, at any depth, sorted by name. A folder that is not there has none."""
        try:
            return sorted(self._run("list", folder.rstrip("/"), lambda backend, path: backend.find(path), BRIEF))
        except Missing:
            return []

    def exists(self, name: str) -> bool:
        """A store that fails to answer is an error, not a no."""
        try:
            self.info(name)
        except Missing:
            return False
        return True

    def info(self, name: str) -> Entry:
        return self._run("read", name, lambda backend, path: backend.info(path), BRIEF)._replace(name=name)

    def last_seen(self, name: str) -> tuple[int, str] | None:
        """The size of a file that has just been read, and its ETag or time. None if it would take a request."""
        backend, path = self._resolve(name)
        return backend.last_seen(path)

    def delete(self, names: Iterable[str]) -> None:
        """Files that are not there are passed over. Nothing outside the folder is ever deleted."""
        names = builtins.list(names)
        for name in names:
            if _OUTSIDE.search(name):
                raise StreamdsError(f"{redact(name)!r} is outside {self.url}, so it is not deleted.")
        for first in range(0, len(names), CONCURRENCY):
            some = names[first : first + CONCURRENCY]
            for call in [self._start("delete", name, lambda to, path: to.delete(path), BRIEF) for name in some]:
                with suppress(Missing):
                    call.result()

    def _backend(self, url: str) -> Backend:
        backends = self._backends()
        if url not in backends:
            if not scheme_of(url):
                backends[url] = LocalBackend(url, self._context.count)
            else:
                backends[url] = connect(url, self._options if self._trusts(url) else {}, self._context.count)
        return backends[url]

    def _trusts(self, url: str) -> bool:
        """Whether ``url`` may have this store's credentials, which an index must not be able to send elsewhere."""
        if self.is_local or url == self._url:  # A local store's options can only be meant for what is outside it.
            return True
        ours, theirs = urlsplit(self._url), urlsplit(url)
        names_no_server = theirs.scheme in ("s3", "s3a", "gs", "gcs", "az", "hf") and "@" not in theirs.netloc
        return theirs.scheme == ours.scheme and (names_no_server or theirs.netloc == ours.netloc)

    def _resolve(self, name: str) -> tuple[Backend, str]:
        """The back end that holds a file, and its name there."""
        if "\0" in name:
            raise StreamdsError(f"{self.url} names a file {name!r}, which cannot exist.")
        if not _OUTSIDE.search(name):
            return self._backend(self._url), name
        if not self._allow_outside:
            raise StreamdsError(
                f"{redact(name)!r} is outside {self.url}. If you trust the dataset, open it with allow_outside=True."
            )
        if not scheme_of(name) and not name.startswith("/"):
            if self.is_local:
                return self._backend(self._url), os.path.normpath(f"{self._url}/{name}")
            folder, mark, query = self._url.partition("?")
            scheme, _, path = folder.partition("://")
            name = f"{scheme}://{os.path.normpath(f'{path}/{name}')}{mark}{query}"
        name = name.removeprefix("file://")
        path, mark, query = name.partition("?") if scheme_of(name) in ("http", "https") else (name, "", "")
        folder, _, last = path.rpartition("/")
        return self._backend(f"{folder or '/'}{mark}{query}"), last

    def _start(
        self, verb: Verb, name: str, attempt: Callable[[Backend, str], T], patience: Patience, size: int = 0
    ) -> Call[T]:
        backend, path = self._resolve(name)
        if isinstance(backend, LocalBackend):  # Asking a disk again does not change its answer.
            patience = dict.fromkeys(Kind, 1)
        return Call(self._context, verb, self.locate(name), lambda: attempt(backend, path), patience, size)

    def _run(self, verb: Verb, name: str, attempt: Callable[[Backend, str], T], patience: Patience, size: int = 0) -> T:
        """Like ``_start``, but waits for the result. A local file needs no thread."""
        backend, path = self._resolve(name)
        if not isinstance(backend, LocalBackend):
            return self._start(verb, name, attempt, patience, size).result()
        for _ in range(2):
            try:
                return attempt(backend, path)
            except (OSError, Fault) as error:
                fault = diagnose(error)
                if isinstance(error, OSError):
                    kind = Kind.PERMANENT if fault.kind is Kind.DENIED else fault.kind
                    fault = Fault(kind, error.strerror or str(error))
            if fault.kind is not Kind.DAMAGED:  # A mounted network disk can deliver wrong bytes once.
                break
        raise failure(fault, verb, self.locate(name), fault.cause)

    def _read_in_turn(self, requests: Iterable[Request]) -> Generator[memoryview, None, None]:
        for request in requests:
            yield from self._run("read", request.name, functools.partial(self._fetch, request), PATIENT)

    def _start_fetch(self, request: Request) -> Call[builtins.list[memoryview]]:
        return self._start("read", request.name, functools.partial(self._fetch, request), PATIENT, request.size)

    def _fetch(self, request: Request, backend: Backend, path: str) -> builtins.list[memoryview]:
        if self._cache is None or isinstance(backend, LocalBackend):
            return request.download(backend, path)
        cached = [self._cache.get(part) for part in request.parts]
        fetched = []
        for missed in join(part for part, view in zip(request.parts, cached, strict=True) if view is None):
            fetched += (views := missed.download(backend, path))
            self._cache.put(missed.parts, views)
        hits = [len(view) for view in cached if view is not None]
        self._context.count(cache_hits=len(hits), cache_misses=len(fetched), bytes_from_cache=sum(hits))
        fresh = iter(fetched)
        return [next(fresh) if view is None else view for view in cached]

    def _writer(self, data: bytes | memoryview, exclusive: bool) -> Callable[[Backend, str], None]:
        view, claim = memoryview(data).cast("B"), uuid.uuid4().hex if exclusive else None

        def attempt(backend: Backend, path: str) -> None:
            is_taken = False
            try:
                backend.put(path, data if isinstance(data, bytes) else view, claim)
            except Exception as error:
                if not (is_taken := diagnose(error).kind is Kind.TAKEN):
                    raise
            # Even a first attempt can collide with itself: HTTP clients repeat a request that got no reply.
            if is_taken and not (claim and backend.is_claimed(path, view, claim)):
                raise Fault(Kind.TAKEN, "it already exists")
            self._context.count(bytes_written=len(view))

        return attempt


def _read_whole(limit: int, check: Callable[[bytes], bool] | None, backend: Backend, path: str) -> bytes:
    data = backend.get_all(path, limit)
    if len(data) > limit:
        raise Fault(Kind.PERMANENT, f"it is larger than the limit of {describe_size(limit)} for such a file")
    if check is not None and not check(data):
        raise Fault(Kind.DAMAGED, "it fails its check")
    return data
