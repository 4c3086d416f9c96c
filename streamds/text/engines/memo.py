"""Any model, for tokenizers that treat each word alone: look words up, and work out only those never seen.

A *word* here is a run of whitespace and all that follows up to the next one, so it carries the context that could
change its ids. Added tokens are inside words like any other text.
"""

import numpy as np
import pyarrow as pa

from streamds.format.ragged import Ragged
from streamds.text.engines.engine import Engine
from streamds.text.engines.numbering import Numbering, appended
from streamds.text.engines.reference import Reference
from streamds.text.engines.texts import bytes_of, cut, rows_holding
from streamds.text.engines.words import WordEncoder

# The memo starts again when it holds this much. Common words are back within a few thousand texts.
MEMO_BYTES = 64 << 20
_BYTES_PER_WORD = 120  # With the table's spare room, or a dict's entry for a long word.
_SHORT = 15  # A word of up to this many bytes is its own key, with its length in a sixteenth byte.
_MASKS = (np.tri(_SHORT + 2, 16, -1, np.uint8) * np.uint8(255)).view("V16").ravel()
_MASKS[_SHORT + 1] = _MASKS[0]


class Memo(Engine):
    name = "memo"

    def __init__(self, reference: Reference) -> None:
        self._encoder = WordEncoder(reference)
        self._forget()

    def _forget(self) -> None:
        self._numbers = Numbering(width=2)
        self._long_words: dict[bytes, int] = {}
        self._ids = np.zeros(1, np.int32)
        self._id_bytes = np.zeros(2, np.int64)  # Where the ids of each numbered word start.
        self._entangled = np.zeros(1, bool)
        self._size = 0

    def encode(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray]:
        data, offsets = bytes_of(texts)
        begins = np.zeros(len(data) + 1, bool)
        for separator in self._encoder.separators:
            begins[:-1] |= data == separator
        begins[1:] &= data > ord(" ")
        words, firsts = cut(data, offsets, begins)
        if self._size > MEMO_BYTES:
            self._forget()
        try:
            numbers = self._numbers_of(words)
        except BaseException:
            self._forget()  # Some words may have a number and no ids.
            raise

        # Taken as bytes, because Arrow copies those several times as fast as it does lists.
        buffers = [None, pa.py_buffer(self._id_bytes), pa.py_buffer(self._ids)]
        ids, id_bytes = bytes_of(pa.Array.from_buffers(pa.large_binary(), self._numbers.count, buffers).take(numbers))
        entangled = self._entangled.take(numbers)
        entangled[firsts[firsts > 0] - 1] = False  # Nothing follows the last word of a text.
        return Ragged(ids.view(np.int32), id_bytes[firsts] // 4), rows_holding(entangled, firsts)

    def _keys(self, words: pa.LargeStringArray) -> tuple[np.ndarray, np.ndarray]:
        data, offsets = bytes_of(words)
        lengths = np.minimum(np.diff(offsets), _SHORT + 1)
        windows = np.ndarray(len(data), "V16", np.append(data, np.zeros(16, np.uint8)), strides=(1,))
        keys = windows[offsets[:-1]].view("<u8") & _MASKS.take(lengths).view("<u8")
        low, high = keys[::2].copy(), keys[1::2] | (lengths.view(np.uint64) << np.uint64(56))
        long = np.flatnonzero(lengths > _SHORT)
        if len(long):
            known = self._long_words
            spelled = words.view(pa.large_binary()).take(long).to_numpy(zero_copy_only=False)
            low[long] = [known.setdefault(word, len(known)) for word in spelled]
        return low, high

    def _numbers_of(self, words: pa.LargeStringArray) -> np.ndarray:
        """Where each word is in the memo, which learns the new ones."""
        low, high = self._keys(words)
        numbers = self._numbers.find(low, high)
        absent = np.flatnonzero(numbers == 0)
        if len(absent):
            count, low, high = self._numbers.count, low[absent], high[absent]
            new_words = words.take(absent[self._numbers.add(low, high)])
            ids, entangled = self._encoder.encode(new_words)
            used = self._id_bytes[count]
            self._ids = appended(self._ids, used // 4, ids.values)
            self._id_bytes = appended(self._id_bytes, count + 1, used + 4 * ids.offsets[1:])
            self._entangled = appended(self._entangled, count, entangled)
            self._size += _BYTES_PER_WORD * len(new_words) + new_words.nbytes + 2 * ids.values.nbytes
            numbers[absent] = self._numbers.find(low, high)
        return numbers
