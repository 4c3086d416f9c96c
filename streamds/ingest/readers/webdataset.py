"""WebDataset tars: neighbouring members that share a name up to its first dot are one row, a column a suffix."""

import gzip
import io
import json
import posixpath
import re
import struct
import tarfile
from collections.abc import Callable, Iterator
from itertools import chain, groupby, islice
from typing import Any, NamedTuple, Self

import msgpack
import numpy as np

from streamds.errors import StreamdsError
from streamds.ingest.compression import TAR_BLOCK, TAR_RECORD, zeros_at
from streamds.ingest.files import suffix_of, too_large
from streamds.ingest.readers.base import MIB, Reader, Report, Rows, from_sized, gather

_TABLES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow")
_LONG_HEADERS = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE, b"L", b"K")

_LOOKED_AHEAD = 16
_PAPERWORK = re.compile(
    r"(^|/)(?i:(readme|licen[cs]e|copying|changelog)(\.(txt|md|rst|html|pdf))?)$"
    r"|(^|[/._-])README([._-][^/]*)?$|(^|/)(__\w+__|__MACOSX)(/|$)"
)
_NO_DATA = "Members of tars passed over, as READMEs, __meta__ entries or files with no suffix: {}"
_DOTTED = (
    "Samples of tars with a dot in a column's name: {}. A key ends at the first dot, so members such as "
    "'take 2.0.mp3' and 'take 2.1.mp3' are one row. If they are several samples, rename them."
)
_UNLIKE = (
    "Samples of tars with other columns than their tar's first: {}. Members are one row only if they have the same "
    "folder and key and lie next to each other, as after tar --sort=name."
)


class TarSample(NamedTuple):
    """The members of one row, not yet decoded."""

    key: str
    parts: list[tuple[str, bytes]]  # The suffix and the contents of each.
    remarks: list[str]  # Keys of ``Report.counts``, on it and on the members that were passed over around it.


class _Member(NamedTuple):
    key: str
    suffix: str
    data: bytes


class _Archives(tarfile.TarFile):
    """Tars end to end. Each ends with two blocks of zeros, and as many more as fill its last record.

    Any other run of zeros is a hole, or the part of a download that never came.
    """

    start = 0  # Of the current tar.
    zeros = range(0)  # The offsets of those since the last header.

    def check_zeros(self, is_last: bool) -> None:
        count, length = len(self.zeros), self.zeros.stop - self.start
        if is_last and not self.start:  # A tar that stands alone may have larger records, as after tar -b 128.
            is_end = count < 2 * TAR_BLOCK + max(TAR_RECORD, min(length & -length, self.zeros.start, MIB))
        else:
            is_end = count == 2 * TAR_BLOCK or (length % TAR_RECORD == 0 and 0 < count - 2 * TAR_BLOCK < TAR_RECORD)
        if not (count and is_end):
            raise tarfile.ReadError(zeros_at(self.zeros.start, count) if count else "it is cut short")
        self.start, self.zeros = self.zeros.stop, range(0)


class _CheckedHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive, which would lose rows in silence."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                archive.zeros = range(archive.offset - len(archive.zeros), archive.offset + TAR_BLOCK)
            elif type(error).__name__ != "EmptyHeaderError":
                raise tarfile.ReadError(f"it is cut short, damaged or not a tar file ({error})") from None
            raise

    def _proc_member(self, archive: _Archives) -> object:
        if archive.zeros:
            archive.check_zeros(is_last=False)
        if self.size < 0 or (self.type in _LONG_HEADERS and self.size > MIB):
            raise tarfile.ReadError("a header is of an impossible size")
        return super()._proc_member(archive)  # type: ignore[misc]


