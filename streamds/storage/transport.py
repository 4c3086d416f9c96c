"""One GET through urllib3, which logs no signed URL and which another thread can break off."""

import functools
import importlib.util
import logging
import os
import socket
import ssl
import threading
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import certifi
import urllib3

from streamds.concurrency.forking import new_lock
from streamds.concurrency.threads import CONCURRENCY, PerProcess
from streamds.errors import needs_extra
from streamds.storage.faults import Fault, Kind
from streamds.storage.retry import interruptible

_SILENCE_SECONDS = 20.0  # After which a connection counts as broken.

# While a request is made: `query`, for its connection to send, and `sockets`, to which that adds its socket.
_current = threading.local()
_making = new_lock()  # Reading the certificates takes tens of milliseconds, so only one thread should.
_managers = PerProcess(lambda: functools.lru_cache(maxsize=8)(_manager))

for _name in ("urllib3.connectionpool", "urllib3.connection"):  # These log whole URLs.
    logging.getLogger(_name).addFilter(lambda record: not hasattr(_current, "sockets"))


@contextmanager
def exchange(url: str, headers: Mapping[str, str], certificates: str | None) -> Iterator[urllib3.BaseHTTPResponse]:
    """The body is as it was sent, whatever its Content-Encoding. Its connection is kept if it is read to its end."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise Fault(Kind.PERMANENT, f"{url} is no web address")
    host = parts.netloc.rpartition("@")[2]
    with _making:
        manager = _managers()(parts.scheme, host, certificates or os.environ.get("SSL_CERT_FILE"))
    headers = urllib3.make_headers(user_agent="streamds", basic_auth=_login(url)) | dict(headers)
    # urllib3 would go through a long signature twice, a character at a time. It is quoted already.
    url, response = f"{parts.scheme}://{host}{parts.path or '/'}", None
    sockets: list[socket.socket] = []

    def interrupt() -> None:
        if sockets and (response is None or response.connection):  # Or the connection is back in its pool.
            with suppress(OSError):
                socket.socket.shutdown(sockets[0], socket.SHUT_RDWR)

    with interruptible(interrupt):
        _current.query, _current.sockets = parts.query and f"?{parts.query}", sockets
        try:
            response = manager.urlopen(
                "GET", url, headers=headers, redirect=False, preload_content=False, decode_content=False
            )
        finally:
            del _current.sockets
        with closing(response):
            yield response


def _manager(scheme: str, host: str, certificates: str | None) -> urllib3.PoolManager:
    """The connections to one server, through the proxy that the environment names for it."""
    proxies = {} if urllib.request.proxy_bypass(host) else urllib.request.getproxies()
    proxy = proxies.get(scheme) or proxies.get("all") or ""
    options: dict[str, Any] = {"maxsize": CONCURRENCY, "timeout": _SILENCE_SECONDS, "retries": False}
    if scheme == "https":
        options["ssl_context"] = _tls(certificates)
    if proxy.startswith("socks"):
        if not importlib.util.find_spec("socks"):
            raise Fault(Kind.PERMANENT, needs_extra("a SOCKS proxy", "socks"))
        from urllib3.contrib.socks import SOCKSProxyManager

        manager: urllib3.PoolManager = SOCKSProxyManager(proxy, **options)
    elif proxy:
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        options["proxy_ssl_context"] = _tls(certificates) if proxy.startswith("https:") else None
        login = urllib3.make_headers(proxy_basic_auth=_login(proxy))
        manager = urllib3.ProxyManager(proxy, proxy_headers=login, **options)
    else:
        manager = urllib3.PoolManager(**options)
    manager.pool_classes_by_scheme = {name: _watched(pool) for name, pool in manager.pool_classes_by_scheme.items()}
    return manager


def _watched(pool: Any) -> Any:
    """That class of pool, with connections that send the exchange's query, and tell it their socket before waiting."""

    class Connection(pool.ConnectionCls):
        def request(self, method: str, url: str, **options: Any) -> None:
            super().request(method, url + _current.query, **options)

        def getresponse(self) -> urllib3.HTTPResponse:
            _current.sockets.append(getattr(self.sock, "socket", self.sock))  # TLS within TLS wraps its socket.
            return super().getresponse()

    return type(pool.__name__, (pool,), {"ConnectionCls": Connection})


@functools.cache
def _tls(certificates: str | None) -> ssl.SSLContext:
    system = ssl.get_default_verify_paths()
    file = next(file for file in (certificates, system.cafile, certifi.where()) if file and os.path.isfile(file))
    return ssl.create_default_context(cafile=file, capath=system.capath)


def _login(url: str) -> str | None:
    parts = urlsplit(url)
    return None if parts.username is None else unquote(f"{parts.username}:{parts.password or ''}", "latin-1")
