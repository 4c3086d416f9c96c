"""A span: some thousand rows held as columns, each row knowing where it came from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamds.columns import arrays as cols
from streamds.columns.arrays import ABSENT, Column
from streamds.columns.file_map import FileMap, ReaderLink
from streamds.columns.media import is_wanted
from streamds.columns.rows import LazyRecords
from streamds.errors import StreamdsError, suggest
from streamds.hashing import derive, scramble

# Stages pass notes to later stages in columns whose names start with this. Users never see them.
HIDDEN = "\0"
BAD = HIDDEN + "bad"  # The errors of rows on which something failed. See bad_rows.py.

# Each column has a fixed cost at every step, so limits in bytes leave room for at least so many of each.
COLUMN_BYTES = 8 << 10

# The fields of ``Span.marks``.
SOURCE = 0  # Index into ``Span.sources``.
ROW = 1  # The row's number in its split.
KEY = 2  # A hash of (source, epoch, pass, row), from which all of the row's random choices follow.
SLOT = 3  # The position of the input row this one came from, in whatever the flow is reading.


class SourceInfo(NamedTuple):
    """The data that some of a span's rows came from."""

    name: str  # The task's name in a mixture, else "".
    url: str  # Safe to print.
    fingerprint: str  # Of the split's contents.
    files: FileMap | None = None  # For data that is read where it lies.
    num_rows: int | None = None  # Of the version that is read, which after a resume may be an earlier one.
    link: ReaderLink | None = None
    running: tuple[range, ...] = ()  # As ``SplitReader.running``.

    def place_of(self, row: int) -> tuple[str, int]:
        """As ``SplitReader.place_of``."""
        if self.link is not None and self.link.reader is not None:
            return self.link.reader.place_of(row)
        if self.files is not None and not (found := self.files.find(row))[1]:
            return found[0].url, found[2]
        raise StreamdsError(f"To find the files of these rows, {self.url} must be open in this process.")


