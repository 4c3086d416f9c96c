"""What a stage tells ``preview`` and ``profile`` about itself and about the rows that it worked on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streamds.columns.ragged import Part, offsets_of
from streamds.columns.span import Span
from streamds.storage import redact

if TYPE_CHECKING:
    from streamds.text import Tokenizer

_LONGEST_ARGUMENT = 60


class Description(NamedTuple):
    """A stage's arguments as a person would write them, for the repr of a stream."""

    words: Sequence[str]  # These are shown as they are, before the keywords.
    keywords: Mapping[str, object]  # Those that are empty or at their default are not shown.


def shortened(value: object) -> str:
    """An argument's repr for a description. Secrets go first, since half of one would not be recognized."""
    text = redact(repr(value))
    return text if len(text) <= _LONGEST_ARGUMENT else text[: _LONGEST_ARGUMENT - 3] + "..."


class Encoded(NamedTuple):
    """One column of ids for the rows of a span, before and after truncation."""

    column: str
    fields: tuple[str, ...]  # The fields of text that were encoded. ``whole`` and ``kept`` have an item for each.
    limit: int | None
    lengths: np.ndarray  # Before truncation, with special tokens.
    whole: tuple[Part, ...]
    kept: tuple[Part, ...]
    lines: np.ndarray | None = None  # If the texts are the cells of a ragged table, where each row's cells begin.

    def places(self, row: int) -> range:
        """Where a row's texts are in ``lengths``, ``whole`` and ``kept``."""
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
    """What one stage saw of one span. It has a row for each row of the stage's input."""

    span: Span
    shown: tuple[str, ...]  # The fields that a prompt made, or that were encoded.
    tokenizer: "Tokenizer | None" = None
    encoded: tuple[Encoded, ...] = ()
    in_windows: bool = False  # A long row became several overlapping windows.
