"""Parquet files as a split. A file is a shard, and a small row group is a block.

A large row group is a part. It is cut into blocks as it is decoded, so a block is cheap only right after the one
before it, and its decoder is kept for the next call.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import xxhash
from cachetools import LRUCache

from streamds.columns.expressions import Condition
from streamds.columns.file_map import FileMap, FileRows
from streamds.columns.ragged import offsets_of
from streamds.columns.values import MSGPACK, absent_array
from streamds.concurrency.forking import brief_lock
from streamds.errors import StreamdsError
from streamds.format import IDENTITY, BlockTable, RowGroups, identities
from streamds.format.features import class_names, other_features
from streamds.format.parquet import TimeUnit
from streamds.format.schema import conform, unify, unify_schemas
from streamds.format.shards import unpack_schema
from streamds.ingest.column_changes import ColumnChanges
from streamds.ingest.readers.base import Report, Rows
from streamds.order.parts import MOST_CHAINS
from streamds.sources.fetching import Extent
from streamds.sources.footers import read_footers
from streamds.sources.interface import CountedReader, Run
from streamds.sources.listed import ListedSplit, Listing
from streamds.sources.row_groups import Arrays, Decoder, ParquetFile
from streamds.storage import Damaged

# These are part of the order.
_LARGEST_BLOCK = 8 << 20  # A larger row group is a part.
_BLOCK_BYTES = 1 << 20  # Of the blocks that a part is cut into.
_LEAST_VALUE_BYTES = 8  # Footers give sizes after encoding, in which a run of equal values takes almost nothing.
_PAGE_BYTES, _PAGE_ROWS = 1 << 20, 1024  # Writers end a page at this size, but look only after so many rows.

_FOOTER_CACHE_BYTES = 16 << 20  # As stored. Arrow makes about eight times as much of them.
_FILES_AT_ONCE = 64


class _Block(NamedTuple):
    """Where a block lies."""

    file: int  # Among all files, of which those without rows are no shards.
    group: int
    number: int  # Within its row group.
    first_row: int  # In the file.
    rows: int
    step: int  # The rows of each block of the group but the last. It is 0 if the group is one block.


class ParquetSplit(ListedSplit, CountedReader):
    """Only the footers are read as it is opened. ``folder`` is where they are remembered."""

    def __init__(self, listing: Listing, columns: Collection[str] | None, folder: str | None) -> None:
        super().__init__(listing)
        self._conditions: tuple[Condition, ...] = ()
        self._start_afresh()
        self._footers = footers = read_footers(self._files, folder, self._keep_footer)
        self._name_contents([footer.digest for footer in footers])
        self._describe_columns(columns)

        self._shards = [number for number, footer in enumerate(footers) if any(footer.rows)]
        groups = [self._groups(file) for file in self._shards]
        self.shard_rows, self.shard_sizes, self.shard_blocks = (
            np.array([each[field].sum() for each in groups], np.int64) for field in range(3)
        )
        starts = offsets_of(self.shard_rows).tolist()
        self.num_rows = starts[-1]
        urls = (self._files.files[file].url for file in self._shards)
        self.file_map = FileMap([FileRows(start, url, "row") for start, url in zip(starts, urls, strict=False)])
        # Footers give each column's size too, but for thousands of row groups that takes too long to add up.
        weights = {
            field.name: 16 if field.type.num_buffers != 2 or field.type.num_fields else 1 for field in self.schema
        }
        total = int(self.shard_sizes.sum())
        self.column_sizes = {name: total * weight // sum(weights.values()) for name, weight in weights.items()}
        if any(blocks.max() > 1 for _, _, blocks, _ in groups):
            rows, sizes = (np.concatenate([each[field][each[0] > 0] for each in groups]) for field in range(2))
            pages = np.maximum(max(footer.leaves for footer in footers) * _PAGE_BYTES, _PAGE_ROWS * (sizes // rows))
            self.large_groups = RowGroups(rows, sizes, int(np.minimum(sizes, pages).max()))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if not isinstance(value, LRUCache)}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def for_one_lane(self) -> Self:
        return self._with(_decoders=LRUCache(2 * MOST_CHAINS))

    def skipping(self, condition: Condition) -> Self:
        types = self.column_types([name for name in condition.columns if name in self.schema.names])
        with suppress(pa.ArrowException, KeyError):  # The filter itself will word the error.
            nulls = {name: pa.nulls(1, types[name]) for name in condition.columns}  # type: ignore[call-overload]
            if not condition.test(nulls, 1)[0].as_py():  # Else the nulls that stand for skipped rows would pass.
                return self._with(_conditions=(*self._conditions, condition))
        return self

    def block_tables(self, shards: Sequence[int]) -> list[BlockTable]:
        tables = []
        for shard in shards:
            rows, sizes, blocks, steps = self._groups(self._shards[shard])
            block_rows = steps.repeat(blocks)
            block_rows[offsets_of(blocks)[1:][blocks > 0] - 1] = (rows - steps * (blocks - 1))[blocks > 0]
            row_sizes = (sizes / np.maximum(rows, 1)).repeat(blocks)
            tables.append(BlockTable(block_rows, np.maximum((block_rows * row_sizes).round().astype(np.int64), 1)))
        return tables

    def read(self, runs: Sequence[Run], columns: Sequence[str]) -> Iterator[Arrays]:
        return self._read(runs, self.column_types(columns))

    def _read(self, runs: Sequence[Run], types: dict[str, pa.DataType]) -> Iterator[Arrays]:
        names = tuple(name for name in types if name != IDENTITY)
        for first in range(0, len(runs), _FILES_AT_ONCE):
            blocks = [block for run in runs[first : first + _FILES_AT_ONCE] for block in self._blocks(run)]
            files = self._load({block.file: None for block in blocks})
            needed = {block for block in blocks if files[block.file].may_pass(block.group, self._conditions)}
            whole = {
                block: files[block.file].extents(block.group, names)
                for block in blocks
                if block in needed and not block.step
            }
            pieces = self._files.fetch([(block.file, *each) for block, extents in whole.items() for each in extents])
            parts = {(block.file, block.group): block for block in reversed(blocks) if block.step and block in needed}
            for block in list(parts.values())[-int(self._decoders.maxsize) :]:  # So that all begin to fetch at once.
                with self._decoder(files[block.file], block, names):
                    pass
            for block in blocks:
                if block not in needed:
                    arrays: Arrays = {name: pa.nulls(block.rows) for name in names}
                elif block.step:
                    with self._decoder(files[block.file], block, names) as decoder, self._decoding(block):
                        arrays = decoder.block(block.number)
                else:
                    held = [Extent.holding(self._files, block.file, start, next(pieces)) for start, _ in whole[block]]
                    with self._decoding(block):
                        arrays = Decoder(files[block.file], block.group, names, block.rows, held).block(0)
                yield self._conformed(block, arrays, types, block in needed)

    def _groups(self, file: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Of each row group of a file: its rows, its size, its blocks, and the rows of all blocks but the last."""
        footer = self._footers[file]
        rows = np.array(footer.rows, np.int64)
        sizes = np.where(rows, np.maximum(footer.sizes, rows * max(footer.leaves, 1) * _LEAST_VALUE_BYTES), 0)
        steps = np.maximum(-(-rows // np.where(sizes > _LARGEST_BLOCK, sizes // _BLOCK_BYTES, 1)), 1)
        return rows, sizes, -(-rows // steps), steps

    def _blocks(self, run: Run) -> Iterator[_Block]:
        file = self._shards[run.shard]
        rows, _, blocks, steps = self._groups(file)
        first_rows, first_blocks = offsets_of(rows), offsets_of(blocks)
        for block in range(run.first, run.stop):
            group = int(np.searchsorted(first_blocks, block, "right")) - 1
            number, step = block - int(first_blocks[group]), int(steps[group])
            count = min(step, int(rows[group]) - number * step)
            yield _Block(
                file, group, number, int(first_rows[group]) + number * step, count, step if blocks[group] > 1 else 0
            )

    @contextmanager
    def _decoder(self, file: ParquetFile, block: _Block, names: tuple[str, ...]) -> Iterator[Decoder]:
        """One that has not passed the block. No other thread gets it meanwhile, and after an error none does."""
        key = block.file, block.group, names
        with brief_lock:
            decoder = self._decoders.pop(key, None)
        if decoder is None or decoder.reached > block.number:
            decoder = Decoder(
                file, block.group, names, block.step, file.fetching(self._files, block.file, block.group, names)
            )
        yield decoder
        with brief_lock:
            self._decoders[key] = decoder

    @contextmanager
    def _decoding(self, block: _Block) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError, pa.ArrowException) as error:
            self._files.check(block.file, surely=True)
            url, reason = self._files.files[block.file].url, str(error).strip().rstrip(".")
            raise Damaged(f"Row group {block.group} of {url} cannot be read: {reason}. Copy the file again.") from None

    def _conformed(self, block: _Block, arrays: Arrays, types: dict[str, pa.DataType], is_read: bool) -> Arrays:
        unit = self._units[block.file]
        if IDENTITY in types:
            arrays = arrays | {IDENTITY: pa.array(identities(unit.name, block.first_row, block.rows))}
        constants = unit.details.get("constants", {})
        arrays = {name: pa.repeat(value, block.rows) for name, value in constants.items() if name in types} | arrays
        if is_read and (named := {name: arrays[name] for name in self._named_classes if name in arrays}):
            report = Report(strict=False)
            rows = Rows(named, block.rows, lambda index: block.first_row + index)
            numbered = list(ColumnChanges().apply(rows, self.label_names, self.label_names, report))
            if report.bad_rows:
                raise StreamdsError(
                    f"row {report.bad_rows[0].place} of {unit.files[0].url}: {report.bad_rows[0].reason}"
                )
            arrays |= numbered[0].columns
        return {
            name: conform(arrays[name], kind) if name in arrays else absent_array(block.rows, kind)
            for name, kind in types.items()
        }

    def _describe_columns(self, wanted: Collection[str] | None) -> None:
        """Set the schema, class names and features. Columns that are not ``wanted`` need not agree."""
        schemas: dict[object, tuple[pa.Schema, str]] = {}  # Each with the first file that has it.
        has_rows = any(any(footer.rows) for footer in self._footers)
        for unit, footer in zip(self._units, self._footers, strict=True):
            constants = unit.details.get("constants", {})
            key = footer.schema, tuple(constants), tuple(map(type, constants.values()))
            if key not in schemas and (any(footer.rows) or not has_rows):
                own = unpack_schema(footer.schema)
                added = [(name, pa.repeat(value, 1).type) for name, value in constants.items() if name not in own.names]
                schemas[key] = pa.schema([*own, *added]), unit.files[0].url
        _require_joinable(list(schemas.values()), wanted, self._listing.convert)
        schema = unify_schemas(schema for schema, _ in schemas.values())

        def is_wanted(name: str) -> bool:
            return name in schema.names and (wanted is None or name in wanted)

        card = self._units[0].details
        own_labels = (
            {name: names for name, names in class_names(each.features).items() if is_wanted(name)}
            for each in self._footers
        )
        labels = {name: names for name, names in card.get("labels", {}).items() if is_wanted(name)}
        labels |= self._agreed(own_labels, "class names")
        self.label_names = {name: tuple(names) for name, names in labels.items()}
        features = card.get("features", {}) | other_features(self._footers[0].features)
        self.features = {name: feature for name, feature in features.items() if name in schema.names}
        # Where a card calls a column of text a class label, its values become the classes' numbers.
        self._named_classes = [name for name in labels if pa.types.is_string(schema.field(name).type)]
        self.schema = pa.schema(
            (field.name, pa.int64() if field.name in self._named_classes else field.type) for field in schema
        )

    def _load(self, numbers: Collection[int]) -> dict[int, ParquetFile]:
        """These files with their whole footers. Those that are not at hand are fetched together."""
        with brief_lock:
            files = {number: self._loaded[number] for number in numbers if number in self._loaded}
        lacking = [(number, self._units[number].size) for number in numbers if number not in files]
        pieces = self._files.fetch([(number, size - self._footers[number].size, size) for number, size in lacking])
        for (number, _), footer in zip(lacking, pieces, strict=True):
            if xxhash.xxh3_64_intdigest(footer) != self._footers[number].digest:
                raise self._files.changed(number, "its footer is another")
            files[number] = self._keep_footer(number, bytes(footer), self._footers[number].int96)
        return files

    def _keep_footer(self, number: int, footer: bytes, int96: TimeUnit) -> ParquetFile:
        unit = self._units[number]
        file = ParquetFile(footer, unit.size, int96, unit.details.get("constants", {}))
        if len(footer) <= self._loaded.maxsize:
            with brief_lock:
                self._loaded[number] = file
        return file

    def _start_afresh(self) -> None:
        self._loaded: LRUCache[int, ParquetFile] = LRUCache(_FOOTER_CACHE_BYTES, lambda file: len(file.footer))
        self._decoders: LRUCache[tuple[int, int, tuple[str, ...]], Decoder] = LRUCache(2)

    def _with(self, **changes: object) -> Self:
        """A reader that shares this one's footers."""
        changed = copy(self)
        vars(changed).update(vars(self) | changes)
        return changed


def _require_joinable(schemas: list[tuple[pa.Schema, str]], wanted: Collection[str] | None, convert: str) -> None:
    """Files may lack a column, or hold it in a wider type. Text beside numbers is more likely two tables."""
    advice = f"Name only the files that belong together, or keep every value as it is: {convert}"
    first: dict[str, tuple[pa.DataType, str]] = {}
    for schema, file in schemas:
        if first and len(schema) and first.keys().isdisjoint(schema.names):
            raise StreamdsError(f"{schemas[0][1]} and {file} have no column in common. {advice}")
        for name, kind in zip(schema.names, schema.types, strict=True):
            if (wanted is None or name in wanted) and _family(kind):
                other, other_file = first.setdefault(name, (kind, file))
                if _family(other) != _family(kind) and unify(other, kind) == MSGPACK:
                    raise StreamdsError(
                        f"The column {name!r} is {other} in {other_file} but {kind} in {file}, so their schemas cannot "
                        f"be joined. Leave it out with columns=. {advice}"
                    )


def _family(kind: pa.DataType) -> str | None:
    """None for a type that goes with any other."""
    if kind == MSGPACK or pa.types.is_null(kind):
        return None
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    return "number" if is_number else str(kind.id)
