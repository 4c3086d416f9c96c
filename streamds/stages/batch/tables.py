"""Ragged tables: numbers as [batch, lines] and ids as [batch, lines, tokens], with their masks."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from streamds.columns import arrays as cols
from streamds.columns.arrays import Column
from streamds.columns.paths import Followed, follow, shown, split
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.style import INPUT_IDS, LABELS
from streamds.recipe.traits import IGNORED_LABEL, Cells, Tokens
from streamds.stages.batch.model_inputs import Made, no_pad_id
from streamds.stages.batch.padding import Grid, Nested, Padding
from streamds.stages.batch.stacking import as_numbers, typed_numbers
from streamds.stages.ids import as_python, list_lengths


def _line_mask(path: str) -> str:
    """Fields of one record are one table, and so are all lists that stand at the top of a row."""
    return "".join(path.rpartition(".")[:2]) + "line_mask"


class Tables:
    """Pads the ids of ``tokenize(columns=...)`` and the numbers of ``batch(table=...)``."""

    def __init__(self, tokens: Tokens | None, numbers: tuple[str, ...], padding: Padding) -> None:
        self.padding, self.numbers, self.cells = padding, numbers, tokens.cells if tokens else ()
        self.pad_ids: list[float] = []  # One for each of the cells.
        if tokens is None:
            return
        tokenizer = tokens.tokenizer
        columns: dict[str, str] = {}
        for each in tokens.cells:
            if columns.setdefault(each.path, each.column) != each.column:
                raise StreamdsError(
                    f"{columns[each.path]!r} and {each.column!r} are both ids of {each.path!r}, so their masks would "
                    "have one name. Give the texts different names before tokenize."
                )
            default = IGNORED_LABEL if each.column == LABELS else padding.pad_values.get(INPUT_IDS, tokenizer.pad_id)
            pad_id = padding.pad_values.get(each.column, default)
            if pad_id is None:
                raise no_pad_id(each.column, f"the tokenizer {tokenizer.name!r} has no pad token", tokenizer.eos_id)
            self.pad_ids.append(pad_id)

    @property
    def outputs(self) -> list[str]:
        paths = [*(each.path for each in self.cells), *self.numbers]
        texts = [name for each in self.cells for name in (each.column, f"{each.path}_token_mask")]
        return [*self.numbers, *texts, *(f"{path}_mask" for path in paths), *map(_line_mask, paths)]

    def fixed_sizes(self, name: str) -> tuple[int | None, ...]:
        """For a text column, this is for lines and tokens; one that has a text a row lacks the first."""
        for each in self.cells:
            if name in (each.column, f"{each.path}_token_mask", f"{each.path}_mask"):
                return self.padding.lines, self._fixed_tokens(each)
        return (self.padding.lines,)

    def _fixed_tokens(self, cells: Cells) -> int | None:
        return self.padding.own_length(cells.path) or self.padding.fixed_length(cells.column)

    def make(self, span: Span, bounds: np.ndarray, counters: Counters) -> Made:
        made: Made = {}
        tables: dict[str, dict[str, np.ndarray]] = defaultdict(dict)  # Each column's count of lines in each row.
        for each, pad_id in zip(self.cells, self.pad_ids, strict=True):
            ids = _read_cell_ids(span, each.column)
            if len(ids.lengths) == 2:
                tables[_line_mask(each.path)][each.path] = ids.lengths[0]
            made |= self._text(each, ids, pad_id, span, bounds, counters)
        for path in self.numbers:
            column = _follow(span, path).values
            tables[_line_mask(path)][path] = list_lengths(column)
            made |= self._number(path, column, span, bounds, counters)
        for name, columns in tables.items():
            lines = _common_lines(span, columns)
            lines = lines if self.padding.lines is None else np.minimum(lines, self.padding.lines)
            grid = Grid(bounds, [lines], [self._line_widths(Nested(lines[:0], (lines,)), bounds)])
            made[name] = self.padding.masks(name, grid)
        return made

    def _line_widths(self, nested: Nested, bounds: np.ndarray) -> np.ndarray:
        lines = self.padding.lines
        return nested.longest(0, bounds) if lines is None else np.full(len(bounds) - 1, lines)

    def _text(
        self, cells: Cells, ids: Nested, pad_id: float, span: Span, bounds: np.ndarray, counters: Counters
    ) -> Made:
        padding, level = self.padding, len(ids.lengths) - 1  # Tokens are at level 1 in a table, and else at level 0.
        fixed = self._fixed_tokens(cells)
        if level:
            ids = padding.fit(ids, 0, padding.lines, cells.path, span, counters)
        ids = padding.fit(ids, level, fixed, cells.column, span, counters)
        widths = [padding.widths(ids.longest(level, bounds), fixed)]
        if level:
            widths.insert(0, self._line_widths(ids, bounds))
        grid = Grid(bounds, ids.lengths, widths, padding.side == "left", level)
        made: Made = {cells.column: padding.arrays(cells.column, grid, ids.values, pad_id, np.int64)}
        masks = [f"{cells.path}_token_mask", f"{cells.path}_mask"] if level else [f"{cells.path}_mask"]
        for name in masks:
            made[name] = padding.masks(name, grid)
        return made

    def _number(self, path: str, column: Column, span: Span, bounds: np.ndarray, counters: Counters) -> Made:
        """As with any column, a batch's type follows from its own values."""
        nested = typed_numbers(column, bounds)
        if nested is not None and len(nested.lengths) == 1:
            return self._pad_numbers(path, nested, span, bounds, counters)
        made: dict[str, list[object]] = defaultdict(list)
        values, marks = cols.with_nulls(column), span.only(())
        for start, stop in pairwise(bounds.tolist()):
            rows, own = marks.slice(start, stop), np.array([0, stop - start])
            nested = _numbers_of(values[start:stop], path, rows)
            if not nested.present(own)[0] and path not in self.padding.pad_values:
                _require_field(span.slice(start, stop), path)
                nested = nested._replace(values=nested.values.astype(np.float32))
            for name, batches in self._pad_numbers(path, nested, rows, own, counters).items():
                made[name] += batches
        return dict(made)

    def _pad_numbers(self, path: str, nested: Nested, span: Span, bounds: np.ndarray, counters: Counters) -> Made:
        padding, mask = self.padding, f"{path}_mask"
        nested = padding.fit(nested, 0, padding.lines, path, span, counters)
        grid = Grid(bounds, nested.lengths, [self._line_widths(nested, bounds)])
        return {
            path: padding.numbers(path, grid, nested, padding.pad_values.get(path, 0)),
            mask: padding.arrays(mask, grid, True if nested.valid is None else nested.valid, False, np.bool_),
        }


