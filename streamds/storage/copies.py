"""The converted copies in a disk cache: a folder each, named SOURCE-CONTENTS by two hashes.

Whoever reads or writes a copy holds a shared lock on a file beside it, which the kernel frees when the process ends.
Only a copy that nobody holds is ever removed.
"""

import fcntl
import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path


class Copies:
    """One user's copies. They are not shared, since another user may not be allowed to read the source."""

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
