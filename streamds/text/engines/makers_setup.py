"""The fast engines for the makers' tokenizers. What they know of characters, they learn from the maker."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from streamds.columns.ragged import Ragged
from streamds.compiled import core
from streamds.text.engines.bpe import Bpe
from streamds.text.engines.characters import Characters
from streamds.text.engines.engine import Refused
from streamds.text.engines.makers import SentencePiece, Tiktoken
from streamds.text.engines.memo import Memo
from streamds.text.engines.speller import Spelling
from streamds.text.engines.texts import matches

if TYPE_CHECKING:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

_NORMAL, _USER_DEFINED, _UNUSED, _BYTE = 1, 4, 5, 6  # SentencePiece's types of piece.
_UNIGRAM, _BPE = 1, 2  # Its types of model.
_LONGEST_SUM = 100_000  # Beyond this, its versions add up a text's scores in different ways.


def engine_for(reference: SentencePiece | Tiktoken) -> Bpe | Memo:
    if isinstance(reference, Tiktoken):
        return _tiktoken(reference)
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(reference.processor.serialized_model_proto())
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    if trainer.model_type not in (_UNIGRAM, _BPE) or any(piece.type == _UNUSED for piece in model.pieces):
        raise Refused("its model is neither BPE nor Unigram, or has unused pieces")
    if trainer.treat_whitespace_as_suffix or not normalizer.escape_whitespaces:
        raise Refused("it does not spell a space before each word")
    if trainer.model_type == _BPE and not (normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces):
        return _sentencepiece_bpe(model)
    words = _Words(reference, model)
    return _UnigramMemo(words, model) if trainer.model_type == _UNIGRAM else Memo(words)


def _tiktoken(reference: Tiktoken) -> Bpe:
    from tiktoken import Encoding

    @cache
    def matcher(atom: str) -> Encoding:
        return Encoding(
            "", pat_str=atom, mergeable_ranks={bytes([byte]): byte for byte in range(256)}, special_tokens={}
        )

    # These are the two places where OpenAI's patterns would mean something else to ``Pattern``.
    pattern = reference.pattern.replace(r"\p{N}{1,3}+|", r"\p{N}{1,3}|").replace(r"\s++$|", r"\s++\z|")
    if "$" in pattern:
        raise Refused("its pattern has a dollar sign")
    encoder = core.Encoder(reference.ranks, takes_whole=True)
    for content, id in reference.read_from_text.items():
        encoder.add_token(content.encode(), id, 0, False)
    return Bpe(
        encoder, Characters([(pattern, True)], find=lambda atom, text: bytes(matcher(atom).encode(text)).decode())
    )


def _sentencepiece_bpe(model: "ModelProto") -> Bpe:
    """Any two pieces that spell a third merge: the highest score first, and of equal ones the leftmost."""
    spelled = [(piece.piece.replace("▁", " "), piece) for piece in model.pieces]
    ids = {text.encode(): id for id, (text, piece) in enumerate(spelled) if piece.type in (_NORMAL, _BYTE)}
    scores = {text: piece.score for text, piece in spelled if piece.type == _NORMAL}
    added = {text: id for id, (text, piece) in enumerate(spelled) if piece.type == _USER_DEFINED}
    places = {score: place for place, score in enumerate(sorted(set(scores.values()), reverse=True))}
    # The maker also merges a character that is no piece itself.
    strays = "".join(set("".join(scores)) - scores.keys() - added.keys())
    if any(map(str.isascii, strays)) or any(" " in piece.piece for piece in model.pieces):
        raise Refused("a piece has an ASCII character that is no piece itself")
    prefix = core.EVERY if model.normalizer_spec.add_dummy_prefix else core.NO_PREFIX
    ranks = {text.encode(): places[score] for text, score in scores.items()}
    encoder = core.Encoder(ids, by_character=True, prefix=prefix, ranks=ranks)
    for text, id in added.items():
        encoder.add_token(text.encode(), id, 0, True)
    return Bpe(encoder, Characters([], guarded="▁" + strays))


class _Words:
    """The memo's ``Words`` for a SentencePiece model that drops extra spaces, and so treats each word alone."""

    def __init__(self, reference: SentencePiece, model: "ModelProto") -> None:
        self.reference, self._is_unigram = reference, model.trainer_spec.model_type == _UNIGRAM
        spec, stops = model.normalizer_spec, [piece.piece for piece in model.pieces if piece.type == _USER_DEFINED]
        is_known = spec.name in ("identity", "nfkc", "nfkc_cf", "nmt_nfkc", "nmt_nfkc_cf")
        crosses = any("▁" in piece.piece[1:] for piece in model.pieces) or any(
            [s] != s.split() or s == "▁" for s in stops
        )
        if crosses or not (is_known and spec.remove_extra_whitespaces and spec.add_dummy_prefix):
            raise Refused("its normalizer or its pieces may reach across words")

        def normalize(text: str) -> str:
            return reference.processor.normalize(text)[1:].replace("▁", " ")

        self.separators = bytes(ord(space) for space in " \t\n\r" if normalize(f"0{space}0") == "0 0")
        self.spelling = Spelling(normalize, "▁", split=lambda text: text.split(" "))
        if self._is_unigram:
            ids = [id for id, piece in enumerate(model.pieces) if piece.type == _NORMAL]
            trie = core.Trie([model.pieces[id].piece for id in ids], ids)
            unknown = -1 if model.trainer_spec.byte_fallback else reference.processor.unk_id()
            unigram = core.Unigram(trie, [piece.score for piece in model.pieces], unknown, _LONGEST_SUM)
            stop = core.Trie(list({"▁", *(each.removeprefix("▁") for each in stops)}))
            self.spelling.speller = core.Speller(unigram, stop, stop, "▁", False)

    def encode(self, words: pa.LargeStringArray) -> tuple[Ragged, np.ndarray]:
        """Under Unigram, any word that the speller gives up on may be a close call."""
        return self.reference.encode(words), matches(words, "▁") | self._is_unigram


class _UnigramMemo(Memo):
    """Guards the texts in which the maker's rounding may decide between two spellings: see ``core.Unigram``."""

    def __init__(self, words: _Words, model: "ModelProto") -> None:
        super().__init__(words)
        self._scores = np.array([-abs(piece.score) for piece in model.pieces])
        self._scores[words.reference.processor.unk_id()] = self._scores.min() - 10  # As in ``core.Unigram``.

    def encode(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray]:
        (values, offsets), entangled_parts = self.look_up(texts)
        marks = np.flatnonzero(values < 0)
        ids = Ragged(np.delete(values, marks), offsets - marks.searchsorted(offsets))
        sums = np.concatenate([[0], self._scores.take(ids.values).cumsum()])
        before, rows = sums[ids.offsets], offsets.searchsorted(marks, "right") - 1
        guarded = (entangled_parts != 0) | (np.diff(before) < -_LONGEST_SUM)
        guarded[rows[sums[marks - np.arange(len(marks))] - before[rows] < values[marks] + 1]] = True
        return ids, guarded
