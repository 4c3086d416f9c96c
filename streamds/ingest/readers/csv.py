"""CSV and TSV as people save them. Quoting and types are judged from the whole file before any row is read."""

import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import pyarrow as pa

from streamds.concurrency.forking import cached_property
from streamds.concurrency.ordered import in_threads
from streamds.cores import usable_cores
from streamds.errors import StreamdsError
from streamds.ingest.decoding import NOT_UTF8, RowTooLarge, TextFindings, TextReader, count_lines
from streamds.ingest.files import is_local
from streamds.ingest.readers import csv_head
from streamds.ingest.readers.base import Report, Rows
from streamds.ingest.readers.csv_syntax import MAX_COLUMNS, RawRow, Syntax
from streamds.ingest.readers.csv_types import ColumnType, read_as

_MOST_THREADS = 4  # Of a survey. One thread finds the ends of rows for them, and could not feed more.
_FENCE = "it is a code fence, not a row. Remove it."
_GROUPED = re.compile(r"\s*-?[1-9]\d*([.,' \xa0\u202f]\d{3})*[.,' \xa0\u202f]\d+\s*", re.ASCII)
_IF_DATA = "Remove that row. If it is data, give --header or --no-header, after which every row counts."


@dataclass
class _FileSurvey:
    """What one pass over the file found."""

    types: list[ColumnType]
    rows: int = 0
    bad_rows: int = 0
    regular: bool = True
    quotes: Counter[str] = field(default_factory=Counter)
    cuts: list[int] = field(default_factory=lambda: [0])
    notes: list[str] = field(default_factory=list)


class _Cells(NamedTuple):
    """The good rows of a chunk."""

    columns: list[pa.Array]  # Of text. There are none if there are no rows.
    place: Callable[[int], int]  # From a row's index to its line.
    regular: bool  # Whether Arrow's parser took the chunk as it is.


class CsvFindings(TextFindings, total=False):
    delimiter: str
    quoting: bool
    padded: bool  # Whether spaces after a delimiter belong to it.
    names: list[str]  # One for each cell of a row. Only those in "readings" become columns.
    nameless: list[int]  # The cells that are blank in the header.
    header: str  # The header's bytes as Latin-1, by which its repeats are known.
    regular: bool  # As in ``Syntax``, and no header is repeated. Reading then repeats none of the survey's checks.
    cuts: list[int]  # Where each section starts, in bytes from the first row.


