"""CSV and TSV as people save them. Quoting and types are judged from the whole file before any row is read."""

import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import pyarrow as pa

from streamds.concurrency.forking import cached_property
from streamds.concurrency.ordered import in_threads
from streamds.cores import usable_cores
from streamds.errors import StreamdsError
from streamds.ingest.decoding import RowTooLarge, TextFindings, TextReader, count_bytes, is_utf8, undecodable
from streamds.ingest.files import is_local
from streamds.ingest.readers import csv_head
from streamds.ingest.readers.base import Report, Rows
from streamds.ingest.readers.csv_syntax import MAX_COLUMNS, Row, Syntax
from streamds.ingest.readers.csv_types import ColumnType, read_as

_MOST_THREADS = 4  # Of a survey. One thread finds the ends of rows for them, and could not feed more.
_MOST_NOTES = 8
_FENCE = "it is a code fence, not a row. Remove it."
_IF_DATA = "Remove that row. If it is data, give --header or --no-header, after which every row counts."


class _Survey(NamedTuple):
    """What one pass over the file found."""

    types: list[ColumnType]
    tally: Counter[str]  # The sum over its chunks.
    cuts: list[int]


class _Cells(NamedTuple):
    """The good rows of a chunk."""

    columns: list[pa.Array]  # Of text. There are none if there are no rows.
    place: Callable[[int], int]  # From a row's index to its line.
    tally: Counter[str]  # Of quotes as in ``Syntax.quotes``, rows, bad rows, and chunks that Arrow could not take.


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
        findings = self.findings
        types, tally, cuts = self._survey_quoting(self._inspect_head())
        # Only of a local file is it checked afterwards that it stayed as the survey saw it.
        regular = not (tally["irregular"] or tally["inner"]) and is_local(self.file.fs) and self.file.member is None
        findings |= {"cuts": cuts, "regular": regular, "readings": {}}
        if tally["stray"]:
            self.note(f"quotes that enclose no whole cell were kept as text: {tally['stray']:,}")
        for index, (name, kind) in enumerate(zip(findings["names"], types, strict=True)):
            if name in self.options.as_text:
                findings["readings"][name] = ["text"]
            elif index not in findings["nameless"] or kind.readings[0] != "empty":
                findings["readings"][name] = kind.readings
                if kind.has_whole:
                    findings.setdefault("whole", []).append(name)
                if kind.obstacle and len(findings.get("notes", ())) < _MOST_NOTES:
                    self.note(f"column {name!r} stays text, as {kind.obstacle}")
        unnamed = [findings["names"][index] for index in findings["nameless"]]
        if blank := ", ".join([name for name in unnamed if name in findings["readings"]][:5]):
            self.note(f"blank names in its header became {blank} (--names; --skip-lines if it is a title)")

    def first_columns(self) -> dict[str, bool]:
        self._inspect_head()
        return {name: index not in self.findings["nameless"] for index, name in enumerate(self.findings["names"])}

    def _inspect_head(self) -> bool:
        """Finds the delimiter and the names. Returns whether the first row shows a writer that quotes all text."""
        super().inspect()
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
        where = self.locate(findings["skip"] + first.line + 1)
        if first.text.startswith(b"```"):
            raise StreamdsError(f"{where}: {_FENCE}")
        if not is_utf8(first.text) and not options.names:  # Names are no bad row.
            raise StreamdsError(f"{where}: {undecodable(findings['encoding'])}")
        if len(first.cells) > MAX_COLUMNS:
            raise StreamdsError(f"{self.file.url} has over {MAX_COLUMNS:,} columns. Is {delimiter!r} its --delimiter?")
        if options.header is None and csv_head.starts_with_units(body):
            raise StreamdsError(f"{self.locate(findings['skip'] + body[0].line + 1)}: it looks like units. {_IF_DATA}")
        self._name_columns(first, body)
        texts = [cell for cell in first.cells if re.search(r"[^\d.,eE+-]", cell)]
        return first.text.count(b'"') >= 2 * len(texts) > 0 and not any('"' in cell for cell in texts)

    def _name_columns(self, first: Row, body: list[Row]) -> None:
        options, cells = self.options, first.cells
        header = self._has_header(first, body) if options.header is None else options.header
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

    def _has_header(self, first: Row, body: list[Row]) -> bool:
        names, cells = self.options.names or (), [cell.strip() for cell in first.cells]
        header, shown = csv_head.has_header(first, body), first.text[:80].decode(errors="replace").strip()
        repeats_names = list(map(str.lower, cells)) == list(map(str.lower, names))
        is_doubtful = header and not repeats_names and csv_head.could_be_data(first, body)
        # Data that is taken for a header shows in the columns' names, unless the user has given others.
        if header is None or (is_doubtful and (names or any(len(cell.split()) > 2 for cell in cells))):
            raise StreamdsError(
                f"{self.file.url}: its first row, {shown!r}, could be column names or data. Say which with --header "
                "or --no-header (header=True or header=False in Python)."
            )
        if not header and not names:
            self.note("has no header, so its columns are numbered (--names, or --header if it has one)")
        elif header and (names or (is_doubtful and not all(re.fullmatch(r"[a-z_][\w.]*", cell) for cell in cells))):
            self.note(f"its first row, {shown!r}, was taken for a header (--no-header if it is data)")
        return header

    def _survey_quoting(self, quotes_all: bool) -> _Survey:
        """Surveys the file with quoting, and again without where its quotes do not look like a CSV writer's."""
        settled = self.options.quoting is not None or quotes_all
        try:
            quoted = self._survey(self.findings["quoting"])
            if settled or (better := self._better_without_quoting(quoted.tally)) is None:
                return quoted
            plain = better
        except RowTooLarge:  # Perhaps only because a quote is never closed.
            if settled or (plain := self._survey(quoting=False)).tally["bad"]:
                raise
        self.findings["quoting"] = False
        self.note("quotes were read as plain text (--quoting)")
        return plain

    def _better_without_quoting(self, quoted: Counter[str]) -> _Survey | None:
        """Between commas, quotes are quoting until shown otherwise. Between tabs they are mostly plain text."""
        tabs = self.findings["delimiter"] == "\t"
        against = quoted["stray"] + quoted["inner"]  # A writer that quotes leaves neither.
        if not quoted["quoted"] or not (against or tabs) or quoted["doubled"] > against:
            return None
        if not against and quoted["quoted"] >= quoted["rows"] > 1:
            return None  # It quotes whole columns.
        plain = (survey := self._survey(quoting=False)).tally
        if not against and plain["rows"] != quoted["rows"] and plain["bad"] == quoted["bad"]:
            raise StreamdsError(
                f"{self.file.url} has {plain['rows']:,} rows if its quotes are plain text, and {quoted['rows']:,} if "
                "they enclose cells. Say which with --quoting or --no-quoting."
            )
        return survey if plain["bad"] <= (quoted["bad"] if tabs else max(quoted["bad"] - 1, 0)) else None

    def _survey(self, quoting: bool) -> _Survey:
        findings, semicolons = self.findings, self.findings["delimiter"] == ";"
        self._syntax = Syntax(findings["delimiter"], quoting, findings["padded"])
        survey = _Survey([ColumnType(self.options.decimal, semicolons) for _ in findings["names"]], Counter(), [0])
        offset, lines = 0, findings["skip"]
        last_rows: list[tuple[str, ...]] = []

        def look_at(chunk: bytes) -> tuple[int, Report, _Cells]:
            report = Report(strict=False)
            return len(chunk), report, self._cells(chunk, report)

        threads = min(usable_cores(), _MOST_THREADS, self.file.size // self.section_size)
        for size, report, (columns, place, tally) in in_threads(look_at, self.whole_rows(self.blocks()), threads):
            if offset - survey.cuts[-1] >= self.section_size:
                survey.cuts.append(offset)
            survey.tally.update(tally)
            for kind, column in zip(survey.types, columns, strict=False):
                kind.see(column, lambda index: lines + place(index))  # noqa: B023
            ends = ([str(cell).strip() for cell in column[-2:]] for column in columns[:100])
            last_rows = [*last_rows, *zip(*ends, strict=True)][-2:]
            offset, lines = offset + size, lines + report.lines
        del self._syntax
        if self.options.header is None and len(last_rows) == 2 and csv_head.is_totals(*last_rows):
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

    def _cells(self, chunk: bytes, report: Report) -> _Cells:
        syntax, width, quotes = self._syntax, len(self.findings["names"]), self._syntax.quotes(chunk)
        first = report.advance(count_bytes(chunk, ord("\n")) + (not chunk.endswith(b"\n"))).start
        header = self.findings.get("header", "").encode("latin-1")  # Files that were joined have it again.
        may_repeat = header and not syntax.regular and header in chunk
        if width and not may_repeat and not quotes["stray"] and (columns := syntax.regular_columns(chunk, width)):
            lines = cache(lambda: [record.line for record in syntax.records(chunk)])
            return _Cells(columns, lambda index: first + lines()[index], quotes + Counter(rows=len(columns[0])))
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
        quotes.update(rows=len(kept), bad=len(report.bad_rows), irregular=1)
        return _Cells(columns, lambda index: first + kept[index].line, quotes)

    def _fault(self, record: Row) -> str | None:
        found, width = len(record.cells), len(self.findings["names"])
        if record.text.startswith(b"```") and found != width:
            return _FENCE
        if found != width:
            cells = "1 cell" if found == 1 else f"{found} cells" if found <= MAX_COLUMNS else "a great many cells"
            hint = "Put quotes around a cell that holds the delimiter or a line break"
            if width == 1:
                hint = "If the first line is a title, give --skip-lines; if each line is one text, --format text"
            return f"it has {cells} where the first row has {width}. {hint}."
        if self._syntax.breaks_off(record):
            return "the file ends inside a quoted cell. It may be cut short; if not, give --no-quoting."
        return None if is_utf8(record.text) else undecodable(self.findings["encoding"])
