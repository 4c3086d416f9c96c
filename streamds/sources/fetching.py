"""The bytes of listed files, fetched ahead of need and checked to be of the files as they were listed."""

import io
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import TYPE_CHECKING

from streamds.errors import StreamdsError
from streamds.ingest.files import SourceFile
from streamds.storage import Damaged, Missing, Range, Store

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

PIECE_BYTES = 1 << 20
_PIECES_AHEAD = 3
_UNPLANNED_BYTES = 256 << 10


class FileSet:
    """Some files of one store, by number. ``is_pinned`` says that they cannot change, as at a commit of the Hub."""

    def __init__(self, store: Store, files: Sequence[SourceFile], names: Sequence[str], is_pinned: bool) -> None:
        self.store, self.files, self._names, self._is_pinned = store, files, names, is_pinned

    def fetch(self, extents: Sequence[tuple[int, int, int]]) -> Iterator[memoryview]:
        """The bytes of each (file, start, stop). From a remote store they are fetched together, from now on."""
        ranges = [
            Range(
                self._names[file],
                start,
                stop,
                key=self.files[file].stamp and f"{self.files[file].stamp} {start} {stop}",
            )
            for file, start, stop in extents
        ]
        return self._checked([file for file, _, _ in extents], self.store.read_ranges(ranges))

    def check(self, number: int, surely: bool = False) -> None:
        """Refuse a file that is no longer as it was listed. Unless ``surely``, only if it takes no request to tell."""
        if self._is_pinned:
            return
        file, name = self.files[number], self._names[number]
        try:
            size, stamp = self.store.last_seen(name) or (self.store.info(name).size if surely else file.size, "")
        except Missing:
            raise self._gone(number) from None
        if size != file.size:
            raise self.changed(number, f"it had {file.size:,} bytes, and now has {size:,}")
        if file.stamp and stamp not in file.stamp:
            raise self.changed(number, "it was written again")

    def changed(self, number: int, how: str) -> StreamdsError:
        return Damaged(
            f"{self.files[number].url} has changed since it was opened: {how}. Put it back, or open the data again."
        )

    def _gone(self, number: int) -> StreamdsError:
        return Missing(
            f"{self.files[number].url} has vanished since it was opened. Put it back, or open the data again."
        )

    def _checked(self, files: list[int], pieces: Iterator[memoryview]) -> Iterator[memoryview]:
        for file, following in zip_longest(files, files[1:]):
            try:
                piece = next(pieces)
            except Missing:
                raise self._gone(file) from None
            except Damaged:
                self.check(file, surely=True)
                raise self.changed(file, "it is cut short") from None
            if file != following:
                self.check(file)
            yield piece


class Extent:
    """Bytes [start, stop) of a file, fetched a few pieces ahead of a reader that moves forward.

    Other bytes of the file can be read too, at the cost of waiting for them.
    """

    def __init__(self, files: FileSet, file: int, start: int, stop: int, piece: int = PIECE_BYTES) -> None:
        self._files, self._file, self.start, self._stop, self._piece = files, file, start, stop, piece
        self._data, self._data_start = memoryview(b""), start
        self._ahead: deque[Iterator[memoryview]] = deque()  # The pieces from the end of ``_data`` up to ``_planned``.
        self._planned = start
        self._passed: list[memoryview] | None = None  # Pieces that will be read again.
        self._plan()

    @classmethod
    def holding(cls, files: FileSet, file: int, start: int, data: memoryview) -> "Extent":
        """One whose bytes are at hand."""
        extent = cls(files, file, start, start)
        extent._data, extent._planned = data, start + len(data)
        return extent

    def read(self, position: int, size: int) -> memoryview:
        """At least one and at most ``size`` bytes, from a position inside the file."""
        while not 0 <= position - self._data_start < len(self._data):
            end = self._data_start + len(self._data)
            if not end <= position < self._planned:
                self._ahead.clear()
                self._passed = None
                end = self._planned = position
                self._request(min(position + _UNPLANNED_BYTES, self._files.files[self._file].size))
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
