"""The files that a dataset's rows name by their paths."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from streamds.errors import NoRowAtFault, StreamdsError
from streamds.storage.faults import Missing
from streamds.storage.redaction import redact
from streamds.storage.store import Store

_LARGEST_FILE = 1 << 30
_URL = re.compile(r"^\w[\w+.-]*:(//|:)")


@dataclass(frozen=True)
class Folder:
    """Where paths in rows start from. Anyone may have written the rows, so a path may not leave it unless allowed."""

    root: str | Store  # A folder of this machine, or a remote one.
    allow_outside: bool

    @classmethod
    def around(cls, url: str, store: Store | None, allow_outside: bool) -> "Folder | None":
        """The folder of what ``open`` was given: itself, or the one that holds the file or the pattern."""
        path = re.sub(r"^(file|local)://", "", url)
        if _URL.match(path):
            return None if store is None else cls(store, allow_outside)
        path = os.path.abspath(os.path.expanduser(path))
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        return cls(os.path.realpath(path), allow_outside)

    def read(self, path: str) -> bytes:
        """Raises ValueError or OSError if the path is at fault."""
        if _URL.match(path):
            raise ValueError(
                f"it is the URL {redact(path)}, and none is ever fetched. Download it, and store its bytes"
            )
        if isinstance(self.root, str):
            file = Path(self.root, path).resolve()  # A link may lead outside, too.
            is_inside = file.is_relative_to(self.root)
        else:
            file = Path(path)
            is_inside = not (file.is_absolute() or ".." in file.parts)
        if not (is_inside or self.allow_outside):
            raise ValueError(
                f"{path!r} is outside the dataset. If you trust the dataset, open it with allow_outside=True"
            )
        if isinstance(self.root, str) or file.is_absolute():
            if not file.is_file():
                raise ValueError(f"there is no file {file}")
            return file.read_bytes()
        if not is_inside or re.search(r"://|::|\\|\0", path):
            raise ValueError(f"{redact(path)!r} is no path under {self.root.url}")
        try:
            return self.root.read(file.as_posix(), limit=_LARGEST_FILE)
        except Missing:
            raise ValueError(f"there is no file {self.root.locate(path)}") from None
        except StreamdsError as error:
            raise NoRowAtFault(str(error)) from error
