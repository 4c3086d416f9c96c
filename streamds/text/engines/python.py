"""The transformers tokenizers that are written in Python, such as ByT5's and Marian's. They run as they are."""

import pickle
from typing import NoReturn

import pyarrow as pa

from streamds.columns.ragged import Ragged
from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError
from streamds.text.engines.reference import ragged_of
from streamds.text.engines.texts import as_list


class PythonReference:
    """Offers what ``Reference`` does, over a private copy of the user's own object."""

    def __init__(self, source: bytes, split_special_tokens: bool, for_targets: bool) -> None:
        self._tokenizer = pickle.loads(source)
        self._tokenizer.split_special_tokens = split_special_tokens
        self._argument = "text_target" if for_targets else "text"

    def ids_of(self, text: str) -> list[int]:
        return self._tokenizer(**{self._argument: text}, add_special_tokens=False, verbose=False)["input_ids"]

    def encode(self, texts: pa.LargeStringArray) -> Ragged:
        return ragged_of(list(map(self.ids_of, as_list(texts))))

    def encode_with_ends(self, texts: pa.LargeStringArray) -> NoReturn:
        raise StreamdsError(
            f"{type(self._tokenizer).__name__} cannot say where its tokens are in the text, which the labels of chats "
            'and of style="causal" need, as do answers= and offsets=. Use a tokenizer that has a tokenizer.json, or '
            'style="seq2seq".'
        )

    character_offsets = encode_with_ends

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def token_id(self, token: str) -> int | None:
        return self._vocabulary.get(token)

    def tokens(self, ids: list[int]) -> list[str]:
        return self._tokenizer.convert_ids_to_tokens(ids)

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    @cached_property
    def vocab_size(self) -> int:
        return max(self._vocabulary.values()) + 1

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self._tokenizer.all_special_ids)
