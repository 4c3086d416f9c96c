"""The makers' own libraries as references. They are imported only by those who use them."""

from itertools import groupby

from streamds.concurrency.forking import cached_property
from streamds.text.engines.python import PythonReference


class SentencePiece(PythonReference):
    """It never reads a control token, such as ``</s>``, from text."""

    name = "SentencePiece"

    def __init__(self, model: bytes, *_: bool) -> None:
        from sentencepiece import SentencePieceProcessor

        self.processor = SentencePieceProcessor(model_proto=model)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return {piece: id for id, piece in enumerate(self.tokens(list(range(len(self.processor)))))}

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(filter(self.processor.is_control, range(len(self.processor))))

    def ids_of(self, text: str) -> list[int]:
        return self.processor.encode(text)

    def tokens(self, ids: list[int]) -> list[str]:
        return self.processor.id_to_piece(ids)

    def decode(self, ids: list[int]) -> str:
        runs = groupby(ids, self.special_ids.__contains__)  # The processor would leave these out.
        return "".join(
            "".join(self.tokens([*run])) if special else self.processor.decode([*run]) for special, run in runs
        )


class Tiktoken(PythonReference):
    """A ``tiktoken.Encoding``, or Tekken, which is one that never reads its special tokens from text."""

    name = "tiktoken"

    def __init__(
        self, pattern: str, ranks: dict[bytes, int], special: dict[str, int], reads_special: bool, split: bool, _: bool
    ) -> None:
        from tiktoken import Encoding

        self.pattern, self.ranks, self.vocabulary = pattern, ranks, special
        self.special_ids = frozenset(special.values())
        self.read_from_text = special if reads_special and not split else {}
        self._encoding = Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
        self.vocab_size = self._encoding.n_vocab

    def ids_of(self, text: str) -> list[int]:
        encoding = self._encoding
        return encoding.encode(text, allowed_special="all") if self.read_from_text else encoding.encode_ordinary(text)

    @cached_property
    def _used_ids(self) -> frozenset[int]:
        return self.special_ids.union(self.ranks.values())

    def decode(self, ids: list[int]) -> str:
        return self._encoding.decode([id for id in ids if id in self._used_ids])
