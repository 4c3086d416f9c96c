"""From a row's number to its file."""

import zlib
from bisect import bisect_right
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol
from weakref import WeakValueDictionary

import msgpack


class FileRows(NamedTuple):
    """The rows of one file."""

    first: int  # The number of its first row.
    url: str  # Safe to print.
    noun: str  # What its rows are counted as: a "row" from 0, or a "line" or a "sample" from 1.
    section_rows: int = 0  # If it is cut into sections, each is given so many numbers,
    section_bytes: int = 0  # and holds the lines that begin in so many bytes.


class FileMap:
    """For data that is read where it lies. It travels to workers with every span, so it is kept packed."""

    def __init__(self, files: Sequence[FileRows]) -> None:
        self._packed = zlib.compress(msgpack.packb(files, unicode_errors="surrogateescape"), 1)

    def find(self, row: int) -> tuple[FileRows, int, int]:
        """A row's file, its section, and its number in that section."""
        files = msgpack.unpackb(zlib.decompress(self._packed), unicode_errors="surrogateescape")
        file = FileRows(*files[bisect_right(files, row, key=lambda file: file[0]) - 1])
        section, number = divmod(row - file.first, file.section_rows) if file.section_rows else (0, row - file.first)
        return file, section, number

    def locate(self, row: int) -> str:
        file, section, number = self.find(row)
        after = f" after byte {section * file.section_bytes}" if section else ""
        return f"{file.noun} {number + (file.noun != 'row')}{after} of {file.url}"


class _Reader(Protocol):
    def place_of(self, row: int) -> tuple[str, int]: ...


class ReaderLink:
    """Leads from rows back to their reader, which can look up what a file map lacks.

    A reader may hold credentials or all of its data, so a pickle has only the key. In a process that has the same data
    open, that leads to the reader again.
    """

    _open: ClassVar[WeakValueDictionary[tuple[object, ...], "ReaderLink"]] = WeakValueDictionary()

    def __init__(self, key: tuple[object, ...]) -> None:
        self._key = key
        self.reader: _Reader | None = None

    @classmethod
    def of(cls, key: tuple[object, ...], reader: _Reader | None = None) -> "ReaderLink":
        link = cls._open.setdefault(key, cls(key))
        link.reader = reader or link.reader
        return link

    def __reduce__(self) -> tuple[object, ...]:
        return ReaderLink.of, (self._key,)
