"""A loaded tokenizer: its facts, and texts to ids a column at a time."""

import dataclasses
import pickle
import threading
from collections.abc import Iterable, Mapping
from itertools import pairwise
from operator import attrgetter
from typing import Literal

import cachetools
import numpy as np
import pyarrow as pa

from streamds.arguments import one_of
from streamds.columns.ragged import Ragged, offsets_of
from streamds.concurrency.forking import brief_lock, cached_property, new_lock
from streamds.errors import StreamdsError, notice
from streamds.text.engines.checked import CheckedEngine
from streamds.text.engines.makers import SentencePiece, Tiktoken
from streamds.text.engines.python import PythonReference
from streamds.text.engines.reference import Reference
from streamds.text.engines.texts import as_texts
from streamds.text.tokenizers.definition import Definition, Slot
from streamds.text.tokenizers.files import ModelFiles, hub_templates

EngineChoice = Literal["auto", "reference"]
_SIDES: tuple[Literal["right", "left"], ...] = ("right", "left")
_loading = new_lock()  # So that threads which start together load an engine once.


class _Engines:
    """A tokenizer's reference, and its fast engine once that has been asked for."""

    def __init__(self, definition: Definition) -> None:
        source, split = definition.source, definition.split_special_tokens
        self.reference: Reference | PythonReference
        if isinstance(source, str):
            self.reference = Reference(source, split, definition.model)
            if getattr(self.reference.backend.model, "dropout", None):
                notice("the tokenizer has BPE dropout, so it runs slowly and no two runs give the same ids.")
        else:
            self.reference = pickle.loads(source)(split, definition.for_targets)
        self._plain = CheckedEngine(self.reference, None)
        self._fast: CheckedEngine | None = None

    def engine(self, choice: EngineChoice) -> CheckedEngine:
        if choice == "reference" or not isinstance(self.reference, Reference | SentencePiece | Tiktoken):
            return self._plain
        if self._fast is None:
            with _loading:
                self._fast = self._fast or CheckedEngine.admit(self.reference)
        return self._fast


@cachetools.cached(cachetools.LRUCache(maxsize=8), key=attrgetter("encoding_key"), lock=brief_lock)
def _engines_of(definition: Definition) -> _Engines:
    """They are found again by their tokenizer's contents. The most recent stay loaded after their last user is gone."""
    return _Engines(definition)


class _Count(threading.local):
    texts = 0


