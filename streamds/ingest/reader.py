"""What a reader of one input format must do, and the things that pass through it.

A *unit* is the least that can be converted alone: usually one file. A reader cuts it into *pieces*, each of which
becomes its own shards. The cuts depend only on the data and the options, so any number of workers write the same bytes.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from streamds.columns.values import UnstorableValue, encode_rows
from streamds.errors import StreamdsError
from streamds.ingest.files import SourceFile
from streamds.ingest.options import Options

MIB = 1 << 20
MAX_CARRIED = 32 * MIB  # Of a piece that holds its own data.
MAX_SPARSE_COLUMNS = 2000

Plan = dict[str, Any]


@dataclass(frozen=True)
class Unit:
    name: str
    format: str
    files: tuple[SourceFile, ...]
    split: str = ""
    details: dict[str, Any] = field(default_factory=dict)  # What the files' neighbours said of them. JSON values.

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class Piece(NamedTuple):
    """A range that a worker reads for itself, or, where the file can only be read from its start, chunks of it."""

    start: int = 0
    stop: int = 0
    chunks: Sequence[Any] | None = None
    carried: int = 0  # The bytes in ``chunks``.
    share: float = 1.0  # Of the unit, for the progress bar; a guess is enough.


class Rows(NamedTuple):
    columns: dict[str, pa.Array]
    size: int
    place: Callable[[int], int]  # From a row's index to its line (or row) in the piece, counted from 1.


class BadRow(NamedTuple):
    place: int
    reason: str
    text: str = ""


class Stop(Exception):
    """Ends a piece at its first bad row. The error is worded later, when the lines before the piece are counted."""


@dataclass
class Report:
    """What became of a piece's lines, other than becoming rows."""

    strict: bool = True
    lines: int = 0  # Passed so far; rows, in a format without lines.
    counts: Counter[str] = field(default_factory=Counter)  # Keys are sentences with "{}" for the number.
    bad_rows: list[BadRow] = field(default_factory=list)

    def reject(self, place: int, reason: str, text: str | bytes = "") -> None:
        if isinstance(text, bytes):
            text = text.decode(errors="backslashreplace")
        self.bad_rows.append(BadRow(place, reason, text.encode(errors="backslashreplace").decode()))
        if self.strict:
            raise Stop

    def advance(self, lines: int) -> range:
        """The numbers of the next ``lines`` lines."""
        self.lines += lines
        return range(self.lines - lines + 1, self.lines + 1)