class CsvRows(TextReader):
    """CSV and TSV files. One pass finds the quoting and the types, and a second reads the rows."""

    findings: CsvFindings

    def inspect(self) -> None:
        self.findings.update(self.inspect_text(self.file))
        quotes_all = self._inspect_head()
        survey = self._survey_quoting(quotes_all)
        # Only of a local file is it checked afterwards that it stayed as the survey saw it.
        regular = survey.regular and is_local(self.file.fs) and self.file.member is None
        self.findings.update({"cuts": survey.cuts, "regular": regular, "readings": {}})
        for note in survey.notes:
            self.note(note)
        for index, (name, kind) in enumerate(zip(self.findings["names"], survey.types, strict=True)):
            readings, doubtful = (["text"], "") if name in self.options.as_text else kind.conclude()
            if doubtful:
                self.note(f"column {name!r} stays text, as {doubtful} could be a fraction or thousands (--decimal)")
            if not (index in self.findings["nameless"] and readings[0] == "empty"):
                self.findings["readings"][name] = readings
                if kind.has_whole:
                    self.findings.setdefault("whole", []).append(name)
        unnamed = [self.findings["names"][index] for index in self.findings["nameless"]]
        if blank := ", ".join([name for name in unnamed if name in self.findings["readings"]][:5]):
            self.note(f"blank names in its header became {blank} (--names; --skip-lines if it is a title)")

    def first_columns(self) -> dict[str, bool]:
        self.findings.update(self.inspect_text(self.file))
        self._inspect_head()
        return {name: index not in self.findings["nameless"] for index, name in enumerate(self.findings["names"])}

    def _inspect_head(self) -> bool:
        """Finds the delimiter and the names. Returns whether the first row shows a writer that quotes all text."""
        options, findings = self.options, self.findings
        head, quoting = self.head(lines=20), options.quoting is not False
        if re.match(rb"(?i)\s*<!doctype html[^\n,;\t]*\n", head) and not options.format:
            raise StreamdsError(f"{self.file.url} is a web page, not a table. Download the raw file.")
        expected = "\t" if self.unit.format == "tsv" else ","
        stated = re.match(rb'"?sep=([^"\r\n])"?[,;\t]*\r?\n', head)  # Excel's way to say it.
        if stated:
            head, findings["skip"] = head[stated.end() :], findings["skip"] + 1
        if len(head) > (1 << 17):  # Its last line may be cut short.
            head = head[: head.rfind(b"\n") + 1 or None]
        delimiter = options.delimiter or (stated[1].decode("latin-1") if stated else None)
        delimiter = delimiter or csv_head.find_delimiter(head, expected, quoting)
        if delimiter == csv_head.NO_DELIMITER:
            self.note(f"has one name in its header, so each {expected!r} was kept as text (--delimiter)")
        elif delimiter != expected and not options.delimiter:
            self.note(f"cells are separated by {delimiter!r} (--delimiter)")
        findings.update({"delimiter": delimiter, "quoting": quoting, "padded": False, "names": [], "nameless": []})
        if not (rows := csv_head.sample(head, Syntax(delimiter, quoting))):
            return False
        if csv_head.is_padded(rows, delimiter) and not options.delimiter:
            findings["padded"], rows = True, csv_head.sample(head, Syntax(delimiter, quoting, padded=True))
            self.note("spaces after the delimiter passed over (--delimiter keeps them)")
        if options.skip_lines is None and (start := csv_head.table_start(rows)):
            line = findings["skip"] + rows[start].line + 1
            self.note(f"the table starts on line {line}, below {rows[0].cells[0][:40]!r} (--skip-lines)")
            rows = rows[start:]
        first, body = rows[0], rows[1:]
        if first.text.startswith(b"```"):
            raise StreamdsError(f"{self.locate(findings['skip'] + first.line + 1)}: {_FENCE}")
        if first.text.decode(errors="ignore").encode() != first.text and not options.names:  # Names are no bad row.
            raise StreamdsError(f"{self.locate(findings['skip'] + first.line + 1)}: {NOT_UTF8}")
        if len(first.cells) > MAX_COLUMNS:
            raise StreamdsError(f"{self.file.url} has over {MAX_COLUMNS:,} columns. Is {delimiter!r} its --delimiter?")
        if options.header is None and csv_head.starts_with_units(body):
            raise StreamdsError(f"{self.locate(findings['skip'] + body[0].line + 1)}: it looks like units. {_IF_DATA}")
        self._name_columns(first, body)
        texts = [cell for cell in first.cells if re.search(r"[^\d.,eE+-]", cell)]
        return first.text.count(b'"') >= 2 * len(texts) > 0 and not any('"' in cell for cell in texts)

    def _name_columns(self, first: csv_head.Row, body: list[csv_head.Row]) -> None:
        options, cells = self.options, first.cells
        header = options.header
        if header is None:
            header = csv_head.has_header(first, body, self.file.url)
            repeats_names = [cell.strip().lower() for cell in cells] == [name.lower() for name in options.names or ()]
            is_doubtful = header and not repeats_names and csv_head.could_be_data(first, body)
            # Data that is taken for a header shows in the columns' names, unless the user has given others.
            if is_doubtful and (options.names or any(len(cell.split()) > 2 for cell in cells)):
                raise csv_head.undecided(first, self.file.url)
            if not header and not options.names:
                self.note("has no header, so its columns are numbered (--names, or --header if it has one)")
            elif is_doubtful and not all(re.fullmatch(r"[a-z_][\w.]*", cell.strip()) for cell in cells):
                self.note("its first row was taken for column names (--no-header if it is data)")
            elif header and options.names:
                self.note(
                    f"its header, {first.text[:60].decode(errors='replace').strip()!r}, passed over (--no-header)"
                )
        self.findings["skip"] += first.end if header else first.line
        if header and first.filled > 1 and any(map(str.isalpha, "".join(cells))):
            self.findings["header"] = first.text.rstrip(b"\r\n").decode("latin-1")
        width = csv_head.usual_width(body) if body else len(cells)
        # Some programs end each row with a delimiter but not the header, and others the reverse.
        if header and not any("".join(row.cells[min(width, len(cells)) :]).strip() for row in [first, *body]):
            cells = (cells + [""] * width)[:width]
        if options.names and len(options.names) != len(cells):
            raise StreamdsError(f"{self.file.url} has {len(cells)} columns, but --names gives {len(options.names)}.")
        names = list(options.names or csv_head.column_names(cells if header else [""] * len(cells)))
        self.findings["names"] = names
        if header and not options.names:
            self.findings["nameless"] = [index for index, cell in enumerate(cells) if not cell.strip()]
            if renamed := [name for name, cell in zip(names, cells, strict=True) if cell.strip() not in ("", name)]:
                self.note(f"repeats names in its header, which became {', '.join(renamed[:5])}")

    def _survey_quoting(self, quotes_all: bool) -> _FileSurvey:
        """Surveys the file with quoting, and again without where its quotes do not look like a CSV writer's."""
        settled = self.options.quoting is not None or quotes_all
        try:
            quoted = self._survey(self.findings["quoting"])
        except RowTooLarge:  # Perhaps only because a quote is never closed.
            if settled or (plain := self._survey(quoting=False)).bad_rows:
                raise
        else:
            if settled or (better := self._better_without_quoting(quoted)) is None:
                if quoted.quotes["stray"]:
                    self.note(f"quotes that enclose no whole cell were kept as text: {quoted.quotes['stray']:,}")
                return quoted
            plain = better
        self.findings["quoting"] = False
        self.note("quotes were read as plain text (--quoting)")
        return plain

    def _better_without_quoting(self, quoted: _FileSurvey) -> _FileSurvey | None:
        """Between commas, quotes are quoting until shown otherwise. Between tabs they are mostly plain text."""
        quotes, tabs = quoted.quotes, self.findings["delimiter"] == "\t"
        against = quotes["stray"] + quotes["inner"]  # A writer that quotes leaves neither.
        if not quotes["quoted"] or not (against or tabs) or quotes["doubled"] > against:
            return None
        if not against and quotes["quoted"] >= quoted.rows > 1:
            return None  # It quotes whole columns.
        plain = self._survey(quoting=False)
        if plain.bad_rows > (quoted.bad_rows if tabs else max(quoted.bad_rows - 1, 0)):
            return None
        if not against and plain.rows != quoted.rows and plain.bad_rows == quoted.bad_rows:
            raise StreamdsError(
                f"{self.file.url} has {plain.rows:,} rows if its quotes are plain text, and {quoted.rows:,} if they "
                "enclose cells. Say which with --quoting or --no-quoting."
            )
        return plain

    def _survey(self, quoting: bool) -> _FileSurvey:
        findings = self.findings
        self._syntax = Syntax(findings["delimiter"], quoting, findings["padded"])
        survey = _FileSurvey(
            [ColumnType(self.options.decimal, findings["delimiter"] == ";") for _ in findings["names"]]
        )
        syntax, offset, lines = self._syntax, 0, findings["skip"]
        above: list[str] = []  # The last two rows.
        last: list[str] = []

        def look_at(chunk: bytes) -> tuple[int, Counter[str], Report, _Cells]:
            report, quotes = Report(strict=False), syntax.quotes(chunk)
            return len(chunk), quotes, report, self._cells(chunk, report, quotes)

        threads = min(usable_cores(), _MOST_THREADS, self.file.size // self.section_size)
        chunks = self.whole_rows(self.blocks())
        for size, quotes, report, (columns, place, regular) in in_threads(look_at, chunks, threads):
            if offset - survey.cuts[-1] >= self.section_size:
                survey.cuts.append(offset)
            offset += size
            survey.quotes += quotes
            survey.regular &= regular and not quotes["inner"]
            survey.bad_rows += len(report.bad_rows)
            if columns:
                survey.rows += len(columns[0])
                ends = (
                    [column[index].as_py().strip() for column in columns[:100]]
                    for index in range(-min(2, len(columns[0])), 0)
                )
                above, last = [last, *ends][-2:]
                for name, kind, cells in zip(findings["names"], survey.types, columns, strict=True):
                    kind.see(cells)
                    if kind.obstacle and name not in self.options.as_text and len(survey.notes) < 5:
                        (index, cell), kind.obstacle = kind.obstacle, None
                        option = "--decimal" if _GROUPED.fullmatch(cell) else "--type"
                        survey.notes.append(
                            f"column {name!r} stays text, as line {lines + place(index)} has {cell[:40]!r} ({option})"
                        )
            lines += report.lines
        del self._syntax
        if self.options.header is None and csv_head.is_totals(last, above):
            raise StreamdsError(f"{self.file.url}: its last row looks like totals. {_IF_DATA}")
        return survey

    @cached_property
    def _syntax(self) -> Syntax:
        findings = self.findings
        return Syntax(findings["delimiter"], findings["quoting"], findings["padded"], findings.get("regular", False))

    def last_row_end(self, data: bytes) -> int:
        return self._syntax.last_row_end(data)

    def schema(self) -> pa.Schema:
        none = pa.array([], pa.string())
        return pa.schema({name: read_as(none, reading, None).type for name, reading in self.findings["chosen"].items()})

    def cuts(self, start: int) -> list[int]:
        return [start + cut for cut in self.findings["cuts"]]

    def parse(self, chunk: bytes, report: Report) -> Iterator[Rows]:
        cells, place, _ = self._cells(chunk, report)
        if cells:
            columns, chosen = dict(zip(self.findings["names"], cells, strict=True)), self.findings["chosen"]
            try:
                typed = {name: read_as(columns[name], chosen[name], self.options.decimal) for name in chosen}
            except ValueError:
                raise StreamdsError(f"{self.file.url} changed while it was read. Convert it again.") from None
            yield Rows(typed, len(cells[0]), place)

    def _cells(self, chunk: bytes, report: Report, quotes: Counter[str] | None = None) -> _Cells:
        syntax, width = self._syntax, len(self.findings["names"])
        first = report.advance(count_lines(chunk)).start
        header = self.findings.get("header", "").encode("latin-1")  # Files that were joined have it again.
        may_repeat = header and not syntax.regular and header in chunk
        if width and not may_repeat and (columns := syntax.regular_columns(chunk, width, quotes)):
            lines = cache(lambda: [record.line for record in syntax.records(chunk)])
            return _Cells(columns, lambda index: first + lines()[index], regular=True)
        kept = []
        for record in syntax.records(chunk, join_blank=not self.options.keep_blank):
            if syntax.is_blank(record) and not (self.options.keep_blank and len(record.cells) == width):
                report.counts["Empty rows passed over: {} (--keep-blank keeps them)"] += record.text.count(b"\n") or 1
            elif header and record.text.removeprefix(BOM_UTF8).rstrip(b"\r\n") == header:
                report.counts["Repeats of the header passed over: {}"] += 1
            elif fault := self._fault(record):
                report.reject(first + record.line, fault, record.text.rstrip(b"\r\n"))
            else:
                kept.append(record)
        columns = [pa.array(cells, pa.string()) for cells in zip(*(record.cells for record in kept), strict=True)]
        return _Cells(columns, lambda index: first + kept[index].line, regular=False)

    def _fault(self, record: RawRow) -> str | None:
        found, width = len(record.cells), len(self.findings["names"])
        if record.text.startswith(b"```") and found != width:
            return _FENCE
        if found != width:
            cells = "1 cell" if found == 1 else f"{found} cells"
            if found > MAX_COLUMNS:
                cells = f"over {MAX_COLUMNS:,} cells"
            hint = "Put quotes around a cell that holds the delimiter or a line break"
            if width == 1:
                hint = "If the first line is a title, give --skip-lines; if each line is one text, --format text"
            return f"it has {cells} where the first row has {width}. {hint}."
        if self._syntax.breaks_off(record):
            return "the file ends inside a quoted cell. It may be cut short; if not, give --no-quoting."
        try:
            record.text.decode()
        except UnicodeDecodeError:
            return NOT_UTF8
        return None
