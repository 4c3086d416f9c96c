"""A row's identity: a hash of where it came from, which appending, syncing and shuffling leave alone."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

# Ask a reader for this column to get one uint64 a row. Give it to a writer whose rows are not in their sources' order.
IDENTITY = "\0identity"
# What that column is called in a shard, since other tools cannot read a name that holds NUL.
STORED_IDENTITY = "__streamds_identity__"
# [origin, first, count]: adjacent rows that stood from position ``first`` on in one origin.
Segment = list[Any]

_FACTORS = (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53)


def origin_key(origin: str | int) -> int:
    """The key of a source file's relative name, or of the number of a write that had no file."""
    label = f"file:{origin}" if isinstance(origin, str) else f"write:{origin}"
    return xxhash.xxh3_64_intdigest(label.encode(errors="surrogateescape"))


def identities(origin: str | int, first: int, count: int) -> np.ndarray:
    """The identities of ``count`` rows of one origin, from position ``first`` on."""
    return identities_at(np.uint64(origin_key(origin)), np.arange(first, first + count))


def identities_at(keys: np.ndarray | np.uint64, positions: np.ndarray) -> np.ndarray:
    """MurmurHash3's finalizer of key plus position. It is a bijection, so no two rows of an origin collide."""
    mixed = positions.astype(np.uint64) + keys
    for factor in _FACTORS:
        mixed = (mixed ^ (mixed >> np.uint64(33))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(33))


def find_origin(identity: int, files: Iterable[str]) -> tuple[str, int] | None:
    """The file and the position in it that give an identity, if it is of one of these files."""
    for factor in reversed(_FACTORS):
        identity = (identity ^ (identity >> 33)) * pow(factor, -1, 1 << 64) % (1 << 64)
    key_and_position = identity ^ (identity >> 33)
    position, file = min(
        (((key_and_position - origin_key(file)) % (1 << 64), file) for file in files), default=(-1, "")
    )
    return (file, position) if 0 <= position < (1 << 36) else None  # Another file's key is never that near.


def join_segments(segments: Iterable[Segment]) -> list[Segment]:
    """The fewest segments that say the same."""
    joined: list[Segment] = []
    for origin, first, count in segments:
        if joined and joined[-1][0] == origin and joined[-1][1] + joined[-1][2] == first:
            joined[-1][2] += count
        elif count:
            joined.append([origin, first, count])
    return joined


def cut_segments(segments: Iterable[Segment], start: int, stop: int) -> list[Segment]:
    """The segments of rows ``start`` to ``stop``."""
    cut, row = [], 0
    for origin, first, count in segments:
        low, high = max(start - row, 0), min(stop - row, count)
        if low < high:
            cut.append([origin, first + low, high - low])
        row += count
    return cut
