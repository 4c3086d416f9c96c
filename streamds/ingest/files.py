"""A user's source file: where it is, whether it has changed, and its bytes with any compression undone."""

import io
import os
import posixpath
import re
import tarfile
import tempfile
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import IO, Any

import pyarrow as pa
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from streamds.arguments import describe_size
from streamds.errors import StreamdsError
from streamds.ingest import compression
from streamds.storage import filesystem, redact
from streamds.storage.faults import Interrupted, Missing
from streamds.storage.redaction import scrub
from streamds.storage.retry import retried

# Real text shrinks 3 to 50 times. A file is refused once it has grown past both of these.
MAX_EXPANSION = 500
FREE_EXPANSION = 256 << 20

_COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz|lz4)$", re.IGNORECASE)
_NO_TEXT = re.compile(rb"(?!\xff\xfe|\xfe\xff|PAR1).*[\x00-\x08]", re.DOTALL)
_READ_ERRORS = (OSError, UnicodeError, zipfile.BadZipFile, tarfile.TarError, pa.ArrowException, *compression.ERRORS)
_CLIENTS = ("aiohttp", "botocore", "gcsfs", "azure", "httpx", "huggingface_hub", "fsspec")


def is_local(fs: AbstractFileSystem) -> bool:
    return isinstance(fs, LocalFileSystem)


def url_of(fs: AbstractFileSystem, path: str) -> str:
    return path if is_local(fs) else fs.unstrip_protocol(path)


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
    ask = partial(fs.info, path)
    with suppress(Missing, FileNotFoundError, NotADirectoryError):
        return (ask() if is_local(fs) else retried("read", path, fs.storage_options, ask))["size"] or 0
    return None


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
        return url_of(self.fs, self.path) + (f"/{self.member}" if self.member else "")

    @property
    def is_compressed(self) -> bool:
        """By its name."""
        return self.name != without_compression(self.name)

    @property
    def is_packed(self) -> bool:
        """Whether its name suggests that it holds several times its size."""
        return self.member is not None or self.is_compressed or self.name.endswith(".parquet")

    @contextmanager
    def open(self, archive: zipfile.ZipFile | None = None, as_text: bool = False) -> Iterator[io.BufferedReader]:
        """The contents, decompressed. The stream is seekable only where seeking is cheap."""
        with reading(self.location, self.fs), ExitStack() as stack:
            if self.member is None:
                stream = stack.enter_context(self._open_stored())
            else:
                archive = archive or stack.enter_context(zipfile.ZipFile(stack.enter_context(self._open_stored())))
                stream = io.BufferedReader(
                    _Expanded(stack.enter_context(self._open_member(archive, self.member)), self)
                )
            magic = stream.peek(512)[:512]
            if magic.startswith(b"version https://git-lfs.github.com/spec/v1\noid "):
                raise StreamdsError(f"{self.url} is only a pointer to a file in Git LFS. Run `git lfs pull` first.")
            if contents := compression.decompressing(stream, self.name):
                stream = io.BufferedReader(_Expanded(stack.enter_context(contents), self))
            elif self.is_compressed and (not magic.strip(b"\0") or (as_text and _NO_TEXT.match(magic))):
                # Other files pass, since browsers decompress as they download, and keep the name.
                raise EOFError("it does not begin as a compressed file does, so it is damaged. Copy it again.")
            yield stream

    @contextmanager
    def open_plain(self) -> Iterator[io.BufferedReader]:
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
        remote = self.fs.open(self.path, "rb", block_size=4 << 20 if self.ranged else 0, size=self.stored_size)
        return io.BufferedReader(remote, 64 << 10)

    def _open_member(self, archive: zipfile.ZipFile, member: str) -> IO[bytes]:
        try:
            return archive.open(member)
        except (RuntimeError, KeyError) as error:  # A password, a method that Python lacks, or a replaced archive.
            raise StreamdsError(f"{self.url} cannot be read: {error}. Unpack the archive first.") from None


def too_large(limit: int) -> str:
    return f"is larger than {describe_size(limit)}, the limit for one row. If that is meant, raise --max-row-size."


def with_archives(files: Iterable[SourceFile]) -> Iterator[tuple[SourceFile, zipfile.ZipFile | None]]:
    """Each file with its archive open, so that an archive's directory is read once and not once a member."""
    for _, (first, *rest) in groupby(files, lambda file: file.path):
        with first._open_stored() if first.member else nullcontext() as stored:
            archive = zipfile.ZipFile(stored) if stored else None
            yield from ((file, archive) for file in (first, *rest))


class _Expanded(io.RawIOBase):
    """A decompressing stream that stops a decompression bomb."""

    def __init__(self, stream: Any, file: SourceFile) -> None:
        self._stream, self._file = stream, file
        self._left = max(FREE_EXPANSION, MAX_EXPANSION * file.size)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left -= (count := self._stream.readinto(buffer))
        if self._left < 0:
            raise StreamdsError(
                f"{self._file.url} expands to more than {MAX_EXPANSION} times its size, as real data does not. "
                "If you trust it, decompress it first."
            )
        return count
