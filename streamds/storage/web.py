"""GET requests on kept connections, with the standard library.

A request for a block takes a tenth of the CPU that a cloud SDK spends on it, and about half of what urllib3 does.
Unlike those, this logs no signed URL, and another thread can break a request off while it waits for the headers.
"""

import base64
import email.utils
import functools
import http.client
import re
import socket
import ssl
import time
import urllib.request
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

import cachetools

from streamds.concurrency.forking import Lock, brief_lock, new_lock
from streamds.concurrency.threads import CONCURRENCY, PerProcess
from streamds.errors import notice
from streamds.storage.backend import Backend, Count, Entry
from streamds.storage.faults import Fault, Kind, kind_of_status
from streamds.storage.redaction import redact
from streamds.storage.retry import arriving, interruptible

REDIRECTS = (301, 302, 303, 307, 308)

_PIECE_BYTES = 128 << 10  # Each one that arrives puts off the deadline.
_SILENCE_SECONDS = 20.0  # After which a connection counts as broken.
_KEEP_CONNECTION_SECONDS = 60.0
_LONGEST_WAIT = 600  # Seconds for which a rate limit is sat out before the server is asked again.
_URL_CHARACTERS = "%/:=&?~+!$,;'@()*[]"

Connection = http.client.HTTPConnection


class Address(NamedTuple):
    """Where a file can be fetched. Both parts may hold credentials."""

    url: str
    headers: Mapping[str, str]


class WrongRegion(Fault):
    """S3's answer to a URL that was signed for another region than the bucket's."""

    def __init__(self, cause: str, region: str) -> None:
        super().__init__(Kind.REJECTED, cause)
        self.region = region


class _Host:
    """The idle connections to one server, and the way to make more."""

    def __init__(self, scheme: str, netloc: str, certificates: str | None) -> None:
        self._secure, self._netloc, self._certificates = scheme == "https", netloc, certificates
        proxy = None if urllib.request.proxy_bypass(netloc) else urllib.request.getproxies().get(scheme)
        self._proxy = urlsplit(proxy if "://" in proxy else f"http://{proxy}") if proxy else None
        self._proxy_login = _login("Proxy-Authorization", self._proxy) if self._proxy else {}
        self._loading = new_lock()
        self.idle: deque[tuple[Connection, float]] = deque()

    def take(self) -> Connection:
        try:
            return self.idle.pop()[0]
        except IndexError:
            netloc = self._proxy.netloc.rpartition("@")[2] if self._proxy else self._netloc
        if not self._secure:
            return Connection(netloc, timeout=_SILENCE_SECONDS)
        with self._loading:  # Reading the system's certificates takes tens of milliseconds.
            context = _tls(self._certificates, ssl.get_default_verify_paths())
        connection = http.client.HTTPSConnection(netloc, timeout=_SILENCE_SECONDS, context=context)
        if self._proxy:
            connection.set_tunnel(self._netloc, headers=self._proxy_login)
        return connection

    def send(self, connection: Connection, target: str, headers: Mapping[str, str]) -> http.client.HTTPResponse:
        if self._proxy and not self._secure:
            target, headers = f"http://{self._netloc}{target}", {**headers, **self._proxy_login}
        connection.request("GET", target, headers=headers)
        return connection.getresponse()


_hosts: PerProcess[dict[tuple[str, str, str | None], _Host]] = PerProcess(dict)


@functools.cache
def _tls(certificates: str | None, system: ssl.DefaultVerifyPaths) -> ssl.SSLContext:
    if not (certificates or system.cafile or system.capath):
        import certifi

        certificates = certifi.where()
    return ssl.create_default_context(cafile=certificates)


def _login(header: str, url: SplitResult) -> dict[str, str]:
    if url.username is None:
        return {}
    login = f"{unquote(url.username)}:{unquote(url.password or '')}"
    return {header: f"Basic {base64.b64encode(login.encode()).decode()}"}


def _keep(host: _Host, connection: Connection) -> None:
    now = time.monotonic()
    host.idle.append((connection, now))
    for other in list(_hosts().values()):
        with suppress(IndexError):  # Another thread took the last one.
            while len(other.idle) > CONCURRENCY or other.idle[0][1] < now - _KEEP_CONNECTION_SECONDS:
                other.idle.popleft()[0].close()


