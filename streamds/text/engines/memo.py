"""Any model, for tokenizers that treat each word alone: look words up, and work out only those never seen.

A *word* here is a run of whitespace and all that follows up to the next one, so it carries the context that could
change its ids. Added tokens are inside words like any other text.
"""

import numpy as np
import pyarrow as pa

from streamds.columns.ragged import Ragged, ranges
from streamds.errors import StreamdsError
from streamds.text.engines.engine import Engine
from streamds.text.engines.numbering import Numbering, appended
from streamds.text.engines.reference import Reference
from streamds.text.engines.texts import any_of, bytes_of, cut, matches, rows_holding
from streamds.text.engines.words import WordEncoder

# The memo starts again when it holds this much. Common words are back within a few thousand texts.
MEMO_BYTES = 64 << 20
_BYTES_PER_WORD = 120  # With the table's spare room, or a dict's entry for a long word.
_SHORT = 15  # A word of up to this many bytes is its own key, with its length in a sixteenth byte.
_MASKS = (np.tri(_SHORT + 2, 16, -1, np.uint8) * np.uint8(255)).view("V16").ravel()
_MASKS[_SHORT + 1] = _MASKS[0]
# When SentencePiece's normalizer drops one of these, the reference shifts the places of tokens in later words.
_CONTROL = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"


def _as_long_as(array: np.ndarray, other: np.ndarray) -> np.ndarray:
    return array if len(array) >= len(other) else np.pad(array, (0, len(other) - len(array)))


class Memo(Engine):
    name = "memo"

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._encoder = WordEncoder(reference)
        tokens = reference.settings["added_tokens"]
        reaching = any_of(token["content"] for token in tokens if token["lstrip"] or token["single_word"])
        self._moves_places = _CONTROL + (reaching and f"|(?i:{reaching})")
        self._forget()

    def _forget(self) -> None:
        self._numbers = Numbering(width=2)
        self._long_words: dict[bytes, int] = {}
        self._ids = np.zeros(1, np.int32)
        self._id_bytes = np.zeros(2, np.int64)  # Where the ids of each numbered word start.
        self._entangled = np.zeros(1, bool)
        self._size = 0
        # Filled only for the words whose tokens have been asked for their places.
        self._placed = np.zeros(0, bool)
        self._starts, self._ends = np.zeros((2, 0), np.int32)  # In the word, beside ``_ids``.

    def encode(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray]:
        return self._ids_of(*self._look_up(texts)[1:])

    def encode_with_ends(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray, np.ndarray, np.ndarray]:
        words, numbers, firsts = self._look_up(texts)
        ids, guarded = self._ids_of(numbers, firsts)
        self._place(words, numbers)
        guarded |= matches(texts, self._moves_places)
        word_starts = bytes_of(words)[1]
        places, counts = self._places(numbers)
        shifts = np.repeat(word_starts[:-1] - np.repeat(word_starts[firsts[:-1]], np.diff(firsts)), counts)
        return ids, guarded, self._starts.take(places) + shifts, self._ends.take(places) + shifts

    def _places(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the tokens of these words are in the memo, and how many each word has."""
        starts, stops = self._id_bytes.take(numbers) // 4, self._id_bytes.take(numbers + 1) // 4
        return ranges(starts, stops - starts), stops - starts

    def _place(self, words: pa.LargeStringArray, numbers: np.ndarray) -> None:
        """Learn from the reference where in each word its tokens are."""
        self._placed = _as_long_as(self._placed, self._entangled)
        self._starts, self._ends = _as_long_as(self._starts, self._ids), _as_long_as(self._ends, self._ids)
        rows = np.flatnonzero(~self._placed.take(numbers))
        new, firsts = np.unique(numbers[rows], return_index=True)
        ids, starts, ends = self._reference.encode_with_ends(words.take(rows[firsts]))
        places, counts = self._places(new)
        if not np.array_equal(counts, ids.lengths):
            raise StreamdsError("The memo and the reference differ on a word.")
        self._starts[places], self._ends[places], self._placed[new] = starts, ends, True
        self._size += 16 * len(places)

    def _look_up(self, texts: pa.LargeStringArray) -> tuple[pa.LargeStringArray, np.ndarray, np.ndarray]:
        """The words, their numbers in the memo, and where each text's words start."""
        data, offsets = bytes_of(texts)
        begins = np.zeros(len(data) + 1, bool)
        for separator in self._encoder.separators:
            begins[:-1] |= data == separator
        begins[1:] &= data > ord(" ")
        words, firsts = cut(data, offsets, begins)
        if self._size > MEMO_BYTES:
            self._forget()
        try:
            return words, self._numbers_of(words), firsts
        except BaseException:
            self._forget()  # Some words may have a number and no ids.
            raise

    def _ids_of(self, numbers: np.ndarray, firsts: np.ndarray) -> tuple[Ragged, np.ndarray]:
        # Taken as bytes, because Arrow copies those several times as fast as it does lists.
        buffers = [None, pa.py_buffer(self._id_bytes.data), pa.py_buffer(self._ids.data)]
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
