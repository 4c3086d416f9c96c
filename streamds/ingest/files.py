"""A user's source file: where it is, whether it has changed, and its bytes with any compression undone."""

import bz2
import gzip
import io
import lzma
import os
import posixpath
import re
import tarfile
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, cast

import pyarrow as pa
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from streamds.arguments import describe_size
from streamds.errors import StreamdsError
from streamds.storage import filesystem, redact
from streamds.storage.redaction import scrub

# Real text shrinks 3 to 50 times. A file is refused once it has grown past both of these.
MAX_EXPANSION = 500
FREE_EXPANSION = 256 << 20

_COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz|lz4)$", re.IGNORECASE)
_DECOMPRESSORS: list[tuple[re.Pattern[bytes], Any]] = [
    (re.compile(rb"\x1f\x8b\x08"), gzip.open),
    (re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)"), bz2.open),
    (re.compile(rb"\xfd7zXZ\x00"), lzma.open),
    # Arrow's streams fail on a frame that is cut short, where zstandard's end early in silence.
    (re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), lambda raw: pa.CompressedInputStream(raw, "zstd")),
    (re.compile(rb"\x04\x22\x4d\x18"), lambda raw: pa.CompressedInputStream(raw, "lz4")),
]
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, pa.ArrowException)
_CLIENTS = ("aiohttp", "botocore", "gcsfs", "azure", "httpx", "huggingface_hub", "fsspec")


def is_local(fs: AbstractFileSystem) -> bool:
    return isinstance(fs, LocalFileSystem)


@contextmanager
def reading(url: str, fs: AbstractFileSystem, verb: str = "read") -> Iterator[None]:
    """Words the many ways in which a file, an archive or a server fails. ``url`` may hold credentials."""
    try:
        yield
    except Exception as error:
        # Clients of the web and of clouds raise errors of their own, which are not always an OSError.
        remote = type(error).__module__.startswith(_CLIENTS)
        if not remote and not isinstance(error, _READ_ERRORS):
            raise
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        reason = "it is not there" if isinstance(cause, FileNotFoundError) else getattr(cause, "strerror", None)
        may_pass = remote or getattr(error, "errno", None) or isinstance(error, ConnectionError | TimeoutError)
        reason = scrub(reason or str(cause) or type(cause).__name__, url, fs.storage_options)
        raise (Interrupted if may_pass else StreamdsError)(f"{redact(url)} cannot be {verb}: {reason}") from None


@contextmanager
def replacing(url: str, storage_options: dict[str, Any] | None) -> Iterator[IO[bytes]]:
    """A file that appears at ``url`` only if the block ends cleanly. A remote file would be published half written."""
    fs, path = filesystem(url, storage_options)
    folder = os.path.dirname(path) if is_local(fs) else tempfile.gettempdir()
    partial = os.path.join(folder, f".{uuid.uuid4().hex}.partial")
    try:
        with reading(url, fs, "written"):
            os.makedirs(folder, exist_ok=True)
            with open(partial, "wb") as file:
                yield file
            (os.replace if is_local(fs) else fs.put_file)(partial, path)
    finally:
        with suppress(OSError):
            os.remove(partial)


class Interrupted(StreamdsError):
    """A failure that is not the data's fault. The work done so far is kept for the next run."""


def without_compression(name: str) -> str:
    return _COMPRESSED_SUFFIX.sub("", name)


def suffix_of(name: str) -> str:
    """``".jsonl"`` for ``"a/B.JSONL.gz"``."""
    return posixpath.splitext(without_compression(name))[1].lower()


