"""A mock of the Hugging Face Hub on loopback: listings in pages, resolves, signed URLs on a second host, and limits.

    hub.push("lab/reviews", {"README.md": card, "data/train.parquet": data})
    sds.open("hf://datasets/lab/reviews")  # The fixture sets HF_ENDPOINT.
    assert hub.counts["resolve"] == 2

It follows what huggingface_hub and datasets expect, and test_hub.py reads it with both.
"""

import hashlib
import json
import math
import re
import threading
import time
import uuid
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

TOKEN = "hf_madeUpToken"
_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?")
_RESOLVE = re.compile(r"/datasets/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_BUCKET = re.compile(r"(/api)?/buckets/([^/]+/[^/]+)/(?:tree|resolve)/?(.*)")
_CACHED = re.compile(r"/api/resolve-cache/datasets/([^/]+/[^/]+)/([^/]+)/(.+)")


@dataclass
class Repo:
    access: str = "public"  # Or "gated" or "private". Both open to TOKEN.
    commits: dict = field(default_factory=dict)  # For each commit, its files.
    branches: dict = field(default_factory=dict)


class Hub:
    def __init__(self):
        self.url = self.storage_url = None
        self.repos = {}
        self.page_size = 1000
        self.counts = Counter()  # Of "api", "resolve", "refused" and "download" requests, and of "bytes" downloaded.
        self.seen = []  # (kind, path, headers) of each request.
        self.failures = Counter()  # For a kind of request, how many more are answered with 503.
        self._limits = {}
        self._signed = {}
        self._lock = threading.Lock()

    def push(self, name, files, branch="main", access=None):
        """Adds files, from text or bytes, or removes those that are None. Returns the commit."""
        repo = self.repos.setdefault(name, Repo())
        repo.access = access or repo.access
        tree = repo.commits.get(repo.branches.get(branch), {}) | files
        commit = repo.branches[branch] = hashlib.sha1(uuid.uuid4().bytes).hexdigest()
        repo.commits[commit] = {
            path: data.encode() if isinstance(data, str) else data for path, data in tree.items() if data is not None
        }
        return commit

    def limit(self, requests, seconds, kind="resolve"):
        """Allows so many requests in each window. A window begins with its first request."""
        self._limits[kind] = {"allowed": requests, "seconds": seconds, "used": 0, "ends": 0}

    def expire(self):
        """Ends the validity of all signed URLs."""
        self._signed.clear()

    def answer(self, method, target, headers, body):
        path, query = urlsplit(target).path, dict(parse_qsl(urlsplit(target).query))
        if bucket := _BUCKET.fullmatch(path):  # Here a bucket is the repository of that name.
            if bucket[1]:
                return self._admit("api", path, headers) or self._bucket_tree(bucket[2], unquote(bucket[3]), query)
            path = f"/datasets/{bucket[2]}/resolve/main/{bucket[3]}"
        match = _RESOLVE.fullmatch(path) or _CACHED.fullmatch(path) or _API.fullmatch(path)
        kind = "resolve" if match and match.re is _RESOLVE else "download" if match and match.re is _CACHED else "api"
        if refusal := self._admit(kind, path, headers):
            return refusal
        if not match:
            return 404, {}, b""
        repo, allowed = self.repos.get(match[1]), headers["Authorization"] == f"Bearer {TOKEN}"
        if repo is None or (repo.access == "private" and not allowed):
            return _error(404, "RepoNotFound") if allowed else (401, {"X-Error-Message": "Invalid login."}, b"")
        *_, revision, inside = (unquote(part or "") for part in match.groups())
        commit = repo.branches.get(revision or "main", revision)
        if commit not in repo.commits:
            return _error(404, "RevisionNotFound")
        files = repo.commits[commit]
        if match.re is _API:
            if match[2] == "tree":
                return self._tree(files, inside, path, query)
            if match[2] == "paths-info":
                asked = {value for key, value in parse_qsl(body.decode()) if key == "paths"}
                return _json([entry for entry in _entries(files) if entry["path"] in asked])
            return _json({"id": match[1], "sha": commit, "gated": repo.access == "gated" and "manual"})
        if repo.access == "gated" and not allowed and inside != "README.md":
            return _error(403 if headers["Authorization"] else 401, "GatedRepo")
        if inside not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        data = files[inside]
        about = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if match.re is _CACHED:
            return self._send(method, data, headers, about)
        if inside.endswith(".md"):  # A small text file is kept in git, and is served by the Hub itself.
            return 307, about | {"Location": f"/api/resolve-cache/datasets/{match[1]}/{commit}/{quote(inside)}"}, b""
        signature = uuid.uuid4().hex
        self._signed[signature] = data, headers["Range"]
        linked = {"X-Linked-Size": len(data), "X-Linked-ETag": about["ETag"]}
        return 302, about | linked | {"Location": f"{self.storage_url}/blob?Signature={signature}"}, b"Found."

    def answer_signed(self, method, target, headers, body):
        if refusal := self._admit("download", target, headers):
            return refusal
        data, signed_range = self._signed.get(target.rpartition("=")[2], (None, None))
        if data is None or signed_range not in (None, headers["Range"]):
            return 403, {}, b"<Error><Code>AccessDenied</Code></Error>"
        return self._send(method, data, headers, {})

    def _admit(self, kind, path, headers):
        with self._lock:
            self.seen.append((kind, path, headers))
            if self.failures[kind]:
                self.failures[kind] -= 1
                return 503, {}, b""
            if window := self._limits.get(kind):
                now = time.monotonic()
                if now >= window["ends"]:
                    window |= {"used": 0, "ends": now + window["seconds"]}
                window["used"] += 1
                if window["used"] > window["allowed"]:
                    self.counts["refused"] += 1
                    bucket = "resolvers" if kind == "resolve" else kind
                    return 429, {"RateLimit": f'"{bucket}";r=0;t={math.floor(window["ends"] - now)}'}, b""
            self.counts[kind] += 1
        return None

    def _tree(self, files, folder, path, query):
        deep = query.get("recursive", "").lower() in ("true", "1")
        start = f"{folder}/" if folder else ""
        entries = [e for e in _entries(files) if e["path"].startswith(start)]
        entries = [e for e in entries if deep or "/" not in e["path"][len(start) :]]
        if folder and not entries:
            return _error(404, "EntryNotFound")
        first = int(query.get("cursor", 0))
        stop = first + self.page_size
        link = {"Link": f'<{self.url}{path}?{urlencode(query | {"cursor": stop})}>; rel="next"'}
        return _json(entries[first:stop], link if stop < len(entries) else {})

    def _bucket_tree(self, name, prefix, query):
        """A prefix matches any name that begins with it, and a deep listing has no folders."""
        repo, deep = self.repos[name], query.get("recursive", "").lower() == "true"
        entries = [e for e in _entries(repo.commits[repo.branches["main"]]) if e["path"].startswith(prefix)]
        entries = [e for e in entries if (e["type"] == "file" if deep else "/" not in e["path"][len(prefix) + 1 :])]
        times = dict.fromkeys(("mtime", "uploadedAt"), "2026-01-01T00:00:00.000Z")
        return _json([e | times | {"xetHash": e["oid"]} for e in entries])

    def _send(self, method, data, headers, about):
        status, size = 200, len(data)
        if match := re.fullmatch(r"bytes=(\d+)-(\d*)", headers["Range"] or ""):
            first, last = int(match[1]), min(int(match[2] or size), size - 1)
            if first >= size:
                return 416, {"Content-Range": f"bytes */{size}"}, b""
            status, data = 206, data[first : last + 1]
            about = about | {"Content-Range": f"bytes {first}-{last}/{size}"}
        with self._lock:
            self.counts["bytes"] += len(data) if method == "GET" else 0
        return status, about | {"Accept-Ranges": "bytes"}, data


def _entries(files):
    folders = {path[: match.start()] for path in files for match in re.finditer("/", path)}
    entries = [{"type": "directory", "path": path, "size": 0, "oid": "0" * 40} for path in sorted(folders)]
    return entries + [
        {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data[:4096] + data[-4096:]).hexdigest()}
        for path, data in sorted(files.items())
    ]


def _json(value, headers=()):
    return 200, {"Content-Type": "application/json", **dict(headers)}, json.dumps(value).encode()


def _error(status, code):
    return status, {"X-Error-Code": code}, json.dumps({"error": code}).encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, headers, body = self.server.answer(self.command, self.path, self.headers, sent)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Clients break connections off, as when they lose a race."""


@contextmanager
def hub_server():
    hub = Hub()
    with ExitStack() as stack:

        def start(answer):
            server = stack.enter_context(_Server(("127.0.0.1", 0), _Handler))
            server.answer = answer
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}"

        hub.url, hub.storage_url = start(hub.answer), start(hub.answer_signed)
        yield hub
