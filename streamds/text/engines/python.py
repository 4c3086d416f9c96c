"""References that are called from Python and give only ids: what they share, and those of transformers and of users."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

import pyarrow as pa

from streamds.columns.ragged import Ragged
from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError
from streamds.text.engines.reference import ragged_of
from streamds.text.engines.texts import as_list

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class PythonReference(ABC):
    """Offers what ``Reference`` does. Each is made from its own arguments, and then those of ``Definition``."""

    name: str
    vocabulary: dict[str, int]
    special_ids: frozenset[int] = frozenset()

    @abstractmethod
    def ids_of(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    def encode(self, texts: pa.LargeStringArray) -> Ragged:
        return ragged_of(list(map(self.ids_of, as_list(texts))))

    def encode_with_ends(self, texts: pa.LargeStringArray) -> NoReturn:
        raise StreamdsError(
            f"{self.name} cannot say where its tokens are in the text, which the labels of chats "
            'and of style="causal" need, as do answers= and offsets=. Use a tokenizer that has a tokenizer.json, or '
            'style="seq2seq".'
        )

    character_offsets = encode_with_ends

    def token_id(self, token: str) -> int | None:
        return self.vocabulary.get(token)

    def tokens(self, ids: list[int]) -> list[str]:
        return [self.decode([id]) for id in ids]

    @cached_property
    def vocab_size(self) -> int:
        return max(self.vocabulary.values(), default=2**31 - 1) + 1


class Transformers(PythonReference):
    """A private copy of a transformers tokenizer that is written in Python, such as ByT5's or Marian's."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", split_special_tokens: bool, for_targets: bool) -> None:
        self._tokenizer, self.name, self.vocabulary = tokenizer, type(tokenizer).__name__, tokenizer.get_vocab()
        self.special_ids = frozenset(tokenizer.all_special_ids)
        tokenizer.split_special_tokens = split_special_tokens
        self._argument = "text_target" if for_targets else "text"

    def ids_of(self, text: str) -> list[int]:
        return self._tokenizer(**{self._argument: text}, add_special_tokens=False, verbose=False)["input_ids"]

    def tokens(self, ids: list[int]) -> list[str]:
        return self._tokenizer.convert_ids_to_tokens(ids)

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)


class Function(PythonReference):
    """A function from a text to its ids, or from a list of texts to a list of theirs. Its vocabulary is unknown."""

    name = "A function"

    def __init__(self, function: Callable[[Any], Any], *_: bool) -> None:
        self._function, self._takes_lists, self.vocabulary = function, True, {}
        for text in ("", "a", "The end."):  # A small vocabulary may fail on any one of them.
            with suppress(StreamdsError):
                self._rows([text, text])
                return
        self._takes_lists = False

    def _rows(self, texts: list[str]) -> list[list[int]]:
        try:
            found = list(self._function(texts) if self._takes_lists else map(self._function, texts))
            if any(isinstance(row, str) for row in found):
                raise TypeError("it gave text")
            rows = [list(map(operator.index, row)) for row, _ in zip(found, texts, strict=True)]
            if any(row and not 0 <= min(row) <= max(row) < 2**31 for row in rows):
                raise ValueError("an id is negative or too large")
        except Exception as error:
            raise StreamdsError(
                f"The tokenizer function fails on the text {texts[0][:80]!r} ({error!r}). It must take a text and "
                "give a list of ids, or take a list of texts and give such a list for each."
            ) from error
        return rows

    def ids_of(self, text: str) -> list[int]:
        return self._rows([text])[0]

    def encode(self, texts: pa.LargeStringArray) -> Ragged:
        return ragged_of(self._rows(as_list(texts)) if len(texts) else [])

    def decode(self, ids: list[int]) -> str:
        return "".join(f"<{id}>" for id in ids)