@dataclass(frozen=True)
class SourceFile:
    fs: AbstractFileSystem
    path: str
    name: str  # Relative to what the user named. Row identities follow from it.
    size: int
    stamp: str | None  # Changes when the contents do. None if the filesystem offers nothing of the kind.
    member: str | None = None  # The name inside the zip archive at ``path``.

    @property
    def url(self) -> str:
        """Safe to print."""
        return redact(self._location)

    @property
    def _location(self) -> str:
        path = self.path if is_local(self.fs) else self.fs.unstrip_protocol(self.path)
        return f"{path}/{self.member}" if self.member else path

    @property
    def is_packed(self) -> bool:
        """Whether its name suggests that it holds several times its size."""
        return self.member is not None or self.name != without_compression(self.name) or self.name.endswith(".parquet")

    @contextmanager
    def open(self, archive: zipfile.ZipFile | None = None) -> Iterator[IO[bytes]]:
        """The contents, decompressed. The stream is seekable only where seeking is cheap."""
        with reading(self._location, self.fs), ExitStack() as stack:
            if self.member is None:
                stream = stack.enter_context(self._open_stored())
            else:
                archive = archive or stack.enter_context(zipfile.ZipFile(stack.enter_context(self._open_stored())))
                stream = self._limited(stack.enter_context(self._open_member(archive)))
            magic = stream.peek(10)[:10]
            for pattern, decompress in _DECOMPRESSORS:
                if pattern.match(magic):
                    stream = self._limited(stack.enter_context(decompress(stream)))
                    break
            yield stream

    def read(self, limit: int, archive: zipfile.ZipFile | None = None) -> bytes:
        with self.open(archive) as stream:
            return read_at_most(stream, limit, self.url)

    def _open_stored(self) -> io.BufferedReader:
        if is_local(self.fs):
            return open(self.path, "rb")
        return io.BufferedReader(_Remote(self.fs.open(self.path, "rb", block_size=4 << 20)))

    def _open_member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        try:
            return archive.open(cast(str, self.member))
        except (RuntimeError, KeyError) as error:  # A password, a method that Python lacks, or a replaced archive.
            raise StreamdsError(f"{self.url} cannot be read: {error}. Unpack the archive first.") from None

    def _limited(self, stream: Any) -> io.BufferedReader:
        return io.BufferedReader(_Expanded(stream, self))


def read_at_most(stream: IO[bytes], limit: int, what: str) -> bytes:
    """All of ``stream``, which is to become one row."""
    parts: list[bytes] = []
    size = 0
    while part := stream.read(1 << 20):
        size += len(part)
        if size > limit:
            raise StreamdsError(f"{what} {too_large(limit)}")
        parts.append(part)
    return b"".join(parts)


def too_large(limit: int) -> str:
    return f"is larger than {describe_size(limit)}, the limit for one row. If that is meant, raise --max-row-size."


def with_archives(files: Iterable[SourceFile]) -> Iterator[tuple[SourceFile, zipfile.ZipFile | None]]:
    """Each file with its archive open, so that an archive's directory is read once and not once a member."""
    with ExitStack() as stack:
        path, archive = None, None
        for file in files:
            if file.member is not None and file.path != path:
                stack.close()
                path, archive = (
                    file.path,
                    stack.enter_context(zipfile.ZipFile(stack.enter_context(file._open_stored()))),
                )
            yield file, archive if file.member else None


class _Expanded(io.RawIOBase):
    """A decompressing stream that stops a decompression bomb."""

    def __init__(self, stream: Any, file: SourceFile) -> None:
        self._stream, self._file = stream, file
        self._left = max(FREE_EXPANSION, MAX_EXPANSION * file.size)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        self._left -= count
        if self._left < 0:
            raise StreamdsError(
                f"{self._file.url} expands to more than {MAX_EXPANSION} times its size, as real data does not. "
                "If you trust it, decompress it first."
            )
        return count


class _Remote(io.RawIOBase):
    """Any fsspec file as a raw stream with a position of its own. Some filesystems hand all readers one object."""

    def __init__(self, file: Any) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return bool(self._file.seekable())

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self._file.seek(0, io.SEEK_END)
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if isinstance(self._file, io.BytesIO):
            data = self._file.getbuffer()[self._position : self._position + len(buffer)]
        else:
            if self._file.tell() != self._position:
                self._file.seek(self._position)
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()
