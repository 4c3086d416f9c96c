"""``tokenize(columns=...)``: several text columns, each a text a row or a text for each line of a ragged table."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns import arrays as cols
from streamds.columns.paths import TEXT, as_text_array, columns_of, require_field, shown
from streamds.columns.ragged import Ragged, offsets_of
from streamds.columns.span import Span
from streamds.errors import StreamdsError, suggest
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.traits import Cells, Tokens, Traits
from streamds.stages.tokenize.sequences import Part, Sequences
from streamds.stages.tokenize.stage import Limits, check_room, count_losses, reporting_engine, too_long_error
from streamds.text import Piece, Tokenizer

# Texts, perhaps null, and if they are the lines of tables, where each row's begin.
_Texts = tuple[pa.Array, np.ndarray | None]


class TokenizeCells(RowStage):
    verb = "tokenize"

    def __init__(self, tokenizer: Tokenizer, cells: Sequence[Cells], layout: tuple[Piece, ...], limits: Limits) -> None:
        self.tokenizer, self.cells, self.layout, self.limits = tokenizer, tuple(cells), layout, limits
        for each in cells:
            check_room(f"columns[{each.path!r}]", each.max_length, layout)

    def arguments(self) -> dict[str, Any]:
        return {
            "tokenizer": self.tokenizer.fingerprint,
            "columns": [[each.path, each.max_length, self.limits.side_of(each.path)] for each in self.cells],
            "layout": [list(piece) for piece in self.layout],
        }

    def traits(self, before: Traits) -> Traits:
        for each in self.cells:
            require_field(before, each.path, self.verb)
        added = tuple(each.column for each in self.cells)
        tokens = before.tokens or Tokens(self.tokenizer, ())
        if tokens.tokenizer.pad_id != self.tokenizer.pad_id:
            raise StreamdsError(
                f"This stream has ids from {tokens.tokenizer.name!r}, whose pad id differs from that of "
                f"{self.tokenizer.name!r}. Use one tokenizer for all columns."
            )
        cells = (*(each for each in tokens.cells if each.column not in added), *self.cells)
        tokens = replace(tokens, inputs=tuple(dict.fromkeys(tokens.inputs + added)), cells=cells)
        return replace(before.adding(added), tokens=tokens)

    def needs(self, wanted: Wanted) -> Wanted:
        if wanted is None:
            return None
        read = {name for each in self.cells for name in columns_of(each.path)}
        return wanted - {each.column for each in self.cells} | read

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        made, lost = {}, np.zeros(len(span), np.int64)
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
                    row = int(np.searchsorted(rows, cell, side="right")) - 1
                    raise too_long_error(span, row, lengths[cell], f"columns[{each.path!r}]", each.max_length)
                sequences = sequences.truncated(each.max_length, "only_first", [self.limits.side_of(each.path)])
                lost += np.diff(offsets_of(np.maximum(lengths - each.max_length, 0))[rows])
                lengths = np.minimum(lengths, each.max_length)
            ids = Ragged(sequences.laid_out()["input_ids"].values, offsets_of(lengths)).to_arrow()
            made[each.column] = ids if lines is None else pa.LargeListArray.from_arrays(lines, ids)
            if texts.null_count:
                counters.count("null_cells", texts.null_count)
        if any(each.max_length is not None for each in self.cells):
            count_losses(span, lost, counters)
        return span.with_columns(made)


def _read(span: Span, path: str, counters: Counters) -> _Texts:
    """Follow a path through records. The first list on the way holds a table's lines."""
    name, *keys = [path] if path in span.columns else path.split(".")
    column = span.column(name if name in span.columns else path, "tokenize")
    found = _read_arrow(column, keys, path) if isinstance(column, pa.Array) else None
    return found or _read_objects(span, cols.to_values(column), keys, path, counters)


def _read_arrow(array: pa.Array, keys: Sequence[str], path: str) -> _Texts | None:
    lines, keys = None, list(keys)
    while True:
        is_list = isinstance(array, pa.ListArray | pa.LargeListArray)
        if is_list and lines is None:
            lines, array = offsets_of(pc.list_value_length(array).fill_null(0).to_numpy()), array.flatten()
        elif is_list and keys and keys[0].isdecimal():
            index = int(keys.pop(0))
            too_short = pc.list_value_length(array).fill_null(0).to_numpy() <= index
            array = array.values.take(pa.array(array.offsets.to_numpy()[:-1] + index, mask=too_short))
        elif isinstance(array, pa.StructArray) and keys and array.type.get_field_index(keys[0]) >= 0:
            array = pc.struct_field(array, [array.type.get_field_index(keys.pop(0))])
        elif isinstance(array, pa.StructArray) and keys:
            known = [field.name for field in array.type]
            raise StreamdsError(
                f"tokenize needs {path!r}, but there is no {keys[0]!r} there. {suggest(keys[0], known)}"
            )
        else:
            return (array.cast(TEXT), lines) if not keys and array.type in (pa.string(), TEXT) else None


def _read_objects(span: Span, values: list[Any], keys: Sequence[str], path: str, counters: Counters) -> _Texts:
    """For values that Arrow cannot hold, such as records whose keys vary. A field that a record lacks is null."""
    lacking = 0

    def follow(value: Any, keys: Sequence[str], row: int, in_line: bool) -> Any:
        nonlocal lacking
        if value is None or (isinstance(value, str) and not keys):
            return value
        if isinstance(value, list | tuple) and not in_line:
            return [follow(line, keys, row, True) for line in value]
        if keys and isinstance(value, dict):
            lacking += keys[0] not in value
            return follow(value.get(keys[0]), keys[1:], row, in_line)
        if keys and keys[0].isdecimal() and isinstance(value, list | tuple):
            return follow(value[int(keys[0])], keys[1:], row, True) if int(keys[0]) < len(value) else None
        raise StreamdsError(
            f"tokenize needs text in {path!r}, but {span.locate(row)} has {shown(value)}. Make it text with map."
        )

    found = [follow(value, keys, row, False) for row, value in enumerate(values)]
    if lacking:
        counters.count(
            "missing_cells", lacking, f"some records lack the field of {path!r}, so their cells have no ids."
        )
    is_text = np.array([isinstance(value, str) for value in found])
    if is_text.any():
        for row in (row for row, value in enumerate(found) if isinstance(value, list)):
            raise StreamdsError(f"{path!r} holds a list in {span.locate(row)}, but one text in other rows.")
        return as_text_array(found, span.locate, path), None
    lines = offsets_of(np.array([len(value or ()) for value in found]))
    texts = [text for value in found for text in value or ()]
    return as_text_array(texts, lambda cell: span.locate(int(np.searchsorted(lines, cell, "right")) - 1), path), lines
