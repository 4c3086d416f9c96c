"""A folder at a URL."""

import builtins
import os
import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import fsspec

from streamds.errors import StreamdsError


class Missing(StreamdsError):
    """A file is not there."""


class AlreadyExists(StreamdsError):
    """An exclusive write found its name taken."""


class Range(NamedTuple):
    name: str
    start: int
    stop: int
    check: Callable[[memoryview], bool] | None = None
    key: str | None = None


class Entry(NamedTuple):
    name: str
    size: int
    modified: float


@dataclass(frozen=True)
class Cache:
    folder: str | os.PathLike[str]
    limit: int | str | None = None


@dataclass(frozen=True)
class Retry:
    deadline: float = 120.0


def redact(text: str) -> str:
    return re.sub(r"(://)[^/\s@]+@", r"\1***@", re.sub(r"(://[^\s?]*\?)\S+", r"\1***", text))


def filesystem(url: Any, storage_options: dict[str, Any] | None = None) -> tuple[fsspec.AbstractFileSystem, str]:
    return fsspec.core.url_to_fs(os.fspath(url), **(storage_options or {}))


class Store:
    def __init__(self, url, *, storage_options=None, cache=None, retry=None, allow_outside=False):
        self._fs, self._root = filesystem(url, storage_options)
        self._local = "file" in self._fs.protocol
        self.url = self._root if self._local else redact(os.fspath(url)).rstrip("/")
        self.stats: Counter[str] = Counter()

    def locate(self, name: str) -> str:
        return f"{self.url}/{name}"

    def read(self, name: str, *, limit: int) -> bytes:
        if self.info(name).size > limit:
            raise StreamdsError(f"{self.locate(name)} is larger than {limit} bytes.")
        return self._fs.cat_file(f"{self._root}/{name}")

    def read_ranges(self, ranges: Sequence[Range]) -> Iterator[memoryview]:
        for part in ranges:
            try:
                data = memoryview(self._fs.cat_file(f"{self._root}/{part.name}", start=part.start, end=part.stop))
            except FileNotFoundError:
                raise Missing(f"{self.locate(part.name)} is not there.") from None
            self.stats.update(requests=1, bytes_fetched=len(data))
            if len(data) != part.stop - part.start or (part.check and not part.check(data)):
                raise StreamdsError(f"{self.locate(part.name)} is damaged at bytes {part.start} to {part.stop}.")
            yield data

    def write(self, name: str, data: Any, *, exclusive: bool = False) -> None:
        path = f"{self._root}/{name}"
        try:
            if not self._local:
                return self._fs.pipe_file(path, bytes(data), mode="create" if exclusive else "overwrite")
            os.makedirs(os.path.dirname(path), exist_ok=True)
            partial = f"{path}.{uuid.uuid4().hex}.partial"
            try:
                with open(partial, "wb") as file:
                    file.write(data)
                (os.link if exclusive else os.replace)(partial, path)
            finally:
                if os.path.exists(partial):
                    os.unlink(partial)
        except FileExistsError:
            raise AlreadyExists(f"{self.locate(name)} already exists.") from None

    def list(self, folder: str = "") -> builtins.list[Entry]:
        found = self._fs.find(f"{self._root}/{folder}", detail=True)
        return [Entry(path[len(self._root) + 1 :], i["size"], i.get("mtime", 0.0)) for path, i in found.items()]

    def exists(self, name: str) -> bool:
        return self._fs.exists(f"{self._root}/{name}")

    def info(self, name: str) -> Entry:
        try:
            found = self._fs.info(f"{self._root}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            raise Missing(f"{self.locate(name)} is not there.") from None
        return Entry(name, found["size"], found.get("mtime", 0.0))

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            if self.exists(name):
                self._fs.rm_file(f"{self._root}/{name}")
