"""Randomness as hashes, so that no result depends on a generator's state or on NumPy's version."""

import hashlib
import json

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def derive(*parts: object) -> int:
    """A 64-bit key from JSON values. Parts are kept apart, so (1, 2) and (2, 1) are unrelated."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def scramble(key: int | np.ndarray, numbers: int | np.ndarray) -> np.ndarray:
    """Output ``numbers`` of the SplitMix64 sequence that starts at ``key``, as uint64. The two broadcast.

    For one key it is a bijection: distinct numbers never collide.
    """
    mixed = (np.atleast_1d(numbers).astype(np.uint64) + np.uint64(1)) * _GOLDEN + np.asarray(key, np.uint64)
    mixed ^= mixed >> np.uint64(30)
    mixed *= _FIRST
    mixed ^= mixed >> np.uint64(27)
    mixed *= _SECOND
    mixed ^= mixed >> np.uint64(31)
    return mixed


def uniform(hashes: np.ndarray) -> np.ndarray:
    """Hashes as floats in [0, 1)."""
    return (hashes >> np.uint64(11)) * 2.0**-53


def below(hashes: np.ndarray, bound: int | np.ndarray) -> np.ndarray:
    """Hashes as integers in [0, bound)."""
    return (hashes % np.asarray(bound, np.uint64)).astype(np.int64)


def permutation(key: int, size: int) -> np.ndarray:
    """A random order of ``range(size)``."""
    # Each number rides in the low bits of its own hash: values are distinct, so every sort gives the same answer,
    # and sorting values is several times as fast as argsort.
    low = np.uint64((1 << size.bit_length()) - 1)
    numbers = np.arange(size, dtype=np.uint64)
    return (np.sort((scramble(key, numbers) & ~low) | numbers) & low).astype(np.int64)


def permute(key: int, size: int, positions: np.ndarray) -> np.ndarray:
    """Where a random permutation of ``range(size)`` sends ``positions``, in constant memory.

    A Feistel network over the next even power of two, walked again until the value falls inside the range.
    """
    if size <= 4096:  # A network this narrow mixes poorly, and walks long.
        return permutation(key, size)[positions]
    half = np.uint64(max(3, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = scramble(key, np.arange(6))
    values = positions.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = values[outside] >> half, values[outside] & mask
        for round_key in round_keys:
            left, right = right, left ^ (scramble(round_key, right) & mask)
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)
