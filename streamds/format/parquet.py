"""Shards that are Parquet files, left where they lie. A row group is a block, and the table is a file of its own."""

import bisect
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_intdigest

from streamds.columns.values import MSGPACK
from streamds.errors import StreamdsError
from streamds.format.blocks import MAX_BLOCK_ROWS, MAX_BLOCK_SIZE
from streamds.format.documents import TABLE, pack_numbers, require, seal, unpack_numbers
from streamds.format.expansion import ExpansionLimit
from streamds.format.schema import holds_json, plain_array, plain_schema
from streamds.format.shards import Fetched, Selection, Shard, ShardTable, hashed_range, shard_record, table_document
from streamds.format.statistics import ColumnStatistics, measure, merge
from streamds.storage import Range, Store, redact

_MAGIC = b"PAR1"

Constants = Mapping[str, str | int | None]  # Columns that have one value in a whole file, which does not hold them.
TimeUnit = Literal["ns", "us"]


def int96_unit(metadata: pq.FileMetaData, read: Callable[[list[str]], Iterable[pa.Table]]) -> TimeUnit:
    """The unit in which to read a file's INT96 times. ``read`` gives columns by row group, in microseconds.

    They hold nanoseconds. But in that unit a time outside 1677 to 2262 wraps around, so then it is microseconds.
    """
    leaves = (metadata.schema.column(leaf) for leaf in range(metadata.num_columns))
    paths = [leaf.path for leaf in leaves if leaf.physical_type == "INT96"]
    if not paths or any(key.startswith(b"org.apache.spark") for key in metadata.metadata or ()):
        return "us"  # Spark's times have no nanoseconds, so its files need not be read to tell.
    schema = metadata.schema.to_arrow_schema()  # In nanoseconds.
    columns = [name for name in schema.names if any(f"{path}.".startswith(f"{name}.") for path in paths)]
    try:
        for table in read(columns):
            table.cast(pa.schema(map(schema.field, table.column_names)))
    except pa.ArrowInvalid:
        return "us"
    return "ns"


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
    except (ValueError, OSError, pa.ArrowException) as error:
        raise StreamdsError(
            f"{store.locate(name)} cannot be indexed as Parquet: {error}. If it is sound, use `streamds convert`."
        ) from error


def _index(store: Store, name: str, origin: str, constants: Constants) -> Shard | None:
    def fetch(start: int, stop: int) -> memoryview:
        return next(iter(store.read_ranges([Range(name, start, stop)])))

    size = store.info(name).size
    end = bytes(fetch(size - 8, size)) if size >= 12 else b""
    require(end.endswith(_MAGIC), "it does not end as a Parquet file does")
    footer_size = int.from_bytes(end[:4], "little") + 8
    require(footer_size <= min(size, TABLE.size), "its footer is damaged, or larger than 64 MiB")
    footer = fetch(size - footer_size, size)
    file = _File(footer, "us", MAX_BLOCK_SIZE)
    groups = [group for group in range(file.metadata.num_row_groups) if file.metadata.row_group(group).num_rows]
    if not groups:
        return None

    def in_microseconds(columns: list[str]) -> Iterator[pa.Table]:
        for group in groups:
            extents = [file.extent(group, column) for column in columns]
            yield file.table(group, columns, [(start, fetch(start, stop)) for start, stop in extents])

    unit = int96_unit(file.metadata, in_microseconds)
    file = _File(footer, unit, MAX_BLOCK_SIZE)
    schema = plain_schema(file.schema)
    rows = np.array([file.metadata.row_group(group).num_rows for group in groups])
    require(rows.max() <= MAX_BLOCK_ROWS, f"a row group has over {MAX_BLOCK_ROWS:,} rows")
    places = [[file.extent(group, column) for column in schema.names] for group in groups]
    starts, stops = np.array(places, np.int64).reshape(len(groups), len(schema), 2).transpose(2, 0, 1)
    require(((starts >= 0) & (starts < stops) & (stops <= size)).all(), "a column lies outside the file")
    sizes, hashes = np.zeros_like(starts), np.zeros(starts.shape, np.uint64)
    parts: dict[str, list[ColumnStatistics]] = {column: [] for column in schema.names}
    pieces = store.read_ranges([Range(name, *extent) for group in places for extent in group])
    for (block, place), piece in zip(np.ndindex(starts.shape), pieces, strict=True):
        field = schema.field(place)
        (array,) = file.read(groups[block], rows[block], pa.schema([field]), [(places[block][place][0], piece)])
        sizes[block, place], hashes[block, place] = array.nbytes, xxh3_64_intdigest(piece)
        require(sizes[block].sum() <= MAX_BLOCK_SIZE, "a row group holds over 2 GiB")
        parts[field.name].append(measure(pa.chunked_array([array])))

    constants = {column: value for column, value in constants.items() if column not in schema.names}
    for column, value in constants.items():  # Each is a column of the table with an empty range.
        arrays = [pa.repeat(value, count) for count in rows.tolist()]
        schema = schema.append(pa.field(column, arrays[0].type))
        parts[column] = [measure(pa.chunked_array(arrays))]
        one_more = (0, 0), (0, 1)
        starts, stops, hashes = np.pad(starts, one_more), np.pad(stops, one_more), np.pad(hashes, one_more)
        sizes = np.column_stack([sizes, [array.nbytes for array in arrays]])

    document: dict[str, object] = {**table_document(schema, rows, starts, stops, sizes, hashes)}
    if constants:
        document["constants"] = constants
    if unit == "us" and file.schema != _File(footer, "ns").schema:
        document["int96"] = unit
    document |= {"path": name, "footer": [size - footer_size, size, xxh3_64_intdigest(footer)]}
    table = seal(document | {"groups": pack_numbers(groups)}, TABLE, f"The table of {store.locate(name)}")
    statistics = {field.name: merge(parts[field.name], field.type) for field in schema}
    shard = shard_record("parquet", table, slice(0, len(table)), schema, rows, sizes, statistics)
    store.write(shard["name"], table)
    return shard | {"size": size + len(table), "segments": [[origin, 0, shard["rows"]]]}


