"""Stretches of stored files as Python files, fetched ahead of a reader that moves forward."""

import io
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

PIECE_BYTES = 1 << 20
PIECE_UNIT = 64 << 10  # Indexes store a hash for each so many bytes, so it is part of the format.
_PIECES_AHEAD = 3
_UNPLANNED_BYTES = 256 << 10


class Files(ABC):
    """Some files by number, and the way in which their bytes are checked."""

    @abstractmethod
    def fetch(self, extents: Collection[tuple[int, int, int]]) -> Iterator[memoryview]:
        """The bytes of each (file, start, stop). From a remote store they are fetched together, from now on."""

    @abstractmethod
    def limit(self, file: int, stop: int) -> int:
        """How far a reader may stray that was to end at ``stop``."""


class Extent:
    """Bytes [start, stop) of a file, fetched a few pieces ahead of a reader that moves forward.

    Other bytes of the file can be read too, at the cost of waiting for them.
    """

    def __init__(self, files: Files, file: int, start: int, stop: int, piece: int = PIECE_BYTES) -> None:
        self._files, self._file, self.start, self._stop, self._piece = files, file, start, stop, piece
        self._data, self._data_start = memoryview(b""), start
        self._ahead: deque[Iterator[memoryview]] = deque()  # The pieces from the end of ``_data`` up to ``_planned``.
        self._planned, self._limit = start, files.limit(file, stop)
        self._passed: list[memoryview] | None = None  # Pieces that will be read again.
        self._plan()

    @classmethod
    def holding(cls, files: Files, file: int, start: int, data: memoryview) -> "Extent":
        """One whose bytes are at hand."""
        extent = cls(files, file, start, start)
        extent._data, extent._planned = data, start + len(data)
        extent._limit = files.limit(file, extent._planned)
        return extent

    def read(self, position: int, size: int) -> memoryview:
        """At most ``size`` bytes, and at least one unless the position is beyond the limit."""
        if position >= self._limit:
            return memoryview(b"")
        while not 0 <= position - self._data_start < len(self._data):
            end = self._data_start + len(self._data)
            if not end <= position < self._planned:
                self._ahead.clear()
                self._passed = None
                end = self._planned = position
                self._request(min(position + _UNPLANNED_BYTES, self._limit))
            if self._passed is not None:
                self._passed.append(self._data)
            self._data, self._data_start = next(self._ahead.popleft()), end
            self._plan()
        return self._data[position - self._data_start :][:size]

    @contextmanager
    def peeking(self) -> Iterator[None]:
        """What is read meanwhile is kept, to be read again without another request."""
        start, self._passed = self._data_start, []
        yield
        if self._passed:
            first, *later = [*self._passed, self._data]
            self._ahead.extendleft(iter([piece]) for piece in reversed(later))
            self._data, self._data_start = first, start
        self._passed = None

    def _plan(self) -> None:
        while len(self._ahead) < _PIECES_AHEAD and self._planned < self._stop:
            self._request(min(self._planned + self._piece, self._stop))

    def _request(self, stop: int) -> None:
        self._ahead.append(self._files.fetch([(self._file, self._planned, stop)]))
        self._planned = stop


class ExtentFile(io.RawIOBase):
    """A file of ``size`` bytes. Each read goes to the extent that begins last before it."""

    def __init__(self, extents: Sequence[Extent], size: int) -> None:
        self._extents, self._size, self._position = sorted(extents, key=lambda extent: extent.start), size, 0
        self._starts = [extent.start for extent in self._extents]

    @contextmanager
    def peeking(self) -> Iterator[None]:
        with ExitStack() as stack:
            for extent in self._extents:
                stack.enter_context(extent.peeking())
            yield

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = int(offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        data = self._next(len(view))
        view[: len(data)] = data
        return len(data)

    def read(self, size: int = -1) -> bytes:
        """Unlike most raw streams, this gives all that is asked for, as Arrow expects."""
        pieces, left = [], self._size if size < 0 else size
        while left and (piece := self._next(left)):
            pieces.append(piece)
            left -= len(piece)
        return b"".join(pieces)

    def _next(self, size: int) -> memoryview:
        if self._position >= self._size or not size:
            return memoryview(b"")
        data = self._extents[max(bisect_right(self._starts, self._position) - 1, 0)].read(self._position, size)
        self._position += len(data)
        return data
