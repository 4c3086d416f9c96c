"""Text files of any encoding and line end, as chunks of whole lines of UTF-8."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from streamds.errors import StreamdsError
from streamds.ingest.files import too_large
from streamds.ingest.readers.base import MAX_CARRIED, MIB, SPOILT, Findings, Reader, Report, Rows, Section

# Bytes that are no text in their encoding are spelled out behind a mark that is no UTF-8, so their line is a bad row.
_SPOIL = "streamds.spoil"
codecs.register_error(_SPOIL, lambda error: (SPOILT + str(codecs.backslashreplace_errors(error)[0]), error.end))

_NOT_TEXT = {
    b"PAR1\x15": "Parquet. Give --format parquet",
    b"ARROW1\0": "Arrow. Give --format arrow",
    b"PK\x03\x04": "a zip archive or a workbook. Name an archive .zip, and export a workbook as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file. Export it as CSV",
}
_SAMPLE = 256 << 10
_HOLE = bytes(256)


def encoding_of(start: bytes, named: str | None, url: str) -> str:
    """What the byte order mark says, or else the user, or else UTF-8. Nothing is guessed."""
    found = json.detect_encoding(start)
    if found in ("utf-8-sig", "utf-16", "utf-32"):
        return found.removesuffix("-sig")
    if found != "utf-8" and not named:  # Its zero bytes would pass as UTF-8.
        raise StreamdsError(f"{url}, line 1: it is not UTF-8, and has no byte order mark. Try --encoding {found}.")
    return named or found


def undecodable(encoding: str) -> str:
    return (
        f"it is not valid {encoding.replace('utf', 'UTF')}. Name the file's encoding with --encoding (encoding= in "
        "Python), such as cp1252 for a file from Excel."
    )


def whole_text(data: bytes, named: str | None, url: str) -> str:
    """The contents of a file, without a byte order mark."""
    encoding = encoding_of(data, named, url)
    before, spoilt, _ = data.decode(encoding, _SPOIL).partition(SPOILT)
    if spoilt:
        line = before.count("\n") + 1
        raise StreamdsError(f"{url}, line {line}: {undecodable(encoding)}")
    return before.removeprefix("\ufeff")


class TextFindings(Findings, total=False):
    encoding: str
    mac: bool  # Whether a carriage return alone ends a line.
    skip: int  # The lines above the first row.


class TextReader(Reader):
    """A reader of a format whose rows end where lines do.

    A plain UTF-8 file is read in ranges of bytes, each by its own worker. Any other is read from its start and
    handed out in chunks.
    """

    findings: TextFindings
    place_name = "line"

    @property
    def by_line(self) -> bool:
        """Whether each line is a row, so that any line end is a safe place to cut at or to go on from."""
        return False

    @property
    def can_seek(self) -> bool:
        """Whether lines can be found from any byte on."""
        return self.findings["seekable"] and self.findings["encoding"] == "utf-8" and not self.findings["mac"]

    def inspect(self) -> None:
        with self.file.open(as_text=True) as stream:
            seekable, start = stream.seekable(), stream.read(_SAMPLE)
        for magic, kind in _NOT_TEXT.items():
            if start.startswith(magic):
                raise StreamdsError(f"{self.file.url} is not text, but {kind}.")
        encoding = encoding_of(start, self.options.encoding, self.file.url)
        head = start.decode(encoding, "ignore")
        # A carriage return alone is text, except in a file whose lines end that way.
        head = re.sub(r'"[^"]*"', "", head) if re.match(r"[^\r\n]*\r(?!\r*\n)", head) else ""
        mac = len(re.findall(r"\r(?!\r*\n)", head)) > head.count("\n")
        self.findings |= {"encoding": encoding, "mac": mac, "seekable": seekable, "skip": self.options.skip_lines or 0}

    def blocks(self) -> Iterator[bytes]:
        """The file from its first row on, as UTF-8 without a byte order mark, cut anywhere."""
        encoding, mac, size = self.findings["encoding"], self.findings["mac"], max(self.chunk_size, 16)
        with self.file.open() as stream:
            if encoding == "utf-8" and not mac:
                self._pass_top(stream)
                yield from iter(lambda: stream.read(size), b"")
            else:
                text = io.TextIOWrapper(stream, encoding, _SPOIL, None if mac else "\n")
                _pass_lines(text, self.findings["skip"])
                block = text.read(size).removeprefix("\ufeff")
                while block:
                    yield block.encode(errors="surrogatepass")
                    block = text.read(size)

    def head(self, lines: int) -> bytes:
        """The start of the file, with at least this many lines unless they are very long."""
        head = bytearray()
        for block in self.blocks():
            head += block
            if len(head) >= _SAMPLE and (len(head) > 4 * MIB or head.count(b"\n") > lines):
                break
        return bytes(head)

    def last_row_end(self, data: bytes) -> int:
        """Where the last whole row in ``data``, which begins with a row, ends; 0 if there is none."""
        return data.rfind(b"\n") + 1

    def whole_rows(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        limit, line = self.options.row_limit, self.findings["skip"] + 1
        parts: list[bytes] = []
        size = tried = 0
        skipping = False
        for block in blocks:
            if b"\0" in block and _HOLE in block:  # It may have swallowed any number of rows, so it is no bad row.
                raise StreamdsError(
                    f"{self.file.url} has a run of zeros: it is damaged, not all downloaded, or no text."
                )
            if skipping:
                _, ended, block = block.partition(b"\n")
                skipping = not ended
            parts.append(block)
            size += len(block)
            # A long row is searched again only when it has doubled, which keeps the search linear.
            if size >= 2 * tried or size > limit:
                data = b"".join(parts)
                parts.clear()
                end = self.last_row_end(data)
                if end:
                    line += 0 if self.by_line else count_bytes(data, ord("\n"), end)
                    yield data[:end]
                parts, size = [data[end:]], len(data) - end
                if size > limit:
                    if not self.by_line:
                        raise RowTooLarge(f"{self.file.url}, line {line}: the row {too_large(limit)}")
                    start, parts, size, skipping, data = parts[0][:1000], [], 0, True, b""
                    yield _LongLine(start)
                tried = size
        if size:
            yield b"".join(parts)

    def chunks(self) -> Iterator[tuple[bytes, int]]:
        # A line that is too long ends its section, so that it is refused before the rest of it is read.
        rows = self.whole_rows(self.blocks())
        return ((chunk, MAX_CARRIED if isinstance(chunk, _LongLine) else len(chunk)) for chunk in rows)

    def cuts(self, start: int) -> list[int] | None:
        """Offsets from ``start`` on, where the next line to begin also begins a row. None if there are no such."""
        size = self.file.size - start
        count = max(1, round(size / self.section_size))
        return [start + size * number // count for number in range(count)] if self.by_line else None

    def sections(self) -> Iterator[Section]:
        if self.can_seek and (size := self.file.size):
            with self.file.open_plain() as stream:
                self._pass_top(stream)
                cuts = self.cuts(stream.tell())
            if cuts is not None:
                for start, stop in zip(cuts, [*cuts[1:], size], strict=True):
                    yield Section(start if start > cuts[0] else 0, stop, share=(stop - start) / size)
                return
        for number, section in enumerate(super().sections()):
            yield section._replace(start=number)

    def _pass_top(self, stream: io.BufferedReader) -> None:
        """Goes from the start of a file in UTF-8 to its first row."""
        if stream.peek(3).startswith(codecs.BOM_UTF8):
            stream.read(3)
        _pass_lines(stream, self.findings["skip"])

    def read(self, section: Section, report: Report) -> Iterator[Rows]:
        if section.start == 0:
            report.advance(self.findings["skip"])
        for chunk in self.chunks_in(section):
            if isinstance(chunk, _LongLine):
                report.reject(report.advance(1)[0], f"the row {too_large(self.options.row_limit)}", chunk)
            else:
                yield from self.parse(chunk, report)

    def chunks_in(self, section: Section) -> Iterable[bytes]:
        return self.whole_rows(self._lines_from(section)) if section.chunks is None else section.chunks

    def _lines_from(self, section: Section) -> Iterator[bytes]:
        """The lines that start within the section's range."""
        with self.file.open_plain() as stream:
            if section.start:
                stream.seek(section.start - 1)
                while stream.tell() < section.stop and (skipped := stream.readline(MIB)) and skipped[-1:] != b"\n":
                    pass
            else:
                self._pass_top(stream)
            block = b"\n"
            while (left := section.stop - stream.tell()) > 0:
                if not (block := stream.read(min(left, self.chunk_size))):
                    raise StreamdsError(f"{self.file.url} became shorter while it was read. Convert it again.")
                yield block
            while not block.endswith(b"\n") and (block := stream.readline(self.chunk_size)):
                yield block


class RowTooLarge(StreamdsError):
    """Ends a conversion even where bad rows are let pass, since there is no telling where the next row begins."""


class _LongLine(bytes):
    """The start of a line that is larger than a row may be."""


def count_bytes(data: bytes, code: int, stop: int | None = None) -> int:
    """How many of the bytes before ``stop`` are ``code``. NumPy counts several times as fast as ``bytes.count``."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8)[:stop] == code))


def is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def without_line_ends(chunk: bytes) -> bytes:
    """Lines with a line feed between them and none after. A lone carriage return stays in its line."""
    return (chunk.replace(b"\r\n", b"\n") if b"\r" in chunk else chunk).removesuffix(b"\n")


def split_lines(chunk: bytes) -> list[bytes]:
    return without_line_ends(chunk).split(b"\n")


def _pass_lines(stream: IO[Any], count: int) -> None:
    while count and (line := stream.readline(MIB)):
        count -= line[-1:] in ("\n", b"\n")
