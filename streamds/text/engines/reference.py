"""The ``tokenizers`` library, which defines the right ids."""

import json
from itertools import chain
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa
import tokenizers

from streamds.columns.ragged import Ragged, offsets_of
from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError
from streamds.text.engines.settings import TokenizerSettings, TokenizerStep
from streamds.text.engines.texts import as_list, bytes_of, starts_character


def ragged_of(rows: list[list[int]]) -> Ragged:
    offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
    return Ragged(np.fromiter(chain.from_iterable(rows), np.int32, offsets[-1]), offsets)


def _flattened(step: TokenizerStep | None) -> list[TokenizerStep]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    members = step["normalizers"] if "normalizers" in step else step["pretokenizers"]
    return [inner for member in members for inner in _flattened(member)]


def _assembled(settings: TokenizerSettings, model: tokenizers.models.Model) -> tokenizers.Tokenizer:
    """A model and the rest of its tokenizer. Read together with it, added tokens could be given other ids."""
    added = {token["content"]: token["id"] for token in settings["added_tokens"]}
    stand_in = {"type": "WordLevel", "vocab": added, "unk_token": ""}
    backend = tokenizers.Tokenizer.from_str(json.dumps({**settings, "model": stand_in}))
    backend.model = model
    return backend


class _ScoredToken(msgspec.Struct, array_like=True, gc=False):
    token: str
    score: float


class UnigramModel(msgspec.Struct):
    vocab: list[_ScoredToken]
    unk_id: int | None
    byte_fallback: bool


class _UnigramFile(msgspec.Struct):
    model: UnigramModel


class Reference:
    """Encodes a text at a time, because the batch calls use a thread pool that can hang in a forked child.

    The library holds the GIL throughout such a call, so threads and forks need no lock around it.
    """

    def __init__(self, source: str, split_special_tokens: bool, model: tokenizers.models.Model | None = None) -> None:
        """``model`` is that of ``source``, if it is at hand. Building one is most of the time that loading takes."""
        self.source = source
        self.split_special_tokens = split_special_tokens
        self._head_size = source.index(',"model":')
        self.settings: TokenizerSettings = json.loads(source[: self._head_size] + "}")
        if model is None and self.unigram:
            # tokenizers misreads the last bit of many scores in JSON, and that bit settles ties such as "-" + "--".
            pieces = [(piece.token, piece.score) for piece in self.unigram.vocab]
            model = tokenizers.models.Unigram(pieces, self.unigram.unk_id, self.unigram.byte_fallback)
        elif model is None:
            model = tokenizers.Tokenizer.from_str("{" + source[self._head_size + 1 :]).model
        self.backend = _assembled(self.settings, model)
        self.backend.encode_special_tokens = split_special_tokens  # Which the JSON does not hold.
        self.backend.post_processor = None  # Layouts stand in for it, and it would trim offsets.

    @cached_property
    def unigram(self) -> UnigramModel | None:
        if not self.source.startswith(',"model":{"type":"Unigram"', self._head_size):
            return None
        return msgspec.json.decode(self.source, type=_UnigramFile).model

    def model_json(self) -> bytes:
        return self.source[self._head_size + len(',"model":') : -1].encode()

    def steps(self, part: Literal["normalizer", "pre_tokenizer"]) -> list[TokenizerStep]:
        """The steps of that part in order, with sequences unpacked."""
        return _flattened(self.settings[part])

    def _encoding(self, text: str) -> tokenizers.Encoding:
        try:
            return self.backend.encode(text, add_special_tokens=False)
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # tokenizers raises bare Exception, or panics, which is no Exception.
            raise StreamdsError(f"The tokenizer cannot encode the text {text[:80]!r}: {error}") from error

    def ids_of(self, text: str) -> list[int]:
        return self._encoding(text).ids

    def encode(self, texts: pa.LargeStringArray) -> Ragged:
        return ragged_of(list(map(self.ids_of, as_list(texts))))

    def encode_with_ends(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray, np.ndarray]:
        encodings = [self._encoding(text) for text in as_list(texts)]
        ids = ragged_of([encoding.ids for encoding in encodings])
        pairs = chain.from_iterable(chain.from_iterable(encoding.offsets for encoding in encodings))
        characters = np.fromiter(pairs, np.int64, 2 * len(ids.values)).reshape(-1, 2)
        data, offsets = bytes_of(texts)
        byte_of_character = np.append(np.flatnonzero(starts_character(data)), len(data))
        text_start = np.repeat(offsets[:-1], ids.lengths)
        first_character = np.repeat(np.searchsorted(byte_of_character, offsets[:-1]), ids.lengths)
        starts, ends = (byte_of_character[first_character + column] - text_start for column in characters.T)
        return ids, starts, ends

    def character_offsets(self, texts: pa.LargeStringArray) -> np.ndarray:
        """Each token's start and end in characters, as transformers gives them, which may leave out a space."""
        backend = _assembled(self.settings, self.backend.model)
        backend.encode_special_tokens = self.split_special_tokens
        pairs = [pair for text in as_list(texts) for pair in backend.encode(text, add_special_tokens=False).offsets]
        return np.array(pairs, np.int64).reshape(-1, 2)

    def token_id(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    def tokens(self, ids: list[int]) -> list[str]:
        return [self.backend.id_to_token(id) or "" for id in ids]

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    @cached_property
    def vocab_size(self) -> int:
        if self.unigram:  # Its ids have no gaps, and its vocabulary may be huge.
            return max([len(self.unigram.vocab) - 1, *self.backend.get_added_tokens_decoder()]) + 1
        return max(self.backend.get_vocab().values(), default=-1) + 1

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(id for id, token in self.backend.get_added_tokens_decoder().items() if token.special)
