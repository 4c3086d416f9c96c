"""A hash table that takes whole arrays of keys at once."""

import numpy as np

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_SLOTS_PER_KEY = 4  # At least. Each collision costs another pass of NumPy calls, so the table stays sparse.


def appended(array: np.ndarray, used: int, more: np.ndarray) -> np.ndarray:
    """``array`` with ``more`` written after its first ``used`` elements, in a larger copy if need be."""
    if used + len(more) > len(array):
        array = np.concatenate([array[:used], np.zeros(used + 2 * len(more), array.dtype)])
    array[used : used + len(more)] = more
    return array


class Numbering:
    """Numbers distinct keys from 1. A key is one uint64 from each of ``width`` arrays, and is never all zeros."""

    def __init__(self, width: int) -> None:
        self.count = 1  # Number 0 stands for an empty slot and an absent key.
        self._keys = [np.zeros(1, np.uint64) for _ in range(width)]
        self._slots = np.zeros(1 << 12, np.int32)

    def _homes(self, keys: list[np.ndarray]) -> np.ndarray:
        mixed = keys[0] * _MIXER
        for part in keys[1:]:
            mixed ^= mixed >> np.uint64(32)
            mixed += part
            mixed *= _MIXER
        mixed >>= np.uint64(65 - len(self._slots).bit_length())
        return mixed.view(np.int64)

    def _look(self, slots: np.ndarray, keys: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The number in each slot, and where that is the number of another key."""
        numbers = self._slots.take(slots, mode="wrap").astype(np.int64)
        other = self._keys[0].take(numbers) != keys[0]
        for stored, part in zip(self._keys[1:], keys[1:], strict=True):
            other |= stored.take(numbers) != part
        other &= numbers > 0
        return numbers, np.flatnonzero(other)

    def find(self, *keys: np.ndarray) -> np.ndarray:
        """The number of each key, or 0."""
        slots = self._homes(list(keys))
        numbers, rows = self._look(slots, list(keys))
        while len(rows):
            slots[rows] += 1
            numbers[rows], other = self._look(slots[rows], [part[rows] for part in keys])
            rows = rows[other]
        return numbers

    def add(self, *keys: np.ndarray) -> np.ndarray:
        """Number the keys that are absent. Returns, for each new number in turn, a row that holds its key."""
        if (self.count + len(keys[0])) * _SLOTS_PER_KEY > len(self._slots):
            known = [part[1 : self.count] for part in self._keys]
            self._slots = np.zeros(2 << ((self.count + len(keys[0])) * _SLOTS_PER_KEY).bit_length(), np.int32)
            self._place(known)
        rows, slots = np.arange(len(keys[0])), self._homes(list(keys))
        added = [rows[:0]]
        while len(rows):
            winners, places = self._claim(rows, slots)
            self._slots[places] = np.arange(self.count, self.count + len(winners))
            self._keys = [appended(old, self.count, part[winners]) for old, part in zip(self._keys, keys, strict=True)]
            self.count += len(winners)
            added.append(winners)
            _, other = self._look(slots, [part[rows] for part in keys])
            rows, slots = rows[other], slots[other] + 1
        return np.concatenate(added)

    def _claim(self, claimants: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Write one of its claimants into each slot that is free. Returns those, and their slots."""
        slots = slots & (len(self._slots) - 1)
        free = self._slots[slots] == 0
        claimants, slots = claimants[free], slots[free]
        self._slots[slots[::-1]] = claimants[::-1]  # The first wins, and that tends to be the more common.
        won = self._slots[slots] == claimants
        return claimants[won], slots[won]

    def _place(self, known: list[np.ndarray]) -> None:
        numbers, slots = np.arange(1, self.count), self._homes(known)
        while len(numbers):
            self._claim(numbers, slots)
            lost = self._slots.take(slots, mode="wrap") != numbers
            numbers, slots = numbers[lost], slots[lost] + 1
