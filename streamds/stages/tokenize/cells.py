"""``tokenize(columns=...)``: several text columns, each a text a row or a text for each line of a ragged table."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from streamds.columns import arrays as cols
from streamds.columns.arrays import Column, ListArray
from streamds.columns.paths import TEXT, as_text_array, columns_of, follow, shown, split
from streamds.columns.ragged import Part, Ragged, offsets_of
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.style import INPUT_IDS
from streamds.recipe.trace import Description, Encoded, Trace
from streamds.recipe.traits import Cells, Tokens, Traits
from streamds.stages.ids import list_lengths
from streamds.stages.tokenize.sequences import Sequences
from streamds.stages.tokenize.stage import LengthLimits, check_room, count_losses, reporting_engine, too_long_error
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
        lost = np.zeros(len(span), np.int64)
        for each in self.cells:
            texts, lines = _read(span, each.path, counters)
            rows = np.arange(len(span) + 1) if lines is None else lines
            present = texts.is_valid().to_numpy(zero_copy_only=False)
            with reporting_engine(self.tokenizer, counters):
                sequences = Sequences((Part.of(self.tokenizer.encode(texts.drop_null())),), self.layout)
            lengths = np.zeros(len(texts), np.int64)
            lengths[present] = sequences.lengths
            if each.max_length is not None and lengths.max(initial=0) > each.max_length:
                if self.limits.truncation == "error":
                    cell = int(np.argmax(lengths > each.max_length))
                    name = f"columns[{each.path!r}]"
                    raise too_long_error(span, _row_of(cell, rows), lengths[cell], name, each.max_length)
                sequences = self._truncate(sequences, each)
                lost += np.diff(offsets_of(np.maximum(lengths - each.max_length, 0))[rows])
                lengths = np.minimum(lengths, each.max_length)
            ids = Ragged(sequences.laid_out()[INPUT_IDS].values, offsets_of(lengths)).to_arrow()
            made[each.column] = ids if lines is None else pa.LargeListArray.from_arrays(pa.array(lines), ids)
            if texts.null_count:
                counters.count("null_cells", texts.null_count)
        if any(each.max_length is not None for each in self.cells):
            count_losses(span, lost, counters)
        return span.with_columns(made)

    def trace(self, before: Span, after: Span) -> Trace:
        encoded = []
        for each in self.cells:
            texts, lines = _read(before, each.path, Counters())
            whole = Sequences((Part.of(self.tokenizer.encode(texts.fill_null(""))),), self.layout)
            kept = self._truncate(whole, each)
            encoded.append(
                Encoded(each.column, (each.path,), each.max_length, whole.lengths, whole.parts, kept.parts, lines)
            )
        return Trace(before, (), self.tokenizer, tuple(encoded))

    def _truncate(self, sequences: Sequences, cells: Cells) -> Sequences:
        if cells.max_length is None:
            return sequences
        return sequences.truncated(cells.max_length, "only_first", [self.limits.side_of(cells.path)])


def _row_of(cell: int, lines: np.ndarray) -> int:
    return int(np.searchsorted(lines, cell, side="right")) - 1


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
        counters.count(
            "missing_cells", lacking, f"some records lack the field of {path!r}, so their cells have no ids."
        )

    if isinstance(column, ListArray) and column.type.value_type in (pa.string(), TEXT):
        return column.flatten().cast(TEXT), offsets_of(list_lengths(column))
    if isinstance(column, pa.Array) and column.type in (pa.string(), TEXT):
        return column.cast(TEXT), None
    return _read_objects(span, cols.with_nulls(column), path)


def _read_objects(span: Span, values: Sequence[object], path: str) -> tuple[pa.Array, np.ndarray | None]:
    """As ``_read``, for values that Arrow does not hold as text, such as the fields of records whose keys vary."""
    has_single_texts = any(isinstance(value, str) for value in values)
    texts, counts = [], []
    for row, value in enumerate(values):
        cells: Sequence[object]
        if isinstance(value, list | tuple):
            if has_single_texts:
                raise StreamdsError(f"{path!r} holds a list in {span.locate(row)}, but one text in other rows.")
            cells = value
        else:
            cells = [] if value is None and not has_single_texts else [value]
        for cell in cells:
            if not isinstance(cell, str | None):
                raise StreamdsError(
                    f"tokenize needs text in {path!r}, but {span.locate(row)} has {shown(cell)}. Make it text with map."
                )
            texts.append(cell)
        counts.append(len(cells))
    lines = offsets_of(np.array(counts))
    array = as_text_array(texts, lambda cell: span.locate(_row_of(cell, lines)), path)
    return array, None if has_single_texts else lines