def _common_lines(span: Span, columns: dict[str, np.ndarray]) -> np.ndarray:
    (first, lines), *others = columns.items()
    for path, counts in others:
        if not np.array_equal(counts, lines):
            row = int(np.argmax(counts != lines))
            raise StreamdsError(
                f"The columns of a table must be equally long, but {span.locate(row)} has {lines[row]} lines in "
                f"{first!r} and {counts[row]} in {path!r}. Put null where a line has no value. If these are separate "
                "tables, move each into a record of its own with map."
            )
    return lines


def _read_cell_ids(span: Span, name: str) -> Nested:
    """A row that lacks the column, as one from another task of a mixture may, has an empty table."""
    column = span.columns.get(name, pa.nulls(len(span)))
    ids = Nested.from_arrow(column) if isinstance(column, pa.Array) else as_numbers(cols.with_nulls(column))
    if ids is not None and len(ids.lengths) < 2 and not ids.present(np.array([0, len(span)]))[0]:
        return Nested(np.zeros(0, np.int64), (np.zeros(len(span), np.int64), np.zeros(0, np.int64)))
    if ids is None or ids.valid is not None or len(ids.lengths) not in (1, 2) or ids.values.dtype.kind not in "iu":
        raise StreamdsError(f"{name!r} no longer holds the ids that tokenize made, at or after {span.locate(0)}.")
    return ids


def _numbers_of(values: Sequence[object], path: str, span: Span) -> Nested:
    lists = [[] if value is None else as_python(value) for value in values]
    nested = as_numbers(lists)
    if nested is not None and len(nested.lengths) == 1:
        return nested
    for row, lines in enumerate(lists):
        if not isinstance(lines, list | tuple):
            raise StreamdsError(f"table needs a list in {path!r}, but {span.locate(row)} has {shown(lines)}.")
        for cell in (cell for cell in lines if cell is not None and not isinstance(cell, int | float | np.number)):
            fields = [f"{path}.{key}" for key in cell] if isinstance(cell, dict) else None
            advice = f"Name the fields that are numbers, out of {fields}" if fields else "Make it one with map"
            raise StreamdsError(f"table needs numbers in {path!r}, but {span.locate(row)} has {shown(cell)}. {advice}.")
    raise StreamdsError(f"The numbers in {path!r} fit no one type, at or after {span.locate(0)}. Make them floats.")


def _follow(span: Span, path: str) -> Followed:
    """Each row's list of the values at ``path``, which leads through a list of records or a record of lists."""
    name, keys = split(path, span.columns)
    return follow(span.columns.get(name, pa.nulls(len(span))), keys, table=True)


def _require_field(span: Span, path: str) -> None:
    """For a batch with no number at ``path``. A field that some records lack is null, but this may be a typo."""
    # A short line is no typo.
    gaps = [gap for gap in _follow(span, path).gaps if not isinstance(gap.holder, list | tuple)]
    if gaps:
        raise StreamdsError(f"{gaps[0].message(span, path, 'table')} If records may lack it, name it in pad_values.")