class TarSamples(Reader):
    place_name = "sample"

    def chunks(self) -> Iterator[tuple[list[TarSample], int]]:
        return gather(self._samples(), self.chunk_size)

    def records(self, chunk: list[TarSample]) -> tuple[np.ndarray, np.ndarray]:
        sizes = [TAR_BLOCK + sum(len(data) for _, data in sample.parts) for sample in chunk]
        return np.array(sizes), np.zeros(len(chunk), bool)

    def _samples(self) -> Iterator[tuple[TarSample, int]]:
        """Each sample with its size. A sample ends where the next begins, so no remark comes after the last."""
        remarks: list[str] = []
        first: set[str] | None = None
        for key, members in groupby(self._data_members(remarks), lambda member: member.key):
            parts, size = [], 0
            for _, suffix, data in members:
                parts.append((suffix or "data", data))
                size += len(data) + 100
                self._check_size(key, size)
            suffixes = {suffix.removesuffix(".gz") for suffix, _ in parts}
            first = first or suffixes
            remarks += [_DOTTED] if any("." in suffix for suffix in suffixes) else []
            remarks += [_UNLIKE] if suffixes != first else []
            yield TarSample(key, parts, remarks.copy()), size
            remarks.clear()

    def _data_members(self, remarks: list[str]) -> Iterator[_Member]:
        """The members that belong to samples. For each other one, ``remarks`` gains a sentence."""
        # WebDataset skips members with no suffix. In a tar that begins with no others, they are the data all the same.
        members, ahead, needs_suffix = self._members(remarks), [], False
        for member in islice(members, _LOOKED_AHEAD):
            ahead.append(member)
            if needs_suffix := bool(member.suffix):
                break
        for member in chain(ahead, members):
            if needs_suffix and not member.suffix:
                remarks.append(_NO_DATA)
            else:
                yield member

    def _members(self, remarks: list[str]) -> Iterator[_Member]:
        with self.file.open() as stream:
            archive = _Archives.open(fileobj=stream, mode="r|", tarinfo=_CheckedHeader, ignore_zeros=True)
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would remember every header.
                folder, name = posixpath.split(member.name.removeprefix("./"))
                if member.isdir() or name.startswith("."):
                    continue
                if _PAPERWORK.search(member.name):
                    remarks.append(_NO_DATA)
                    continue
                self._check(member)
                stem, _, suffix = name.partition(".")
                key = posixpath.join(folder, stem)
                self._check_size(key, member.size)
                contents = archive.extractfile(member)
                assert contents is not None  # It was checked to be a file.
                yield _Member(key, suffix.lower(), contents.read())
            archive.check_zeros(is_last=True)

    def _check_size(self, key: str, size: int) -> None:
        if size > self.options.row_limit:
            raise StreamdsError(f"{self.file.url}: the sample {key!r} {too_large(self.options.row_limit)}")

    def _check(self, member: tarfile.TarInfo) -> None:
        if not member.isfile():
            raise StreamdsError(
                f"{self.file.url}: {member.name} is a link or a device, not a file. Make the archive again with "
                "tar --dereference --hard-dereference."
            )
        if suffix_of(member.name) in _TABLES and not self.options.format:
            raise StreamdsError(
                f"{self.file.url} holds {member.name}, so it seems to be an archive of data files. Unpack it first, or "
                "give --format webdataset to make each member a value."
            )

    def parse(self, chunk: list[TarSample], report: Report) -> Iterator[Rows]:
        return from_sized(self._rows(chunk, report), self.chunk_size, report)

    def _rows(self, chunk: list[TarSample], report: Report) -> Iterator[tuple[int, dict[str, object], int]]:
        for place, (key, parts, remarks) in zip(report.advance(len(chunk)), chunk, strict=True):
            report.counts.update(remarks)
            row: dict[str, object] = {"__key__": key}
            size = 0
            try:
                for suffix, data in parts:
                    name = suffix.removesuffix(".gz")
                    if name != suffix:
                        with gzip.open(io.BytesIO(data)) as packed:
                            data = packed.read(self.options.row_limit + 1)
                    size += len(data)
                    if name in row or size > self.options.row_limit:
                        raise ValueError("it comes twice" if name in row else f"it {too_large(self.options.row_limit)}")
                    row[name] = _DECODERS.get(name.rpartition(".")[2], bytes)(data)
            except Exception as error:  # Each decoder fails in ways of its own on damaged bytes.
                report.reject(place, f"{key}.{suffix} cannot be read: {str(error).rstrip('.')}.", key)
            else:
                yield place, row, size


def _npy(data: bytes) -> np.ndarray:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _tenbin(data: bytes) -> list[np.ndarray]:
    """Chunks, each a magic word, a length and bytes padded to 64. They alternate: an array's header, then its data."""
    chunks, offset = [], 0
    while offset < len(data):
        magic, length = struct.unpack_from("<8sQ", data, offset)
        if magic != b"~TenBin~" or offset + 16 + length > len(data):
            raise ValueError("it is not in the tenbin format")
        chunks.append(data[offset + 16 : offset + 16 + length])
        offset += 16 + length + -length % 64
    arrays = []
    for header, values in zip(chunks[::2], chunks[1::2], strict=True):
        dtype, _, dimensions = struct.unpack_from("<8s8sq", header)
        if not re.fullmatch(rb"[fiu][1248]\0*", dtype):
            raise ValueError(f"{dtype!r} is not a tenbin type")
        shape = np.frombuffer(header, "<i8", dimensions, 24)
        arrays.append(np.frombuffer(values, "<" + dtype[:2].decode()).reshape(shape))
    return arrays


# Any other suffix stays bytes: images, audio, and pickles, which would run code if they were loaded.
_DECODERS: dict[str, Callable[[bytes], object]] = {
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("cls", "cls2", "index", "inx"), int),
    **dict.fromkeys(("json", "jsn"), json.loads),
    **dict.fromkeys(("mp", "msg", "msgpack"), lambda data: msgpack.unpackb(data, strict_map_key=False)),
    **dict.fromkeys(("ten", "tb"), _tenbin),
    "npy": _npy,
}
