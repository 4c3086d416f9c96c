"""The parts of a tokenizer.json that engines read."""

from typing import Required, TypedDict


class AddedToken(TypedDict):
    id: int
    content: str
    single_word: bool
    lstrip: bool
    rstrip: bool
    normalized: bool
    special: bool


class TokenizerStep(TypedDict, total=False):
    """A normalizer or a pre-tokenizer. Its type decides which other keys it has."""

    type: Required[str]
    normalizers: list["TokenizerStep"]  # Sequence
    pretokenizers: list["TokenizerStep"]
    pattern: dict[str, str]  # Replace and Split
    content: str
    behavior: str
    invert: bool
    replacement: str  # Metaspace
    prepend_scheme: str
    split: bool
    add_prefix_space: bool  # ByteLevel
    use_regex: bool
    individual_digits: bool  # Digits
    prepend: str  # Prepend
    strip_left: bool  # Strip


class TokenizerSettings(TypedDict):
    """The file without its model, which runs to megabytes."""

    added_tokens: list[AddedToken]
    normalizer: TokenizerStep | None
    pre_tokenizer: TokenizerStep | None
    post_processor: object
    decoder: object
