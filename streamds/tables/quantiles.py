"""Exact quantiles in bounded memory.

Numbers become integers of the same order, and are counted. If there are too many distinct ones, their low bits are
dropped, and a further pass looks only into the buckets that hold the wanted ranks.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

MOST_BUCKETS = 1 << 18
SIGN_BIT = np.uint64(1 << 63)


def rising_keys(numbers: np.ndarray) -> np.ndarray:
    """The bits of each number as a float64, changed so that they sort as the numbers do."""
    bits = (numbers.astype(np.float64) + 0.0).view(np.uint64)  # Adding 0.0 makes -0.0 equal to it.
    return np.where(bits & SIGN_BIT, ~bits, bits | SIGN_BIT)


def _joined(parts: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Parts of at least this size, but for the last. Each part costs a sort of all buckets, however small it is."""
    held, count = [np.zeros(0, np.uint64)], 0
    for keys in parts:
        if count >= size:
            yield np.concatenate(held)
            held, count = [], 0
        held.append(keys)
        count += len(keys)
    yield np.concatenate(held)


def _buckets(parts: Iterable[np.ndarray], most: int) -> tuple[np.ndarray, np.ndarray, int]:
    """The distinct keys without their low bits, how often each comes, and how many bits had to be dropped."""
    buckets, counts, shift = np.zeros(0, np.uint64), np.zeros(0, np.int64), 0
    for keys in _joined(parts, most):
        new, new_counts = np.unique(keys >> shift, return_counts=True)
        buckets, places = np.unique(np.append(buckets, new), return_inverse=True)
        while len(buckets) > most:
            buckets, joined = np.unique(buckets >> 2, return_inverse=True)
            places, shift = joined[places], shift + 2
        counts = np.bincount(places, np.append(counts, new_counts)).astype(np.int64)
    return buckets, counts, shift


def quantiles(scan: Callable[[], Iterable[np.ndarray]], shares: Sequence[float]) -> list[float | None]:
    """Interpolated linearly, as in NumPy and pandas. ``scan`` gives the ``rising_keys`` of each part of the numbers."""
    most = max(MOST_BUCKETS, 8 * len(shares))  # Each pass must have room to divide every wanted bucket in four.
    buckets, counts, shift = _buckets(scan(), most)
    if not len(buckets) or not shares:
        return [None] * len(shares)
    places = np.array(shares) * (counts.sum() - 1)
    ranks = np.array([np.floor(places), np.ceil(places)])
    while True:
        wanted = np.searchsorted(np.cumsum(counts)[:-1], ranks, "right")
        if not shift:
            break
        counts[wanted] = 0
        ranks -= np.cumsum(counts)[wanted]  # The next pass does not count the other buckets.
        buckets, counts, shift = _buckets((keys[np.isin(keys >> shift, buckets[wanted])] for keys in scan()), most)
    keys = buckets[wanted]
    lows, highs = np.where(keys & SIGN_BIT, keys ^ SIGN_BIT, ~keys).view(np.float64).tolist()
    pairs = zip(lows, highs, (places % 1).tolist(), strict=True)
    return [low if low == high else low * (1 - part) + high * part for low, high, part in pairs]
