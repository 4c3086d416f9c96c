"""Columns of text as bytes and offsets, which is how engines and guards look at them."""

import numpy as np
import pyarrow as pa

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
    if texts.null_count:
        raise StreamdsError(f"Text {texts.is_null().index(True)} of {len(texts)} is null. Filter such rows out first.")
    return texts


def bytes_of(texts: pa.LargeStringArray) -> tuple[np.ndarray, np.ndarray]:
    """All the texts' bytes, not copied, and offsets into them that start at 0."""
    if not len(texts):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(texts) + 1, texts.offset * 8)
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def starts_character(data: np.ndarray) -> np.ndarray:
    return (data & 0xC0) != 0x80
