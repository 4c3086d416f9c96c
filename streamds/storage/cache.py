"""The disk cache that all processes on a node share.

An entry is one file holding one range, so it serves any order and any joins. Readers take no lock and check what they
read. Writers take turns under a lock that the kernel frees when its holder dies, and rename finished files into place.
A ledger counts the bytes in each of 256 subfolders. It is charged before a write, so a crash leaves it too high, never
too low, and each sweep of a subfolder sets it right.
"""

import hashlib
import os
import random
import shutil
import stat
import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from streamds.arguments import byte_size
from streamds.concurrency.forking import new_lock
from streamds.concurrency.threads import PerProcess
from streamds.errors import StreamdsError, notice
from streamds.storage.copies import Copies
from streamds.storage.ranges import Range

_SUBFOLDERS = 256
_PAGE = 4096
_LOCK_SECONDS = 5.0  # A holder that is suspended, not dead, must not hold up everyone else.
_REST_SECONDS = 30.0  # After a write fails, none is tried for this long.
_FILES_PER_SWEEP = 4096

_writing = PerProcess(new_lock)  # Threads queue here, so that only one polls the file's lock.


class Usage(NamedTuple):
    entries: int
    size: int


@dataclass(frozen=True, init=False)
class Cache:
    """A folder on local disk that keeps fetched blocks and converted copies, for all processes and jobs that name it.

    Args:
        folder: By default ``streamds`` in ``$XDG_CACHE_HOME`` or ``~/.cache``.
        limit: Bytes, or a size such as ``"50GB"``. By default half of the space that the disk has for it.

    Example::

        sds.open("s3://lab/reviews", cache=sds.Cache("/scratch/cache", limit="50GB"))
    """

    folder: str
    limit: int | None

    def __init__(self, folder: str | os.PathLike[str] | None = None, limit: int | str | None = None) -> None:
        if folder is None:
            folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "streamds")
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "://" in os.fspath(folder):
            raise StreamdsError("cache must be a folder on this machine, True, or a Cache.")
        object.__setattr__(self, "folder", os.path.abspath(os.path.expanduser(folder)))
        object.__setattr__(self, "limit", None if limit is None else byte_size("The cache's limit", limit, 0))

    def usage(self) -> Usage:
        """How many entries it holds, and their bytes on disk."""
        sizes = [file.size for subfolder in range(_SUBFOLDERS) for file in _CacheFiles(self).entries(subfolder)]
        sizes += Copies(self.folder).sizes().values()
        return Usage(len(sizes), sum(sizes))

    def clear(self) -> None:
        """Remove its entries and nothing else. Jobs that are running carry on, and keep their converted copies."""
        try:
            _CacheFiles(self).clear()
            shutil.rmtree(footers_folder(self), ignore_errors=True)
            for name in (copies := Copies(self.folder)).sizes():
                copies.remove(name)
        except OSError as error:
            raise StreamdsError(f"Cannot clear the cache in {self.folder}: {error}.") from None


class _CachedFile(NamedTuple):
    used: float
    size: int
    path: str


