"""Stretches of stored files as Python files, fetched ahead of a reader that moves forward."""

import io
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any

PIECE_BYTES = 1 << 20
PIECE_UNIT = 64 << 10  # Indexes store a hash for each so many bytes, so it is part of the format.
_PIECES_AHEAD = 3
_UNPLANNED_BYTES = 256 << 10

# Gives the checked bytes of each (number of a file, start, stop). A remote store is asked for them all at once.
Fetch = Callable[[Sequence[tuple[int, int, int]]], Iterator[memoryview]]


class Extent:
    """Bytes [start, stop) of a file, fetched a few pieces ahead. Its other bytes are fetched when they are read.

    ``held`` are bytes from ``start`` on that are at hand. If it ``is_bounded``, the file seems to have no others.
    """

    def __init__(
        self,
        fetch: Fetch,
        file: int,
        start: int = 0,
        stop: int = 0,
        piece: int = PIECE_BYTES,
        held: Any = b"",
        is_bounded: bool = False,
    ) -> None:
        self._fetch, self._file, self.start, self._stop, self._piece = fetch, file, start, stop, piece
        self._data, self._data_start = memoryview(held), start
        self._is_bounded = is_bounded
        self._pieces: dict[int, Iterator[memoryview]] = {}  # Those that have been asked for, by their starts.
        self._ask_from(start)

    def read(self, position: int, file_size: int, keep: bool) -> memoryview:
        """Some bytes from a position on. With ``keep`` they can be read again without another request."""
        if not 0 <= position - self._data_start < len(self._data):
            if self.start <= position < self._stop:
                start = position - (position - self.start) % self._piece
                self._ask_from(start)
                data = next(self._pieces.pop(start))
                self._ask_from(start + self._piece)
                if keep:
                    self._pieces[start] = iter([data])
                else:
                    self._pieces = {later: piece for later, piece in self._pieces.items() if later > start}
            elif self._is_bounded:
                return memoryview(b"")
            else:
                start, data = position, next(self._ask(position, _UNPLANNED_BYTES, file_size))
            self._data, self._data_start = data, start
        return self._data[position - self._data_start :]

    def _ask_from(self, first: int) -> None:
        for start in range(first, self._stop, self._piece)[:_PIECES_AHEAD]:
            if start not in self._pieces:
                self._pieces[start] = self._ask(start, self._piece, self._stop)

    def _ask(self, start: int, size: int, limit: int) -> Iterator[memoryview]:
        return self._fetch([(self._file, start, min(start + size, limit))])


class ExtentFile(io.RawIOBase):
    """A file of ``size`` bytes. Each read goes to the extent that begins last before it. Files may share extents."""

    def __init__(self, extents: Sequence[Extent], size: int, keep: bool = False) -> None:
        self._extents = sorted(extents, key=lambda extent: extent.start)
        self._size, self._keep, self._position = size, keep, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = int(offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read(self, size: int = -1) -> bytes:
        """Unlike most raw streams, this gives all that is asked for, as Arrow expects."""
        pieces, left = [], self._size if size < 0 else size
        while piece := self._next(left):
            pieces.append(piece)
            left -= len(piece)
        return b"".join(pieces)

    def _next(self, size: int) -> memoryview:
        if self._position >= self._size or not size:
            return memoryview(b"")
        extent = self._extents[max(bisect_right(self._extents, self._position, key=lambda each: each.start) - 1, 0)]
        data = extent.read(self._position, self._size, self._keep)[:size]
        self._position += len(data)
        return data
