"""The completions style: one prompt with each of several answers, as preference losses and multiple choice take it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamds.columns.arrays import Column, to_values
from streamds.columns.ragged import offsets_of, ranges
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.style import DECODER_INPUT_IDS, INPUT_IDS, LABELS, Padder, Sizes, Style
from streamds.stages.ids import flattened, list_lengths, read_ids
from streamds.stages.styles.plain import Plain

EXAMPLE_INDEX = "example_index"


@dataclass(frozen=True)
class Completions(Plain):
    """``input_ids`` and ``labels`` hold a list for each completion, and each of these is a line of the batch.

    A batch has the first completions of all its rows, then the second ones, and so on. For an encoder and a
    decoder, ``input_ids`` are the prompt alone and ``labels`` the completion alone.
    """

    count: int | None = None  # The completions of every row. None if rows may differ in that.

    @classmethod
    def of(cls, count: int | None, seq2seq: bool = False) -> "Completions":
        name = "completions" if count is None else f"{count} completions"
        if seq2seq:
            outputs = (LABELS, DECODER_INPUT_IDS)
            return cls(f"seq2seq {name}", (INPUT_IDS, LABELS), has_one_line=False, outputs=outputs, count=count)
        return cls(name=name, has_one_line=False, predicts_next_token=True, outputs=(LABELS,), count=count)

    def measure(self, column: Column) -> Sizes:
        lines, offsets = flattened(column)
        lengths, counts = list_lengths(lines), np.diff(offsets)
        longest = np.maximum.reduceat(np.append(lengths, 0), offsets[:-1]) * (counts > 0)
        return Sizes(lines=counts, longest=longest, tokens=np.diff(offsets_of(lengths)[offsets]))

    def as_lines(self, span: Span, bounds: np.ndarray) -> tuple[Span, np.ndarray]:
        ids, offsets = flattened(span.column(INPUT_IDS, "batch"))
        counts = np.diff(offsets)
        if self.count is not None and (counts != self.count).any():
            row = int(np.argmax(counts != self.count))
            raise StreamdsError(f"{span.locate(row)} has {counts[row]} lists of input_ids, not {self.count}.")
        rows = np.repeat(np.arange(len(span)), counts)
        batches = np.searchsorted(bounds, rows, side="right") - 1
        columns = {INPUT_IDS: ids, EXAMPLE_INDEX: pa.array(rows - bounds[batches])}
        if LABELS in span.columns:
            columns[LABELS], label_offsets = flattened(span.column(LABELS, "batch"))
            if not np.array_equal(offsets, label_offsets):
                row = int(np.argmax(counts != np.diff(label_offsets)))
                raise StreamdsError(f"{span.locate(row)} needs a list of labels for each list of input_ids.")
        order = np.lexsort([ranges(np.zeros_like(counts), counts), batches])
        return span.only(()).take(rows).with_columns(columns).take(order), offsets[bounds]

    def pad(self, padder: Padder) -> None:
        names = [name for name in padder.columns if name in padder.span.columns]
        padder.add_inputs([name for name in names if name not in self.sequences])
        if self.has_target_sequence and LABELS in names:
            padder.add_decoder_targets(read_ids(padder.span, LABELS, "batch"))
        if self.count is None:
            indexes = np.array(to_values(padder.span.columns[EXAMPLE_INDEX]), np.int64)
            padder.add(EXAMPLE_INDEX, np.split(indexes, padder.bounds[1:-1]))

    def require_packable(self, has_targets: bool) -> None:
        raise StreamdsError(
            "pack cannot take completions, since a loss compares those of one prompt line by line. To save on "
            "padding, use batch(..., bucket=True) or batch(max_tokens=...)."
        )

    def accepts(self, other: Style) -> bool:
        """Rows with unlike numbers of completions share a batch only where ``example_index`` tells them apart."""
        return (
            isinstance(other, Completions) and other.sequences == self.sequences and self.count in (None, other.count)
        )
