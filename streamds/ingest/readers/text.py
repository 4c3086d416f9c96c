"""Plain text by line, paragraph or file, and line-aligned files such as a parallel corpus."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby, zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.errors import StreamdsError
from streamds.ingest.decoding import (
    TextFindings,
    TextReader,
    is_utf8,
    split_lines,
    undecodable,
    whole_text,
    without_line_ends,
)
from streamds.ingest.files import with_archives
from streamds.ingest.readers.base import Report, Rows, WholeFiles, gather

_THROUGH_BLANK_LINE = re.compile(rb".*\n[ \t\r]*\n", re.DOTALL)


class TextLines(TextReader):
    def inspect(self) -> None:
        super().inspect()
        if self.by_line and not self.options.format:
            lines = [line.strip() for line in self.head(lines=0)[: 1 << 16].split(b"\n", 50)[:-1] if line.strip()]
            if format := _likely_format(lines):
                raise StreamdsError(
                    f"{self.file.url} is named as text, but its lines seem to have columns. Say which it is with "
                    f"--format {format} or --format text."
                )

    @property
    def by_line(self) -> bool:
        return self.options.text_by == "line"

    def last_row_end(self, data: bytes) -> int:
        if self.by_line:
            return super().last_row_end(data)
        match = _THROUGH_BLANK_LINE.match(data)
        return match.end() if match else 0

    def parse(self, chunk: bytes, report: Report) -> Iterator[Rows]:
        encoding = self.findings["encoding"]
        if self.options.text_by == "paragraph":
            split = split_lines(chunk)
            numbered = zip(report.advance(len(split)), split, strict=True)
            runs = [list(run) for filled, run in groupby(numbered, lambda row: bool(row[1].strip())) if filled]
            paragraphs = pa.array([b"\n".join(line for _, line in run) for run in runs], pa.binary())
            return _text_rows({"text": paragraphs}, [run[0][0] for run in runs], encoding, report)
        whole = pa.array([without_line_ends(chunk)], pa.binary())
        lines = pc.split_pattern(whole, b"\n").values  # type: ignore[call-overload]
        places = np.arange(len(lines)) + report.advance(len(lines)).start
        if not self.options.keep_blank:
            blank = pc.or_(pc.equal(pc.binary_length(lines), pa.scalar(0)), pc.ascii_is_space(lines.view(pa.string())))
            if blank.true_count:
                report.counts["Blank lines passed over: {} (--keep-blank keeps them)"] += blank.true_count
                lines, places = lines.filter(pc.invert(blank)), places[~blank.to_numpy(zero_copy_only=False)]
        return _text_rows({"text": lines}, places, encoding, report)


class AlignedFindings(TextFindings, total=False):
    files: list[TextFindings]


class AlignedLines(TextReader):
    """Line n of every file makes row n, with a column a file. Blank lines stay, as they hold the files in step."""

    findings: AlignedFindings

    def inspect(self) -> None:
        self.findings["files"] = [{} for _ in self.unit.files]
        for reader in self._readers():
            reader.inspect()
        self.findings.update(self.findings["files"][0])
        self.note("read as aligned text, with a column for each file (--format text reads them one after another)")

    def _readers(self) -> Iterator[TextReader]:
        for file, findings in zip(self.unit.files, self.findings["files"], strict=True):
            yield TextReader(replace(self.unit, files=(file,)), self.options, findings)

    def locate(self, place: int) -> str:
        return f"{' and '.join(file.url for file in self.unit.files)}, line {place}"

    def chunks(self) -> Iterator[tuple[list[tuple[bytes, ...]], int]]:  # type: ignore[override]
        return gather(((row, sum(map(len, row)) + 8) for row in self._rows()), self.chunk_size)

    def _rows(self) -> Iterator[tuple[bytes, ...]]:
        files = self.unit.files
        columns = [chain.from_iterable(map(split_lines, each.whole_rows(each.blocks()))) for each in self._readers()]
        for number, row in enumerate(zip_longest(*columns), self.findings["skip"]):
            if None not in row:
                yield row
            elif longer := [file for file, line in zip(files, row, strict=True) if line and line.strip()]:
                raise StreamdsError(
                    f"{files[row.index(None)].url} ends after line {number:,}, but {longer[0].url} goes on, so they "
                    "are not aligned. To read them as separate texts, give --format text."
                )

    def parse(self, chunk: list[tuple[bytes, ...]], report: Report) -> Iterator[Rows]:
        lines = (pa.array(column, pa.binary()) for column in zip(*chunk, strict=True))
        columns = dict(zip(self.unit.details["columns"], lines, strict=True))
        return _text_rows(columns, report.advance(len(chunk)), self.findings["encoding"], report)


class TextFiles(WholeFiles):
    """Each file is one row, exactly as it is but for its encoding."""

    def rows(self, report: Report) -> Iterator[tuple[int, dict[str, str], int]]:
        for file, archive in with_archives(self.unit.files):
            data = file.read(self.options.row_limit, archive)
            (place,) = report.advance(1)
            try:
                text = whole_text(data, self.options.encoding, "its text")
            except StreamdsError as error:
                report.reject(place, str(error))
            else:
                yield place, {"text": text, "file": file.name}, len(data)


def _likely_format(lines: list[bytes]) -> str | None:
    """Tables are often named .txt or .data."""
    if len(lines) < 2:
        return None
    if all(line.startswith(b'{"') and line.endswith(b"}") for line in lines):
        return "jsonl"
    bare = [re.sub(rb", |(?<=\d),(?=\d{3}\b)", b"", line) for line in lines]  # Without the commas of prose.
    for format, delimiter in (("tsv", b"\t"), ("csv", b",")):
        if delimiter in bare[0] and len({line.count(delimiter) for line in bare}) == 1:
            return format
    return None


def _text_rows(
    columns: Mapping[str, pa.Array], places: Sequence[int] | np.ndarray, encoding: str, report: Report
) -> Iterator[Rows]:
    """From columns of bytes, and the number of each row's line."""
    try:
        texts = {name: column.cast(pa.string()) for name, column in columns.items()}
    except pa.ArrowInvalid:
        lines = [b"\t".join(cells) for cells in zip(*(column.to_pylist() for column in columns.values()), strict=True)]
        is_valid = np.array(list(map(is_utf8, lines)))
        for index in np.flatnonzero(~is_valid).tolist():
            report.reject(int(places[index]), undecodable(encoding), lines[index])
        texts = {name: column.filter(is_valid).cast(pa.string()) for name, column in columns.items()}
        places = np.asarray(places)[is_valid]
    if len(places):
        yield Rows(texts, len(places), lambda index: int(places[index]))
