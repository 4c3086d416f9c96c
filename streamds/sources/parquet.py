"""Parquet files with no index, as a split. A file is a shard."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
import xxhash

from streamds.columns.file_map import FileMap, FileRows
from streamds.columns.ragged import offsets_of
from streamds.columns.values import MSGPACK
from streamds.errors import StreamdsError
from streamds.format import IDENTITY, BlockTable, RowGroups, identities
from streamds.format.features import class_names, other_features
from streamds.format.parquet import Block, Groups, ParquetFile, TimeUnit, with_constants
from streamds.format.schema import unify, unify_schemas
from streamds.format.shards import unpack_schema
from streamds.ingest.column_changes import ColumnChanges
from streamds.ingest.data_files import DataFiles
from streamds.ingest.readers.base import Report, Rows
from streamds.sources.footers import read_footers
from streamds.sources.interface import Arrays, Run, conform_columns
from streamds.sources.listing import ListedSplit
from streamds.sources.opening import Opening
from streamds.sources.row_groups import GroupReader
from streamds.sources.stored import TABLE_CACHE_SIZE, Recent
from streamds.storage.cache import Cache, as_cache, footers_folder

_FILES_AT_ONCE = 64


class ParquetSplit(ListedSplit, GroupReader):
    """Only the footers are read as it is opened."""

    def __init__(self, opening: Opening, data: DataFiles, split: str) -> None:
        super().__init__(opening, data, split)
        folder = None if opening.cache is False else footers_folder(as_cache(opening.cache) or Cache())
        self._loaded = Recent[ParquetFile](TABLE_CACHE_SIZE)
        self._footers = footers = read_footers(self._files, folder, self._keep_footer)
        self._name_contents([footer.digest for footer in footers])
        self._describe_columns(opening.columns)

        self._shards = [number for number, footer in enumerate(footers) if any(footer.rows)]
        groups = [self._groups(file) for file in self._shards]
        totals = [(each.rows.sum(), each.sizes.sum(), each.counts.sum()) for each in groups]
        self.shard_rows, self.shard_sizes, self.shard_blocks = np.array(totals, np.int64).reshape(-1, 3).T
        starts = offsets_of(self.shard_rows).tolist()
        self.num_rows = starts[-1]
        urls = (self._files.files[file].url for file in self._shards)
        self.file_map = FileMap([FileRows(start, url, "row") for start, url in zip(starts, urls, strict=False)])
        # Footers give each column's size too, but for thousands of row groups that takes too long to add up.
        weights = {each.name: 16 if each.type.num_buffers != 2 or each.type.num_fields else 1 for each in self.schema}
        total = int(self.shard_sizes.sum())
        self.column_sizes = {name: total * weight // sum(weights.values()) for name, weight in weights.items()}
        if any(each.counts.max() > 1 for each in groups):
            joined = Groups(*map(np.concatenate, zip(*groups, strict=True)))
            open_size = joined.open_size(max(each.leaves for each in footers))
            self.large_groups = RowGroups(joined.rows, joined.sizes, open_size)

    def block_tables(self, shards: Sequence[int]) -> list[BlockTable]:
        return [self._groups(self._shards[shard]).table() for shard in shards]

    def read(self, runs: Sequence[Run], columns: Sequence[str]) -> Iterator[Arrays]:
        types = self.column_types(columns)
        names = tuple(name for name in types if name != IDENTITY)
        for at in range(0, len(runs), _FILES_AT_ONCE):
            some = [(self._shards[shard], first, stop) for shard, first, stop in runs[at : at + _FILES_AT_ONCE]]
            blocks = [block for run in some for block in self._groups(run[0]).blocks(*run)]
            files = dict(self._loaded.load((file for file, _, _ in some), self._fetch_footers))
            decoded = self._decode_blocks(blocks, files, self._files.fetch, names)
            for block, arrays in zip(blocks, decoded, strict=True):
                yield self._conformed(block, arrays, types)

    def _groups(self, file: int) -> Groups:
        footer = self._footers[file]
        return Groups.of(footer.rows, footer.sizes, footer.leaves)

    def _blame(self, file: int) -> str:
        self._files.check(file, surely=True)
        return self._files.files[file].url

    def _conformed(self, block: Block, arrays: Arrays, types: dict[str, pa.DataType]) -> Arrays:
        unit = self._units[block.file]
        if IDENTITY in types:
            arrays[IDENTITY] = pa.array(identities(unit.name, block.first_row, block.rows))
        named = {name: arrays[name] for name in self._named_classes if name in arrays}
        if named := {name: array for name, array in named.items() if array.type != pa.null()}:
            report = Report(strict=False)
            rows = Rows(named, block.rows, lambda index: block.first_row + index)
            numbered = list(ColumnChanges().apply(rows, self.label_names, self.label_names, report))
            if bad := next(iter(report.bad_rows), None):
                raise StreamdsError(f"row {bad.place} of {unit.files[0].url}: {bad.reason}")
            arrays |= numbered[0].columns
        return conform_columns(arrays, block.rows, types)

    def _describe_columns(self, wanted: Collection[str] | None) -> None:
        """Set the schema, class names and features. Columns that are not ``wanted`` need not agree."""
        schemas: dict[object, tuple[pa.Schema, str]] = {}  # Each with the first file that has it.
        has_rows = any(any(footer.rows) for footer in self._footers)
        for unit, footer in zip(self._units, self._footers, strict=True):
            constants = unit.details.get("constants", {})
            key = footer.schema, tuple(constants), tuple(map(type, constants.values()))
            if key not in schemas and (any(footer.rows) or not has_rows):
                schemas[key] = with_constants(unpack_schema(footer.schema), constants), unit.files[0].url
        _require_joinable(list(schemas.values()), wanted, self._convert)
        schema = unify_schemas(schema for schema, _ in schemas.values())

        def is_wanted(name: str) -> bool:
            return name in schema.names and (wanted is None or name in wanted)

        card = self._units[0].details
        stated: dict[str, tuple[list[str], str]] = {}  # Each column's class names, and the first file that has them.
        for footer, file in zip(self._footers, self._files.files, strict=True):
            for name, names in class_names(footer.features).items():
                if is_wanted(name) and stated.setdefault(name, (names, file.url))[0] != names:
                    raise StreamdsError(
                        f"{stated[name][1]} and {file.url} give the column {name!r} different class names. "
                        f"Leave it out with columns=, or join the files with: {self._convert}"
                    )
        labels = {name: names for name, names in card.get("labels", {}).items() if is_wanted(name)}
        labels |= {name: names for name, (names, _) in stated.items()}
        self.label_names = {name: tuple(names) for name, names in labels.items()}
        features = card.get("features", {}) | other_features(self._footers[0].features)
        self.features = {name: feature for name, feature in features.items() if name in schema.names}
        # Where a card calls a column of text a class label, its values become the classes' numbers.
        self._named_classes = [name for name in labels if pa.types.is_string(schema.field(name).type)]
        self.schema = pa.schema(
            (field.name, pa.int64() if field.name in self._named_classes else field.type) for field in schema
        )

    def _fetch_footers(self, numbers: list[int]) -> Iterator[ParquetFile]:
        sizes = {number: self._units[number].size for number in numbers}
        pieces = self._files.fetch(
            [(number, size - self._footers[number].size, size) for number, size in sizes.items()]
        )
        for number, footer in zip(numbers, pieces, strict=True):
            if xxhash.xxh3_64_intdigest(footer) != self._footers[number].digest:
                raise self._files.changed(number, "its footer is another")
            yield self._keep_footer(number, bytes(footer), self._footers[number].int96)

    def _keep_footer(self, number: int, footer: bytes, int96: TimeUnit) -> ParquetFile:
        unit = self._units[number]
        return self._loaded.keep(number, ParquetFile(footer, unit.size, int96, unit.details.get("constants")))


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