def _on_disk(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


class _CacheFiles:
    """The files of a cache."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.root = os.path.join(cache.folder, "streamds-blocks-1")
        self.partial = f"{self.root}/partial"  # One name will do under the lock, and the next writer clears it.

    def entries(self, subfolder: int) -> list[_CachedFile]:
        files = []
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self._subfolder(subfolder)) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    about = entry.stat(follow_symlinks=False)
                    if len(entry.name) == 38 and entry.name.endswith(".block"):
                        files.append(_CachedFile(about.st_mtime, _on_disk(about.st_size), entry.path))
        return files

    def path(self, digest: bytes) -> str:
        return f"{self._subfolder(digest[0])}/{digest.hex()}.block"

    def clear(self) -> None:
        if not os.path.isdir(self.root):
            return
        for subfolder in range(_SUBFOLDERS):
            with _writing(), self.ledger() as ledger:
                for path in (self.partial, *(file.path for file in self.entries(subfolder))):
                    with suppress(FileNotFoundError):
                        os.unlink(path)
                ledger.set(subfolder, 0)

    @contextmanager
    def ledger(self) -> Iterator["_Ledger"]:
        """The ledger, locked against other processes. Call with ``_writing`` held."""
        from filelock import FileLock  # Importing it takes tens of milliseconds.

        if not os.path.isdir(self.root):
            os.makedirs(self.cache.folder, exist_ok=True)
            self._make_folder(self.root)
        lock = FileLock(f"{self.root}/lock", _LOCK_SECONDS, mode=os.stat(self.root).st_mode & 0o666)
        with lock.acquire(poll_interval=0.001), open(self._create(f"{self.root}/ledger", os.O_RDWR), "rb", 0) as file:
            yield _Ledger(file.fileno(), self)

    def write(self, digest: bytes, data: memoryview) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.partial)
        try:
            with open(self._create(self.partial, os.O_WRONLY | os.O_EXCL), "wb") as file:
                file.write(data)
            if not os.path.isdir(self._subfolder(digest[0])):
                self._make_folder(self._subfolder(digest[0]))
            os.replace(self.partial, self.path(digest))
        except OSError:
            with suppress(OSError):
                os.unlink(self.partial)
            raise

    def _subfolder(self, subfolder: int) -> str:
        return f"{self.root}/{subfolder:02x}"

    # Whoever may use the cache's folder may use what is in it, whatever the umask of the user who came first.
    def _make_folder(self, path: str) -> None:
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
            with suppress(PermissionError):
                os.chmod(path, stat.S_IMODE(os.stat(self.cache.folder).st_mode) & ~stat.S_ISVTX)

    def _create(self, path: str, flags: int) -> int:
        mode = os.stat(self.root).st_mode & 0o666
        file = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, mode)
        with suppress(OSError):
            os.fchmod(file, mode)
        return file


class _Ledger:
    """The bytes in each subfolder, as a file of 64-bit counts. A file that makes no sense is counted anew."""

    def __init__(self, file: int, files: _CacheFiles) -> None:
        self._file = file
        stored = os.pread(file, 8 * _SUBFOLDERS, 0)
        if len(stored) == 8 * _SUBFOLDERS and max(array("Q", stored)) < (1 << 56):
            self.sizes = array("Q", stored)
        else:
            self.sizes = array(
                "Q", (sum(file.size for file in files.entries(subfolder)) for subfolder in range(_SUBFOLDERS))
            )
            os.pwrite(file, self.sizes, 0)

    def set(self, subfolder: int, size: int) -> None:
        if size != self.sizes[subfolder]:
            self.sizes[subfolder] = size
            os.pwrite(self._file, self.sizes[subfolder : subfolder + 1], 8 * subfolder)


class StoreCache:
    """One store's use of a cache. No trouble with the cache is ever an error: the data is fetched instead.

    What has been used since the store was opened is never evicted for it. Otherwise each epoch over a dataset larger
    than the cache would push out every block before its next use, and do nothing but write.
    """

    def __init__(self, cache: Cache, url: str) -> None:
        self._files, self._url = _CacheFiles(cache), url
        self._opened = time.time() - 0.02  # Files are stamped by a coarser clock.
        self._write_after = self._sweep_after = 0.0
        self._noticed = False

    def get(self, part: Range) -> memoryview | None:
        if part.key is None:
            return None
        try:
            file = os.open(self._files.path(self._digest(part)), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return None
        data = None
        with suppress(OSError):
            if os.fstat(file).st_size == part.stop - part.start:
                data = memoryview(os.read(file, part.stop - part.start))
                os.utime(file)
        os.close(file)
        return data if data is not None and part.accepts(data) else None

    def put(self, parts: Sequence[Range], views: Sequence[memoryview]) -> None:
        entries = [(self._digest(part), view) for part, view in zip(parts, views, strict=True) if part.key is not None]
        if not entries or self._files.cache.limit == 0:
            return
        with _writing():
            if time.time() < self._write_after:
                return
            try:
                with self._files.ledger() as ledger:
                    for digest, view in entries:
                        self._admit(ledger, digest, view)
            except OSError as error:
                self._write_after = time.time() + _REST_SECONDS
                if not self._noticed:
                    self._noticed = True
                    notice(f"Cannot add to the cache in {self._files.cache.folder} ({error}). Reading goes on.")

    def _digest(self, part: Range) -> bytes:
        # Keys come from an index, which is not trusted, so one dataset must not be able to name another's entries.
        return hashlib.blake2b(repr((self._url, part.key, part.stop - part.start)).encode(), digest_size=16).digest()

    def _admit(self, ledger: _Ledger, digest: bytes, view: memoryview) -> None:
        size, used, limit = _on_disk(len(view)), sum(ledger.sizes), self._files.cache.limit
        if limit is None:
            limit = (shutil.disk_usage(self._files.root).free + used) // 2
        with suppress(FileNotFoundError):  # Another process was quicker, or the entry failed its check.
            if os.stat(self._files.path(digest)).st_size == len(view):
                return self._files.write(digest, view)
        if size > limit or (used + size > limit and not self._sweep(ledger, limit - size)):
            return
        ledger.set(digest[0], ledger.sizes[digest[0]] + size)
        self._files.write(digest, view)

    def _sweep(self, ledger: _Ledger, target: int) -> bool:
        """Evict the stalest among the files of some subfolders. True if that brought the total down to ``target``."""
        began = time.time()
        if began < self._sweep_after:
            return False
        subfolders = [subfolder for subfolder in range(_SUBFOLDERS) if ledger.sizes[subfolder]]
        random.Random().shuffle(subfolders)
        files: list[tuple[_CachedFile, int]] = []
        while subfolders and len(files) < _FILES_PER_SWEEP:
            subfolder = subfolders.pop()
            found = self._files.entries(subfolder)
            ledger.set(subfolder, sum(file.size for file in found))
            files += [(file, subfolder) for file in found]
        # Some more than is needed, so that sweeps are rare.
        excess = sum(ledger.sizes) - target + sum(file.size for file, _ in files) // 8
        evicted = False
        for file, subfolder in sorted(files):
            if excess <= 0 or file.used >= self._opened:
                break
            with suppress(FileNotFoundError):
                os.unlink(file.path)
            ledger.set(subfolder, ledger.sizes[subfolder] - file.size)
            excess, evicted = excess - file.size, True
        if not evicted and sum(ledger.sizes) > target:
            self._sweep_after = time.time() + max(1.0, 100 * (time.time() - began))
        return sum(ledger.sizes) <= target


def footers_folder(cache: Cache) -> str:
    """Where the summaries of Parquet files that were opened in place are remembered. They are too small to count."""
    return os.path.join(cache.folder, "streamds-footers")


def as_cache(cache: Cache | str | os.PathLike[str] | bool | None) -> Cache | None:
    if cache is None or cache is False:
        return None
    return cache if isinstance(cache, Cache) else Cache(None if cache is True else cache)
