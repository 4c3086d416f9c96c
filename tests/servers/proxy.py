"""An HTTP proxy, in a process of its own, that delays requests, spoils them and keeps a log.

It passes heads on untouched, so signed S3 requests still verify behind it::

    with proxy(server.url, delay=0.03) as front:
        front.set(rules=[Rule("reset", r"GET /\\S*shards/")], rate=0.1)
        ...
        print(len(front.log()), front.bytes_sent(), front.round_trips())
"""

import http.client
import json
import random
import re
import socket
import socketserver
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

STATUSES = {"403": "AccessDenied", "404": "NoSuchKey", "429": "SlowDown", "500": "InternalError"}
STATUSES |= {"501": "NotImplemented", "502": "BadGateway", "503": "SlowDown"}
# The faults that a reader must ride out. Two more exist: "403", and "lost", where the server acts but cannot reply.
FAULTS = (
    *("404", "429", "500", "502", "503"),
    "stall",  # No reply, until the client hangs up.
    "reset",  # The connection is reset before the server hears of the request.
    "trickle",  # Half the body, then a stall.
    "cut",  # Half the body, then the connection closes.
    "short",  # Half the body, under a Content-Length that agrees.
    "flip",  # One bit of the body is wrong.
    "whole",  # The Range header is ignored.
)


class Rule(NamedTuple):
    """``fault`` befalls requests whose head matches ``pattern``: ``times`` of them (None is all), after ``skip``."""

    fault: str
    pattern: str = ""
    times: int | None = 1
    skip: int = 0


class Exchange(NamedTuple):
    method: str
    path: str
    span: list[int] | None  # Start and stop of the Range header.
    fault: str | None
    sent: int  # Bytes of the reply's body.
    began: float
    ended: float | None


class Proxy:
    """The test's handle on a running proxy."""

    def __init__(self, url: str) -> None:
        self.url = url

    def set(self, *, delay=0.0, rules=(), rate=0.0, faults=FAULTS, seed=0) -> None:
        """Replace all settings and empty the log. A share ``rate`` of requests get one of ``faults`` at random."""
        self._ask({"delay": delay, "rules": rules, "rate": rate, "faults": faults, "seed": seed})

    def log(self, pattern: str = "") -> list[Exchange]:
        exchanges = (Exchange(*entry) for entry in self._ask(None))
        return [each for each in exchanges if re.search(pattern, f"{each.method} {each.path}")]

    def bytes_sent(self, pattern: str = "") -> int:
        return sum(each.sent for each in self.log(pattern))

    def round_trips(self) -> int:
        """The longest chain of requests of which each began after the one before was answered."""
        count, free_at = 0, 0.0
        for each in sorted((each for each in self.log() if each.ended), key=lambda each: each.ended):
            if each.began >= free_at:
                count, free_at = count + 1, each.ended
        return count

    def wait_for(self, fault: str, pattern: str = "") -> None:
        for _ in range(6000):
            if any(each.fault == fault for each in self.log(pattern)):
                return
            time.sleep(0.02)
        raise TimeoutError(f"no request met the fault {fault!r}")

    def _ask(self, settings):
        with closing(http.client.HTTPConnection(urlsplit(self.url).netloc)) as connection:
            connection.request("CONTROL", "/", json.dumps(settings))
            return json.load(connection.getresponse())


@contextmanager
def proxy(upstream: str, *, delay: float = 0.0) -> Iterator[Proxy]:
    from tests.servers.processes import serve

    with serve([sys.executable, "-S", "-P", __file__, "{port}", str(urlsplit(upstream).port)]) as url:
        front = Proxy(url)
        front.set(delay=delay)
        yield front


class _Plan:
    def __init__(self, delay=0.0, rules=(), rate=0.0, faults=(), seed=0):
        self.delay, self._rules, self._rate, self._faults = delay, [Rule(*rule) for rule in rules], rate, faults
        self._matched = [0] * len(rules)
        self._random, self._lock = random.Random(seed), threading.Lock()
        self.log = []

    def fault(self, head):
        with self._lock:
            for number, rule in enumerate(self._rules):
                if re.search(rule.pattern, head):
                    self._matched[number] += 1
                    turn = self._matched[number] - rule.skip
                    if turn > 0 and (rule.times is None or turn <= rule.times):
                        return rule.fault
            return self._random.choice(self._faults) if self._random.random() < self._rate else None


