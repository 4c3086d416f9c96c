"""Shards that are Parquet files, left where they lie. The table is a file of its own, with the hashes of all chunks."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from streamds.columns.ragged import ranges
from streamds.columns.values import MSGPACK
from streamds.errors import StreamdsError
from streamds.format.blocks import MAX_BLOCK_ROWS, MAX_BLOCK_SIZE
from streamds.format.documents import TABLE, pack_numbers, require, seal, unpack_hashes, unpack_numbers
from streamds.format.parquet import DAMAGE, Constants, Decoder, Groups, ParquetFile, TimeUnit, with_constants
from streamds.format.schema import holds_json, plain_array, plain_schema
from streamds.format.shards import Shard, ShardTable, block_sizes, hashed_range, shard_record, table_document
from streamds.format.statistics import ColumnStatistics, measure, merge
from streamds.storage import Damaged, Range, Store, redact
from streamds.storage.extents import PIECE_UNIT, Extent, ExtentFile


def index_parquet(
    store: Store, name: str, origin: str | None = None, constants: Constants | None = None
) -> Shard | None:
    """Read a Parquet file once, write its table, and return the record to commit; None if it has no rows.

    ``name`` is relative to the dataset. It is also the rows' origin unless another is given.
    """
    if redact(name) != name:
        raise StreamdsError(f"{redact(name)} holds credentials, which an index must not. Pass them as storage_options.")
    try:
        return _index(store, name, name if origin is None else origin, constants or {})
    except DAMAGE as error:
        raise StreamdsError(
            f"{store.locate(name)} cannot be indexed as Parquet: {error}. If it is sound, use `streamds convert`."
        ) from error


def _index(store: Store, name: str, origin: str, constants: Constants) -> Shard | None:
    def fetch(extents: Sequence[tuple[int, int, int]]) -> Iterator[memoryview]:
        return store.read_ranges([Range(name, start, stop) for _, start, stop in extents])

    size = store.info(name).size
    whole = ExtentFile([Extent(fetch, 0)], size)
    file = ParquetFile.open(whole).in_fitting_unit(whole)
    require(len(file.footer) <= TABLE.size, "its footer is larger than 64 MiB")
    file.largest_group, leaves = MAX_BLOCK_SIZE, file.metadata.num_columns
    stated = Groups.of(*file.groups(), leaves)
    numbers, rows, held = stated.numbers.tolist(), stated.rows, plain_schema(file.schema)
    if not numbers:
        return None
    require(rows.max() <= MAX_BLOCK_ROWS, f"a row group has over {MAX_BLOCK_ROWS:,} rows")
    constants = {column: value for column, value in constants.items() if column not in held.names}
    schema = with_constants(held, constants)  # Each constant is a column of the table with an empty range.
    chunks = [[file.extents(group, [column]) for column in held.names] for group in numbers]
    places = [(0, min(each)[0], max(stop for _, stop in each)) for group in chunks for each in group]
    require(all(start < stop for _, start, stop in places), "a column lies outside the file")
    fetched = zip(places, fetch(places), strict=True)

    shape = len(rows), len(schema)
    (starts, stops, sizes), hashes = np.zeros((3, *shape), np.int64), np.zeros(shape, np.uint64)
    parts: dict[str, list[ColumnStatistics]] = {column: [] for column in schema.names}
    pieces: list[list[int]] = [[] for _ in rows]  # The hashes of each group's pieces, in case it turns out large.
    for at, place in np.ndindex(shape):
        column, count = schema.field(place).name, int(rows[at])
        if column in constants:
            array: pa.Array = pa.repeat(constants[column], count)
        else:
            (_, start, stop), data = next(fetched)
            hashed_bytes = Extent(fetch, 0, start, held=data, is_bounded=True)  # A reader will have no others.
            array = Decoder(file, numbers[at], [column], count, [hashed_bytes]).block(0)[column]
            starts[at, place], stops[at, place], hashes[at, place] = start, stop, xxh3_64_intdigest(data)
            own = _pieces(chunks[at][place])
            pieces[at] += (xxh3_64_intdigest(data[low - start : high - start]) for low, high in own)
        sizes[at, place] = array.nbytes
        require(sizes[at].sum() <= MAX_BLOCK_SIZE, "a row group holds over 2 GiB")
        parts[column].append(measure(pa.chunked_array([array])))

    document: dict[str, object] = {**table_document(schema, rows, starts, stops, sizes, hashes)}
    if constants:
        document["constants"] = constants
    if file.int96 == "us" and file.schema != ParquetFile(file.footer, size, "ns").schema:
        document["int96"] = file.int96
    document |= {"path": name, "footer": [size - len(file.footer), size, xxh3_64_intdigest(file.footer)]}
    document["groups"] = pack_numbers(numbers)
    groups = stated._replace(sizes=block_sizes(sizes)).cut()
    if large := np.flatnonzero(groups.counts > 1).tolist():
        document["steps"] = pack_numbers(groups.steps)
        document["chunks"] = pack_numbers([chunk for at in large for column in chunks[at] for chunk in column])
        document["pieces"] = pack_numbers(np.array([hashed for at in large for hashed in pieces[at]], np.uint64))
    table = seal(document, TABLE, f"The table of {store.locate(name)}")
    statistics = {field.name: merge(parts[field.name], field.type) for field in schema}
    shard = shard_record("parquet", table, slice(0, len(table)), schema, rows, sizes, statistics)
    if large:
        blocks, open_size = groups.table(), stated.open_size(leaves)
        shard |= {"format": "parquet_parts", "blocks": len(blocks.rows), "bytes": int(blocks.sizes.sum())}
        shard["parts"] = [[*group, open_size] for group in zip(rows.tolist(), groups.sizes.tolist(), strict=True)]
    store.write(shard["name"], table)
    return shard | {"size": size + len(table), "segments": [[origin, 0, shard["rows"]]]}


def _pieces(chunks: Collection[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """A large group is read a little at a time, so its chunks are hashed in pieces."""
    return ((low, min(low + PIECE_UNIT, stop)) for start, stop in chunks for low in range(start, stop, PIECE_UNIT))


class ParquetTable(ShardTable):
    """The table of an indexed Parquet file. ``file`` is there once ``read_footer`` has had the bytes of ``footer``."""

    advice = "This Parquet file has changed or moved since it was indexed. Put it back, or run `streamds index` again."

    def __init__(self, name: str, document: dict[str, Any]) -> None:
        path, (start, stop, hashed) = document["path"], document["footer"]
        require(type(path) is str and type(start) is type(stop) is type(hashed) is int, "its file is not named")
        require(0 <= start < stop <= start + TABLE.size < 2**62, "the footer's place is false")
        super().__init__(path, document)
        self._constants: Constants = dict(document.get("constants", {}))
        in_file = np.array([column not in self._constants for column in self.schema.names], bool)
        require(((self.lengths > 0) == in_file).all(), "a column is empty, or a constant is not")
        for column, value in self._constants.items():
            require(pa.scalar(value).type == self.schema.field(column).type, "a constant is of the wrong type")
        self._unit: TimeUnit = "us" if document.get("int96") == "us" else "ns"
        rows = self.blocks.rows
        steps = unpack_numbers(document["steps"], len(rows), low=1) if "steps" in document else rows
        numbers = unpack_numbers(document["groups"], len(rows), high=2**31 - 1)
        self.groups = Groups(numbers, rows, self.blocks.sizes, steps)
        require(self.groups.counts.sum() <= TABLE.size // 8, "it has too many blocks")
        self.blocks = self.groups.table()

        # All that is hashed, by its start: the columns of groups that are read whole, and the pieces of the others.
        is_whole = (steps >= rows)[:, None] & in_file
        starts, stops, hashes = self.starts[is_whole], (self.starts + self.lengths)[is_whole], self.hashes[is_whole]
        if "steps" in document:
            firsts, ends = unpack_numbers(document["chunks"], -1, 2).T
            counts = -(-(ends - firsts) // PIECE_UNIT)
            hashes = np.append(hashes, unpack_hashes(document["pieces"], int(counts.sum())))
            lows = firsts.repeat(counts) + PIECE_UNIT * ranges(np.zeros_like(counts), counts)
            starts, stops = (
                np.append(starts, lows),
                np.append(stops, np.minimum(lows + PIECE_UNIT, ends.repeat(counts))),
            )
        order = np.argsort(starts)
        self._hashed = starts[order], stops[order], hashes[order]
        # Fetched from the file, not copied to the table: then a file that has changed is found out at once.
        self.footer = hashed_range(path, [(start, stop, hashed)])
        self.file: ParquetFile | None = None
        self.nbytes += 8 * (stop - start) + 24 * len(order)  # Arrow makes about eight times as much of a footer.

    def read_footer(self, data: memoryview) -> None:
        self.file = _IndexedFile(bytes(data), self.footer.stop, self._unit, self._constants, self.schema)

    def covering(self, start: int, stop: int) -> Range:
        """The shortest range that has these bytes and can be checked."""
        starts, stops, _ = self._hashed
        first = last = int(starts.searchsorted(start, "right")) - 1
        while 0 <= last < len(starts) - 1 and stop > stops[last] == starts[last + 1]:
            last += 1
        if first < 0 or stops[last] < stop:
            raise Damaged(f"The index has no hash of a chunk of {self.name}. {self.advice}")
        extents = zip(*(each[first : last + 1].tolist() for each in self._hashed), strict=True)
        return hashed_range(self.name, list(extents))


class _IndexedFile(ParquetFile):
    """A file whose values must come in the types in which they were indexed."""

    def __init__(self, footer: bytes, size: int, int96: TimeUnit, constants: Constants, indexed: pa.Schema) -> None:
        super().__init__(footer, size, int96, constants)
        self._indexed = indexed

    def stored(self, name: str, column: pa.Array) -> pa.Array:
        kind = self._indexed.field(name).type
        if holds_json(column.type) and kind != MSGPACK:  # The first release indexed JSON as its text.
            column = column.cast(kind)
        array = plain_array(column)
        require(array.type == kind, f"{name} is read as {array.type}, but was indexed as {kind}")
        return array
