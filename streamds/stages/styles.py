"""The shapes of model input. ``recipe/style.py`` explains them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamds.columns.arrays import Column, to_values
from streamds.columns.ragged import offsets_of, ranges
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.style import DECODER_INPUT_IDS, INPUT_IDS, LABELS, Padder, Sizes, Style
from streamds.recipe.traits import Tokens
from streamds.stages.ids import flattened, list_lengths, read_aligned

EXAMPLE_INDEX = "example_index"


class Plain(Style):
    """Each of its ``sequences`` holds one list of ids a row."""

    def measure(self, column: Column) -> Sizes:
        lengths = list_lengths(column)
        return Sizes(lines=np.ones_like(lengths), longest=lengths, tokens=lengths)


class Causal(Plain):
    """``labels`` repeat the ids that are trained on. A row that has none is trained on all of its ids."""

    def pad(self, padder: Padder) -> None:
        ids = padder.add_inputs([name for name in padder.columns if name != LABELS])
        labels = read_aligned(padder.span, LABELS, ids, "batch") if LABELS in padder.columns else ids
        padder.add_aligned(LABELS, labels)

    def accepts(self, other: Style) -> bool:
        """Plain text mixes with prompts and chats, and is then trained on whole."""
        return other in (self, PLAIN)


PLAIN = Plain()  # For a classifier, a tagger or a masked language model. Any ``labels`` have a value for each token.
CAUSAL = Causal("causal", predicts_next_token=True, outputs=(LABELS,))  # For a decoder such as GPT-2.
SEQ2SEQ = Plain("seq2seq", (INPUT_IDS, LABELS), outputs=(LABELS, DECODER_INPUT_IDS))  # For an encoder and a decoder.

# What ``tokenize`` takes as ``style=``. A style that has a verb of its own is not listed.
STYLES: dict[str | None, Style] = {style.name: style for style in (SEQ2SEQ, CAUSAL, PLAIN)}


def style_of(tokens: Tokens | None) -> Style:
    """Ids that were stored, or that a user's function made, are plain."""
    return PLAIN if tokens is None else tokens.style


@dataclass(frozen=True)
class Completions(Style):
    """One prompt with each of several answers, as preference losses and multiple choice take it.

    ``input_ids`` and ``labels`` hold a list for each completion, and each of these is a line of the batch. A batch has
    the first completions of all its rows, then the second ones, and so on. For an encoder and a decoder, ``input_ids``
    are the prompt alone and ``labels`` the completion alone.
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
        padder.columns = tuple(name for name in padder.columns if name in padder.span.columns)
        super().pad(padder)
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