def _read_head(stream):
    lines = []
    while (line := stream.readline()) != b"\r\n":
        if not line:
            raise ConnectionError
        lines.append(line)
    return b"".join(lines).decode("latin-1")


def _header(head, name):
    match = re.search(rf"(?im)^{name}: *(.*)\r$", head)
    return match and match[1]


def _without(head, *names):
    return re.sub(rf"(?im)^({'|'.join(names)}):.*\n", "", head)


def _read_body(stream, head, until_closed=False):
    if _header(head, "Transfer-Encoding"):
        pieces = []
        while size := int(stream.readline().split(b";")[0], 16):
            pieces.append(stream.read(size + 2)[:-2])
        _read_head(stream)
        return b"".join(pieces)
    return stream.read(int(_header(head, "Content-Length") or (-1 if until_closed else 0)))


def _framed(head, size):
    return f"{_without(head, 'Content-Length', 'Transfer-Encoding')}Content-Length: {size}\r\n\r\n".encode("latin-1")


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    upstream = None

    def handle(self):
        with suppress(OSError):
            while True:
                head = _read_head(self.rfile)
                if _header(head, "Expect"):
                    self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                body = _read_body(self.rfile, head)
                (self.control if head.startswith("CONTROL") else self.relay)(_without(head, "Expect"), body)

    def control(self, head, body):
        if settings := json.loads(body):
            self.server.plan = _Plan(**settings)
        reply = json.dumps(self.server.plan.log).encode()
        self.wfile.write(_framed("HTTP/1.1 200 OK\r\n", len(reply)) + reply)

    def relay(self, head, body):
        plan, (method, target, _) = self.server.plan, head.split(" ", 2)
        fault = plan.fault(head)
        if fault in ("short", "flip", "whole") and (method != "GET" or "list-type=" in target):
            fault = None  # Only a file's contents carry a hash that could tell.
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", _header(head, "Range") or "")
        entry = [method, target.partition("?")[0], span and [int(span[1]), int(span[2]) + 1], fault, 0]
        entry += [time.monotonic(), None]
        plan.log.append(entry)
        if plan.delay:
            time.sleep(plan.delay)
        if fault in ("stall", "reset"):
            self.hang_up(wait=fault == "stall", reset=True)
        if fault in STATUSES:
            head = f"HTTP/1.1 {fault} {STATUSES[fault]}\r\nContent-Type: application/xml\r\n"
            body = f"<Error><Code>{STATUSES[fault]}</Code><Message>Made by the proxy</Message></Error>".encode()
        else:
            head, body = self.forward(method, _without(head, "Range") if fault == "whole" else head, body)
        size = len(body)
        if fault == "lost":
            self.hang_up(reset=True)
        elif fault == "flip" and body:
            body = body[: size // 2] + bytes([body[size // 2] ^ 1]) + body[size // 2 + 1 :]
        elif fault in ("trickle", "cut", "short"):
            body = body[: size // 2]
        if method == "HEAD":
            body, size = b"", _header(head, "Content-Length") or 0
        entry[4], entry[6] = len(body), time.monotonic()
        self.connection.sendall(_framed(head, len(body) if fault == "short" else size), socket.MSG_MORE * bool(body))
        self.connection.sendall(body)
        if fault in ("trickle", "cut"):
            self.hang_up(wait=fault == "trickle")

    def forward(self, method, head, body):
        for last_try in (self.upstream is None, True):  # The server may have dropped a kept connection.
            if self.upstream is None:
                self.upstream = socket.create_connection(("127.0.0.1", self.server.upstream_port))
                self.upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.replies = self.upstream.makefile("rb")
            try:
                self.upstream.sendall((_framed(head, len(body)) if body else f"{head}\r\n".encode("latin-1")) + body)
                reply = _read_head(self.replies)
                break
            except OSError:
                self.upstream = None
                if last_try:
                    raise
        empty = method == "HEAD" or reply.split()[1] in ("204", "304")
        body = b"" if empty else _read_body(self.replies, reply, until_closed=True)
        if reply.startswith("HTTP/1.0") or _header(reply, "Connection") == "close":
            self.upstream = None
        return "HTTP/1.1" + _without(reply, "Connection")[8:], body

    def hang_up(self, wait=False, reset=False):
        if wait:
            self.rfile.read(1)
        if reset:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        raise ConnectionError


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 1024


if __name__ == "__main__":
    server = _Server(("127.0.0.1", int(sys.argv[1])), _Handler)
    server.upstream_port, server.plan = int(sys.argv[2]), _Plan()
    server.serve_forever()
