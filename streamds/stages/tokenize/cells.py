"""``tokenize(columns=...)``: several text columns, each a text a row or a text for each line of a ragged table."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from streamds.columns import arrays as cols
from streamds.columns.arrays import Column, ListArray
from streamds.columns.paths import TEXT, as_text_array, columns_of, follow, shown, split
from streamds.columns.ragged import Part, as_lists, offsets_of
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.style import INPUT_IDS
from streamds.recipe.trace import Description, Encoded, Trace
from streamds.recipe.traits import Cells, Tokens, Traits
from streamds.stages.ids import list_lengths
from streamds.stages.tokenize.sequences import Sequences
from streamds.stages.tokenize.stage import LengthLimits, check_room, count_losses, must_cut, reporting_engine
from streamds.text import Slot


class TokenizeCells(RowStage):
    """Encodes each of several columns apart. A cell is one text: a row's, or that of one line of a row's table."""

    verb = "tokenize"
    traces = True
    releases_gil = True

    def __init__(self, tokens: Tokens, cells: Sequence[Cells], layout: tuple[Slot, ...], limits: LengthLimits) -> None:
        """``tokens`` has the tokenizer, and stands for the rows unless they are tokenized already."""
        self.tokens, self.tokenizer = tokens, tokens.tokenizer
        self.cells, self.layout, self.limits = tuple(cells), layout, limits
        self.makes: tuple[str, ...] = tuple(each.column for each in cells)
        self.reads = {name for each in cells for name in columns_of(each.path)}
        for each in cells:
            check_room(f"columns[{each.path!r}]", each.max_length, layout)

    def arguments(self) -> dict[str, object]:
        return {
            "tokenizer": self.tokenizer.fingerprint,
            "columns": [[each.path, each.max_length, self.limits.side_of(each.path)] for each in self.cells],
            "layout": [list(slot) for slot in self.layout],
        }

    def describe(self) -> Description:
        return Description([self.tokenizer.name], {"columns": [each.path for each in self.cells]})

    def traits(self, before: Traits) -> Traits:
        for each in self.cells:
            before.require_path(each.path, self.verb)
        tokens, added = before.tokens or self.tokens, self.makes
        if tokens.tokenizer.pad_id != self.tokenizer.pad_id:
            raise StreamdsError(
                f"This stream has ids from {tokens.tokenizer.name!r}, whose pad id differs from that of "
                f"{self.tokenizer.name!r}. Use one tokenizer for all columns."
            )
        cells = (*(each for each in tokens.cells if each.column not in added), *self.cells)
        tokens = replace(tokens, inputs=tuple(dict.fromkeys(tokens.inputs + added)), cells=cells)
        return replace(before.adding(added), tokens=tokens)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        made: dict[str, Column] = {}
        with reporting_engine(self.tokenizer, counters):
            columns = [self._encode(span, each, counters) for each in self.cells]
        for encoded, is_null in columns:
            ids = Sequences(encoded.kept, self.layout).laid_out()[INPUT_IDS]
            if is_null.any():
                ids = ids.cut(ids.offsets[:-1], ids.lengths * ~is_null)
                counters.count("null_cells", is_null.sum())
            made[encoded.column] = ids.to_arrow() if encoded.lines is None else as_lists(encoded.lines, ids.to_arrow())
        count_losses(span, [encoded for encoded, _ in columns], counters)
        return span.with_columns(made)

    def trace(self, before: Span, after: Span) -> Trace:
        encoded = tuple(self._encode(before, each, Counters())[0] for each in self.cells)
        return Trace(before, (), self.tokenizer, encoded)

    def _encode(self, span: Span, cells: Cells, counters: Counters) -> tuple[Encoded, np.ndarray]:
        """The ids of a column's cells, and which of these are null."""
        path, column, limit = cells
        texts, lines = _read(span, path, counters)
        kept = whole = Sequences((Part.of(self.tokenizer.encode(texts.fill_null(""))),), self.layout)
        name = f"columns[{path!r}]"
        if limit is not None and must_cut(span, whole.lengths, name, limit, self.limits.truncation, lines):
            kept = whole.truncated(limit, "only_first", [self.limits.side_of(path)])
        is_null = texts.is_null().to_numpy(zero_copy_only=False)
        return Encoded(column, (path,), limit, whole.lengths, whole.parts, kept.parts, lines), is_null


def _read(span: Span, path: str, counters: Counters) -> tuple[pa.Array, np.ndarray | None]:
    """The texts at a path, some perhaps null, and if they are the lines of tables, where each row's begin."""
    name, keys = split(path, span.columns)
    column, gaps, ruled_out = follow(span.column(name, "tokenize"), keys, table=True)
    if ruled_out:
        raise StreamdsError(f"tokenize needs {path!r}, but {ruled_out}")
    for gap in gaps:
        if not isinstance(gap.holder, dict | list | tuple):
            raise StreamdsError(gap.message(span, path, "tokenize"))
    lacking = sum(isinstance(gap.holder, dict) for gap in gaps)
    if lacking:
        notice = f"some records lack the field of {path!r}, so their cells have no ids."
        counters.count("missing_cells", lacking, notice)

    if isinstance(column, ListArray) and column.type.value_type in (pa.string(), TEXT):
        return column.flatten().cast(TEXT), offsets_of(list_lengths(column))
    if isinstance(column, pa.Array) and column.type in (pa.string(), TEXT):
        return column.cast(TEXT), None

    # Arrow does not hold these values as text, as with the fields of records whose keys vary.
    values = cols.with_nulls(column)
    is_table = not any(isinstance(value, str) for value in values)
    texts, rows = [], []
    for row, value in enumerate(values):
        if isinstance(value, list | tuple) and not is_table:
            raise StreamdsError(f"{path!r} holds a list in {span.locate(row)}, but one text in other rows.")
        for cell in value if isinstance(value, list | tuple) else () if value is None and is_table else [value]:
            if not isinstance(cell, str | None):
                raise StreamdsError(
                    f"tokenize needs text in {path!r}, but {span.locate(row)} has {shown(cell)}. Make it text with map."
                )
            texts.append(cell)
            rows.append(row)
    array = as_text_array(texts, lambda cell: span.locate(rows[cell]), path)
    return array, np.searchsorted(rows, np.arange(len(span) + 1)) if is_table else None