@contextmanager
def exchange(url: str, headers: Mapping[str, str], certificates: str | None) -> Iterator[http.client.HTTPResponse]:
    """One GET. Its connection is kept for another only if the response was read to its end."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise Fault(Kind.PERMANENT, f"{url} is no web address")
    key = (parts.scheme, parts.netloc.rpartition("@")[2], certificates)
    host = _hosts().get(key) or _hosts().setdefault(key, _Host(*key))
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    headers = {"User-Agent": "streamds", **_login("Authorization", parts), **headers}
    connection, response, interrupted = host.take(), None, False
    channel = connection.sock

    def interrupt() -> None:
        nonlocal interrupted
        interrupted = True
        if (open_channel := connection.sock or channel) is not None:
            with suppress(OSError):
                socket.socket.shutdown(open_channel, socket.SHUT_RDWR)

    try:
        with interruptible(interrupt):
            if channel is not None:
                with suppress(ConnectionError, ssl.SSLEOFError):  # Servers drop idle connections, which is no fault.
                    response = host.send(connection, target, headers)
            if response is None and not interrupted:
                connection.close()
                connection.connect()
                channel = connection.sock
                response = None if interrupted else host.send(connection, target, headers)
            if response is None:
                raise ConnectionAbortedError
            yield response
    finally:
        if response is not None and response.isclosed() and not response.length and not interrupted:
            _keep(host, connection)
        else:
            connection.close()
            if response is not None:
                response.close()


class AddressBook:
    """Addresses that were costly to sign or to follow, kept for some ``seconds``. Threads may share it."""

    def __init__(self, size: int = 4096, seconds: float = 300.0) -> None:
        self._known: cachetools.TTLCache[str, Address] = cachetools.TTLCache(size, seconds)
        self._turns: weakref.WeakValueDictionary[str, Lock] = weakref.WeakValueDictionary()
        self._lock = new_lock()

    def look_up(self, key: str, find: Callable[[str], Address]) -> tuple[Address, bool]:
        """The address, and whether it was known already."""
        with self._lock:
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
        with self._open(name, {"Range": f"bytes={start}-{stop - 1}"}) as response:
            size = response.getheader("Content-Range", f"/{response.length}").rpartition("/")[2]
            stamp = response.getheader("ETag") or response.getheader("Last-Modified", "")
            if size.isdecimal():
                with brief_lock:
                    self._seen[name] = int(size), stamp.removeprefix("W/").strip('"')
            if response.status == 206:
                if not response.getheader("Content-Range", "").startswith(f"bytes {start}-"):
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
        with self._open(name, {"Cache-Control": "no-cache"}) as response:
            return self._body(response, limit + 1)

    def info(self, name: str) -> Entry:
        self._refresh(name)
        # Not HEAD, which a URL signed for GET does not allow.
        with self._open(name, {"Range": "bytes=0-0", "Cache-Control": "no-cache"}, empty_too=True) as response:
            size = response.getheader("Content-Range", "").rpartition("/")[2] or response.length
            size = size if response.status != 416 else 0
            if size in (None, "*"):
                raise Fault(Kind.REJECTED, "the server does not tell its size")
            self._body(response, 4096)
            modified = email.utils.parsedate_tz(response.getheader("Last-Modified", ""))
            return Entry(name, int(size or 0), email.utils.mktime_tz(modified) if modified else 0.0)

    def last_seen(self, name: str) -> tuple[int, str] | None:
        with brief_lock:
            return self._seen.get(name)

    def _body(self, response: http.client.HTTPResponse, size: int) -> bytes:
        # Reading in pieces keeps memory to what arrives, whatever size is claimed.
        pieces = []
        while size and (piece := response.read(min(size, _PIECE_BYTES))):
            arriving()
            pieces.append(piece)
            size -= len(piece)
            self._count(bytes_fetched=len(piece))
        if size and response.length:
            raise Fault(Kind.TRANSIENT, f"the connection closed {response.length} bytes early")
        return b"".join(pieces)

    @contextmanager
    def _open(self, name: str, extra: dict[str, str], empty_too: bool = False) -> Iterator[http.client.HTTPResponse]:
        """A successful response, after any redirects. An empty file has no byte 0, which ``empty_too`` allows."""
        book, key = self._book, self._key(name)
        address, may_be_old = book.look_up(key, self._address)
        for _ in range(10):
            self._count(requests=1)
            with exchange(address.url, {**address.headers, **extra}, self._certificates) as response:
                if response.status in (200, 206) or (empty_too and response.status == 416):
                    yield response
                    return
                fault, location = fault_of(response), response.getheader("Location")
            if response.status in REDIRECTS and location:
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


def website(url: str, headers: Mapping[str, str]) -> Callable[[str], Address]:
    """Addresses in a folder on a web server. The folder's query, a signature perhaps, goes with every file."""
    folder, mark, query = quote(url.partition("#")[0], safe=_URL_CHARACTERS).partition("?")
    return lambda name: Address(f"{folder.rstrip('/')}/{quote(name)}{mark}{query}", headers)


def redirected(address: Address, location: str) -> Address:
    url = urljoin(address.url, quote(location, safe=_URL_CHARACTERS, encoding="latin-1"))
    old, new = urlsplit(address.url), urlsplit(url)
    # Credentials are for the server that they were given for.
    same = old.netloc.rpartition("@")[2] == new.netloc.rpartition("@")[2] and new.scheme in (old.scheme, "https")
    return Address(url, {**_login("Authorization", old), **address.headers} if same else {})


def fault_of(response: http.client.HTTPResponse) -> Fault:
    # Of the body only a bucket's error code is quoted: the rest echoes keys and signatures.
    body = response.read(1 << 16).decode("latin-1")
    code = re.search(r"<Code>(\w{1,60})</Code>", body)
    words = f"HTTP {response.status} {code[1] if code else http.client.responses.get(response.status, '')}"
    if response.status == 416:
        words = f"it is shorter than its index says ({words})"
    region = re.search(r"<Region>([a-z0-9-]+)<", f"<Region>{response.getheader('x-amz-bucket-region', '')}<{body}")
    if region and response.status in (301, 400):
        return WrongRegion(words, region[1])
    # The Hub says when its window of requests ends, in whole seconds, as in: RateLimit: "resolvers";r=0;t=55
    if response.status == 429 and (wait := re.search(r"\bt\s*=\s*(\d+)", response.getheader("RateLimit", ""))):
        return Fault(Kind.LIMITED, f"the rate limit is reached ({words})", min(int(wait[1]) + 1, _LONGEST_WAIT))
    pause = response.getheader("Retry-After", "")
    return Fault(kind_of_status(response.status, words), words.strip(), float(pause) if pause.isdecimal() else 0.0)
