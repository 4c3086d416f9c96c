"""Writes rows and batches that this process holds into one split of a conversion."""

import datetime as dt
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from decimal import Decimal
from operator import length_hint
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from streamds.columns.values import UnstorableValue, encode_values, record_batch
from streamds.errors import StreamdsError
from streamds.format import IDENTITY, ShardWriter
from streamds.format.identity import identities
from streamds.ingest.column_changes import ColumnChanges, Labels, extend_labels
from streamds.ingest.conversion import Conversion
from streamds.ingest.finding import natural_order
from streamds.ingest.objects import RowSource, as_source
from streamds.ingest.progress import ProgressBar
from streamds.ingest.readers.base import BadRowFound, Report, Rows, from_dicts
from streamds.ingest.shuffling import MEMORY, Shuffler, Spool

_BUFFER_ROWS = 4096
_BUFFER_SIZE = 4 << 20
_IMMUTABLE = frozenset({str, int, float, bool, NoneType, bytes, dt.datetime, dt.date, dt.time, dt.timedelta, Decimal})


class RowWriter:
    """Buffers rows, applies the column changes and writes shards."""

    def __init__(self, conversion: Conversion, split: str, unit: str | None = None) -> None:
        self._conversion, self._split, self._unit = conversion, split, unit
        settings = conversion.settings
        # A writer holds two shards' rows, and a shuffle needs room beside them.
        defaults = {} if settings.shuffle is None else {"shard_size": MEMORY}
        self._writer = ShardWriter(conversion.store, **defaults | settings.sizes)
        self._shuffler = None if settings.shuffle is None else Shuffler(settings.shuffle)
        self._origin = conversion.destination.write_number(split)
        self._rows: list[object] = []
        self._size = 0  # About the bytes in ``_rows``.
        self._given = self._kept = 0  # Rows so far, with and without the bad ones.
        self._failure: BaseException | None = None
        # New classes get their final numbers once all are known, so the rows wait on disk until then.
        self._waiting = Spool()
        self._settled: dict[str, int] = {}  # For a column with new classes, how many it had before.

    def write_source(self, source: RowSource) -> None:
        conversion, column_changes = self._conversion, self._conversion.settings.column_changes
        contents = conversion.changes[self._split]
        conversion.adopt_labels(source.label_names, self._split)
        contents.features |= column_changes.renamed(source.features)
        contents.holdouts = source.holdouts
        with ProgressBar(conversion.progress, self._split, source.size, " rows") as progress:
            for item in source.items:
                if source.tabular:
                    self.write_batch(item, source.label_names)
                elif type(item) is not dict and hasattr(item, "__arrow_c_stream__"):  # A table among the rows.
                    for batch in as_source(item).items:
                        self.write_batch(batch, {})
                else:
                    self.write_row(item)
                progress.advance(len(item) if source.tabular else 1)
        if source.schema is not None and not self._given:
            conversion.describe_empty(self._split, source.schema)

    def write_row(self, row: object) -> None:
        """The row is copied, since its maker may go on to change it."""
        if type(row) is dict and _IMMUTABLE.issuperset(map(type, row.values())):
            self._rows.append(row.copy())
            self._size += sum(map(length_hint, row.values()))
        elif (copy := self._copy_row(row)) is not None:
            self._rows.append(copy)
        else:
            self._flush()  # A bad row goes alone, so that it fails now and takes no other row with it.
            self._rows.append(row)
            self._flush()
        if len(self._rows) >= _BUFFER_ROWS or self._size >= _BUFFER_SIZE or self._failure:
            self._flush()

    def write_batch(self, batch: pa.RecordBatch, own_labels: Labels) -> None:
        self._flush()
        self._write(lambda places, _: [Rows.of(batch, places)], len(batch), own_labels)

    def write_final(self, batch: pa.RecordBatch) -> None:
        """Rows that are ready to be stored. If they are to be shuffled, they bring their identities."""
        if self._shuffler is None:
            self._writer.write(batch)
        else:
            self._shuffler.add(batch)

    @contextmanager
    def writing(self) -> Iterator["RowWriter"]:
        """The shards join the conversion if the block ends cleanly."""
        try:
            with closing(self._waiting), closing(self._shuffler) if self._shuffler else nullcontext(), self._writer:
                yield self
                self._flush()
                self._sort_classes()
                for batch in self._shuffler.batches() if self._shuffler else ():
                    self._writer.write(batch)
                self._conversion.add(self._split, self._writer.close(), self._unit)
        finally:
            self._conversion.written.update(shard["name"] for shard in self._writer.shards)

    def _flush(self) -> None:
        if self._failure is not None:
            raise StreamdsError(f"Rows were lost to an earlier error, so nothing is saved: {self._failure}")
        rows, self._rows, self._size = self._rows, [], 0
        if rows:
            self._write(lambda places, report: from_dicts(rows, places, report), len(rows), {})

    def _write(self, read: Callable[[range, Report], Iterable[Rows]], count: int, own_labels: Labels) -> None:
        """Writes the ``count`` rows that ``read`` gives. An error that loses good rows fails all later calls too."""
        conversion, report = self._conversion, Report(self._conversion.rejects is None)
        places = range(self._given, self._given + count)
        self._given += count
        try:
            with suppress(BadRowFound):
                for rows in read(places, report):
                    self._change_and_write(rows, own_labels, report)
            for row in sorted(report.bad_rows):
                conversion.reject(row, f"Row {row.place} (counting from 0)", split=self._split, row=row.place)
        except BaseException as error:
            if count > 1 or not report.bad_rows:
                self._failure = error
            raise

    def _change_and_write(self, rows: Rows, own_labels: Labels, report: Report) -> None:
        conversion, column_changes = self._conversion, self._conversion.settings.column_changes
        conversion.columns.update(dict.fromkeys(rows.columns))
        for name, found in column_changes.classes_in(rows, own_labels).items():
            self._settled.setdefault(name, len(conversion.label_names.get(name, ())))
            extend_labels(conversion.label_names, name, sorted(found))
        for kept in column_changes.apply(rows, own_labels, conversion.label_names, report):
            if self._shuffler:
                if conversion.mode == "append":
                    conversion.shuffled_rows.update(repr((self._split, list(kept.columns))).encode())
                    conversion.shuffled_rows.update(memoryview(record_batch(kept.columns, kept.size).serialize()))
                kept.columns[IDENTITY] = pa.array(identities(self._origin, self._kept, kept.size))
            self._kept += kept.size
            (self._waiting.add if self._settled else self.write_final)(record_batch(kept.columns, kept.size))

    def _sort_classes(self) -> None:
        """Numbers the new classes in the order of their names, whichever rows came first, and writes the rows."""
        names = self._conversion.label_names
        met = {name: names[name] for name in self._settled}
        for name, known in self._settled.items():
            names[name] = met[name][:known] + sorted(met[name][known:], key=natural_order)
        for batch in self._waiting.read():
            rows = Rows.of(batch, range(len(batch)))
            for kept in ColumnChanges().apply(rows, met, {name: names[name] for name in met}, Report()):
                self.write_final(record_batch(kept.columns, kept.size))

    def _copy_row(self, row: object) -> object:
        """None if it plainly cannot be stored."""
        try:
            return self._copy(row) if isinstance(row, Mapping) else None
        except (UnstorableValue, RecursionError):
            return None

    def _copy(self, value: Any) -> object:
        kind = type(value)
        if kind in _IMMUTABLE:
            self._size += length_hint(value)
            return value
        if kind in (list, tuple):
            kinds = set(map(type, value))
            self._size += 16 * len(value)
            if not kinds <= _IMMUTABLE:
                return kind(map(self._copy, value))
            self._size += sum(map(length_hint, value)) if kinds & {str, bytes} else 0
            return kind(value)
        if isinstance(value, Mapping):
            self._size += 32 * len(value)
            return {key: self._copy(item) for key, item in value.items()}
        if isinstance(value, np.ndarray | bytearray):
            self._size += value.nbytes if isinstance(value, np.ndarray) else len(value)
            return value.copy()
        if not isinstance(value, np.generic):
            encode_values([value])
        return value
