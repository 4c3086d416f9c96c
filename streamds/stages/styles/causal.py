"""The causal style: one sequence a row, each token of which a decoder such as GPT-2 predicts from those before it."""

from streamds.recipe.style import LABELS, Padder, Style
from streamds.stages.ids import read_aligned
from streamds.stages.styles.plain import PLAIN, Plain


class Causal(Plain):
    """``labels`` repeat the ids that are trained on. A row that has none is trained on all of its ids."""

    def pad(self, padder: Padder) -> None:
        ids = padder.add_inputs([name for name in padder.columns if name != LABELS])
        labels = read_aligned(padder.span, LABELS, ids, "batch") if LABELS in padder.columns else ids
        padder.add_aligned(LABELS, labels)

    def require_packable(self, has_targets: bool) -> None:
        """Always allowed, since a causal model takes restarting ``position_ids`` as the boundaries of examples."""

    def accepts(self, other: Style) -> bool:
        """Plain text mixes with prompts and chats, and is then trained on whole."""
        return other in (self, PLAIN)


CAUSAL = Causal(name="causal", predicts_next_token=True, outputs=(LABELS,))
