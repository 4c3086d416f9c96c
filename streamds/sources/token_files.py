"""The layouts of files of token ids: Megatron's indexed pairs, and flat files with or without NumPy's header."""

import io
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import DTypeLike

from streamds.arguments import whole_number
from streamds.errors import StreamdsError
from streamds.sources.fetching import FileSet
from streamds.storage import Damaged

_INDEX_HEADER = struct.Struct("<9sQBQQ")  # A signature, the version, the type, and the counts of the two tables.
_INDEX_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_HEAD_BYTES = 4096
_LLM_C = {struct.pack("<i", 20240520): "uint16", struct.pack("<i", 20240801): "uint32"}  # By the first four bytes.


@dataclass(frozen=True)
class TokenOptions:
    """How flat files are read: see ``open_tokens``."""

    dtype: np.dtype | None
    length: int | None
    offset: int

    @classmethod
    def of(cls, dtype: DTypeLike | None, length: int | None, offset: int) -> "TokenOptions":
        kind = None
        with suppress(TypeError):
            kind = np.dtype(dtype)
        if dtype is not None and (kind is None or kind.kind not in "iu"):
            raise StreamdsError(f'dtype must be one of NumPy\'s integer types, such as "uint16", not {dtype!r}.')
        length = None if length is None else whole_number("length", length, 1)
        return cls(None if dtype is None else kind, length, whole_number("offset", offset))


@dataclass(frozen=True)
class Flat:
    """The bytes from ``start`` to ``stop`` of a file, as rows of ``length`` ids."""

    file: int
    dtype: np.dtype
    rows: int
    start: int
    stop: int
    length: int

    def bounds(self, files: FileSet, ranges: Sequence[range]) -> Iterator[np.ndarray]:
        """For each range of rows, the bytes of ``file`` at which they begin, and at which the last one ends."""
        for rows in ranges:
            places = np.arange(rows.start, rows.stop + 1) * self.length * self.dtype.itemsize
            yield np.minimum(self.start + places, self.stop)


@dataclass(frozen=True)
class Indexed:
    """Megatron's pair. A row is a document, which is one sequence or, where sentences were split, several.

    After its header, ``index`` holds each sequence's length as int32, each one's first byte in ``file`` as int64, and
    as int64 each document's first sequence, followed by the number of sequences.
    """

    file: int
    dtype: np.dtype
    rows: int
    index: int
    sequences: int

    def bounds(self, files: FileSet, ranges: Sequence[range]) -> Iterator[np.ndarray]:
        """As for ``Flat``. Only the part of the index that is asked for is read, and it is checked as it is."""
        count, size = self.sequences, files.files[self.file].size
        firsts = list(self._table(files, 12 * count, "<i8", [(rows.start, rows.stop + 1) for rows in ranges]))
        for rows, own in zip(ranges, firsts, strict=True):
            is_in_order = (np.diff(own, prepend=0, append=count) >= 0).all()
            if not is_in_order or (not rows.start and own[0]) or (rows.stop == self.rows and own[-1] != count):
                raise self._disagrees(files, f"the documents from {rows.start:,} on do not follow one another")
        lengths = self._table(files, 0, "<i4", [(int(own[0]), int(own[-1])) for own in firsts])
        starts = self._table(files, 4 * count, "<i8", [(int(own[0]), min(int(own[-1]) + 1, count)) for own in firsts])
        for rows, own, ids, places in zip(ranges, firsts, lengths, starts, strict=True):
            places = np.append(places, size) if own[-1] == count else places
            fits = np.array_equal(np.diff(places), ids.astype(np.int64) * self.dtype.itemsize) and (ids >= 0).all()
            if not fits or places[0] < 0 or places[-1] > size or (not own[0] and places[0]):
                raise self._disagrees(files, f"the documents from {rows.start:,} on do not fit its {size:,} bytes")
            yield places[own - own[0]]

    def _table(self, files: FileSet, start: int, dtype: str, ranges: list[tuple[int, int]]) -> Iterator[np.ndarray]:
        start, width = _INDEX_HEADER.size + start, np.dtype(dtype).itemsize
        pieces = files.fetch([(self.index, start + low * width, start + high * width) for low, high in ranges])
        return (np.frombuffer(piece, dtype) for piece in pieces)

    def _disagrees(self, files: FileSet, how: str) -> StreamdsError:
        index, data = files.files[self.index].url, files.files[self.file].url
        return Damaged(f"{index} disagrees with {data}: {how}. Copy both again, from the same preprocessing run.")


