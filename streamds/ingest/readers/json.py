"""JSON Lines, JSON arrays (also under a key), and objects one after another, whatever the file is named."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, pairwise
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa

from streamds.arguments import is_name
from streamds.columns.values import UnstorableValue, count_absent, pack_values
from streamds.errors import StreamdsError, suggest
from streamds.ingest.decoding import TextFindings, TextReader, undecodable
from streamds.ingest.readers.base import Report, Rows, from_dicts
from streamds.ingest.readers.json_columns import parse_flat, parse_records

_USUAL_FIELDS = ("data", "rows", "records", "items", "examples", "instances", "samples", "results")
_AS_ROW = "--format jsonl makes it one row"
_OUTLINE_STEP = 1 << 20  # An outline can take many times the memory of its text.
_SHORT_ROW = 128  # Bytes. Arrow spends more on each row than msgspec does, and less on each byte.
_WIDE = 256  # Keys. With more, a chunk costs more for its columns than for its bytes.
_SPACES = np.isin(np.arange(256), list(b" \t\r\n\v\f"))
_KEY_BEFORE = re.compile(rb'("(?:[^"\\]|\\.)*")\s*:\s*$')
_decode = msgspec.json.Decoder().decode
_FAILURES = (ValueError, RecursionError, msgspec.MsgspecError)


class JsonFindings(TextFindings, total=False):
    """The layout is one of:

    - "lines": a value a line;
    - "array": values between the offsets "start" and "stop";
    - "values": objects one after another, laid out anyhow;
    - "object": one object that is a whole table.
    """

    layout: Literal["lines", "array", "values", "object"]
    start: int
    stop: int | None
    field: str  # The key under which the array lies.
    width: int  # The keys of the first row, if it is wide.
    wrap: str  # The column for values that are not objects.


class JsonRows(TextReader):
    findings: JsonFindings
    _seems_flat = True

    def inspect(self) -> None:
        super().inspect()
        self.findings["layout"] = "lines"
        head = self.head(lines=2)
        first, _, rest = head.lstrip().partition(b"\n")
        following = [line[:1] == b"{" and _is_json(line) for line in rest.lstrip(b"\r\n").split(b"\n", 2)[:2]]
        # Whole lines further down are enough to show lines, so that a broken first row is a bad row like any other.
        opens_document = re.search(rb"[\[{:,]\s*$", first[-100:]) is not None
        whole_line = _is_json(first) or (following == [True, True] if opens_document else following[0])
        if not (whole_line and rest.strip()) or self.options.field:
            if first.startswith(b"["):
                self.findings.update({"layout": "array", "start": head.index(b"[") + 1, "stop": None})
            elif first.startswith(b"{") and (self.unit.format == "json" or self.options.field):
                self._inspect_object()
            elif first.startswith(b"{") and not whole_line and (opens_document or b"}{" in first):
                self.findings["layout"] = "values"
        if first.startswith(b"{") and _is_json(first) and (width := len(_decode_leniently(first))) > _WIDE:
            self.findings["width"] = width
        if self.findings["layout"] == "values" and whole_line and not rest.strip():
            self.findings["layout"] = "lines"  # One object on one line is a whole document too.
        first = head[self.findings.get("start", 0) :].lstrip()[:1]
        if first and first in b'"[-0123456789' and not (self.findings["layout"] == "lines" and following[0]):
            self.findings["wrap"] = "text" if first == b'"' else "value"
            self.note(f"holds bare values, which became the column {self.findings['wrap']!r}")

    def first_columns(self) -> dict[str, bool]:
        self.largest_chunk = 1 << 16
        self.inspect()
        parsed = (rows for chunk, _ in islice(self.chunks(), 1) for rows in self.parse(chunk, Report(strict=False)))
        return {name: not count_absent(column) for rows in parsed for name, column in rows.columns.items()}

    def _inspect_object(self) -> None:
        """The file starts with an object: is it a row, or a wrapper around the rows?"""
        self.findings["layout"] = "values"
        arrays: dict[str, tuple[int, int]] = {}
        wanted = (self.options.field, "data")
        outline, before, offset, opened, ended, keys = Outline(), b"", 0, None, False, 1
        for block in self.blocks():
            text = before + block
            places, marks, depths = outline.feed(block)
            for index in np.flatnonzero((depths <= 1) | ((depths == 2) & (marks == ord("[")))).tolist():
                place, mark, depth = int(places[index]), chr(marks[index]), depths[index]
                if ended and self.options.field:
                    raise StreamdsError(f"{self.file.url} holds many objects, each a row, so --field does not apply.")
                if ended:
                    return
                ended, keys = depth == 0, keys + (mark == ",")
                if mark == "[" and depth == 2:
                    key = _KEY_BEFORE.search(text[max(0, len(before) + place - 300) : len(before) + place])
                    holds_objects = block[place + 1 : place + 500].lstrip()[:1] in (b"{", b"")
                    name = json.loads(key[1]) if key and _is_json(key[1]) else ""
                    opened = (name, offset + place + 1) if holds_objects or name in wanted else None
                elif mark == "]" and depth == 1 and opened:
                    arrays[opened[0]], opened = (opened[1], offset + place), None
            before, offset = text[-300:], offset + len(block)
        if not ended:
            return  # Reading it as values will say where it breaks off.
        field = self.options.field
        # Lists of rows are read in bounded memory. Only a table of another shape is loaded whole.
        is_split = self.head(lines=0).translate(None, b" \t\r\n").startswith(b'{"columns":["')
        if field is None and offset <= self.options.row_limit and (is_split or not arrays):
            with contextlib.suppress(*_FAILURES):
                if table := _table_in(_decode_leniently(b"".join(self.blocks()))):
                    self.findings["layout"] = "object"
                    return self.note(f"holds one object, read as {table[0]} ({_AS_ROW})")
        if field is not None and field not in arrays:
            raise StreamdsError(f"{self.file.url} has no list under {field!r}. {suggest(field, arrays)}")
        choices = [field] if field else [name for name in arrays if name in _USUAL_FIELDS] or list(arrays)
        if len(choices) > 1 or (choices and not field and choices[0] not in _USUAL_FIELDS and keys > 1):
            raise StreamdsError(
                f"{self.file.url} is one object, with lists of objects under {', '.join(map(repr, choices))}. Say "
                f"which holds the rows with --field, or that the object is itself a row with --format jsonl."
            )
        if choices:
            start, stop = arrays[choices[0]]
            self.findings.update({"layout": "array", "field": choices[0], "start": start, "stop": stop})
            self.note(f"rows taken from under {choices[0]!r}; any other keys passed over (--field; {_AS_ROW})")
        else:
            self.note("holds one object, which became one row")

    @property
    def by_line(self) -> bool:
        return self.findings["layout"] == "lines"

    @property
    def chunk_size(self) -> int:
        """A chunk has a cost for each column, so wide rows must not come only a few at a time."""
        return max(super().chunk_size, min(self.findings.get("width", 0) << 12, 8 << 20, self.options.row_limit // 4))

    def records(self, chunk: bytes) -> tuple[np.ndarray, np.ndarray]:
        data = np.frombuffer(chunk, np.uint8)
        starts = np.append(0, np.flatnonzero(data[:-1] == ord("\n")) + 1)
        is_blank = _SPACES[data[starts]]
        if is_blank.any():
            is_blank = np.logical_and.reduceat(_SPACES[data], starts)
        return np.diff(starts, append=len(data)), is_blank

    def last_row_end(self, data: bytes) -> int:
        if self.by_line:
            return super().last_row_end(data)
        ends = self._ends(data)
        return ends[-1] if ends else 0

    def _ends(self, data: bytes) -> list[int]:
        """Where values end: in an array, after their comma."""
        outline, ends = Outline(), []
        for start in range(0, len(data), _OUTLINE_STEP):
            places, marks, depths = outline.feed(data[start : start + _OUTLINE_STEP])
            ending = marks == ord(",") if self.findings["layout"] == "array" else marks != ord(",")
            ends += (places[ending & (depths == 0)] + start + 1).tolist()
        return ends

    def chunks(self) -> Iterator[tuple[bytes, int]]:
        if self.findings["layout"] != "array":
            return super().chunks()
        return ((chunk, len(chunk)) for chunk in self.whole_rows(self._inside_array()))

    def _inside_array(self) -> Iterator[bytes]:
        """What is between the array's brackets, on the lines where it stands, with a comma after the last value too."""
        start, stop = self.findings["start"], self.findings["stop"]
        offset, held = 0, b""
        for block in self.blocks():
            skip = max(0, start - offset)
            inside = block[skip : None if stop is None else max(0, stop + 1 - offset)]
            offset += len(block)
            if inside.strip():
                yield held
                held = b""
            held += b"\n" * block.count(b"\n", 0, skip) + inside
            if len(held) > self.options.row_limit:
                break
        held = held.rstrip()
        if not held.endswith(b"]"):
            raise StreamdsError(
                f"{self.file.url} starts a JSON array but ends with {held[-30:].decode(errors='replace')!r}, not with "
                "']'. It may be cut short."
            )
        yield held[:-1] + b","

    def parse(self, chunk: bytes, report: Report) -> Iterator[Rows]:
        layout = self.findings["layout"]
        if layout == "object":
            table = _table_in(_decode_leniently(chunk)) if chunk.strip() else None
            return from_dicts(table[1], [1] * len(table[1]), report) if table else iter(())
        if layout != "lines":
            return self._parse_values(chunk, report)
        sizes, is_blank = self.records(chunk)
        filled = np.flatnonzero(~is_blank)
        places, ends = filled + report.advance(len(sizes)).start, sizes.cumsum()[filled]
        if len(filled) and (columns := self._parse_alike(chunk, ends[0], len(filled))):
            return iter([Rows(columns, len(filled), lambda index: int(places[index]))])
        texts = [chunk[start:end] for start, end in zip((ends - sizes[filled]).tolist(), ends.tolist(), strict=True)]
        return self._parse_each(texts, places.tolist(), report)

    def _parse_values(self, chunk: bytes, report: Report) -> Iterator[Rows]:
        comma, ends, first_line = self.findings["layout"] == "array", self._ends(chunk), report.lines + 1
        report.lines += chunk.count(b"\n")

        @cache
        def apart() -> tuple[list[bytes], list[int]]:
            texts, places, line = [], [], first_line
            for start, end in pairwise([0, *ends, len(chunk) + comma]):
                text = chunk[start : end - comma]
                if value := text.lstrip():
                    texts.append(value)
                    places.append(line + text.count(b"\n", 0, len(text) - len(value)))
                line += text.count(b"\n")
            return texts, places

        if comma and ends:  # Without its commas, an array is parsed as fast as lines are.
            spaced = np.frombuffer(chunk, np.uint8).copy()
            spaced[np.array(ends) - 1] = ord(" ")
            if columns := self._parse_alike(spaced.tobytes(), ends[0], len(ends)):
                return iter([Rows(columns, len(ends), lambda index: apart()[1][index])])
        return self._parse_each(*apart(), report)

    def _parse_alike(self, text: bytes, first_end: int, count: int) -> dict[str, pa.Array] | None:
        """The columns of ``count`` objects that all have the first one's keys, or None. Making dicts is slower."""
        try:
            first = _decode(text[:first_end])
        except _FAILURES:
            return None
        if "wrap" in self.findings or not (type(first) is dict and len(first) <= _WIDE and all(map(is_name, first))):
            return None
        if self._seems_flat and len(text) > _SHORT_ROW * count:
            if columns := parse_flat(text, first, count):
                return columns
            self._seems_flat = False
        return parse_records(text, first, count)

    def _parse_each(self, texts: list[bytes], places: Sequence[int], report: Report) -> Iterator[Rows]:
        try:
            values = list(map(_decode, texts))
        except _FAILURES:
            found = []
            for text, place in zip(texts, places, strict=True):
                try:
                    found.append((_decode_leniently(text), place))
                except UnicodeDecodeError as error:
                    line = place + text.count(b"\n", 0, error.start)
                    report.reject(line, undecodable(self.findings["encoding"]), text.rstrip())
                except _FAILURES as error:
                    report.reject(place + getattr(error, "lineno", 1) - 1, _explain(error), text.rstrip())
            values, places = [value for value, _ in found], [place for _, place in found]
        else:
            if self.wanted is not None and "width" in self.findings and _are_storable(values):
                names = dict.fromkeys([*islice(values[0], 16), *self.wanted])  # A few more, for an error to list.
                values = [{name: row[name] for name in row if name in names} for row in values]
        if "wrap" in self.findings:
            values = [{self.findings["wrap"]: value} for value in values]
        return from_dicts(values, places, report)


