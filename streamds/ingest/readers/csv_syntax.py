"""Cutting CSV text into rows and cells.

One rule beyond RFC 4180 covers stray quotes: a cell is quoted only if it starts with a quote whose partner ends a
cell. Any other quote is text, so it cannot swallow the rows after it.
"""

import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streamds.ingest.decoding import count_bytes

MAX_COLUMNS = 100_000
_EMPTY_LINES = re.compile(rb"(?:\r?\n)++")
_LONE_RETURN = re.compile(rb"\r(?!\n)")
_INSIDE_QUOTES = rb'[^"]*+(?:""[^"]*+)*+'
_QUOTE, _RETURN, _NEWLINE = b'"\r\n'


class Row(NamedTuple):
    """A row cut into cells."""

    line: int  # Counted from 0, in the text that was cut.
    cells: list[str]
    text: bytes

    @property
    def end(self) -> int:
        """The line after it."""
        return self.line + max(1, self.text.count(b"\n"))

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Syntax:
    """One dialect of CSV: its delimiter, and whether quotes enclose cells."""

    def __init__(self, delimiter: str, quoting: bool, padded: bool = False, regular: bool = False) -> None:
        """``padded`` is whether spaces after a delimiter belong to it.

        ``regular`` is whether ``regular_columns`` is known to take all the text, with no quote outside a quoted cell.
        """
        self.delimiter, self.quoting, self.padded, self.regular = delimiter.encode(), quoting, padded, regular
        mark = re.escape(self.delimiter)
        between = mark + (b" *+" if padded else b"")
        ends = rb"(?=%s|\r*+(?:\n|\Z))" % mark
        plain = rb"[^%s\n]*+" % mark if len(self.delimiter) == 1 else rb"(?:(?!%s)[^\n])*+" % mark
        quoted = rb'"(%s)"%s' % (_INSIDE_QUOTES, ends) if quoting else rb"(?!)()"
        self._cell = re.compile(rb"(?:%s|(%s))(?:(%s)|\r*\n|\r*\Z)" % (quoted, plain, between))
        # A pattern that starts with a fixed byte is found many times faster, hence the look back past the quote.
        opens = rb'(?:^|(?<=%s) *+)"' % mark if padded else rb'"(?:(?<=%s")|(?<![^\n]"))' % mark
        self._opens = re.compile(opens, re.MULTILINE)
        self._quoted = re.compile(rb'%s(%s)"%s' % (opens, _INSIDE_QUOTES, ends), re.MULTILINE)
        self._quoted_or_open = re.compile(rb'%s%s(?:"%s|\Z)' % (opens, _INSIDE_QUOTES, ends), re.MULTILINE)
        self._blank = re.compile(rb"(?:%s)*+\s*+\Z" % between)
        self._holds_blank = re.compile(rb"\n(?=[\s%s])(?:%s)*+[^\S\n]*+(?:\n|\Z)" % (mark, between))

    def last_row_end(self, data: bytes) -> int:
        end = data.rfind(b"\n") + 1
        if not self.quoting or data.find(b'"', 0, end) < 0:
            return end
        if self.regular or self._standard_quotes(memoryview(data)[:end]) is not None:
            before = count_bytes(data, _QUOTE, end)
            while before % 2:  # A line ends inside a cell if an odd number of quotes come before.
                start = data.rfind(b"\n", 0, data.rfind(b'"', 0, end)) + 1
                before, end = before - data.count(b'"', start, end), start
        else:
            for start, stop in reversed([match.span() for match in self._quoted_or_open.finditer(data, 0, end)]):
                if stop < end:
                    break
                end = data.rfind(b"\n", 0, start) + 1
        return end

    def records(self, data: bytes, join_blank: bool = True) -> Iterator[Row]:
        """All rows; a run of empty lines may come as one. A row with too many cells has only the first of them."""
        line = start = 0
        while start < len(data):
            stop = data.find(b"\n", start) + 1 or len(data)
            text = data[start:stop]
            if join_blank and len(text) < 3 and (run := _EMPTY_LINES.match(data, start)):
                cells, text, stop = [b""], run[0], run.end()
            elif self.padded or (self.quoting and b'"' in text):
                cells = []
                for cell in self._cell.finditer(data, start):
                    quoted, plain, more = cell.groups()
                    if quoted is None:
                        cells.append(plain if more else plain.rstrip(b"\r"))
                    else:
                        cells.append(quoted.replace(b'""', b'"'))
                    if not more or len(cells) > MAX_COLUMNS:
                        stop = data.find(b"\n", cell.end()) + 1 or len(data) if more else cell.end()
                        break
                text = data[start:stop]
            else:
                cells = text.rstrip(b"\r\n").split(self.delimiter, MAX_COLUMNS)
            yield Row(line, [cell.decode(errors="replace") for cell in cells], text)
            line, start = line + text.count(b"\n"), stop

    def is_blank(self, record: Row) -> bool:
        return self._blank.match(record.text) is not None

    def breaks_off(self, record: Row) -> bool:
        """Whether the file ends inside this row's last cell, in the middle of a line."""
        is_open = re.fullmatch('"[^"]+', record.cells[-1]) is not None
        return self.quoting and is_open and not record.text.endswith((b"\n", b"\r"))

    def _standard_quotes(self, data: bytes | memoryview) -> np.ndarray | None:
        """Where the quotes are, if they take turns to open and close as in RFC 4180. The last cell may be left open.

        Most files are like that, and NumPy sees it many times faster than the patterns do. A doubled quote counts as
        one that closes and one that opens again.
        """
        if self.padded or len(self.delimiter) > 1:
            return None
        codes = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(codes == _QUOTE)
        opening, closing = quotes[::2], quotes[1::2]
        # At either end of the text, clipping gives the quote itself, which passes.
        before, after = codes.take(opening - 1, mode="clip"), codes.take(closing + 1, mode="clip")
        after = np.where((after == _RETURN) & (codes.take(closing + 2, mode="clip") == _NEWLINE), _NEWLINE, after)
        beside = np.concatenate([before, after])
        return quotes if ((beside == self.delimiter[0]) | (beside == _NEWLINE) | (beside == _QUOTE)).all() else None

    def quotes(self, data: bytes) -> Counter[str]:
        """Counts quoted cells, those with a doubled quote, quotes that open no cell, and quotes inside plain cells."""
        if self.regular or not self.quoting or b'"' not in data:
            return Counter()
        if (quotes := self._standard_quotes(data)) is not None and not len(quotes) % 2:
            opening, closing = quotes[::2], quotes[1::2]
            firsts = np.flatnonzero(np.append(True, opening[1:] > closing[:-1] + 1))  # The first pair of each cell.
            is_doubled = (np.diff(firsts, append=len(opening)) > 1) | (closing[firsts] == opening[firsts] + 1)
            return Counter(quoted=len(firsts), doubled=int(is_doubled.sum()))
        parts = self._quoted.split(data)
        outside, cells = b"_".join(parts[::2]), parts[1::2]
        stray = len(self._opens.findall(outside))
        doubled = sum(not cell or b'"' in cell for cell in cells)
        return Counter(quoted=len(cells), doubled=doubled, stray=stray, inner=outside.count(b'"') - stray)

    def regular_columns(self, data: bytes, width: int) -> list[pa.Array] | None:
        """The columns of text with no stray quote, by Arrow's parser. None if that might differ from ``records``."""
        if self.padded or len(self.delimiter) > 1 or data.startswith(BOM_UTF8):
            return None
        names, quoted = list(map(str, range(width))), self.quoting and b'"' in data

        def is_outside_quotes(pattern: re.Pattern[bytes]) -> bool:
            """Quoted prose often has blank lines and lone returns, and Arrow reads those rightly."""
            found = pattern.search(text := b"\n" + data)
            return bool(pattern.search(self._quoted.sub(b"_", text)) if found and quoted else found)

        if not self.regular and (b"\0" in data or (b"\r" in data and is_outside_quotes(_LONE_RETURN))):
            return None
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),  # type: ignore[arg-type]
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter.decode(),
                    quote_char='"' if quoted else False,
                    newlines_in_values=quoted,
                    ignore_empty_lines=False,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=not self.regular),
            )
        except pa.ArrowInvalid:
            return None
        # The first cell of a blank row is empty or begins with a space, and so sorts before any other.
        may_hold_blank = not self.regular and (pc.min(table.column(0)).as_py() or "") < "!"
        if may_hold_blank and is_outside_quotes(self._holds_blank):
            return None
        # Combining copies even a single chunk.
        return [each.chunks[0] if each.num_chunks == 1 else each.combine_chunks() for each in table.columns]
