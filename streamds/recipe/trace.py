"""What a stage tells ``preview`` and ``profile`` about itself and about the rows that it worked on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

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


class TokenRanges(Protocol):
    """One range of ``ids`` for each text."""

    @property
    def ids(self) -> np.ndarray: ...
    @property
    def starts(self) -> np.ndarray: ...
    @property
    def lengths(self) -> np.ndarray: ...


class Encoded(NamedTuple):
    """One column of ids for the rows of a span, before and after truncation."""

    column: str
    fields: tuple[str, ...]  # The fields of text that were encoded. ``whole`` and ``kept`` have an item for each.
    limit: int | None
    lengths: np.ndarray  # Before truncation, with special tokens.
    whole: tuple[TokenRanges, ...]
    kept: tuple[TokenRanges, ...]
    lines: np.ndarray | None = None  # If the texts are the cells of a ragged table, where each row's cells begin.


@dataclass(eq=False)
class Trace:
    """What one stage saw of one span. It has a row for each row of the stage's input."""

    span: Span
    shown: tuple[str, ...]  # The fields that a prompt made, or that were encoded.
    tokenizer: "Tokenizer | None" = None
    encoded: tuple[Encoded, ...] = ()
    in_windows: bool = False  # A long row became several overlapping windows.
