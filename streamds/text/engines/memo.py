"""Any model, for tokenizers that treat each word alone: look words up, and work out only those never seen.

A *word* here is a run of whitespace and all that follows up to the next one, so it carries the context that could
change its ids. Added tokens are inside words like any other text.

The compiled core looks words up, and its speller works out most new ones. Each of the others leaves a *gap* in the
ids, which the reference fills. Threads share the tables, which need no lock.
"""

from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from streamds.columns.ragged import Ragged, offsets_of
from streamds.compiled import core
from streamds.errors import StreamdsError
from streamds.text.engines.cache import Cache
from streamds.text.engines.engine import Engine
from streamds.text.engines.reference import Reference
from streamds.text.engines.speller import Spelling
from streamds.text.engines.texts import any_of, as_texts, bytes_of, matches, texts_of

# When SentencePiece's normalizer drops one of these, the reference shifts the places of tokens in later words.
_CONTROL = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
_LESSONS = 2  # The speller asks for characters first, and then for the clusters of those that prove to be marks.


class Words(Protocol):
    """What the memo asks of a tokenizer."""

    separators: bytes
    spelling: Spelling

    @property
    def reference(self) -> object: ...

    def encode(self, words: pa.LargeStringArray) -> tuple[Ragged, np.ndarray]:
        """The ids of each word, and whether it is entangled: a word after it may change it, or be changed by it."""


class _Gaps(NamedTuple):
    """The words that a look-up left out. Each array has a value for each of them."""

    words: pa.LargeStringArray
    texts: np.ndarray
    positions: np.ndarray  # Among the values that were found.
    starts: np.ndarray  # In the text.
    parts: np.ndarray  # Of the text: ``core.INNER`` or ``core.LAST``.

    def filled(self, found: Ragged, missing: Ragged) -> Ragged:
        values = np.insert(found.values, self.positions.repeat(missing.lengths), missing.values)
        added = np.bincount(self.texts, missing.lengths, len(found.offsets) - 1).astype(np.int64)
        return Ragged(values, found.offsets + offsets_of(added))


def _distinct(strings: pa.LargeStringArray) -> tuple[pa.LargeStringArray, np.ndarray]:
    """The strings once each, and which of those each string is."""
    encoded = strings.dictionary_encode()
    return as_texts(encoded.dictionary), encoded.indices.to_numpy()


class Memo(Engine):
    name = "memo"

    def __init__(self, words: Words) -> None:
        self._encoder = words
        self.releases_gil = self._encoder.spelling.speller is not None
        self._ids = Cache()  # A word's flag says that it is entangled.
        self._places = Cache()  # Each token's start and end in its word, in turn.

    def encode(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray]:
        ids, entangled_parts = self.look_up(texts)
        return ids, (entangled_parts & core.INNER) != 0  # Nothing follows the last word of a text.

    def look_up(self, texts: pa.LargeStringArray, lessons: int = _LESSONS) -> tuple[Ragged, np.ndarray]:
        """The ids, and the parts of each text that have an entangled word."""
        table, spelling = self._ids.table(), self._encoder.spelling
        values, lengths, entangled_parts, rows, spelled, unlearned = core.look_up(
            *bytes_of(texts), self._encoder.separators, table, spelling.speller, spelling.characters
        )
        if not len(rows):
            return Ragged(values, offsets_of(lengths)), entangled_parts
        gaps = _Gaps(texts_of(*spelled), *rows.T)
        words, numbers = _distinct(gaps.words)
        if lessons and len(unlearned[0]):
            spelling.learn(_distinct(texts_of(*unlearned))[0])
            ids, entangled = self.look_up(words, lessons - 1)
        else:
            ids, entangled = self._encoder.encode(words)
            table.add(*bytes_of(words), *ids, entangled.view(np.uint8))
        marked = np.flatnonzero(entangled[numbers])
        np.bitwise_or.at(entangled_parts, gaps.texts[marked], gaps.parts[marked].astype(np.uint8))
        return gaps.filled(Ragged(values, offsets_of(lengths)), ids.take(numbers)), entangled_parts

    def encode_with_ends(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray, np.ndarray, np.ndarray]:
        reference = self._encoder.reference
        assert isinstance(reference, Reference)  # No other kind has offsets.
        tokens = reference.settings["added_tokens"]
        reaching = any_of(token["content"] for token in tokens if token["lstrip"] or token["single_word"])
        ids, guarded = self.encode(texts)
        places = self._look_up_places(texts, reference)
        if not np.array_equal(places.offsets, 2 * ids.offsets):
            raise StreamdsError("The memo and the reference differ on a word.")
        starts, ends = places.values.reshape(-1, 2).T.astype(np.int64, order="C")
        return ids, guarded | matches(texts, _CONTROL + (reaching and f"|(?i:{reaching})")), starts, ends

    def _look_up_places(self, texts: pa.LargeStringArray, reference: Reference) -> Ragged:
        """Each token's start and end in its text, in turn. The reference tells where they are in each new word."""
        table = self._places.table()
        values, lengths, _, rows, spelled, _ = core.look_up(
            *bytes_of(texts), self._encoder.separators, table, shift=True
        )
        if not len(rows):
            return Ragged(values, offsets_of(lengths))
        gaps = _Gaps(texts_of(*spelled), *rows.T)
        words, numbers = _distinct(gaps.words)
        ids, starts, ends = reference.encode_with_ends(words)
        places = Ragged(np.column_stack([starts, ends]).astype(np.int32).ravel(), 2 * ids.offsets)
        table.add(*bytes_of(words), *places, np.zeros(len(words), np.uint8))
        missing = places.take(numbers)
        shifted = missing._replace(values=missing.values + gaps.starts.repeat(missing.lengths))
        return gaps.filled(Ragged(values, offsets_of(lengths)), shifted)
