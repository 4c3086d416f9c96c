"""From a row's number to its file, for data that is read where it lies."""

import zlib
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import msgpack


class FileRows(NamedTuple):
    """The rows of one file."""

    first: int  # The number of its first row.
    url: str  # Safe to print.
    noun: str  # What its rows are counted as: a "row" from 0, or a "line" or a "sample" from 1.
    section_rows: int = 0  # If it is cut into sections, each is given so many numbers,
    section_bytes: int = 0  # and holds the lines that begin in so many bytes.


class FileMap:
    """It travels to workers with every span, so it is kept packed, and is unpacked only for an error."""

    def __init__(self, files: Sequence[FileRows]) -> None:
        self._packed = zlib.compress(msgpack.packb(files, unicode_errors="surrogateescape"), 1)

    def locate(self, row: int) -> str:
        files = msgpack.unpackb(zlib.decompress(self._packed), unicode_errors="surrogateescape")
        file = FileRows(*files[bisect_right(files, row, key=lambda file: file[0]) - 1])
        section, number = divmod(row - file.first, file.section_rows) if file.section_rows else (0, row - file.first)
        after = f" after byte {section * file.section_bytes}" if section else ""
        return f"{file.noun} {number + (file.noun != 'row')}{after} of {file.url}"
