"""Single attempts at a store. Retries, checks and the wording of errors are the caller's."""

import datetime
import posixpath
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

from streamds.concurrency.forking import Lock, new_lock
from streamds.concurrency.threads import PerProcess
from streamds.storage.faults import Fault, Kind, diagnose
from streamds.storage.filesystems import filesystem
from streamds.storage.retry import interruptible

Count = Callable[..., None]  # Adds to a store's stats, as in count(requests=1).
# What fsspec says of a file: its name, size and type, and what each filesystem adds, such as an ETag. Added here is
# "ranged": whether its server sends parts of it.
Info = dict[str, Any]


class Entry(NamedTuple):
    """A file, named relative to its store. ``modified`` is in seconds since 1970, or 0 where it is unknown."""

    name: str
    size: int
    modified: float


class Backend:
    """A folder, used by many threads of one process. Failures are whatever ``diagnose`` understands."""

    def get(self, name: str, start: int, stop: int) -> bytes:
        """Those bytes; fewer if the file ends first."""
        raise NotImplementedError

    def get_all(self, name: str, limit: int) -> bytes:
        """The file, or just over ``limit`` bytes of it."""
        return self.get(name, 0, limit + 1)

    def describe(self, name: str) -> Info:
        raise NotImplementedError

    def info(self, name: str) -> Entry:
        if (about := self.describe(name))["type"] == "directory":
            raise IsADirectoryError("it is a folder")
        return entry_of(name, about)

    def last_seen(self, name: str) -> tuple[int, str] | None:
        """A file's size, and a stamp that changes with it, as of the latest ``get``. None if that takes a request."""
        return None

    def put(self, name: str, data: bytes | memoryview, claim: str | None) -> None:
        """All of it appears at once, or none. With a ``claim``, unique to one write, the name must be free."""
        raise Fault(Kind.PERMANENT, "a web server is read-only. Write to a folder or a bucket, and serve that")

    def is_claimed(self, name: str, data: memoryview, claim: str) -> bool:
        """Whether that very write took the name, in an attempt whose reply was lost."""
        return False

    def find(self, folder: str) -> list[Entry]:
        raise Fault(Kind.PERMANENT, "a web server cannot list its files. Use the folder or bucket that it serves")

    def delete(self, name: str) -> None:
        raise Fault(Kind.PERMANENT, "a web server is read-only")


def partial_name(path: str) -> str:
    return f"{path}.{uuid.uuid4().hex}.partial"


_locks: PerProcess[defaultdict[type, Lock]] = PerProcess(lambda: defaultdict(new_lock))


def uncounted(**_: int) -> None:
    """The ``Count`` of requests that belong to no store."""


class FsspecBackend(Backend):
    """Anything that fsspec can reach. With ``whole_paths``, names are the filesystem's own and not relative."""

    def __init__(self, url: str, options: Mapping[str, object], count: Count, whole_paths: bool = False) -> None:
        self._fs, root = filesystem(url, options)
        self._root, self._count = "" if whole_paths else f"{root.rstrip('/')}/", count
        self._is_bucket = self._fs.async_impl or "hf" in self._fs.protocol
        # Filesystems such as FTP and zip have one channel or one file position for all their users.
        self._lock: AbstractContextManager[object] = nullcontext() if self._is_bucket else _locks()[type(self._fs)]

    def get(self, name: str, start: int, stop: int) -> bytes:
        data = self._call("cat_file", self._path(name), start=start, end=stop)
        self._count(bytes_fetched=len(data))
        return data[start:stop] if len(data) > stop - start else data  # The server ignored the range.

    def get_all(self, name: str, limit: int) -> bytes:
        try:
            return FsspecBackend.get(self, name, 0, limit + 1)
        except Exception as error:
            if diagnose(error).kind is Kind.DAMAGED:  # An empty file has no range at all.
                return b""
            raise

    def open(self, name: str) -> Any:
        return self._fs.open(self._path(name), block_size=0)

    def describe(self, name: str) -> Info:
        about = self._call("info", self._path(name))
        if about["type"] == "directory" or about.get("size") is not None:
            return about | {"ranged": True}
        with self._lock, self.open(name) as stream:  # A file that is sent with a Content-Encoding may have no size.
            return about | {"size": sum(map(len, iter(lambda: stream.read(1 << 20), b""))), "ranged": False}

    def info(self, name: str) -> Entry:
        self._fs.invalidate_cache()  # Listings are kept for ever, and hide what others have written since.
        return super().info(name)

    def put(self, name: str, data: bytes | memoryview, claim: str | None) -> None:
        path = self._path(name)
        if self._is_bucket:
            self._fs.invalidate_cache()
            self._call("pipe_file", path, bytes(data), **(self._exclusive_options(claim) if claim else {}))
        else:
            with self._lock:
                self._put_by_renaming(path, bytes(data), claim is not None)

    def is_claimed(self, name: str, data: memoryview, claim: str) -> bool:
        return self._is_bucket and self.get_all(name, len(data)) == data

    def find(self, folder: str) -> list[Entry]:
        self._fs.invalidate_cache()
        found = self._call("find", self._path(folder), detail=True)
        root = self._root.strip("/")
        return [
            entry_of(path.lstrip("/").removeprefix(root).lstrip("/"), about)
            for path, about in found.items()
            if about["type"] != "directory" and not path.endswith("/")
        ]

    def delete(self, name: str) -> None:
        self._call("rm_file", self._path(name))

    def _exclusive_options(self, claim: str) -> dict[str, object]:
        """The options that make a write exclusive."""
        return {"mode": "create"}

    def _path(self, name: str) -> str:
        return f"{self._root}{name}".rstrip("/")

    def _call(self, method: str, *arguments: object, **options: object) -> Any:
        """Calls a method of the filesystem, as one request."""
        self._count(requests=1)
        if not self._fs.async_impl:
            with self._lock:
                return getattr(self._fs, method)(*arguments, **options)
        import asyncio

        # The blocking methods cannot be interrupted, and some have no time-out, so a stall would keep its thread.
        answer = asyncio.run_coroutine_threadsafe(getattr(self._fs, f"_{method}")(*arguments, **options), self._fs.loop)
        with interruptible(answer.cancel), suppress(CancelledError):
            return answer.result()
        raise Fault(Kind.TRANSIENT, "no answer")

    def _put_by_renaming(self, path: str, data: bytes, exclusive: bool) -> None:
        partial = partial_name(path)
        self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
        try:
            self._fs.pipe_file(partial, data)
            if exclusive and self._fs.exists(path):
                raise FileExistsError(path)
            self._fs.mv(partial, path)
        except Exception:
            with suppress(Exception):
                self._fs.rm_file(partial)
            raise


def entry_of(name: str, about: Info) -> Entry:
    """From a filesystem's details of a file, which each kind spells in its own way."""
    times = (about.get(key) for key in ("mtime", "LastModified", "last_modified", "updated", "created"))
    modified = next((time for time in times if time), getattr(about.get("last_commit"), "date", 0.0))
    if isinstance(modified, str):
        try:
            modified = datetime.datetime.fromisoformat(modified)
        except ValueError:
            modified = 0.0
    seconds = modified.timestamp() if isinstance(modified, datetime.datetime) else float(modified)
    return Entry(name, int(about.get("size", about.get("Size")) or 0), seconds)
