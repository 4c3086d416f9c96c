"""The disk cache that all processes on a node share.

An entry is one file holding one range, so it serves any order and any joins. Readers take no lock and check what they
read. Writers take turns under a lock that the kernel frees when its holder dies, and rename finished files into place.
A ledger counts the bytes in each of 256 subfolders. A crash may leave it a little off, and a sweep sets it right.
"""

import fcntl
import hashlib
import os
import random
import shutil
import stat
import time
import weakref
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from streamds.arguments import byte_size
from streamds.concurrency.forking import new_lock
from streamds.concurrency.threads import PerProcess
from streamds.errors import StreamdsError, notice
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
                ledger[subfolder] = 0

    @contextmanager
    def ledger(self) -> Iterator[array]:
        """The bytes in each subfolder, locked against other processes and then saved. Call with ``_writing`` held."""
        from filelock import FileLock  # Importing it takes tens of milliseconds.

        if not os.path.isdir(self.root):
            os.makedirs(self.cache.folder, exist_ok=True)
            self._make_folder(self.root)
        lock = FileLock(f"{self.root}/lock", _LOCK_SECONDS, mode=os.stat(self.root).st_mode & 0o666)
        with lock.acquire(poll_interval=0.001), open(self._create(f"{self.root}/ledger", os.O_RDWR), "rb", 0) as file:
            sizes = array("Q", file.read(8 * _SUBFOLDERS).ljust(8 * _SUBFOLDERS, b"\xff"))
            if max(sizes) >= 1 << 56:  # It is new, cut short or damaged.
                sizes = array("Q", (sum(each.size for each in self.entries(at)) for at in range(_SUBFOLDERS)))
            try:
                yield sizes
            finally:
                os.pwrite(file.fileno(), sizes, 0)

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

    def _admit(self, ledger: array, digest: bytes, view: memoryview) -> None:
        size, used, limit = _on_disk(len(view)), sum(ledger), self._files.cache.limit
        if limit is None:
            limit = (shutil.disk_usage(self._files.root).free + used) // 2
        with suppress(FileNotFoundError):  # Another process was quicker, or the entry failed its check.
            if os.stat(self._files.path(digest)).st_size == len(view):
                return self._files.write(digest, view)
        if size > limit or (used + size > limit and not self._sweep(ledger, limit - size)):
            return
        self._files.write(digest, view)
        ledger[digest[0]] += size

    def _sweep(self, ledger: array, target: int) -> bool:
        """Evict the stalest among the files of some subfolders. True if that brought the total down to ``target``."""
        began = time.time()
        if began < self._sweep_after:
            return False
        subfolders = [subfolder for subfolder in range(_SUBFOLDERS) if ledger[subfolder]]
        random.Random().shuffle(subfolders)
        files: list[tuple[_CachedFile, int]] = []
        while subfolders and len(files) < _FILES_PER_SWEEP:
            subfolder = subfolders.pop()
            found = self._files.entries(subfolder)
            ledger[subfolder] = sum(file.size for file in found)
            files += [(file, subfolder) for file in found]
        # Some more than is needed, so that sweeps are rare.
        excess = sum(ledger) - target + sum(file.size for file, _ in files) // 8
        evicted = False
        for file, subfolder in sorted(files):
            if excess <= 0 or file.used >= self._opened:
                break
            with suppress(FileNotFoundError):
                os.unlink(file.path)
            ledger[subfolder] -= file.size
            excess, evicted = excess - file.size, True
        if not evicted and sum(ledger) > target:
            self._sweep_after = time.time() + max(1.0, 100 * (time.time() - began))
        return sum(ledger) <= target


class Copies:
    """One user's converted copies, each a folder named SOURCE-CONTENTS. Another user may not be allowed to read them.

    Whoever reads or writes a copy holds a shared lock on a file beside it. Only one that nobody holds is ever removed.
    """

    def __init__(self, cache_folder: str) -> None:
        self.root = Path(cache_folder, f"streamds-converted-{os.getuid()}")

    def hold(self, name: str, user: object) -> Path:
        """The folder of a copy, which is safe from removal for as long as ``user`` lives."""
        with suppress(OSError):  # A copy in a read-only cache can still be read, and cannot be removed.
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            lock = self._open_lock(name)
            weakref.finalize(user, os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_SH)
            os.utime(self.root / name)
        return self.root / name

    def sizes(self) -> dict[str, int]:
        """The bytes of each copy, from the one that has gone unused longest."""
        found = []
        for folder in self.root.glob("*-*"):
            with suppress(FileNotFoundError):  # Another process is writing or removing it.
                if folder.is_dir():
                    size = sum(file.stat().st_size for file in folder.rglob("*"))
                    found.append((folder.stat().st_mtime, folder.name, size))
        return {name: size for _, name, size in sorted(found)}

    def make_room(self, name: str, size: int, limit: int | None) -> None:
        """Remove earlier copies of the same source, and then the stalest others until ``size`` more bytes fit."""
        sizes, source = self.sizes(), name.partition("-")[0]
        if limit is None:
            limit = (shutil.disk_usage(self.root).free + sum(sizes.values())) // 2
        for other in sorted(sizes, key=lambda other: not other.startswith(source)):
            if (other.startswith(source) or sum(sizes.values()) + size > limit) and self.remove(other):
                del sizes[other]

    def remove(self, name: str) -> bool:
        """False if it is in use."""
        with open(self._open_lock(name), "rb") as lock, suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(self.root / name, ignore_errors=True)
            return True
        return False

    def _open_lock(self, name: str) -> int:
        return os.open(self.root / f"{name}.used", os.O_RDWR | os.O_CREAT, 0o600)


def footers_folder(cache: Cache) -> str:
    """Where the summaries of Parquet files that were opened in place are remembered. They are too small to count."""
    return os.path.join(cache.folder, "streamds-footers")


def as_cache(cache: Cache | str | os.PathLike[str] | bool | None) -> Cache | None:
    if cache is None or cache is False:
        return None
    return cache if isinstance(cache, Cache) else Cache(None if cache is True else cache)