class Tokenizer:
    """Made by ``load_tokenizer``. It pickles by its contents, so a worker never loads it by name."""

    def __init__(
        self, name: str, definition: Definition, engine: EngineChoice, decoder_start: int | str | None
    ) -> None:
        self.name = name
        self.fingerprint = definition.fingerprint
        self.special_tokens = dict(definition.special_tokens)
        self.chat_template = definition.chat_template
        self.uses_type_ids = definition.uses_type_ids
        self.padding_side = one_of("The tokenizer's padding_side", definition.padding_side, _SIDES)
        self.truncation_side = one_of("The tokenizer's truncation_side", definition.truncation_side, _SIDES)
        self.is_python = not isinstance(definition.source, str)
        self.is_makers = definition.is_makers
        self._guarded = _Count()
        self._definition = definition
        self._choice = engine
        self._decoder_start = decoder_start  # A string names the model whose config is yet to be read.

    def with_options(self, engine: EngineChoice, split_special_tokens: bool) -> "Tokenizer":
        definition = self._definition
        if split_special_tokens and not definition.split_special_tokens:
            definition = dataclasses.replace(definition, split_special_tokens=True)
        return Tokenizer(self.name, definition, self._choice if engine == "auto" else engine, self._decoder_start)

    def for_targets(self) -> "Tokenizer":
        """What encodes a decoder's targets: this tokenizer, unless it may have a second model, as Marian has."""
        if not self.is_python:
            return self
        definition = dataclasses.replace(self._definition, for_targets=True)
        return Tokenizer(self.name, definition, self._choice, self._decoder_start)

    def __reduce__(self) -> tuple[object, ...]:
        return Tokenizer, (self.name, self._definition, self._choice, self._decoder_start)

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r})"

    @cached_property
    def _loaded(self) -> _Engines:
        with _loading:
            return _engines_of(self._definition)

    @property
    def _reference(self) -> Reference | PythonReference:
        return self._loaded.reference

    @property
    def _engine(self) -> CheckedEngine:
        return self._loaded.engine(self._choice)

    def prepare(self) -> None:
        """Load and admit the engine now, so that forked workers inherit it."""
        self._loaded.engine(self._choice)

    @property
    def engine(self) -> str:
        """What computes the ids: "bpe", "memo" or "reference"."""
        return self._engine.name

    @property
    def releases_gil(self) -> bool:
        """Whether ``encode`` does nearly all of its work without the GIL."""
        engine = self._engine.engine
        return engine is not None and engine.releases_gil

    @property
    def guarded_texts(self) -> int:
        """How many of this thread's texts the fast engine has left to the reference."""
        return self._guarded.texts

    def encode(self, texts: pa.Array) -> Ragged:
        """The int32 ids of each text, with no special ids around them and no truncation."""
        ids, guarded = self._engine.encode(as_texts(texts))
        self._guarded.texts += guarded
        return ids

    def encode_with_ends(
        self, texts: pa.Array, quoted: Mapping[int, np.ndarray] = {}
    ) -> tuple[Ragged, np.ndarray, np.ndarray]:
        """The ids, and each token's start and end in its own text, in UTF-8 bytes.

        A token's range includes the space that it carries. Tokens that share a character each cover all of it.
        ``quoted`` has, by row, a byte inside each added token's spelling that is to be encoded as ordinary text.
        """
        ids_and_ranges, guarded = self._engine.encode_with_ends(as_texts(texts))
        self._guarded.texts += guarded
        if not quoted:
            return ids_and_ranges
        ids, starts, ends = ids_and_ranges
        rows = np.split(np.stack([ids.values, starts, ends]), ids.offsets[1:-1], axis=1)
        for row, marks in quoted.items():
            rows[row] = self._as_text(rows[row], texts[row].as_py().encode(), marks)
        values, starts, ends = np.concatenate(rows, axis=1)
        return Ragged(values.astype(np.int32), offsets_of(np.array([row.shape[1] for row in rows]))), starts, ends

    def _as_text(self, tokens: np.ndarray, data: bytes, marks: np.ndarray) -> np.ndarray:
        """Encode anew each stretch between special tokens that has a mark. ``tokens`` has ids, starts and ends."""
        is_special = np.isin(tokens[0], list(self.special_ids))
        firsts = np.searchsorted(marks, tokens[1], "right")
        is_quoted = firsts < np.searchsorted(marks, tokens[2], "right")
        parts = []
        for before, after in pairwise([-1, *np.flatnonzero(is_special & ~is_quoted).tolist(), tokens.shape[1]]):
            own = slice(before + 1, after)
            if is_quoted[own].any():
                # No setting splits an added token that is not special, such as DeepSeek's role markers. It is cut.
                cuts = marks[firsts[own][is_quoted[own] & ~is_special[own]]]
                for start, stop in pairwise([tokens[1, own][0], *cuts, tokens[2, own][-1]]):
                    ids, *places = self._literal.encode_with_ends(pa.array([data[start:stop].decode()]))
                    parts.append(np.stack([ids.values, *(place + start for place in places)]))
            else:
                parts.append(tokens[:, own])
            parts.append(tokens[:, after : after + 1])
        return np.concatenate(parts, axis=1)

    @cached_property
    def _literal(self) -> "Tokenizer":
        return self.with_options("reference", split_special_tokens=True)

    def character_offsets(self, texts: pa.Array) -> np.ndarray:
        """For each id that ``encode`` gives, a line with its start and end in characters. The reference finds them."""
        return self._reference.character_offsets(as_texts(texts))

    def layout(self, *, pair: bool = False, target: bool = False) -> tuple[Slot, ...]:
        """Where special ids stand around sequence 0, and sequence 1 of a pair."""
        layouts = self._definition.target_layouts if target else self._definition.layouts
        if isinstance(layouts, str):
            raise StreamdsError(f"The tokenizer {self.name!r} cannot encode targets: {layouts}.")
        if pair and not layouts.pair:
            raise StreamdsError(
                f"The tokenizer {self.name!r} has no form for a pair. Join the texts with prompt first."
            )
        return layouts.pair if pair else layouts.single

    def chat_templates(self) -> dict[str, str]:
        """All of its chat templates by name, among them "default". For a hub name, this asks the hub."""
        own, repository = self.chat_template, self._definition.repository
        templates = dict(own) if isinstance(own, dict) else {"default": own} if own else {}
        return templates | hub_templates(repository) if repository else templates

    def token_id(self, token: str) -> int | None:
        return self._reference.token_id(token)

    def tokens(self, ids: Iterable[int]) -> list[str]:
        return self._reference.tokens(self._known(ids))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, special tokens included."""
        return self._reference.decode(self._known(ids))

    def _known(self, ids: Iterable[int]) -> list[int]:
        known = [int(id) for id in ids]
        for id in known:
            if id not in self.special_ids and not 0 <= id < self.vocab_size:  # Finding that size takes a while.
                raise StreamdsError(f"The tokenizer {self.name!r} has ids from 0 to {self.vocab_size - 1}, not {id}.")
        return known

    def _id_of(self, role: str) -> int | None:
        return self.token_id(self.special_tokens[role]) if role in self.special_tokens else None

    @property
    def pad_id(self) -> int | None:
        return self._id_of("pad_token")

    @property
    def eos_id(self) -> int | None:
        return self._id_of("eos_token")

    @property
    def bos_id(self) -> int | None:
        return self._id_of("bos_token")

    @property
    def mask_id(self) -> int | None:
        return self._id_of("mask_token")

    @property
    def decoder_start_id(self) -> int | None:
        """From the model's config. For a tokenizer object that means asking the hub, so it is read on demand."""
        if isinstance(self._decoder_start, str):
            self._decoder_start = ModelFiles(self._decoder_start).decoder_start_id()
        return self._decoder_start

    @property
    def vocab_size(self) -> int:
        """One more than the largest id, added tokens included."""
        return self._reference.vocab_size

    @cached_property
    def special_ids(self) -> frozenset[int]:
        named = (self._id_of(role) for role in self.special_tokens)
        return self._reference.special_ids | {id for id in named if id is not None}
