"""A user's source file: where it is, whether it has changed, and its bytes with any compression undone."""

import io
import os
import posixpath
import re
import tarfile
import tempfile
import time
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, TypeVar

import pyarrow as pa
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from streamds.arguments import describe_size
from streamds.errors import StreamdsError
from streamds.ingest import compression
from streamds.storage import filesystem, redact
from streamds.storage.faults import Kind, diagnose
from streamds.storage.hub_files import HubFiles
from streamds.storage.redaction import scrub

T = TypeVar("T")

# Real text shrinks 3 to 50 times. A file is refused once it has grown past both of these.
MAX_EXPANSION = 500
FREE_EXPANSION = 256 << 20

_COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz|lz4)$", re.IGNORECASE)
_NO_TEXT = re.compile(rb"(?!\xff\xfe|\xfe\xff|PAR1).*[\x00-\x08]", re.DOTALL)
_READ_ERRORS = (OSError, zipfile.BadZipFile, tarfile.TarError, pa.ArrowException, *compression.ERRORS)
_PAUSES = (0.2, 1, 4)  # Seconds before each further try at a remote file.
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
def replacing(url: str, storage_options: dict[str, object] | None) -> Iterator[IO[bytes]]:
    """A file that appears at ``url`` only if the block ends cleanly. A remote file would be published half written."""
    fs, path = filesystem(url, storage_options)
    folder = os.path.dirname(path) if is_local(fs) else tempfile.gettempdir()
    unfinished = os.path.join(folder, f".{uuid.uuid4().hex}.partial")
    try:
        with reading(url, fs, "written"):
            os.makedirs(folder, exist_ok=True)
            with open(unfinished, "wb") as file:
                yield file
            (os.replace if is_local(fs) else fs.put_file)(unfinished, path)
    finally:
        with suppress(OSError):
            os.remove(unfinished)


def size_if_present(fs: AbstractFileSystem, path: str) -> int | None:
    """None only if the store says that there is no such file. fsspec's ``exists`` also says no when it fails."""
    try:
        return with_retries(lambda: fs.info(path))["size"] or 0
    except Exception as error:
        if diagnose(error).kind is Kind.MISSING:
            return None
        raise


def with_retries(request: Callable[[], T]) -> T:
    """Asks again after a fault that may pass. fsspec's client of the web never does."""
    for pause in _PAUSES:
        try:
            return request()
        except Exception as error:
            if diagnose(error).kind is not Kind.TRANSIENT:
                raise
        time.sleep(pause)
    return request()


class Interrupted(StreamdsError):
    """A failure that is not the data's fault. The work done so far is kept for the next run."""


def without_compression(name: str) -> str:
    return _COMPRESSED_SUFFIX.sub("", name)


def suffix_of(name: str) -> str:
    """``".jsonl"`` for ``"a/B.JSONL.gz"``."""
    return posixpath.splitext(without_compression(name))[1].lower()


