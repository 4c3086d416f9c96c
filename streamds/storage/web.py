"""Files that are read by plain GET, which takes a fraction of the CPU that a cloud SDK spends on a request."""

import http.client
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

import cachetools

from streamds.concurrency.forking import Lock, brief_lock, new_lock
from streamds.errors import notice
from streamds.storage.backend import Backend, Count, Info
from streamds.storage.faults import Fault, Kind, kind_of_status
from streamds.storage.redaction import redact
from streamds.storage.retry import arriving

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse as Response

_PIECE_BYTES = 128 << 10  # Each one that arrives puts off the deadline.
_LONGEST_WAIT = 600  # Seconds for which a rate limit is sat out before the server is asked again.
_URL_CHARACTERS = "%/:=&?~+!$,;'@()*[]"


class Address(NamedTuple):
    """Where a file can be fetched. Both parts may hold credentials."""

    url: str
    headers: Mapping[str, str]


class WrongRegion(Fault):
    """S3's answer to a URL that was signed for another region than the bucket's."""

    def __init__(self, cause: str, region: str) -> None:
        super().__init__(Kind.REJECTED, cause)
        self.region = region


class AddressBook:
    """Addresses that were costly to sign or to follow, kept for some ``seconds``. Threads may share it."""

    def __init__(self, size: int = 4096, seconds: float = 300.0) -> None:
        self._known: cachetools.TTLCache[str, Address] = cachetools.TTLCache(size, seconds)
        self._turns: weakref.WeakValueDictionary[str, Lock] = weakref.WeakValueDictionary()
        self._lock = new_lock()

    def look_up(self, key: str, find: Callable[[str], Address]) -> tuple[Address, bool]:
        """The address, and whether it was known already."""
        with self._lock:
            if (address := self._known.get(key)) is not None:
                return address, True
            turn = self._turns.setdefault(key, new_lock())
        # In turn, so that many readers of one file sign once; but one that hangs does not hold up the rest for long.
        my_turn = turn.acquire(timeout=2.0)
        try:
            with self._lock:
                address = self._known.get(key)
            return (address, True) if address is not None else (self.remember(key, find(key)), False)
        finally:
            if my_turn:
                turn.release()

    def remember(self, key: str, address: Address) -> Address:
        with self._lock:
            self._known[key] = address
        return address

    def forget(self, key: str, stale: Address | None = None) -> None:
        """Given the ``stale`` address, this keeps a newer one that another thread has found meanwhile."""
        with self._lock:
            if stale is None or self._known.get(key) is stale:
                self._known.pop(key, None)


