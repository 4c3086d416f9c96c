"""What is known of a stream's rows before any is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from streamds.errors import StreamdsError, suggest

if TYPE_CHECKING:
    from streamds.text import Tokenizer

IGNORED_LABEL = -100


class Cells(NamedTuple):
    """A text column that ``tokenize(columns=...)`` has turned into ids."""

    path: str  # Where the text is: a column, or a field of a list of records, as in "lines.name".
    column: str  # Where the ids are: a list for each line of a ragged table, or one list if the row has one text.
    max_length: int | None  # No cell has more ids than this.


@dataclass(frozen=True)
class Tokens:
    """What ``tokenize`` tells ``pack``, ``batch`` and the training objectives."""

    tokenizer: "Tokenizer"
    inputs: tuple[str, ...]  # The columns that a model takes. ``batch`` adds the masks and ``decoder_input_ids``.
    style: str | None = None  # "seq2seq" or "causal"
    has_targets: bool = False  # Rows have ``labels`` of their own, so they are packed whole.
    decoder_start_id: int | None = None  # If set, ``batch`` makes ``decoder_input_ids`` from ``labels``.
    cells: tuple[Cells, ...] = ()  # Their columns are among ``inputs``, which may then lack ``input_ids``.
    partial: frozenset[str] = frozenset()  # The ``inputs`` that only some tasks of a mixture have.
    padding_side: str = "right"  # Where ``batch`` pads, unless it is told.


@dataclass(frozen=True)
class Traits:
    """What is known of a stream's rows before any is read."""

    columns: tuple[str, ...]
    complete: bool = True  # False once a user's function may have added columns.
    label_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    tokens: Tokens | None = None
    packed: bool = False  # Rows come from ``pack``.
    draws: int = 0  # How many stages so far draw at random. Each hashes its own number, so none repeats another.
    holdouts: int = 0  # Likewise for ``holdout``, or a second one would find nothing among the rest.

    def require(self, names: Iterable[str], user: str) -> None:
        for name in names:
            if self.complete and name not in self.columns:
                raise StreamdsError(f"{user} needs a column {name!r}, but there is none. {suggest(name, self.columns)}")

    def adding(self, names: Iterable[str]) -> "Traits":
        added = tuple(names)
        label_names = {name: labels for name, labels in self.label_names.items() if name not in added}
        return replace(self, columns=tuple(dict.fromkeys(self.columns + added)), label_names=label_names)