@dataclass(frozen=True)
class SourceFile:
    """A file to convert, or a member of a zip archive."""

    fs: AbstractFileSystem
    path: str
    name: str  # Relative to what the user named. Row identities follow from it.
    size: int
    stamp: str | None  # Changes when the contents do. None if the filesystem offers nothing of the kind.
    member: str | None = None  # The name inside the zip archive at ``path``.
    archive_size: int = 0
    ranged: bool = True  # False if its server can only send it from the start.

    @property
    def stored_size(self) -> int:
        """Of what lies at ``path``."""
        return self.size if self.member is None else self.archive_size

    @property
    def url(self) -> str:
        """Safe to print."""
        return redact(self.location)

    @property
    def location(self) -> str:
        """Its path or URL, which may hold credentials."""
        path = self.path if is_local(self.fs) else self.fs.unstrip_protocol(self.path)
        return f"{path}/{self.member}" if self.member else path

    @property
    def is_compressed(self) -> bool:
        """By its name."""
        return self.name != without_compression(self.name)

    @property
    def is_packed(self) -> bool:
        """Whether its name suggests that it holds several times its size."""
        return self.member is not None or self.is_compressed or self.name.endswith(".parquet")

    @contextmanager
    def open(self, archive: zipfile.ZipFile | None = None, as_text: bool = False) -> Iterator[IO[bytes]]:
        """The contents, decompressed. The stream is seekable only where seeking is cheap."""
        with reading(self.location, self.fs), ExitStack() as stack:
            if self.member is None:
                stream = stack.enter_context(self._open_stored())
            else:
                archive = archive or stack.enter_context(zipfile.ZipFile(stack.enter_context(self._open_stored())))
                stream = self._limited(stack.enter_context(self._open_member(archive, self.member)))
            magic = stream.peek(512)[:512]
            if magic.startswith(b"version https://git-lfs.github.com/spec/v1\noid "):
                raise StreamdsError(f"{self.url} is only a pointer to a file in Git LFS. Run `git lfs pull` first.")
            if contents := compression.decompressing(stream, self.name):
                stream = self._limited(stack.enter_context(contents))
            elif self.is_compressed and (not magic.strip(b"\0") or (as_text and _NO_TEXT.match(magic))):
                # Other files pass, since browsers decompress as they download, and keep the name.
                raise EOFError("it does not begin as a compressed file does, so it is damaged. Copy it again.")
            yield stream

    @contextmanager
    def open_plain(self) -> Iterator[IO[bytes]]:
        """Like ``open``, for a file that is known not to be compressed. Its start need not be fetched to find out."""
        with reading(self.location, self.fs), self._open_stored() as stream:
            yield stream

    def read(self, limit: int, archive: zipfile.ZipFile | None = None) -> bytes:
        """All of the contents, which are to become one row of at most ``limit`` bytes."""
        data = bytearray()
        with self.open(archive) as stream:
            while part := stream.read(1 << 20):
                data += part
                if len(data) > limit:
                    raise StreamdsError(f"{self.url} {too_large(limit)}")
        return bytes(data)

    def _open_stored(self) -> io.BufferedReader:
        if is_local(self.fs):
            return open(self.path, "rb")
        return io.BufferedReader(_Remote(self), 64 << 10)

    def _open_member(self, archive: zipfile.ZipFile, member: str) -> IO[bytes]:
        try:
            return archive.open(member)
        except (RuntimeError, KeyError) as error:  # A password, a method that Python lacks, or a replaced archive.
            raise StreamdsError(f"{self.url} cannot be read: {error}. Unpack the archive first.") from None

    def _limited(self, stream: Any) -> io.BufferedReader:
        return io.BufferedReader(_Expanded(stream, self))


def too_large(limit: int) -> str:
    return f"is larger than {describe_size(limit)}, the limit for one row. If that is meant, raise --max-row-size."


def with_archives(files: Iterable[SourceFile]) -> Iterator[tuple[SourceFile, zipfile.ZipFile | None]]:
    """Each file with its archive open, so that an archive's directory is read once and not once a member."""
    with ExitStack() as stack:
        path, archive = None, None
        for file in files:
            if file.member is not None and file.path != path:
                stack.close()
                path = file.path
                archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(file._open_stored())))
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

    def __init__(self, source: SourceFile) -> None:
        self._source, self._position = source, 0
        self._file: IO[bytes] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._source.ranged

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.stored_size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position and not self._source.ranged:
            return self._read(buffer)  # There is no way back to this place.
        try:
            return with_retries(lambda: self._read(buffer))
        except StreamdsError as error:  # The Hub's filesystem words its own failures, which are not the data's fault.
            raise Interrupted(str(error)) from None

    def _read(self, buffer: memoryview) -> int:
        source = self._source
        file, self._file = self._file, None  # One that fails is not used again.
        if file is None:
            known = {"size": source.stored_size} if isinstance(source.fs, HubFiles) else {}  # Or it would list again.
            file = source.fs.open(source.path, "rb", block_size=4 << 20 if source.ranged else 0, **known)
        data: bytes | memoryview
        if isinstance(file, io.BytesIO):
            data = file.getbuffer()[self._position : self._position + len(buffer)]
        else:
            if source.ranged and file.tell() != self._position:
                file.seek(self._position)
            data = file.read(len(buffer))
        if len(buffer) and not len(data) and self._position < source.stored_size:
            raise ConnectionError(f"it ends after {self._position:,} of its {source.stored_size:,} bytes")
        buffer[: len(data)] = data
        self._file, self._position = file, self._position + len(data)
        return len(data)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()
