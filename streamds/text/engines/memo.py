"""Any model, for tokenizers that treat each word alone: look words up, and work out only those never seen.

A *word* here is a run of whitespace and all that follows up to the next one. Words are slices of the texts' own
buffer, and carry the context that could change their ids. Added tokens are inside words like any other text.
"""

from itertools import repeat

import numpy as np
import pyarrow as pa

from streamds.format.ragged import Ragged
from streamds.text.engines.engine import Engine
from streamds.text.engines.reference import Reference
from streamds.text.engines.texts import bytes_of, cut, rows_holding
from streamds.text.engines.words import WordEncoder

# The memo starts again when it holds this much. Common words are back within a few thousand texts.
MEMO_BYTES = 64 << 20
_BYTES_PER_WORD = 140  # Of a dict's entry, its key and its value, and a place in each array.


def _appended(array: np.ndarray, used: int, more: np.ndarray) -> np.ndarray:
    if used + len(more) > len(array):
        array = np.resize(array, 2 * (used + len(more)))
    array[used : used + len(more)] = more
    return array


class Memo(Engine):
    name = "memo"

    def __init__(self, reference: Reference) -> None:
        self._encoder = WordEncoder(reference)
        self._forget()

    def _forget(self) -> None:
        self._numbers: dict[bytes, int] = {}
        self._ids = np.zeros(1, np.int32)
        self._offsets = np.zeros(1, np.int64)
        self._entangled = np.zeros(1, bool)
        self._size = 0

    def encode(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray]:
        data, offsets = bytes_of(texts)
        begins = np.zeros(len(data) + 1, bool)
        for separator in self._encoder.separators:
            begins[:-1] |= data == separator
        begins[1:] &= data > ord(" ")
        words, firsts = cut(data, offsets, begins)

        coded = words.dictionary_encode()
        numbers, codes = self._numbers_of(coded.dictionary), coded.indices.to_numpy()
        starts = self._offsets[numbers]
        distinct = Ragged(self._ids, self._offsets).cut(starts, self._offsets[numbers + 1] - starts)
        ids = Ragged.from_arrow(distinct.to_arrow().take(coded.indices))
        entangled = self._entangled[numbers]
        guarded = np.zeros(len(texts), bool)
        if entangled.any():
            followed = entangled[codes]
            followed[firsts[firsts > 0] - 1] = False
            guarded = rows_holding(followed, firsts)
        return Ragged(ids.values, ids.offsets[firsts]), guarded

    def _numbers_of(self, words: pa.LargeStringArray) -> np.ndarray:
        """Where each of some distinct words is in the memo, which learns the new ones."""
        if self._size > MEMO_BYTES:
            self._forget()
        keys = words.view(pa.large_binary()).to_numpy(zero_copy_only=False)
        numbers = np.fromiter(map(self._numbers.get, keys, repeat(-1)), np.int64, len(keys))
        new = np.flatnonzero(numbers < 0)
        if len(new):
            new_words = words.take(new)
            ids, entangled = self._encoder.encode(new_words)
            count = len(self._numbers)
            used = self._offsets[count]
            self._ids = _appended(self._ids, used, ids.values)
            self._offsets = _appended(self._offsets, count + 1, used + ids.offsets[1:])
            self._entangled = _appended(self._entangled, count, entangled)
            self._size += _BYTES_PER_WORD * len(new) + new_words.nbytes + 2 * ids.values.nbytes
            # Last, so that an interrupt leaves no word without its ids.
            numbers[new] = np.arange(count, count + len(new))
            self._numbers.update(zip(keys[new], range(count, count + len(new)), strict=True))
        return numbers
