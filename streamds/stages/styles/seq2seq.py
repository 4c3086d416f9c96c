"""The seq2seq style: two sequences a row, one for an encoder and one for a decoder, as T5 takes them."""

from streamds.recipe.style import DECODER_INPUT_IDS, INPUT_IDS, LABELS, Padder
from streamds.stages.ids import read_ids
from streamds.stages.styles.plain import Plain, cannot_pack


class Seq2Seq(Plain):
    """``labels`` is the decoder's sequence, and is padded to a width of its own. It mixes with no other style."""

    def pad(self, padder: Padder) -> None:
        padder.add_inputs([name for name in padder.columns if name != LABELS])
        if LABELS in padder.columns:
            padder.add_decoder_targets(read_ids(padder.span, LABELS, "batch"))

    def require_packable(self, has_targets: bool) -> None:
        if has_targets:
            raise cannot_pack("seq2seq examples")


SEQ2SEQ = Seq2Seq(name="seq2seq", sequences=(INPUT_IDS, LABELS), outputs=(LABELS, DECODER_INPUT_IDS))
