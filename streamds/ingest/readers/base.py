"""What a reader of one input format must do, and the things that pass through it.

A *unit* is the least that can be converted alone: usually one file. A reader first inspects it, and writes down its
*findings*. Then it cuts the unit into *sections*, each of which becomes its own shards. The cuts depend only on the
data and the options, so any number of workers write the same bytes.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import chain
from typing import Any, NamedTuple, TypedDict, TypeVar

import numpy as np
import pyarrow as pa

from streamds.columns.values import UnstorableValue, encode_rows
from streamds.errors import StreamdsError
from streamds.format.features import WHOLE_OR_FRACTION
from streamds.ingest.files import SourceFile
from streamds.ingest.readers.formats import FORMATS
from streamds.ingest.readers.options import ReadOptions

MIB = 1 << 20
SPOILT = "\udcff"  # Decoding puts it before bytes that are no text in their encoding.
MAX_CARRIED = 32 * MIB  # The most data that a section carries to its worker.
MAX_SPARSE_COLUMNS = 2000

T = TypeVar("T")
K = TypeVar("K")


class Findings(TypedDict, total=False):
    """What inspecting a unit found, as JSON values. A reader adds keys of its own. Datasets store all of them."""

    notes: list[str]  # What was assumed, for the user.
    labels: dict[str, list[str]]  # The class names of columns.
    features: dict[str, str]  # What else columns mean, such as images, as in format/features.py.
    readings: dict[str, list[str]]  # For a column whose type is open, the ways to read all its values, best first.
    whole: list[str]  # Those of these columns in which some cell is written as a whole number.
    chosen: dict[str, str]  # The one of those that ``choose_readings`` took.
    seekable: bool


class Details(TypedDict, total=False):
    """What the folder around a unit says of it."""

    constants: dict[str, str | int | None]  # Columns that are only in folder names, as in year=2024/.
    labels: dict[str, list[str]]  # The class names of columns, by the dataset card.
    features: dict[str, str]  # The card's other features, as in format/features.py.
    options: dict[str, Any]  # The card's fields of ``ReadOptions``, which count where the user gave none.
    described: list[str]  # All media that a metadata file could list. One of the units that share the file has them.
    columns: list[str]  # A name for each aligned file.
    samples: int  # The rows of an MDS shard, by its index.
    label: int  # The class of a folder of media, among ``classes``.
    classes: list[str]


@dataclass(frozen=True)
class Unit:
    """Files that are converted together. Its name is the origin from which its rows get their identities."""

    name: str
    format: str
    files: tuple[SourceFile, ...]
    split: str = ""
    details: Details = field(default_factory=Details)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class Section(NamedTuple):
    """A range that a worker reads for itself, or, where the file can only be read from its start, chunks of it."""

    start: int = 0
    stop: int = 0
    chunks: Sequence[Any] | None = None
    share: float = 1.0  # Of the unit, for the progress bar; a guess is enough.


class Rows(NamedTuple):
    """Some parsed rows, as columns."""

    columns: dict[str, pa.Array]
    size: int
    place: Callable[[int], int]  # From a row's index to its line (or row) in the section, counted from 1.

    @classmethod
    def of(cls, batch: pa.RecordBatch, places: Sequence[int]) -> "Rows":
        return cls(dict(zip(batch.schema.names, batch.columns, strict=True)), len(batch), places.__getitem__)


class BadRow(NamedTuple):
    place: int  # Its line (or row) in the section, counted from 1.
    reason: str
    text: str = ""


class BadRowFound(Exception):
    """Ends a section at its first bad row. The error is worded later, when the lines before the section are counted."""


@dataclass
class Report:
    """What became of a section's lines."""

    strict: bool = True  # Whether the first bad row ends the section.
    lines: int = 0  # Passed so far; rows, in a format without lines.
    counts: Counter[str] = field(default_factory=Counter)  # Keys are sentences with "{}" for the number.
    bad_rows: list[BadRow] = field(default_factory=list)
    columns: dict[str, None] = field(default_factory=dict)  # Those of the rows.

    def reject(self, place: int, reason: str, text: str | bytes = "") -> None:
        if isinstance(text, bytes):
            text = text.replace(SPOILT.encode(errors="surrogatepass"), b"").decode(errors="backslashreplace")
        self.bad_rows.append(BadRow(place, reason, text.encode(errors="backslashreplace").decode()))
        if self.strict:
            raise BadRowFound

    def advance(self, lines: int) -> range:
        """The numbers of the next ``lines`` lines."""
        self.lines += lines
        return range(self.lines - lines + 1, self.lines + 1)


