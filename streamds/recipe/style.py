"""The interface of a style, and the names that models give to their inputs.

A *sequence* is a list of token ids that a model reads from start to end. A *style* is one shape of model input: it says
which sequences a row has, how they are padded, whether they can be packed, and with which other rows they can be mixed.
With the text "ab" and the target "c", a row has these columns::

    plain      input_ids=[a, b, end]
    causal     input_ids=[a, b, c, end]   labels=[-100, -100, c, end]
    seq2seq    input_ids=[a, b, end]      labels=[c, end]

With the completions "c" and "d" in place of the target, it has a sequence for each::

    completions    input_ids=[[a, b, c, end], [a, b, d, end]]    labels=[[-100, -100, c, end], [-100, -100, d, end]]

The styles themselves are in ``stages/styles.py``. Other code asks a style, and never compares its name.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from streamds.columns.arrays import Column
from streamds.columns.ragged import Ragged
from streamds.columns.span import Span
from streamds.errors import StreamdsError

INPUT_IDS = "input_ids"
ATTENTION_MASK = "attention_mask"
TOKEN_TYPE_IDS = "token_type_ids"
POSITION_IDS = "position_ids"
SEQ_IDX = "seq_idx"
LABELS = "labels"
START_POSITIONS = "start_positions"
END_POSITIONS = "end_positions"
DECODER_INPUT_IDS = "decoder_input_ids"
USE_CACHE = "use_cache"
# The columns with which trainers mark the tokens to train on.
LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")

Side: TypeAlias = Literal["left", "right"]


class Sizes(NamedTuple):
    """What each row's value in a column of sequences takes up in a batch."""

    lines: np.ndarray  # How many sequences it has. Each is a line of the batch.
    longest: np.ndarray  # The length of the longest of them.
    tokens: np.ndarray  # Their lengths added up.


class Padder(Protocol):
    """What ``batch`` offers a style. Each call adds outputs to all the batches of a span."""

    span: Span  # One row for each line of the batches.
    bounds: np.ndarray  # Batch ``i`` has the lines ``bounds[i]:bounds[i + 1]``.
    columns: tuple[str, ...]  # The model's inputs, other than ``input_ids``, that these rows have.

    def add_inputs(self, aligned: Sequence[str]) -> Ragged:
        """Pad ``input_ids``, the ``aligned`` columns, which have a value for each id, and a mask. Returns the ids."""

    def add_aligned(self, name: str, values: Ragged) -> None:
        """Pad an output that has a value for each of ``input_ids``."""

    def add_decoder_targets(self) -> None:
        """Pad ``labels`` to a width of their own, and add ``decoder_input_ids`` if the decoder's first id is known."""

    def add(self, name: str, batches: Sequence[object]) -> None:
        """Add an output that needs no padding, given as its value in each batch."""


@dataclass(frozen=True)
class Style:
    """One shape of model input."""

    name: str | None = None  # What users pass as ``style=``, and what a state records.
    # The columns whose tokens a model reads. They count towards token budgets and shares.
    sequences: tuple[str, ...] = (INPUT_IDS,)
    has_one_line: bool = True  # Each row is one line of a batch. If not, its ``input_ids`` hold a list for each line.
    # A model learns each token from those before it, so that a row without labels is its own target.
    predicts_next_token: bool = False
    outputs: tuple[str, ...] = ()  # What ``pad`` may add to a batch beside the rows' own inputs and their mask.

    @property
    def has_target_sequence(self) -> bool:
        """Whether ``labels`` is a sequence of its own, and not a value for each of ``input_ids``."""
        return LABELS in self.sequences

    def measure(self, column: Column) -> Sizes:
        """The sizes of the values in one of the ``sequences``."""
        raise NotImplementedError

    def as_lines(self, span: Span, bounds: np.ndarray) -> tuple[Span, np.ndarray]:
        """The batches ``bounds[i]:bounds[i + 1]`` of a span, with one row for each line that they will have."""
        return span, bounds

    def pad(self, padder: Padder) -> None:
        """Add the model's inputs to the batches. A decoder's ``labels`` are padded to a width of their own."""
        padder.add_inputs([name for name in padder.columns if name not in self.sequences])
        if self.has_target_sequence and LABELS in padder.columns:
            padder.add_decoder_targets()

    def require_packable(self, has_targets: bool) -> None:
        """Raise unless several rows may share one sequence."""
        if has_targets and not self.predicts_next_token:
            examples = "seq2seq examples" if self.has_target_sequence else "examples for an encoder"
            raise StreamdsError(
                f"pack cannot keep {examples} from attending to each other; only causal models take position_ids as "
                "boundaries. To save on padding, use batch(..., bucket=True) or batch(max_tokens=...)."
            )

    def accepts(self, other: "Style") -> bool:
        """Whether a mixture of this style can take rows of the ``other``."""
        return other == self
