"""A folder on this machine."""

import errno
import os
import stat
from contextlib import suppress

from streamds.storage.backend import Backend, Count, Entry, partial_name


class LocalBackend(Backend):
    """No descriptor is kept between calls, so none can leak, or be shared through a fork."""

    def __init__(self, root: str, count: Count) -> None:
        self._root, self._count = root, count

    def get(self, name: str, start: int, stop: int) -> bytes:
        # Without O_NONBLOCK, opening a pipe that poses as a shard would wait for ever.
        file = os.open(os.path.join(self._root, name), os.O_RDONLY | os.O_NONBLOCK)
        try:
            size = max(0, min(stop, os.fstat(file).st_size) - start)
            data = os.pread(file, size, start) if size else b""
            while len(data) < size and (more := os.pread(file, size - len(data), start + len(data))):
                data += more
        finally:
            os.close(file)
        self._count(requests=1, bytes_fetched=len(data))
        return data

    def info(self, name: str) -> Entry:
        about = os.stat(os.path.join(self._root, name))
        if stat.S_ISDIR(about.st_mode):
            raise IsADirectoryError("it is a folder")
        return Entry(name, about.st_size, about.st_mtime)

    def last_seen(self, name: str) -> tuple[int, str] | None:
        try:
            entry = self.info(name)
        except OSError:
            return None
        return entry.size, str(entry.modified)

    def put(self, name: str, data: bytes | memoryview, claim: str | None) -> None:
        path = os.path.join(self._root, name)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise OSError(errno.EINVAL, "a file stands where a folder is needed") from None
        partial = partial_name(path)
        try:
            with open(partial, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # After a power cut, no index may name a shard that never reached the disk.
            (_rename_exclusively if claim else os.replace)(partial, path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(partial)

    def find(self, folder: str) -> list[Entry]:
        entries = []
        for parent, _, names in os.walk(os.path.join(self._root, folder), onerror=_raise_unless_absent):
            for name in names:
                with suppress(FileNotFoundError):  # Another writer's partial file, since renamed.
                    entries.append(self.info(os.path.relpath(os.path.join(parent, name), self._root)))
        return entries

    def delete(self, name: str) -> None:
        os.unlink(os.path.join(self._root, name))


def _rename_exclusively(partial: str, path: str) -> None:
    try:
        os.link(partial, path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # Mounted buckets and FAT have no hard links, and so nothing better than to look first.
        if os.path.lexists(path):
            raise FileExistsError(path) from None
        os.replace(partial, path)


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error
