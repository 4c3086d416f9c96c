"""Byte-level and SentencePiece BPE in the compiled core."""

import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamds.columns.ragged import Ragged
from streamds.compiled import core
from streamds.text.engines.cache import Cache
from streamds.text.engines.characters import Characters
from streamds.text.engines.engine import Engine
from streamds.text.engines.texts import as_list, bytes_of, matches, with_rows


class Nfc(NamedTuple):
    """Nearly all text is in NFC already. The reference normalizes the rest, since its tables are not Python's."""

    normalize: Callable[[str], str]
    guard: str  # A pattern for texts where that may make or spoil an added token.


class Bpe(Engine):
    name = "bpe"

    def __init__(self, encoder: core.Encoder, characters: Characters, nfc: Nfc | None = None) -> None:
        self._encoder, self._characters, self._nfc, self._pieces = encoder, characters, nfc, Cache()

    def encode(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray]:
        ids, guarded, rows, _ = self._encode_unnormalized(texts, locates=False)
        if self._nfc and len(rows):
            originals = texts.take(rows)
            forms = pa.array(map(self._nfc.normalize, as_list(originals)), pa.large_string())
            more, guarded[rows], _, _ = self._encode_unnormalized(forms, locates=False)
            for either in originals, forms:
                guarded[rows] |= matches(either, self._nfc.guard)
            ids = with_rows(ids, rows, more)
        return ids, guarded

    def encode_with_ends(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray, np.ndarray, np.ndarray]:
        ids, guarded, rows, (starts, ends) = self._encode_unnormalized(texts, locates=True)
        guarded[rows] = True
        return ids, guarded, starts, ends

    def _encode_unnormalized(
        self, texts: pa.LargeStringArray, locates: bool
    ) -> tuple[Ragged, np.ndarray, np.ndarray, list[np.ndarray]]:
        """The ids, which texts are guarded, the rows that the normalizer may change, and the starts and ends."""
        ids, offsets, flags, *places = self._encoder.encode(
            *bytes_of(texts), self._pieces.table(), self._characters.learn, locates
        )
        guarded, rows = (
            (flags & core.GUARDED) != 0,
            np.flatnonzero((flags & (core.COMPOSES | core.GUARDED)) == core.COMPOSES),
        )
        if len(rows):
            rows = rows[[not unicodedata.is_normalized("NFC", text) for text in as_list(texts.take(rows))]]
        return Ragged(ids, offsets), guarded, rows, places
