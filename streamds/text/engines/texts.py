"""Columns of text as bytes and offsets, which is how engines and guards look at them."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns.ragged import Ragged, offsets_of
from streamds.errors import StreamdsError


def _byte_characters() -> str:
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    return "".join(chr(byte if byte in printable else next(stand_ins)) for byte in range(256))


BYTE_CHARACTERS = _byte_characters()  # How a byte-level vocabulary spells each byte.


def as_texts(texts: pa.Array | pa.ChunkedArray) -> pa.LargeStringArray:
    kind = texts.type.value_type if pa.types.is_dictionary(texts.type) else texts.type
    if len(texts) and kind not in (pa.string(), pa.large_string(), pa.string_view()):
        raise StreamdsError(f"Only text can be tokenized, not {texts.type}.")
    texts = texts.cast(pa.large_string())
    if isinstance(texts, pa.ChunkedArray):
        texts = texts.combine_chunks()
    assert isinstance(texts, pa.LargeStringArray)
    if texts.null_count:
        raise StreamdsError(f"Text {texts.is_null().index(True)} of {len(texts)} is null. Filter such rows out first.")
    return texts


def as_list(texts: pa.LargeStringArray) -> list[str]:
    return texts.to_pylist()  # type: ignore[return-value]  # as_texts has refused nulls.


def bytes_of(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of a large string or large binary array, not copied, and offsets into them that start at 0."""
    if not len(texts):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(memoryview(offset_buffer or b""), np.int64, len(texts) + 1, texts.offset * 8)
    return np.frombuffer(memoryview(data or b""), np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def texts_of(data: np.ndarray, offsets: np.ndarray) -> pa.LargeStringArray:
    """The reverse of ``bytes_of``."""
    texts = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets.data), pa.py_buffer(data.data))
    assert isinstance(texts, pa.LargeStringArray)
    return texts


def joined(*parts: pa.Array | pa.Scalar) -> pa.LargeStringArray:
    """Row by row, the parts as one text. They are large strings, and a scalar stands for the same in every row."""
    return pc.call_function("binary_join_element_wise", [*parts, pa.scalar("", pa.large_string())])


def starts_character(data: np.ndarray) -> np.ndarray:
    return (data & 0xC0) != 0x80


def matches(texts: pa.LargeStringArray, pattern: str) -> np.ndarray:
    """Which texts hold a match of an RE2 pattern. The empty pattern stands for one that never matches."""
    if not pattern:
        return np.zeros(len(texts), bool)
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False, writable=True)


def any_of(literals: Iterable[str]) -> str:
    """An RE2 pattern for these very strings. They are sorted so that RE2 factors out what they start with."""
    return "|".join(
        "".join(f"\\x{{{ord(character):x}}}" for character in literal) for literal in sorted(set(literals)) if literal
    )


def with_rows(lists: Ragged, rows: np.ndarray, replacements: Ragged) -> Ragged:
    """``lists``, with the given rows, which are in order, replaced."""
    if not len(rows):
        return lists
    lengths = lists.lengths
    lengths[rows] = replacements.lengths
    parts = np.split(lists.values, np.column_stack([lists.offsets[rows], lists.offsets[rows + 1]]).ravel())
    parts[1::2] = np.split(replacements.values, replacements.offsets[1:-1])
    return Ragged(np.concatenate(parts, dtype=lists.values.dtype), offsets_of(lengths))