class ParquetTable(ShardTable):
    """The block table of an indexed Parquet file."""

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
        self.groups = unpack_numbers(document["groups"], len(self.blocks.rows), high=2**31 - 1)
        # Fetched from the file, not copied to the table: then a file that has changed is found out at once.
        self.unread_footer = hashed_range(path, [(start, stop, hashed)])
        self.nbytes += 8 * (stop - start)  # About what Arrow makes of it.

    def read_footer(self, data: memoryview) -> None:
        self._file = _File(data, self._unit)
        self.unread_footer = None

    def ranges(self, first: int, stop: int, selection: Selection) -> Iterator[list[Range]]:
        for extents in self.extents(first, stop, selection.columns):
            yield [hashed_range(self.name, [extent]) for extent in extents if extent[0] < extent[1]]

    @classmethod
    def decode(cls, blocks: Sequence[Fetched], selection: Selection) -> list[list[pa.Array]]:
        decoded = []
        for table, block, pieces in blocks:
            assert isinstance(table, cls)
            decoded.append(table._decode(block, pieces, selection))
        return decoded

    def _decode(self, block: int, pieces: list[memoryview], selection: Selection) -> list[pa.Array]:
        rows = int(self.blocks.rows[block])
        constant = self._constants.keys() & selection.names
        arrays: dict[str, pa.Array] = {name: pa.repeat(self._constants[name], rows) for name in constant}
        if stored := [column for column in selection.columns.tolist() if self.lengths[block, column]]:
            schema = pa.schema([self.schema.field(column) for column in stored])
            placed = list(zip(self.starts[block, stored].tolist(), pieces, strict=True))
            arrays |= zip(schema.names, self._file.read(self.groups[block], rows, schema, placed), strict=True)
        return [arrays[name] for name in selection.schema.names]


class _File:
    """A Parquet file of which only the footer is at hand."""

    def __init__(self, footer: memoryview, unit: TimeUnit, largest: int | None = None) -> None:
        self._unit, self._largest = unit, largest
        reader = _open(pa.BufferReader(_MAGIC + bytes(footer)), None, unit)
        self.metadata, self.schema = reader.metadata, reader.schema_arrow
        self._limit = ExpansionLimit(self.metadata)
        self._leaves: dict[str, list[int]] = {}
        for leaf, path in enumerate(reader.column_paths):
            self._leaves.setdefault(path[0], []).append(leaf)

    def extent(self, group: int, column: str) -> tuple[int, int]:
        """From the start of the column's first chunk to the end of its last."""
        places = []
        for leaf in self._leaves.get(column, ()):
            chunk = self.metadata.row_group(group).column(leaf)
            start = min(filter(None, (chunk.data_page_offset, chunk.dictionary_page_offset)))
            places += [start, start + chunk.total_compressed_size]
        return min(places), max(places)

    def table(self, group: int, columns: Sequence[str], pieces: list[tuple[int, memoryview]]) -> pa.Table:
        leaves = [leaf for column in columns for leaf in self._leaves[column]]
        self._limit.check(_Pieces(pieces), int(group), leaves, self._largest)
        return _open(_Pieces(pieces), self.metadata, self._unit).read_row_group(int(group), leaves, use_threads=False)

    def read(self, group: int, rows: int, schema: pa.Schema, pieces: list[tuple[int, memoryview]]) -> list[pa.Array]:
        table = self.table(group, schema.names, pieces)
        table.validate(full=True)
        require(table.num_rows == rows, "a row group has the wrong count of rows")
        arrays = []
        for field in schema:
            column = table[field.name]
            if holds_json(column.type) and field.type != MSGPACK:  # The first release indexed JSON as its text.
                column = column.cast(field.type)
            chunks = list(map(plain_array, column.chunks))
            array = chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
            require(array.type == field.type, f"{field.name} is read as {array.type}, but was indexed as {field.type}")
            arrays.append(array)
        return arrays


def _open(source: "pa.BufferReader | _Pieces", metadata: pq.FileMetaData | None, unit: TimeUnit) -> pq.ParquetReader:
    file = pq.ParquetFile(source, metadata=metadata, pre_buffer=False, coerce_int96_timestamp_unit=unit)  # type: ignore[arg-type]
    return file.reader


class _Pieces(io.RawIOBase):
    """A file of which only some pieces, already checked, can be read."""

    def __init__(self, pieces: list[tuple[int, memoryview]]) -> None:
        self._pieces = sorted(pieces, key=lambda piece: piece[0])
        self._starts = [start for start, _ in self._pieces]
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        end = max(start + len(data) for start, data in self._pieces)
        self._position = int(offset + (0, self._position, end)[whence])
        return self._position

    def read(self, size: int = -1) -> Any:
        start, data = self._pieces[max(bisect.bisect(self._starts, self._position) - 1, 0)]
        found = data[self._position - start :][:size] if start <= self._position else b""
        self._position += len(found)
        return found