class Reader:
    """Reads one unit.

    A format that is read from its start implements ``chunks`` and ``parse``: the first runs in one process, and the
    second in many. A format in which workers can seek implements ``sections`` and ``read`` instead.
    """

    place_name = "row"  # What the format counts, for messages.
    largest_chunk = MIB
    wanted: Collection[str] | None = None  # If set, other columns may be left out.

    def __init__(self, unit: Unit, options: ReadOptions, findings: Findings) -> None:
        self.unit, self.options, self.findings = unit, options, findings
        self.file = unit.files[0]

    def inspect(self) -> None:
        """Fill ``findings`` with whatever must be known of the whole unit before a section can be read."""

    def schema(self) -> pa.Schema | None:
        """The columns, where the unit states them apart from its rows."""
        return None

    def first_columns(self) -> dict[str, bool]:
        """The columns at the unit's start, and whether every row there has each. Empty if the format has no say."""
        return {}

    def chunks(self) -> Iterator[tuple[object, int]]:
        """The unit from its start, as (some whole rows not yet parsed, their size in bytes)."""
        raise NotImplementedError

    def parse(self, chunk: Any, report: Report) -> Iterator[Rows]:
        raise NotImplementedError

    def records(self, chunk: Any) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of each line or sample of a chunk, and which are blank. Reading in place needs this."""
        raise NotImplementedError

    def sections(self) -> Iterator[Section]:
        limit = min(self.section_size, MAX_CARRIED)
        expected = max(1, self.unit.size * (1 if self.findings.get("seekable", True) else 3))
        for chunks, size in gather(self.chunks(), limit):
            yield Section(chunks=chunks, share=size / expected)

    def read(self, section: Section, report: Report) -> Iterator[Rows]:
        for chunk in self.chunks_in(section):
            yield from self.parse(chunk, report)

    def chunks_in(self, section: Section) -> Iterable[Any]:
        return section.chunks or ()

    def rows_in(self, section: Section | None, report: Report) -> Iterator[Rows]:
        """What ``read`` gives, with the columns that only folders hold, as in year=2024/. None is the whole unit."""
        constants = self.unit.details.get("constants", {})
        sections = self.sections() if section is None else [section]
        for rows in (rows for each in sections for rows in self.read(each, report)):
            added = {name: pa.repeat(value, rows.size) for name, value in constants.items() if name not in rows.columns}
            report.columns |= dict.fromkeys([*rows.columns, *added])
            yield rows._replace(columns=rows.columns | added)

    @property
    def section_size(self) -> int:
        """Small files still keep a few cores busy. The upper bound is what a worker's memory follows."""
        size = min(max(self.unit.size // 8, 4 * MIB), 24 * MIB)
        shard_size = self.options.shard_size
        return size if shard_size is None else shard_size * min(max(size // shard_size, 1), 64)

    @property
    def chunk_size(self) -> int:
        return min(self.largest_chunk, self.section_size, self.options.row_limit // 4 + 1)

    def note(self, text: str) -> None:
        self.findings.setdefault("notes", []).append(text)

    def locate(self, place: int) -> str:
        """Where line or row ``place`` of the unit is, for a message."""
        return f"{self.file.url}, {self.place_name} {place}"


class RowByRow(Reader):
    """A reader that takes its unit as one section, and makes a dict of each row."""

    def rows(self, report: Report) -> Iterator[tuple[int, object, int]]:
        """Each row as (its place, the row, its size in bytes)."""
        raise NotImplementedError

    def sections(self) -> Iterator[Section]:
        yield Section()

    def read(self, section: Section, report: Report) -> Iterator[Rows]:
        return from_sized(self.rows(report), self.chunk_size, report)


class WholeFiles(RowByRow):
    """A reader of a unit of small files, each of which is one row."""

    place_name = "file"

    def locate(self, place: int) -> str:
        return self.unit.files[place - 1].url


def reader_for(unit: Unit, options: ReadOptions, findings: Findings) -> Reader:
    module, name = FORMATS[unit.format].reader.split(".")
    if card := unit.details.get("options"):
        options = replace(options, **{key: value for key, value in card.items() if getattr(options, key) is None})
    return getattr(import_module(f"streamds.ingest.readers.{module}"), name)(unit, options, findings)


def file_groups(files: Iterable[SourceFile]) -> Iterator[tuple[SourceFile, ...]]:
    """Small files in groups that are each a fair task: at most 2,048 files, and about 64 MiB."""
    weighed = ((file, max(0 if file.member else file.size, 32 << 10)) for file in files)
    return (tuple(group) for group, _ in gather(weighed, 64 * MIB))


def choose_readings(all_findings: Sequence[Findings]) -> None:
    """Give each column whose type is open one reading in all units: the best that each of them offers."""
    common: dict[str, list[str]] = {}
    for findings in all_findings:
        for name, readings in findings.get("readings", {}).items():
            common[name] = [reading for reading in common.get(name, readings) if reading in readings]
    for findings in all_findings:
        if "readings" in findings:  # Files of different formats may have no reading in common.
            findings["chosen"] = {name: (common[name] or own)[0] for name, own in findings["readings"].items()}
            for name in findings.get("whole", ()):
                if findings["chosen"][name] in ("float", "decimal comma"):
                    findings["features"] = findings.get("features", {}) | {name: WHOLE_OR_FRACTION}


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def gather(items: Iterable[tuple[T, int]], limit: int) -> Iterator[tuple[list[T], int]]:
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


def from_sized(rows: Iterable[tuple[int, object, int]], limit: int, report: Report) -> Iterator[Rows]:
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
        yield Rows.of(batch, places)


def _storable(row: Any, place: int, report: Report) -> bool:
    try:
        encode_rows([row])
    except UnstorableValue as error:
        try:
            text = repr(row)[:100_000]
        except (RecursionError, ValueError):  # It is nested too deep, or holds a huge integer.
            text = ""
        report.reject(place, f"{error.reason}.", text)
        return False
    return True


def _refuse_sparse(rows: Sequence[object]) -> None:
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
