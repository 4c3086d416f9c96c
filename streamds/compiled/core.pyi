from collections.abc import Callable

import numpy as np

DROPPED: int
ISOLATED: int
ALONE: int
MARK: int
IN_CONTEXT: int
INNER: int
LAST: int
CHARACTERS: int
PAGE: int
CLASS: int
GUARDED: int
COMPOSES: int
LSTRIP: int
RSTRIP: int
SKIPPED: int
NO_PREFIX: int
EVERY: int
BARE: int
FIRST_BARE: int

class Table:
    size: int
    def __init__(self, size: int, earlier: Table | None = None) -> None: ...
    def __len__(self) -> int: ...
    @property
    def is_half_full(self) -> bool: ...
    @property
    def is_full(self) -> bool: ...
    def add(
        self,
        keys: np.ndarray,
        key_offsets: np.ndarray,
        values: np.ndarray,
        value_offsets: np.ndarray,
        flags: np.ndarray,
    ) -> None: ...

class Trie:
    def __init__(self, tokens: list[str], ids: list[int] | None = None) -> None: ...

class Model: ...

class WordPiece(Model):
    def __init__(self, trie: Trie, prefix: str, unknown: int, longest: int) -> None: ...

class Unigram(Model):
    def __init__(self, trie: Trie, scores: list[float], unknown: int, longest: float = 0) -> None: ...

class BPE(Model):
    def __init__(
        self, ids: dict[str, int], merges: list[tuple[str, str]], prefix: str, suffix: str, takes_whole: bool
    ) -> None: ...

class Speller:
    def __init__(
        self, model: Model, raw_stops: Trie, normalized_stops: Trie, metaspace: str, spaces_count: bool
    ) -> None: ...

def look_up(
    data: np.ndarray,
    offsets: np.ndarray,
    separators: bytes,
    words: Table,
    speller: Speller | None = None,
    characters: Table | None = None,
    shift: bool = False,
) -> tuple[
    np.ndarray, np.ndarray, np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]
]: ...

class Encoder:
    def __init__(
        self,
        model: bytes | dict[bytes, int],
        by_character: bool = False,
        takes_whole: bool = False,
        prefix: int = ...,
        ranks: dict[bytes, int] | None = None,
    ) -> None: ...
    def add_token(self, content: bytes, id: int, flags: int, normalized: bool) -> None: ...
    def encode(
        self,
        data: np.ndarray,
        offsets: np.ndarray,
        table: Table,
        learn: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
        locate: bool,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]: ...

def copy_runs(
    source: np.ndarray, starts: np.ndarray, lengths: np.ndarray, target: np.ndarray, places: np.ndarray, width: int
) -> None: ...
