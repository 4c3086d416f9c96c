"""Exact quantiles in bounded memory.

Numbers become integers of the same order, and are counted. If there are too many distinct ones, their low bits are
dropped, and a further pass looks only into the buckets that hold the wanted ranks.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

MOST_BUCKETS = 1 << 18
SIGN_BIT = np.uint64(1 << 63)

Window = tuple[int, int]  # The lowest and the highest key.
Counts = tuple[np.ndarray, np.ndarray]


def count_keys(numbers: np.ndarray) -> Counts:
    """The distinct numbers as unsigned keys that sort as they do, and how often each comes."""
    values, counts = np.unique(numbers, return_counts=True)
    return rising_keys(values), counts


def rising_keys(numbers: np.ndarray) -> np.ndarray:
    """The bits of each number as a float64, changed so that they sort as the numbers do."""
    bits = (numbers.astype(np.float64) + 0.0).view(np.uint64)  # Adding 0.0 makes -0.0 equal to it.
    return np.where(bits & SIGN_BIT, ~bits, bits | SIGN_BIT)


def _number(key: int) -> float:
    bits = np.uint64(key)
    return float((bits ^ SIGN_BIT if bits & SIGN_BIT else ~bits).view(np.float64))


class _Buckets:
    """Counts of the keys in one window. The more distinct keys there are, the more low bits are dropped."""

    def __init__(self, window: Window) -> None:
        self._window, self._shift, self._held = window, 0, 0
        self._parts: list[Counts] = [(np.zeros(0, np.uint64), np.zeros(0, np.int64))]

    def add(self, keys: np.ndarray, counts: np.ndarray) -> None:
        inside = (keys >= np.uint64(self._window[0])) & (keys <= np.uint64(self._window[1]))
        self._parts.append((keys[inside] >> np.uint64(self._shift), counts[inside]))
        self._held += len(self._parts[-1][0]) + 16
        if self._held > 2 * MOST_BUCKETS:
            self.merged()

    def merged(self) -> Counts:
        keys, counts = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.argsort(keys, kind="stable")
        keys, counts = keys[order], counts[order]
        while len(keys):
            starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
            keys, counts = keys[starts], np.add.reduceat(counts, starts)
            if len(keys) <= MOST_BUCKETS:
                break
            keys, self._shift = keys >> np.uint64(2), self._shift + 2
        self._parts, self._held = [(keys, counts)], len(keys)
        return keys, counts

    def narrow(self, rank: int) -> tuple[Window, int]:
        """The bucket that holds a rank, and the rank within it."""
        keys, counts = self.merged()
        ends = np.cumsum(counts)
        place = min(int(np.searchsorted(ends, rank, "right")), len(keys) - 1)
        low = int(keys[place]) << self._shift
        return (low, low + (1 << self._shift) - 1), rank - int(ends[place] - counts[place])


def quantiles(scan: Callable[[], Iterable[Counts]], shares: Sequence[float]) -> list[float | None]:
    """Interpolated linearly, as in NumPy and pandas. ``scan`` gives ``count_keys`` of each part of the numbers."""

    def look(windows: Iterable[Window]) -> dict[Window, _Buckets]:
        buckets = {window: _Buckets(window) for window in windows}
        for counted in scan():
            for each in buckets.values():
                each.add(*counted)
        return buckets

    (whole,) = look([(0, (1 << 64) - 1)]).values()
    if not (total := int(whole.merged()[1].sum())):
        return [None] * len(shares)
    places = [share * (total - 1) for share in shares]
    found = {rank: whole.narrow(rank) for place in places for rank in (math.floor(place), math.ceil(place))}
    while open_windows := {window for window, _ in found.values() if window[0] < window[1]}:
        buckets = look(open_windows)
        found = {rank: buckets[at[0]].narrow(at[1]) if at[0] in buckets else at for rank, at in found.items()}

    def between(place: float) -> float:
        low, high = (_number(found[rank][0][0]) for rank in (math.floor(place), math.ceil(place)))
        return low if low == high else low * (1 - place % 1) + high * (place % 1)

    return list(map(between, places))
