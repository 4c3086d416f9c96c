"""JSON Lines and WebDataset tars as parts.

A compressed file or a tar is one part. A plain JSON Lines file is cut into *sections* of bytes, and each part is the
lines that begin in one section.
"""

import io
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from heapq import nlargest
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamds.arguments import describe_size
from streamds.columns.file_map import FileMap, FileRows
from streamds.columns.ragged import offsets_of
from streamds.columns.values import record_batch
from streamds.concurrency.forking import cached_property
from streamds.concurrency.ordered import in_threads
from streamds.errors import StreamdsError, notice, suggest
from streamds.format.identity import IDENTITY, identities_at, origin_key
from streamds.format.schema import conform_batch, unify_schemas
from streamds.ingest.column_changes import ColumnChanges
from streamds.ingest.data_files import DataFiles
from streamds.ingest.files import SourceFile
from streamds.ingest.readers.base import Findings, Reader, Report, Section, reader_for
from streamds.ingest.readers.json import JsonRows
from streamds.ingest.readers.options import ReadOptions
from streamds.sources.interface import RECORD_BITS, Parsed, Segment, SequentialReader
from streamds.sources.listing import ListedSplit, NotInPlace
from streamds.sources.opening import Opening
from streamds.storage.extents import Extent, ExtentFile

# These are part of the order. A split is cut into about so many sections, as far as their sizes allow.
_SECTIONS = 256
_SMALLEST_SECTION, _LARGEST_SECTION = 256 << 10, 32 << 20
_PROBED = 8  # So many of the largest files are looked into before they are cut. The name must do for the others.
_SAMPLE_BYTES = 2 << 20  # Of each of a few parts, as stored. Estimates of size follow from them.
_SEGMENT_BYTES = 256 << 10

_LAST_LINE_BYTES = 16 << 10  # Fetched beyond a section, for the line that crosses its end.
_MOST_COUNTED = 256 << 20  # An error does not wait for more of a file to be read, only to number its line.
_MOST_SEARCHED = 64 << 20  # For a row that has a column which the user named.


class _SampleEnds(Exception):
    """A reader has used up the bytes that a sample may take."""


class _Sampled(ExtentFile):
    def _next(self, size: int) -> memoryview:
        if _SAMPLE_BYTES <= self._position < self._size:
            raise _SampleEnds
        return super()._next(min(size, _SAMPLE_BYTES - self._position))


@dataclass(frozen=True)
class _ExtentFile(SourceFile):
    """A file whose bytes come from an extent. All its streams share that, so looking at its start again is free."""

    extent: Extent | None = None
    is_sample: bool = False

    def _open_stored(self) -> io.BufferedReader:
        assert self.extent is not None
        return io.BufferedReader((_Sampled if self.is_sample else ExtentFile)([self.extent], self.size), 64 << 10)


class _Unparsed(NamedTuple):
    """Some records, not yet parsed."""

    reader: Reader
    data: object
    sizes: np.ndarray
    is_blank: np.ndarray


