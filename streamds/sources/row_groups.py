"""Reading blocks of Parquet, with or without an index.

A large row group is cut into blocks as it is decoded. So a block is cheap only right after the one before it, and the
group's decoder is kept for the next call.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Self

import pyarrow as pa
from cachetools import LRUCache

from streamds.columns.expressions import Condition
from streamds.columns.values import MSGPACK
from streamds.concurrency.forking import brief_lock, cached_property
from streamds.format.parquet import DAMAGE, Decoder, ParquetFile
from streamds.format.row_groups import Block
from streamds.sources.interface import Arrays, CountedReader
from streamds.storage import Damaged
from streamds.storage.extents import PIECE_BYTES, PIECE_UNIT, Extent, ExtentFile, Files


class GroupReader(CountedReader):
    """A split that has Parquet files. A subclass knows their footers, and how their bytes are checked."""

    _conditions: tuple[Condition, ...] = ()

    @cached_property
    def _decoders(self) -> LRUCache[tuple[int, int, tuple[str, ...]], Decoder]:
        return LRUCache(2)

    def for_one_lane(self, chains: int) -> Self:
        return self._with(_decoders=LRUCache(2 * chains))

    def skipping(self, condition: Condition) -> Self:
        types = self.column_types([name for name in condition.columns if name in self.schema.names])
        # A file may hold the names of classes, or integers that become floats. Its statistics would give other results.
        if any(name in self.label_names or "double" in str(types.get(name)) for name in condition.computed_with):
            return self
        with suppress(pa.ArrowException, KeyError):  # The filter itself will word the error.
            nulls = {name: pa.nulls(1, types[name]) for name in condition.columns}  # type: ignore[call-overload]
            # The nulls that stand for skipped rows must not pass, and statistics say nothing of packed values.
            if MSGPACK not in types.values() and not condition.test(nulls, 1)[0].as_py():
                return self._with(_conditions=(*self._conditions, condition))
        return self

    @abstractmethod
    def _blame(self, file: int) -> str:
        """The URL of a file that cannot be decoded. It raises an error of its own if it knows the cause."""

    def _decode_blocks(
        self, blocks: Sequence[Block], footers: Mapping[int, ParquetFile], files: Files, names: tuple[str, ...]
    ) -> Iterator[Arrays]:
        """Each block with those of the columns that its file has. One that is ruled out has them all, as nulls."""
        needed, whole = set(), {}
        for block in blocks:
            with self._decoding(block):
                if all(footers[block.file].may_pass(block.group, condition) for condition in self._conditions):
                    needed.add(block)
                    if not block.step:
                        whole[block] = footers[block.file].extents(block.group, names)
        pieces = files.fetch([(block.file, *each) for block, extents in whole.items() for each in extents])
        parts = {(block.file, block.group): block for block in reversed(blocks) if block.step and block in needed}
        for block in list(parts.values())[-int(self._decoders.maxsize) :]:  # So that all begin to fetch at once.
            with self._decoding(block), self._decoder(footers[block.file], files, block, names):
                pass
        for block in blocks:
            file = footers[block.file]
            if block not in needed:
                yield {name: pa.nulls(block.rows) for name in names}
                continue
            with self._decoding(block):
                if block.step:
                    with self._decoder(file, files, block, names) as decoder:
                        arrays = decoder.block(block.number)
                else:
                    held = [Extent.holding(files, block.file, start, next(pieces)) for start, _ in whole[block]]
                    arrays = _new_decoder(file, block, names, held).block(0)
            yield {
                name: pa.repeat(value, block.rows) for name, value in file.constants.items() if name in names
            } | arrays

    @contextmanager
    def _decoder(self, file: ParquetFile, files: Files, block: Block, names: tuple[str, ...]) -> Iterator[Decoder]:
        """One that has not passed the block. No other thread gets it meanwhile, and after an error none does."""
        key, kept = (block.file, block.group, names), self._decoders
        with brief_lock:
            decoder = kept.pop(key, None)
        if decoder is None or decoder.reached > block.number:
            # Each chunk is read ahead in proportion to its size, since they advance together.
            chunks = file.extents(block.group, names)
            total = max(sum(stop - start for start, stop in chunks), 1)
            units = (max(round(PIECE_BYTES / PIECE_UNIT * (stop - start) / total), 1) for start, stop in chunks)
            extents = [
                Extent(files, block.file, *chunk, n * PIECE_UNIT) for chunk, n in zip(chunks, units, strict=True)
            ]
            decoder = _new_decoder(file, block, names, extents)
        yield decoder
        with brief_lock:
            kept[key] = decoder

    @contextmanager
    def _decoding(self, block: Block) -> Iterator[None]:
        try:
            yield
        except DAMAGE as error:
            url, reason = self._blame(block.file), str(error).strip().rstrip(".")
            raise Damaged(f"Row group {block.group} of {url} cannot be read: {reason}. Copy the file again.") from None

    def _with(self, **changes: object) -> Self:
        """A reader that shares this one's footers."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self) | changes)
        return changed


def _new_decoder(file: ParquetFile, block: Block, names: Sequence[str], extents: Sequence[Extent]) -> Decoder:
    rows, source = block.step or block.rows, ExtentFile(extents, file.size)
    batches = (
        file.batches(source, block.group, names, rows, PIECE_UNIT if block.step else 0, source.peeking())
        if extents
        else None
    )
    return Decoder(file, block.group, rows, batches)