class WebBackend(Backend):
    """Files that ``address`` gives a URL for."""

    def __init__(
        self,
        address: Callable[[str], Address],
        count: Count,
        certificates: str | None = None,
        book: AddressBook | None = None,
    ) -> None:
        self._address, self._count, self._certificates = address, count, certificates
        self._book = book or AddressBook()
        self._ranges_ignored = 0
        self._seen: cachetools.LRUCache[str, tuple[int, str]] = cachetools.LRUCache(4096)

    def get(self, name: str, start: int, stop: int) -> bytes:
        with self.open(name, {"Range": f"bytes={start}-{stop - 1}"}) as response:
            stamp = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
            if (size := _file_size(response)) is not None:
                with brief_lock:
                    self._seen[name] = size, stamp.removeprefix("W/").strip('"')
            if response.status == 206:
                if not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                    raise Fault(Kind.DAMAGED, f"the server sent other bytes than {start} to {stop}")
                self._ranges_ignored = 0
            else:
                self._ranges_ignored += 1
                if self._ranges_ignored == 8:
                    where = redact(self._address(self._key(name)).url)
                    notice(f"The server of {where} ignores byte ranges, so reading is slow. Use one that serves them.")
                for skipped in range(0, start, 1 << 20):
                    self._body(response, min(1 << 20, start - skipped))
            return self._body(response, stop - start)

    def get_all(self, name: str, limit: int) -> bytes:
        self._refresh(name)
        with self.open(name, {"Cache-Control": "no-cache"}) as response:
            return self._body(response, limit + 1)

    def describe(self, name: str) -> Info:
        self._refresh(name)
        # Not HEAD, which a URL signed for GET does not allow.
        with self.open(name, {"Range": "bytes=0-0", "Cache-Control": "no-cache"}, empty_too=True) as response:
            size = 0 if response.status == 416 else _file_size(response)
            self._body(response, 4096)
        if size is None:  # A server that encodes a file as it sends it cannot tell its size.
            with self.open(name) as response:
                size = sum(map(len, iter(lambda: self._body(response, _PIECE_BYTES), b"")))
        stamps = {header: response.headers.get(header) for header in ("ETag", "Last-Modified")}
        return {"name": name, "type": "file", "size": size, "ranged": response.status == 206, **stamps}

    def last_seen(self, name: str) -> tuple[int, str] | None:
        with brief_lock:
            return self._seen.get(name)

    def _body(self, response: "Response", size: int) -> bytes:
        # Reading in pieces keeps memory to what arrives, whatever size is claimed.
        pieces = []
        while size and (piece := response.read(min(size, _PIECE_BYTES))):
            arriving()
            pieces.append(piece)
            size -= len(piece)
            self._count(bytes_fetched=len(piece))
        return b"".join(pieces)

    @contextmanager
    def open(self, name: str, extra: dict[str, str] | None = None, empty_too: bool = False) -> Iterator["Response"]:
        """A successful response, after any redirects. An empty file has no byte 0, which ``empty_too`` allows."""
        from streamds.storage.transport import exchange  # Importing urllib3 takes tens of milliseconds.

        book, key = self._book, self._key(name)
        address, may_be_old = book.look_up(key, self._address)
        for _ in range(10):
            self._count(requests=1)
            with exchange(address.url, {**address.headers, **(extra or {})}, self._certificates) as response:
                if response.status in (200, 206) or (empty_too and response.status == 416):
                    yield response
                    return
                fault = fault_of(response.status, response.headers, response.read(1 << 16))
            if location := response.get_redirect_location():
                address = book.remember(key, redirected(address, location))
                continue
            if fault.kind not in (Kind.TRANSIENT, Kind.LIMITED):
                book.forget(key, address)
            if not may_be_old or fault.kind not in (Kind.DENIED, Kind.REJECTED):
                raise fault
            address, may_be_old = book.look_up(key, self._address)[0], False  # Its signature may have run out.
        book.forget(key)
        raise Fault(Kind.REJECTED, "it redirects without end")

    def _key(self, name: str) -> str:
        """What ``address`` and the book know the file by."""
        return name

    def _refresh(self, name: str) -> None:
        """Called for a file that may have been replaced, since a redirect then leads elsewhere."""
        self._book.forget(self._key(name))


def _file_size(response: "Response") -> int | None:
    size = response.headers.get("Content-Range", f"/{response.length_remaining}").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def quoted(url: str) -> str:
    """A URL as a person types it, as it is sent."""
    return quote(url.partition("#")[0], safe=_URL_CHARACTERS)


def website(url: str, headers: Mapping[str, str]) -> Callable[[str], Address]:
    """Addresses in a folder on a web server. The folder's query, a signature perhaps, goes with every file."""
    folder, mark, query = quoted(url).partition("?")
    return lambda name: Address(f"{folder.rstrip('/')}/{quote(name)}{mark}{query}", headers)


def redirected(address: Address, location: str) -> Address:
    url = urljoin(address.url, quote(location, safe=_URL_CHARACTERS, encoding="latin-1"))
    old, new = urlsplit(address.url), urlsplit(url)
    # Credentials are for the server that they were given for.
    if old.netloc.rpartition("@")[2] == new.netloc.rpartition("@")[2] and new.scheme in (old.scheme, "https"):
        return Address(url if new.username else new._replace(netloc=old.netloc).geturl(), address.headers)
    return Address(url, {})


def fault_of(status: int, headers: Mapping[str, str], body: bytes) -> Fault:
    # Of the body only a bucket's error code is quoted: the rest echoes keys and signatures.
    text = body.decode("latin-1")
    code = re.search(r"<Code>(\w{1,60})</Code>", text)
    words = f"HTTP {status} {code[1] if code else http.client.responses.get(status, '')}"
    if status == 416:
        words = f"it is shorter than its index says ({words})"
    region = re.search(r"<Region>([a-z0-9-]+)<", f"<Region>{headers.get('x-amz-bucket-region', '')}<{text}")
    if region and status in (301, 400):
        return WrongRegion(words, region[1])
    # The Hub says when its window of requests ends, in whole seconds, as in: RateLimit: "resolvers";r=0;t=55
    if status == 429 and (wait := re.search(r"\bt\s*=\s*(\d+)", headers.get("RateLimit", ""))):
        return Fault(Kind.LIMITED, f"the rate limit is reached ({words})", min(int(wait[1]) + 1, _LONGEST_WAIT))
    pause = headers.get("Retry-After", "")
    return Fault(kind_of_status(status, words), words.strip(), float(pause) if pause.isdecimal() else 0.0)
