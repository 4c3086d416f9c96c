"""The limit on how far a Parquet file may expand.

Runs and dictionaries let a few hundred bytes stand for any number of values, so a row group is measured before it is
decoded. For most, the footer shows that they are within the limit, and nothing is read.
"""

from collections.abc import Iterable, Iterator
from io import RawIOBase
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamds.arguments import describe_size

FREE_BYTES = 1 << 30  # Any file may decode to this much,
MOST_RATIO = 10_000  # and to this many times its stored size more.
_File = IO[bytes] | RawIOBase
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4, "INT96": 12}
_MEASURED_AT_ONCE = 256 << 20


class ExpansionLimit:
    """Checks the row groups of one file. Each has the share of ``FREE_BYTES`` that it has of the file's pages."""

    def __init__(self, metadata: pq.FileMetaData, readable: Iterable[int]) -> None:
        self._metadata, self._readable = metadata, list(readable)
        self._total = sum(max(metadata.row_group(group).total_byte_size, 0) for group in range(metadata.num_row_groups))
        self._stored: dict[int, int] = {}  # Bytes, by row group.

    def check(self, file: _File, group: int, leaves: Iterable[int], most: int | None) -> None:
        """Raises ValueError if these leaf columns decode to more than the group's limit, or than ``most`` bytes."""
        about = self._metadata.row_group(group)
        if group not in self._stored:
            self._stored[group] = sum(about.column(leaf).total_compressed_size for leaf in self._readable)
        limit = FREE_BYTES * max(about.total_byte_size, 0) // max(self._total, 1) + MOST_RATIO * self._stored[group]
        if self._fits(file, group, leaves, min(limit, most or limit)):
            return
        if most is not None and most < limit:
            raise ValueError(f"a row group holds over {describe_size(most)}")
        raise ValueError(
            f"a row group of {describe_size(self._stored[group])} expands to over {describe_size(limit)}, and the "
            f"limit for a file is {describe_size(FREE_BYTES)} plus {MOST_RATIO:,} times its size. If the data is real, "
            "write it again without dictionaries or compression"
        )

    def _fits(self, file: _File, group: int, leaves: Iterable[int], room: int) -> bool:
        about = self._metadata.row_group(group)
        texts = {}  # By leaf: at most so many bytes come of repeating stored texts.
        for leaf in leaves:
            chunk = about.column(leaf)
            values = max(chunk.num_values, about.num_rows)
            width = _WIDTHS.get(chunk.physical_type) or max(self._metadata.schema.column(leaf).length or 0, 8)
            room -= max(values * width, chunk.total_uncompressed_size)
            if chunk.physical_type == "BYTE_ARRAY" and (chunk.has_dictionary_page or _is_delta(chunk)):
                texts[leaf] = values * chunk.total_uncompressed_size
        # The bounds are tightened only as far as is needed: first by the dictionaries, then by all values.
        for exactly in (False, True):
            for leaf in sorted(texts, key=texts.__getitem__, reverse=True):
                if room < 0 or sum(texts.values()) <= room:
                    return room >= 0
                if exactly:
                    del texts[leaf]
                    room -= self._text_size(file, group, leaf, room)
                elif not _is_delta(about.column(leaf)):
                    texts[leaf] = min(texts[leaf], about.column(leaf).num_values * self._longest(file, group, leaf))
        return room >= 0

    def _longest(self, file: _File, group: int, leaf: int) -> int:
        """The longest text of the dictionary, which comes whole with the first value."""
        for values in self._values(file, group, leaf):
            if not isinstance(values, pa.DictionaryArray):
                return self._metadata.row_group(group).column(leaf).total_uncompressed_size
            if len(values.dictionary):
                return pc.max(pc.call_function("binary_length", [values.dictionary])).as_py()
        return 0

    def _text_size(self, file: _File, group: int, leaf: int, most: int) -> int:
        """The bytes of all texts. Measuring stops once they are over ``most``."""
        size = 0
        for values in self._values(file, group, leaf):
            if isinstance(values, pa.DictionaryArray):
                size += pc.sum(pc.call_function("binary_length", [values.dictionary]).take(values.indices)).as_py() or 0
            else:
                size += values.nbytes
            if size > most:
                break
        return size

    def _values(self, file: _File, group: int, leaf: int) -> Iterator[pa.Array]:
        """A column of text in pieces of bounded size, with dictionaries left as they are. The first is one row."""
        chunk = self._metadata.row_group(group).column(leaf)
        kept = None if _is_delta(chunk) else [chunk.path_in_schema]
        options = {"read_dictionary": kept, "pre_buffer": False, "buffer_size": 1 << 20}
        reader = pq.ParquetFile(file, metadata=self._metadata, **options).reader  # type: ignore[arg-type]
        for batch in reader.iter_batches(1, [group], [leaf], use_threads=False):
            values = _leaf_of(batch.column(0))
            yield values
            is_bounded = isinstance(values, pa.DictionaryArray)
            reader.set_batch_size(1 << 16 if is_bounded else _MEASURED_AT_ONCE // chunk.total_uncompressed_size + 1)


def _is_delta(chunk: pq.ColumnChunkMetaData) -> bool:
    """In this encoding a value can repeat the start of the one before at no cost."""
    return "DELTA_BYTE_ARRAY" in chunk.encodings


def _leaf_of(array: pa.Array) -> pa.Array:
    """The values at the bottom of a column of which one leaf was read."""
    if isinstance(array, pa.ExtensionArray):
        return _leaf_of(array.storage)
    if isinstance(array, pa.StructArray):
        return _leaf_of(array.field(0))
    return (
        _leaf_of(array.values) if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray) else array
    )