@dataclass(frozen=True, slots=True)
class Span:
    """The unit that stages work on. It is never changed in place, and all its columns have a value for each row."""

    columns: Mapping[str, Column]
    marks: np.ndarray  # int64 of shape (rows, 4): each row's SOURCE, ROW, KEY and SLOT.
    sources: tuple[SourceInfo, ...]

    def __len__(self) -> int:
        return len(self.marks)

    @classmethod
    def of(
        cls,
        columns: Mapping[str, Column],
        rows: np.ndarray,
        key: int | np.ndarray,
        sources: tuple[SourceInfo, ...],
        source: int = 0,
    ) -> "Span":
        """Rows fresh from one source; ``key`` stands for (source, epoch, pass)."""
        marks = np.empty((len(rows), 4), np.int64)
        marks[:, SOURCE] = source
        marks[:, ROW] = rows
        marks[:, KEY] = scramble(key, rows).view(np.int64)
        marks[:, SLOT] = np.arange(len(rows))
        return cls(columns, marks, sources)

    @classmethod
    def join(cls, spans: Sequence["Span"]) -> "Span":
        """The rows of all ``spans``, which may have unlike columns."""
        spans = [span for span in spans if len(span)] or spans[:1]
        if len(spans) == 1:
            return spans[0]
        if any(span._is_bare for span in spans):
            # Bad rows that have no values borrow some, so that they do not change the types of the columns.
            lender = next((span for span in spans if not span._is_bare), spans[0])
            lent = [lender.take(np.zeros(len(span), np.int64)).columns if span._is_bare else {} for span in spans]
            spans = [replace(span, columns={**more, **span.columns}) for span, more in zip(spans, lent, strict=True)]
        names = dict.fromkeys(name for span in spans for name in span.columns)
        columns = {
            name: cols.concatenate(
                [span.columns[name] if name in span.columns else np.full(len(span), ABSENT, object) for span in spans]
            )
            for name in names
        }
        return cls(columns, np.concatenate([span.marks for span in spans]), spans[0].sources)

    @property
    def _is_bare(self) -> bool:
        return len(self.columns) == 1 and BAD in self.columns and all(each is not ABSENT for each in self.columns[BAD])

    def take(self, rows: np.ndarray) -> "Span":
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return Span(columns, self.marks.take(rows, axis=0), self.sources)

    def slice(self, start: int, stop: int) -> "Span":
        if start == 0 and stop == len(self):
            return self
        columns = {name: column[start:stop] for name, column in self.columns.items()}
        return Span(columns, self.marks[start:stop], self.sources)

    def expand(self, counts: np.ndarray) -> "Span":
        """Row ``i`` made ``counts[i]`` times, each copy with random choices of its own."""
        originals = np.repeat(np.arange(len(self)), counts)
        copies = self.take(originals)
        copy_numbers = np.arange(len(originals)) - (np.cumsum(counts) - counts)[originals]
        copies.marks[:, KEY] = scramble(copies.marks[:, KEY].view(np.uint64), copy_numbers).view(np.int64)
        return copies

    def with_columns(self, added: Mapping[str, Column]) -> "Span":
        return replace(self, columns={**self.columns, **added})

    def only(self, names: Collection[str] | None) -> "Span":
        """Without the visible columns that ``names`` does not ask for. None keeps all."""
        if names is None:
            return self
        kept = {
            name: column
            for name, column in self.columns.items()
            if name.startswith(HIDDEN) or is_wanted(name, column if isinstance(column, np.ndarray) else (), names)
        }
        return Span(kept, self.marks, self.sources)

    def without(self, names: Collection[str]) -> "Span":
        """Without these columns, which may be hidden ones."""
        return replace(self, columns={name: column for name, column in self.columns.items() if name not in names})

    def random(self, *purpose: object) -> np.ndarray:
        """One uint64 a row, fixed by ``purpose`` (JSON values, a seed among them) and the row's key."""
        return scramble(derive(*purpose), self.marks[:, KEY].view(np.uint64))

    @property
    def size(self) -> int:
        """Roughly its bytes. Python objects are judged by the first: arrays, images and long texts are what weigh."""

        def weight(value: object) -> int:
            if isinstance(value, str | bytes):
                return len(value)
            return getattr(value, "nbytes", None) or 3 * getattr(value, "width", 0) * getattr(value, "height", 0)

        return sum(
            column.get_total_buffer_size() if isinstance(column, pa.Array) else len(column) * weight(column[0])
            for column in self.columns.values()
            if len(column)
        )

    @property
    def visible(self) -> list[str]:
        return [name for name in self.columns if not name.startswith(HIDDEN)]

    def column(self, name: str, user: str) -> Column:
        """A column that ``user``, such as "tokenize", cannot do without in any row."""
        column = self.columns.get(name)
        if column is None:
            raise StreamdsError(
                f"{user} needs a column {name!r}, which {self.locate(0)} lacks. {suggest(name, self.visible)}"
            )
        if isinstance(column, np.ndarray):
            for index, value in enumerate(column):
                if value is ABSENT:
                    raise StreamdsError(
                        f"{user} needs a column {name!r}, which {self.locate(index)} lacks. "
                        "Add it to every row of every source, with rename, prompt or map."
                    )
        return column

    def rows(self) -> list[dict[str, Any]]:
        """The rows as users see them: plain dicts."""
        return list(self.lazy_rows())

    def lazy_rows(self) -> Sequence[dict[str, Any]]:
        """Like ``rows``, but a dict may be made anew each time that it is reached. All values are decoded now."""
        names = self.visible
        if not names:
            return [{} for _ in range(len(self))]
        columns = [self.columns[name] for name in names]
        if all(isinstance(column, pa.Array) for column in columns):
            return LazyRecords(names, list(map(cols.to_values, columns)), range(len(self)))
        values = zip(*map(cols.to_values, columns), strict=True)
        return [{name: value for name, value in zip(names, row, strict=True) if value is not ABSENT} for row in values]

    def locate(self, index: int) -> str:
        """Where a row came from, for an error message."""
        source = self.sources[self.marks[index, SOURCE]]
        task = f" (task {source.name!r})" if source.name else ""
        row = int(self.marks[index, ROW])
        return (source.files.locate(row) if source.files else f"row {row} of {source.url}") + task

    def describe(self) -> str:
        """Which rows these are, for an error message."""
        if len(self) == 1:
            return self.locate(0)
        return f"the {len(self)} rows that begin with {self.locate(0)} and end with {self.locate(len(self) - 1)}"