def read_index(files: FileSet, file: int, index: int, options: TokenOptions) -> Indexed:
    url, size, head = files.files[index].url, files.files[index].size, _head(files, index)
    signature, version, code, sequences, documents = _INDEX_HEADER.unpack_from(head.ljust(_INDEX_HEADER.size))
    if (signature, version) != (b"MMIDIDX\0\0", 1):
        raise StreamdsError(f"{url} is no index of Megatron's: it does not begin with MMIDIDX and version 1.")
    tables = 12 * sequences + 8 * documents
    if size - _INDEX_HEADER.size not in (tables, tables + sequences):  # A multimodal one adds a byte a sequence.
        raise Damaged(f"{url} has {size:,} bytes, which does not fit its {sequences:,} sequences. Copy it again.")
    if code not in _INDEX_TYPES:
        raise StreamdsError(f"{url} indexes values of Megatron's type {code}, which are no token ids.")
    indexed = Indexed(
        file, _agreed(url, np.dtype(_INDEX_TYPES[code]), options), max(documents - 1, 0), index, sequences
    )
    if not indexed.rows and files.files[file].size:
        raise indexed._disagrees(files, "it lists no documents")
    return indexed


def read_flat(files: FileSet, file: int, options: TokenOptions) -> Flat:
    url, size, head = files.files[file].url, files.files[file].size, _head(files, file)
    dtype, length, start = options.dtype, options.length, options.offset
    if head.startswith(np.lib.format.MAGIC_PREFIX):  # The name does not tell: OLMo's .npy files have no header.
        dtype, shape, start = _numpy_header(url, head, size)
        dtype, length = _agreed(url, dtype, options), length or (shape[-1] if len(shape) > 1 else None)
    elif head[:4] in _LLM_C and not start:
        raise StreamdsError(f'{url} has the header of llm.c. Pass dtype="{_LLM_C[head[:4]]}", offset=1024 and length=.')
    if dtype is None:
        raise StreamdsError(
            f"{url} has neither a header nor an .idx beside it to tell the type of its ids. Pass the dtype that it was "
            'written with, as in open_tokens(url, dtype="uint16", length=2048).'
        )
    if size < start or (size - start) % dtype.itemsize:
        after = f" after offset={start}" if start else ""
        raise StreamdsError(
            f"{url} has {size:,} bytes, which{after} is no multiple of the size of {dtype.name}. Check dtype= and "
            "offset=, or copy the file again."
        )
    if length is None:
        raise StreamdsError(f"{url} does not say where its rows end. Pass the ids in a row, as in length=2048.")
    return Flat(file, dtype, -(-(size - start) // (length * dtype.itemsize)), start, size, length)


def part_sizes(layout: Flat | Indexed, files: FileSet, parts: int) -> list[tuple[range, int]]:
    """The rows in so many equal ranges, each with its bytes. Only the first and the last row of each are looked up."""
    ranges = [range(*ends) for ends in pairwise(layout.rows * part // parts for part in range(parts + 1))]
    ends = list(layout.bounds(files, [end for rows in ranges for end in (rows[:1], rows[-1:])]))
    return [(rows, int(last[1] - first[0])) for rows, first, last in zip(ranges, ends[::2], ends[1::2], strict=True)]


def _head(files: FileSet, number: int) -> bytes:
    file = files.files[number]
    if file.is_compressed or file.member is not None:
        raise StreamdsError(f"{file.url} is compressed, so its tokens cannot be read where they lie. Unpack it first.")
    head = b"".join(files.fetch([(number, 0, min(file.size, _HEAD_BYTES))]))
    if head.startswith(b"version https://git-lfs"):
        raise StreamdsError(f"{file.url} is only a pointer to a file in Git LFS. Run `git lfs pull` first.")
    return head


def _numpy_header(url: str, head: bytes, size: int) -> tuple[np.dtype, tuple[int, ...], int]:
    """The array's type and shape, and where its values begin."""
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0
        shape, by_columns, dtype = read(stream)
    except ValueError as error:
        raise Damaged(f"{url} has a damaged header ({error}). Copy it again.") from None
    if dtype.kind not in "iu" or (by_columns and len(shape) > 1):
        held = "Python objects, which are never unpickled" if dtype.hasobject else dtype.name
        raise StreamdsError(
            f"{url} holds {held}{', column by column' * by_columns}. Save the ids as one array of integers in C order."
        )
    if size - stream.tell() != np.prod(shape, dtype=np.int64) * dtype.itemsize:
        raise Damaged(f"{url} has {size:,} bytes, which does not fit its shape {shape}. Copy it again.")
    return dtype, shape, stream.tell()


def _agreed(url: str, stored: np.dtype, options: TokenOptions) -> np.dtype:
    if options.dtype is not None and options.dtype.name != stored.name:
        raise StreamdsError(f"{url} says that its ids are {stored.name}, not {options.dtype.name}. Leave dtype= out.")
    return stored
