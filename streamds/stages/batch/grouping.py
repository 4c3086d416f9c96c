"""Which rows of a window share a batch, and in which order the batches come."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from numbers import Real
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns import arrays as cols
from streamds.columns.arrays import Column
from streamds.columns.paths import read_field
from streamds.columns.ragged import offsets_of, ranges
from streamds.columns.span import Span
from streamds.recipe.counters import Counters
from streamds.recipe.stage import recorded
from streamds.recipe.style import Style
from streamds.stages.batch.padding import Padding
from streamds.stages.ids import as_python, list_lengths


class _Load(NamedTuple):
    """What some rows take up in one batch."""

    rows: int
    lines: int
    widths: list[int]  # Of each column that counts towards ``max_tokens``.

    def plus(self, other: "_Load") -> "_Load":
        return _Load(self.rows + other.rows, self.lines + other.lines, list(map(max, self.widths, other.widths)))


@dataclass(frozen=True)
class Grouping:
    """What the user asked of the rows that share a batch."""

    size: int | None  # The most rows in a batch.
    drop_last: bool
    style: Style  # It measures its own sequences.
    max_tokens: int | None = None
    measured: tuple[str, ...] = ()  # The columns whose padded lengths count towards ``max_tokens``.
    bucket: tuple[str, ...] = ()  # The columns whose lengths rows are sorted by.
    group_by: str | None = None
    distinct: tuple[str, ...] = ()  # The columns in which no two rows of a batch may agree.
    window: int | None = None  # None if batches are consecutive rows.

    def arguments(self) -> dict[str, object]:
        return recorded(self, "size", "max_tokens", "measured", "bucket", "group_by", "drop_last", "window", "distinct")

    @property
    def has_one_size(self) -> bool:
        return self.max_tokens is None and self.group_by is None and not self.distinct

    @property
    def paths(self) -> tuple[str, ...]:
        paths = self.measured + self.bucket + self.distinct
        return (*paths, self.group_by) if self.group_by else paths

    def arrange(self, span: Span, padding: Padding, counters: Counters) -> tuple[Span, np.ndarray]:
        rows = np.arange(len(span))
        spare = rows[:0]
        if self.size is not None and self.has_one_size:
            # The short batch is set aside before sorting, or drop_last would always drop the longest rows.
            rows, spare = np.split(rows, [len(span) - len(span) % self.size])
        lengths, lines = self._measure(span)
        keys = np.zeros(len(span), np.int64)
        if self.group_by is not None:
            keys = _codes(read_field(span, self.group_by, "group_by"))
        rows = rows[np.lexsort([*(lengths[name][rows] for name in reversed(self.bucket)), keys[rows]])]

        widths = [padding.widths(lengths[name][rows], padding.fixed_length(name)) for name in self.measured]
        groups = np.append(np.flatnonzero(np.diff(keys[rows], prepend=-1)), len(rows))
        if self.max_tokens is not None:
            self._count_oversize(span, rows[sum(widths) * lines[rows] > self.max_tokens], counters)
        if self.distinct:
            codes = np.column_stack([_codes(read_field(span, name, "distinct"))[rows] for name in self.distinct])
            batches = self._deal(groups, codes, np.reshape(widths, (len(widths), len(rows))).T, lines[rows])
            rows, starts = rows[np.argsort(batches, kind="stable")], offsets_of(np.bincount(batches))[:-1]
        else:
            starts = self._starts(groups, np.array(widths), offsets_of(lines[rows]))
        sizes = np.diff(starts, append=len(rows))
        if self.drop_last and not self.has_one_size:
            full = sizes == self.size
            notice = "drop_last leaves out the short batches of every window; see dropped_rows in Loader.stats."
            counters.count("dropped_rows", sizes[~full].sum(), notice)
            starts, sizes = starts[full], sizes[full]

        # Sorted batches must not come shortest first; the others come as their first rows did.
        ranks = span.random("batch")[rows[starts]] if self.bucket else rows[starts]
        order = np.argsort(ranks, kind="stable")
        arranged = np.concatenate([rows[ranges(starts[order], sizes[order])], spare])
        return span.take(arranged), offsets_of(np.append(sizes[order], len(spare)) if len(spare) else sizes[order])

    def _measure(self, span: Span) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Each row's length in every column that is measured or sorted by, and how many lines of a batch it takes."""
        lengths, lines = {}, np.ones(len(span), np.int64)
        for name in dict.fromkeys(self.measured + self.bucket):
            column = read_field(span, name, "batch")
            if name in self.style.sequences:
                lines, lengths[name], _ = self.style.measure(column)
            else:
                lengths[name] = _lengths(column)
        return lengths, lines

    def _starts(self, groups: np.ndarray, widths: np.ndarray, line_offsets: np.ndarray) -> np.ndarray:
        """Where batches begin, given where groups do, and by row each measured column's width and the lines before."""
        starts: list[int] = []
        for start, end in pairwise(groups.tolist()):
            while start < end:
                starts.append(start)
                count = min(self.size or end, end - start)
                if self.max_tokens is not None:
                    count = min(count, self.max_tokens // max(1, int(widths[:, start].sum())))
                    padded = np.maximum.accumulate(widths[:, start : start + count], axis=1).sum(axis=0)
                    lines = line_offsets[start + 1 : start + 1 + count] - line_offsets[start]
                    count = max(1, int(np.count_nonzero(padded * lines <= self.max_tokens)))
                start += count
        return np.array(starts, np.int64)

    def _deal(self, groups: np.ndarray, codes: np.ndarray, widths: np.ndarray, lines: np.ndarray) -> np.ndarray:
        """Each row's batch: the first with room, of those after every batch that holds one of the row's ``codes``."""
        batches: list[int] = []
        loads: list[_Load] = []
        values, row_widths, row_lines = codes.tolist(), widths.tolist(), lines.tolist()
        for start, end in pairwise(groups.tolist()):
            with_room: list[int] = []
            latest: dict[tuple[int, int], int] = {}  # By column and code, the last batch that has it.
            for row in range(start, end):
                keys = list(enumerate(values[row]))
                place = bisect_right(with_room, max(latest.get(key, -1) for key in keys))
                load = _Load(1, row_lines[row], row_widths[row])
                while place < len(with_room) and not self._allows(loads[with_room[place]].plus(load)):
                    del with_room[place]  # A batch that refuses one row is closed, which keeps the search short.
                if place == len(with_room):
                    with_room.append(len(loads))
                    loads.append(load)
                else:
                    loads[with_room[place]] = loads[with_room[place]].plus(load)
                batches.append(with_room[place])
                latest.update(dict.fromkeys(keys, with_room[place]))
        return np.array(batches, np.int64)

    def _allows(self, load: _Load) -> bool:
        return load.rows <= (self.size or inf) and load.lines * sum(load.widths) <= (self.max_tokens or inf)

    def _count_oversize(self, span: Span, rows: np.ndarray, counters: Counters) -> None:
        if len(rows):
            counters.count(
                "rows_over_max_tokens",
                len(rows),
                f"{span.locate(rows[0])} is longer than max_tokens={self.max_tokens}. Such a row is a batch of its "
                "own, and Loader.stats counts them as rows_over_max_tokens. Give tokenize a max_length to prevent it.",
            )


def _lengths(column: Column) -> np.ndarray:
    """The length of each list, array, text or bytes. A number, such as a duration, is its own length."""
    if isinstance(column, pa.Array) and pa.types.is_nested(column.type):
        return list_lengths(column)
    values = cols.to_values(column)
    plain = [
        len(value) if isinstance(value, str | bytes) else value if isinstance(value, Real) else 0 for value in values
    ]
    return np.nan_to_num(np.array(plain, float)) + list_lengths(column)


def _codes(column: Column) -> np.ndarray:
    """Numbers from 0 that are equal where the values are. Null is a value like any other."""
    if isinstance(column, pa.Array) and (pa.types.is_integer(column.type) or cols.is_text(column.type)):
        encoded = pc.dictionary_encode(column, null_encoding="encode")
        assert isinstance(encoded, pa.DictionaryArray)
        return encoded.indices.to_numpy().astype(np.int64)
    codes: dict[str, int] = {}
    keys = (repr(as_python(value)) for value in cols.to_values(column))
    return np.array([codes.setdefault(key, len(codes)) for key in keys], np.int64)
