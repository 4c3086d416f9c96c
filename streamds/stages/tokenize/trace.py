"""What a tokenizing stage tells previews and profiles: the ids that it made, and those that it cut."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamds.columns.ragged import offsets_of
from streamds.columns.span import Span
from streamds.recipe.stage import RowStage
from streamds.stages.tokenize.sequences import Part
from streamds.text import Tokenizer


class Encoded(NamedTuple):
    """One column of ids for the rows of a span, before and after truncation."""

    column: str
    fields: tuple[str, ...]  # One for each of the parts.
    limit: int | None
    lengths: np.ndarray  # Before truncation, with special tokens.
    whole: tuple[Part, ...]
    kept: tuple[Part, ...]
    lines: np.ndarray | None = None  # If a row has several sequences, as a ragged table has: where each row's begin.

    def places(self, row: int) -> range:
        """Where a row's sequences are in ``lengths`` and in the parts."""
        return range(row, row + 1) if self.lines is None else range(self.lines[row], self.lines[row + 1])

    def lost(self) -> np.ndarray:
        """How many tokens truncation took from each row."""
        lost = np.sum([whole.lengths - kept.lengths for whole, kept in zip(self.whole, self.kept, strict=True)], axis=0)
        return lost if self.lines is None else np.diff(offsets_of(lost)[self.lines])

    def cut(self, row: int) -> dict[str, list[int]]:
        """The ids that truncation took from a row, by field."""
        found: dict[str, list[int]] = {}
        for name, whole, kept in zip(self.fields, self.whole, self.kept, strict=False):
            for at in self.places(row):
                before = whole.ids[whole.starts[at] : kept.starts[at]]
                after = whole.ids[kept.starts[at] + kept.lengths[at] : whole.starts[at] + whole.lengths[at]]
                found.setdefault(name, []).extend([*before.tolist(), *after.tolist()])
        return {name: ids for name, ids in found.items() if ids}


@dataclass(eq=False)
class Trace:
    """What one stage saw of one span."""

    span: Span
    shown: tuple[str, ...]  # The fields that a prompt made, or that were encoded.
    tokenizer: Tokenizer | None = None
    encoded: tuple[Encoded, ...] = ()
    in_windows: bool = False  # Long rows became several overlapping ones, and were not cut.


class TokenizingStage(RowStage):
    """A stage that turns text into ids."""

    verb = "tokenize"

    def traced(self, span: Span) -> Trace:
        """Encode a span as ``apply`` does, but count nothing, and keep what truncation drops."""
        raise NotImplementedError