def _are_storable(rows: list[Any]) -> bool:
    """Only then may columns be left out, since one of them may be what makes a row a bad one."""
    try:
        pack_values(rows)
    except UnstorableValue:
        return False
    return set(map(type, rows)) == {dict} and all(map(is_name, set().union(*rows)))


class Outline:
    """Finds the brackets and commas of JSON text that are outside strings, a block at a time, without parsing it."""

    _IS_MARK = np.isin(np.arange(256), list(b'"[]{},')).tobytes()
    _STEP = np.isin(np.arange(256), list(b"[{")).astype(np.int8) - np.isin(np.arange(256), list(b"]}"))

    def __init__(self) -> None:
        self._escaped, self._quoted, self._depth = False, False, 0

    def feed(self, block: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Their offsets in ``block``, their bytes, and the depth after each."""
        if self._escaped and block:
            block, self._escaped = b"_" + block[1:], False
        if b"\\" in block:
            block = block.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            self._escaped = block.endswith(b"\\")
        data = np.frombuffer(block, np.uint8)
        places = np.flatnonzero(np.frombuffer(block.translate(self._IS_MARK), np.bool_))
        quotes = data[places] == ord('"')
        quoted = np.logical_xor.accumulate(quotes) ^ self._quoted
        self._quoted ^= bool(np.count_nonzero(quotes) % 2)
        places = places[~(quoted | quotes)]
        marks = data[places]
        depths = self._depth + np.cumsum(self._STEP[marks], dtype=np.int32)
        self._depth = int(depths[-1]) if len(depths) else self._depth
        return places, marks, depths


def _table_in(value: Any) -> tuple[str, list[dict[str, object]]] | None:
    """How an object is a table, and its rows; None if it is more like a row. pandas writes the first two ways."""
    parts = list(value.values())
    if set(value) - {"index"} == {"columns", "data"} and set(map(type, value["data"])) == {list}:
        return "column names and rows", [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
    if set(map(type, parts)) == {dict}:
        if parts[0] and all(map(str.isdigit, parts[0])) and all(part.keys() == parts[0].keys() for part in parts):
            return "a column under each key", [{name: value[name][key] for name in value} for key in parts[0]]
        if len(parts) > 1 and set(parts[0]).intersection(*parts) and not any("key" in part for part in parts):
            return "a row under each key, which became the column 'key'", [{"key": key, **value[key]} for key in value]
    if set(map(type, parts)) == {list} and len(set(map(len, parts))) == 1:
        return "a column under each key", [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return None


def _decode_leniently(text: bytes) -> Any:
    """Also takes NaN and Infinity, which Python writes, and a byte order mark, which joining files leaves."""
    try:
        return _decode(text)
    except msgspec.MsgspecError:
        return json.loads(text.decode("utf-8-sig").rstrip(), parse_float=_finite)


def _finite(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"{text[:30]} is too large for a float")
    return value


def _is_json(text: bytes) -> bool:
    try:
        _decode_leniently(text)
    except _FAILURES:
        return False
    return True


def _explain(error: BaseException) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply."
    if not isinstance(error, json.JSONDecodeError):
        return f"{error}."
    rest = error.doc[error.pos :]
    if rest.startswith(("//", "/*", "#", "```")):
        cause = "a code fence" if rest[0] == "`" else "a comment"
    elif rest.rstrip() == "," or (rest[:1] in ("]", "}") and error.doc[: error.pos].rstrip().endswith(",")):
        cause = "a comma after the last item"
    else:
        cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
    return f"it is not valid JSON: {cause}, at {rest[:30]!r}." if rest else "it is not valid JSON: it ends too soon."