class RecordSplit(ListedSplit, SequentialReader):
    """As it is opened, only the starts of a few files are read, and as many rows as it takes to find ``columns``."""

    def __init__(self, opening: Opening, data: DataFiles, split: str) -> None:
        super().__init__(opening, data, split)
        self.schema = pa.schema([])
        labels = self._units[0].details.get("labels", {})
        self.label_names = {name: tuple(names) for name, names in labels.items()}
        self.features = self._units[0].details.get("features", {})
        self._findings: dict[int, Findings] = {}  # Of the files that have several sections.
        self._counts: dict[int, tuple[int, int]] = {}  # The records of a section, and how many of them are not blank.
        self._said: set[str] = set()
        self._section = min(max(self.stored_size // _SECTIONS, _SMALLEST_SECTION), _LARGEST_SECTION)
        sizes = np.array([unit.size for unit in self._units], np.int64)
        is_cut = [unit.format != "webdataset" and not unit.files[0].is_compressed for unit in self._units]
        counts = np.where(is_cut, np.maximum(sizes // self._section, 1), 1)
        largest = np.argsort(-counts, kind="stable")[: min(_PROBED, np.count_nonzero(counts > 1))].tolist()
        whole = [
            file for file, can in zip(largest, in_threads(self._can_seek, largest, _PROBED), strict=True) if not can
        ]
        counts[whole] = 1
        self.revision = int(bool(whole))  # Earlier states count parts as if these files were cut.
        self._name_contents(data.commit)
        self._first_parts = offsets_of(counts)
        self.part_sizes = np.full(self._first_parts[-1], self._section, np.int64)
        self.part_sizes[self._first_parts[1:] - 1] = sizes - (counts - 1) * self._section
        nouns = ("sample" if unit.format == "webdataset" else "line" for unit in self._units)
        files = zip(self._first_parts.tolist(), self._files.files, nouns, strict=False)
        self.file_map = FileMap(
            [
                FileRows(part << RECORD_BITS, file.url, noun, 1 << RECORD_BITS, self._section)
                for part, file, noun in files
            ]
        )
        # Most files named .json are one array, and so are a few named .jsonl, which are cheap to look into on a disk.
        for file, unit in enumerate(self._units[:_PROBED]):
            if unit.format == "json" or (unit.format == "jsonl" and not file and self._files.store.is_local):
                self._can_seek(file)
        if opening.columns is not None:
            self._require(opening.columns)

    @property
    def file_count(self) -> int:
        return len(self._units)

    @cached_property
    def shard_sizes(self) -> np.ndarray:
        return np.maximum(self.part_sizes * self._per_stored_byte[1], 1).round().astype(np.int64)

    @cached_property
    def num_rows(self) -> int:
        return round(self.stored_size * self._per_stored_byte[0])

    def segments(self, part: int, columns: Collection[str] | None, identities: bool = False) -> Iterator[Segment]:
        return self._segments(part, self._chunks(part), columns, identities)

    def with_stand_ins(self, bad_rows: list[tuple[int, str]]) -> Iterator[tuple[pa.Table, str]]:
        """All rows, with the names of their files. A neighbour stands in for a bad one, which joins ``bad_rows``."""
        count = 0
        for part in range(len(self.part_sizes)):
            for segment in self.segments(part, None):
                batches, bad = segment.parse()
                good = np.concatenate([np.zeros(0, np.int64), *(numbers for _, numbers in batches)])
                records, order = np.union1d(good, np.array(list(bad), np.int64)), np.argsort(good)
                for record, reason in bad.items():
                    where = self.locate((part << RECORD_BITS) + record)
                    bad_rows.append((count + int(records.searchsorted(record)), f"{where}: {reason}"))
                schema = unify_schemas(batch.schema for batch, _ in batches)
                table = pa.Table.from_batches([conform_batch(batch, schema) for batch, _ in batches], schema)
                if len(good) and schema.names:
                    table = table.take(order[good[order].searchsorted(records).clip(max=len(good) - 1)])
                else:
                    table = pa.Table.from_batches([record_batch({}, len(records))])
                yield table, self._units[self._place(part)[0]].name
                count += len(records)

    def locate(self, row: int) -> str:
        part, record = divmod(row, 1 << RECORD_BITS)
        _, section = self._place(part)
        if section * self._section <= _MOST_COUNTED:
            row = ((part - section) << RECORD_BITS) + self._before(part)[0] + record
        assert self.file_map is not None
        return self.file_map.locate(row)

    def place_of(self, row: int) -> tuple[str, int]:
        part, record = divmod(row, 1 << RECORD_BITS)
        return self._files.files[self._place(part)[0]].url, self._before(part)[0] + record

    def _place(self, part: int) -> tuple[int, int]:
        """A part's file, and which of its sections the part is."""
        file = int(np.searchsorted(self._first_parts, part, "right")) - 1
        return file, part - int(self._first_parts[file])

    def _chunks(self, part: int, is_sample: bool = False) -> Iterator[_Unparsed]:
        """A part's records. Fetching begins now."""
        file, section = self._place(part)
        size, start = self._units[file].size, section * self._section
        stop = start + int(self.part_sizes[part])
        extent = Extent(self._files.fetch, file, max(start - 1, 0), min(stop + _LAST_LINE_BYTES, size))
        return self._read(file, Section(start, stop), extent, is_sample)

    def _read(self, file: int, section: Section, extent: Extent, is_sample: bool) -> Iterator[_Unparsed]:
        size = self._units[file].size
        is_cut = section.stop - section.start < size
        can_seek = is_cut and self._can_seek(file)
        reader = self._reader(file, extent, is_sample)
        # Where a file's name hid that it must be read from its start, its first part is all of it.
        if can_seek or not section.start:
            chunks = reader.chunks_in(section) if can_seek else (each for each, _ in reader.chunks())
            for chunk in chunks:
                yield _Unparsed(reader, chunk, *reader.records(chunk))
        self._files.check(file, surely=section.stop == size)

    def _reader(self, file: int, extent: Extent, is_sample: bool = False) -> Reader:
        """The one that a conversion would use, on the bytes of an extent."""
        unit = self._units[file]
        fetched = _ExtentFile(**vars(unit.files[0]), extent=extent, is_sample=is_sample)
        reader = reader_for(replace(unit, files=(fetched,)), ReadOptions(), self._findings.get(file, {}))
        reader.largest_chunk = _SEGMENT_BYTES
        if not reader.findings:
            reader.inspect()
            if isinstance(reader, JsonRows) and not reader.by_line:
                raise NotInPlace(f"{fetched.url} is JSON, but not one row on each line", self._convert)
            for note in reader.findings.get("notes", ()):
                self._say(note, f"{fetched.url}: {note}")
        return reader

    def _can_seek(self, file: int) -> bool:
        """Whether a file that is named as plain JSON Lines can be read from any line. Its findings are kept."""
        stop = 0 if file in self._findings else min(2 * _SEGMENT_BYTES, self._units[file].size)
        reader = self._reader(file, Extent(self._files.fetch, file, 0, stop))
        self._findings[file] = reader.findings
        return isinstance(reader, JsonRows) and reader.can_seek

    def _segments(
        self, part: int, chunks: Iterator[_Unparsed], columns: Collection[str] | None, identities: bool
    ) -> Iterator[Segment]:
        records, rows = 0, self._before(part)[1] if identities else 0
        for chunk in chunks:
            positions = rows + offsets_of(~chunk.is_blank)  # As conversion counts them, for the same identities.
            yield Segment(chunk.sizes, partial(self._parse, chunk, records, columns, positions if identities else None))
            records, rows = records + len(chunk.sizes), int(positions[-1])

    def _parse(
        self, chunk: _Unparsed, first: int, wanted: Collection[str] | None, positions: np.ndarray | None
    ) -> Parsed:
        unit, report, batches = chunk.reader.unit, Report(strict=False), []
        chunk.reader.wanted = None if wanted is None else {*wanted, *self.label_names}
        for parsed in chunk.reader.rows_in(Section(start=1, chunks=[chunk.data]), report):
            for rows in ColumnChanges().apply(parsed, self.label_names, self.label_names, report):
                is_whole = rows.size == len(chunk.sizes)
                records = np.arange(rows.size) if is_whole else np.array(list(map(rows.place, range(rows.size)))) - 1
                # A column that is not wanted keeps its name, for the error that follows a misspelt one.
                nulls = pa.nulls(rows.size)
                columns = {
                    name: each if wanted is None or name in wanted else nulls for name, each in rows.columns.items()
                }
                if positions is not None:
                    columns[IDENTITY] = pa.array(identities_at(np.uint64(origin_key(unit.name)), positions[records]))
                batches.append((record_batch(columns, rows.size), first + records))
        for remark, count in report.counts.items():
            self._say(remark, f"{unit.files[0].url}: {remark.format(f'at least {count:,}')}")
        return Parsed(batches, {first + bad.place - 1: bad.reason for bad in report.bad_rows})

    def _before(self, part: int) -> tuple[int, int]:
        """How many records its file has before a part, and how many of them are not blank."""
        file, section = self._place(part)
        uncounted = [each for each in range(part - section, part) if each not in self._counts]
        if len(uncounted) * self._section > _MOST_COUNTED:
            size = describe_size(len(uncounted) * self._section)
            self._say("counting", f"To number its lines, {size} of {self._files.files[file].url} are read first.")
        for each in uncounted:
            if each not in self._counts:  # Another thread may have come first.
                blanks = [chunk.is_blank for chunk in self._chunks(each)]
                self._counts[each] = sum(map(len, blanks)), sum(int(np.count_nonzero(~blank)) for blank in blanks)
        counts = [self._counts[each] for each in range(part - section, part)]
        return sum(records for records, _ in counts), sum(rows for _, rows in counts)

    @cached_property
    def _per_stored_byte(self) -> tuple[float, float]:
        """Rows and uncompressed bytes, judged by the start of the first, the middle and the last file.

        For each of them that is empty, the largest of the others stands in.
        """
        rows = unpacked = stored = 0
        files = sorted({0, len(self._units) // 2, len(self._units) - 1})
        others = nlargest(_PROBED, set(range(len(self._units))) - set(files), lambda at: (self._units[at].size, at))
        while files:
            file = files.pop()
            part, chunks = int(self._first_parts[file]), []
            with suppress(_SampleEnds):
                for chunk in self._chunks(part, is_sample=True):
                    chunks.append(chunk._replace(data=None))
            size = sum(int(chunk.sizes.sum()) for chunk in chunks)
            is_plain_text = bool(chunks) and isinstance(chunks[0].reader, JsonRows) and chunks[0].reader.can_seek
            stored += size if is_plain_text else min(self._units[file].size, _SAMPLE_BYTES)
            found = sum(int(np.count_nonzero(~chunk.is_blank)) for chunk in chunks)
            rows, unpacked = rows + found, unpacked + size
            if not found and self._units[file].size < _SAMPLE_BYTES and others:
                files.append(others.pop(0))
        if not rows and stored >= _SAMPLE_BYTES:  # One row is larger than a sample.
            return 1 / _SAMPLE_BYTES, 1.0
        return rows / max(stored, 1), unpacked / max(stored, 1)

    def _require(self, columns: Collection[str]) -> None:
        seen: dict[str, None] = {}
        left = _MOST_SEARCHED
        for segment in self.all_segments(None):
            seen |= dict.fromkeys(name for batch, _ in segment.parse().batches for name in batch.schema.names)
            if (left := left - segment.sizes.sum()) <= 0 or seen.keys() >= set(columns):
                break
        for name in columns:
            if name not in seen:
                rows = f"the first {describe_size(_MOST_SEARCHED)} of {self.url}" if left <= 0 else self.url
                raise StreamdsError(f"No row in {rows} has a column {name!r}. {suggest(name, seen)}")

    def _say(self, topic: str, text: str) -> None:
        """Of many files that are alike, only the first is mentioned."""
        if topic not in self._said:
            self._said.add(topic)
            notice(text)