class Reader:
    place_name = "row"

    def __init__(self, unit: Unit, options: Options, plan: Plan) -> None:
        self.unit, self.options, self.plan = unit, options, plan
        self.file = unit.files[0]

    def inspect(self) -> None:
        """Fill ``plan`` with JSON values: whatever must be known of the whole unit before a piece can be read.

        Three keys mean something outside the reader. "notes" lists what was assumed, and "labels" holds columns' class
        names. "readings" lists, for each column whose type the format leaves open, the ways in which all of its values
        can be read, best first; ``settle`` then puts in "chosen" the best way that suits every unit.
        """

    def schema(self) -> pa.Schema | None:
        """The columns, where the unit states them apart from its rows."""
        return None

    def chunks(self) -> Iterator[tuple[Any, int]]:
        """The unit from its start, as (some whole rows not yet parsed, their size in bytes)."""
        raise NotImplementedError

    def parse(self, chunk: Any, report: Report) -> Iterator[Rows]:
        raise NotImplementedError

    def pieces(self) -> Iterator[Piece]:
        limit = min(self.piece_size, MAX_CARRIED)
        expected = max(1, self.unit.size * (1 if self.plan.get("seekable", True) else 3))
        for chunks, size in gather(self.chunks(), limit):
            yield Piece(chunks=chunks, carried=size, share=size / expected)

    def read(self, piece: Piece, report: Report) -> Iterator[Rows]:
        for chunk in piece.chunks or ():
            yield from self.parse(chunk, report)

    @property
    def piece_size(self) -> int:
        """Small files still keep a few cores busy. The upper bound is what a worker's memory follows."""
        size = min(max(self.unit.size // 8, 4 * MIB), 24 * MIB)
        shard_size = self.options.shard_size
        return size if shard_size is None else shard_size * min(max(size // shard_size, 1), 64)

    @property
    def chunk_size(self) -> int:
        return min(MIB, self.piece_size, self.options.row_limit // 4 + 1)

    def note(self, text: str) -> None:
        self.plan.setdefault("notes", []).append(text)

    def locate(self, place: int) -> str:
        """Where line or row ``place`` of the unit is, for a message."""
        return f"{self.file.url}, {self.place_name} {place}"


class WholeFiles(Reader):
    """A reader of a unit of small files, each of which is one row."""

    place_name = "file"

    def pieces(self) -> Iterator[Piece]:
        yield Piece()

    def locate(self, place: int) -> str:
        return self.unit.files[place - 1].url


def bundles(files: Iterable[SourceFile]) -> Iterator[tuple[SourceFile, ...]]:
    """Small files in groups that are each a fair task: at most 2,048 files, and about 64 MiB."""
    weighed = ((file, max(0 if file.member else file.size, 32 << 10)) for file in files)
    return (tuple(group) for group, _ in gather(weighed, 64 * MIB))


def settle(plans: Sequence[Plan]) -> None:
    """Give each column whose type is open one reading in all units: the best that each of them offers."""
    common: dict[str, list[str]] = {}
    for plan in plans:
        for name, readings in plan.get("readings", {}).items():
            common[name] = [reading for reading in common.get(name, readings) if reading in readings]
    for plan in plans:
        if "readings" in plan:  # Files of different formats may have no reading in common.
            plan["chosen"] = {name: (common[name] or own)[0] for name, own in plan["readings"].items()}


def gather(items: Iterable[tuple[Any, int]], limit: int) -> Iterator[tuple[list[Any], int]]:
    """(item, size) pairs, joined into lists of about ``limit`` bytes."""
    gathered, total = [], 0
    for item, size in items:
        gathered.append(item)
        total += size
        if total >= limit:
            yield gathered, total
            gathered, total = [], 0
    if gathered:
        yield gathered, total


def from_sized(rows: Iterable[tuple[int, Any, int]], limit: int, report: Report) -> Iterator[Rows]:
    """Like ``from_dicts`` for (place, row, size in bytes), about ``limit`` bytes at a time."""
    for group, _ in gather((((place, row), size + 64) for place, row, size in rows), limit):
        yield from from_dicts([row for _, row in group], [place for place, _ in group], report)


def from_dicts(rows: Sequence[Any], places: Sequence[int], report: Report) -> Iterator[Rows]:
    """Rows that are Python dicts, as columns. A key that a row lacks stays absent, which is not the same as None."""
    if not rows:
        return
    _refuse_sparse(rows)
    try:
        batch = encode_rows(rows)
    except UnstorableValue:
        kept = [(row, place) for row, place in zip(rows, places, strict=True) if _storable(row, place, report)]
        yield from from_dicts([row for row, _ in kept], [place for _, place in kept], report)
    else:
        yield Rows(dict(zip(batch.schema.names, batch.columns, strict=True)), len(rows), places.__getitem__)


def _storable(row: Any, place: int, report: Report) -> bool:
    try:
        encode_rows([row])
    except UnstorableValue as error:
        report.reject(place, f"{error.reason}.", _brief(row, 100_000))
        return False
    return True


def _refuse_sparse(rows: Sequence[Any]) -> None:
    """Each key becomes a column with a cell for every row, so keys that hardly ever repeat cost rows squared."""
    if len(rows) < 20:
        return
    dicts = [row for row in rows if type(row) is dict]
    names = dict.fromkeys(chain.from_iterable(dicts))
    if len(names) > MAX_SPARSE_COLUMNS and sum(map(len, dicts)) * 20 < len(names) * len(rows):
        raise StreamdsError(
            f"The rows have over {MAX_SPARSE_COLUMNS:,} different keys between them, such as {list(names)[-1]!r}, "
            'and each key would be a column. Nest them under one, as in {"values": {...}}.'
        )


def _brief(value: Any, limit: int) -> str:
    try:
        text = repr(value)
    except (RecursionError, ValueError):
        text = f"<{type(value).__name__}>"
    return text if len(text) <= limit else text[:limit] + "..."
