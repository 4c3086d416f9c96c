"""The plain style: one sequence a row, as a classifier, a tagger or a masked language model takes it."""

from dataclasses import dataclass

import numpy as np

from streamds.columns.arrays import Column
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.style import INPUT_IDS, LABELS, Padder, Sizes, Style
from streamds.stages.ids import list_lengths


@dataclass(frozen=True)
class Plain:
    """Any ``labels`` have a value for each token. The other styles derive from this one, and say what differs."""

    name: str | None = None
    sequences: tuple[str, ...] = (INPUT_IDS,)
    has_one_line: bool = True
    predicts_next_token: bool = False
    outputs: tuple[str, ...] = ()

    @property
    def has_target_sequence(self) -> bool:
        return LABELS in self.sequences

    def measure(self, column: Column) -> Sizes:
        lengths = list_lengths(column)
        return Sizes(lines=np.ones_like(lengths), longest=lengths, tokens=lengths)

    def as_lines(self, span: Span, bounds: np.ndarray) -> tuple[Span, np.ndarray]:
        return span, bounds

    def pad(self, padder: Padder) -> None:
        padder.add_inputs(padder.columns)

    def require_packable(self, has_targets: bool) -> None:
        if has_targets:
            raise cannot_pack("examples for an encoder")

    def accepts(self, other: Style) -> bool:
        return other == self


def cannot_pack(examples: str) -> StreamdsError:
    return StreamdsError(
        f"pack cannot keep {examples} from attending to each other; only causal models take position_ids as "
        "boundaries. To save on padding, use batch(..., bucket=True) or batch(max_tokens=...)."
    )


PLAIN = Plain()
