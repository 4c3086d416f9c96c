"""A split's entry in the index: all that a reader needs before its first block table, in columns of numbers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import xxhash

from streamds.columns.packing import packer, unpack
from streamds.columns.ragged import offsets_of
from streamds.format.blocks import MAX_BLOCK_ROWS, MAX_BLOCK_SIZE, RowGroups
from streamds.format.documents import TABLE, TooNew, pack_numbers, require, unpack_hashes, unpack_numbers
from streamds.format.identity import identities_at, join_segments, origin_key
from streamds.format.schema import FEATURES, features_of, plain_schema, unify_schemas
from streamds.format.shards import SUFFIXES, Shard, hashed_range, pack_schema, shard_name, unpack_schema
from streamds.format.statistics import ColumnStatistics, merge
from streamds.storage import Range

MAX_ROWS = 1 << 48
_MAX_BLOCKS = TABLE.size // 8


@dataclass
class Contents:
    """A split as writers see it. ``schema`` counts only when there are no shards to tell it."""

    shards: list[Shard]
    label_names: dict[str, Sequence[str]] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    schema: pa.Schema | None = None
    features: dict[str, str] = field(default_factory=dict)  # As in features.py.
    holdouts: int = 0


class SplitEntry(TypedDict, total=False):
    """A split as the index stores it. docs/format.md says what each key holds, and ``SplitIndex`` checks them."""

    requires: list[str]
    schema: bytes
    columns: list[dict[str, Any]]
    labels: dict[str, list[str]]
    hf_features: dict[str, str]
    holdouts: int
    stored_size: int
    formats: list[str]
    shards: dict[str, bytes]
    segments: bytes
    writes: int
    ledger: bytes


def describe_split(contents: Contents) -> SplitEntry:
    """The entry of a split whose origins are all known."""
    shards = contents.shards
    schemas = list(map(unpack_schema, dict.fromkeys(shard["schema"] for shard in shards)))
    schema = unify_schemas(schemas) if shards else plain_schema(contents.schema or pa.schema([]))
    figures = [unpack(shard["columns"]) for shard in shards]
    columns = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        parts = [own.get(name) or [0, shard["rows"]] for own, shard in zip(figures, shards, strict=True)]
        statistics = merge([ColumnStatistics(*part[1:]) for part in parts], kind)
        known = {key: value for key, value in statistics._asdict().items() if value is not None}
        columns.append({"size": sum(part[0] for part in parts)} | known)
    formats = sorted({shard["format"] for shard in shards})
    segments = join_segments([segment for shard in shards for segment in shard["segments"]])
    entry: SplitEntry = {
        "requires": features_of([schema, *schemas]),
        "schema": pack_schema(schema),
        "columns": columns,
        "labels": {name: list(names) for name, names in contents.label_names.items() if name in schema.names},
        "stored_size": sum({shard["name"]: shard["size"] for shard in shards}.values()),
        "formats": formats,
        "shards": {
            "formats": pack_numbers([formats.index(shard["format"]) for shard in shards]),
            "digests": b"".join(bytes.fromhex(shard["name"].removeprefix("shards/")[:32]) for shard in shards),
            "rows": pack_numbers([shard["rows"] for shard in shards]),
            "sizes": pack_numbers([shard["bytes"] for shard in shards]),
            "blocks": pack_numbers([shard["blocks"] for shard in shards]),
            "tables": pack_numbers([shard["table"] for shard in shards]),
        },
        "segments": pack_numbers([[origin_key(origin), first, count] for origin, first, count in segments]),
    }
    if parts := [[number, *part] for number, shard in enumerate(shards) for part in shard.get("parts", ())]:
        entry["shards"]["parts"] = pack_numbers(parts)
    if features := {name: text for name, text in contents.features.items() if name in schema.names}:
        entry["hf_features"] = features
    if contents.holdouts:
        entry["holdouts"] = contents.holdouts
    return entry


class SplitIndex:
    """An entry, checked. The constructor is to be called under ``untrusted``, and makes no object per shard."""

    def __init__(self, entry: SplitEntry, where: str) -> None:
        self.formats: list[str] = list(entry["formats"])
        unknown = [feature for feature in entry["requires"] if feature not in FEATURES]
        if unknown := [*unknown, *(kind for kind in self.formats if kind not in SUFFIXES)]:
            raise TooNew(f"{where} uses the feature {str(unknown[0])[:80]!r}")
        self.schema = unpack_schema(entry["schema"])
        columns = dict(zip(self.schema.names, entry["columns"], strict=True))
        self.column_sizes = {name: _count(column["size"]) for name, column in columns.items()}
        self.statistics = {name: _statistics(column) for name, column in columns.items()}
        self.label_names = {name: tuple(names) for name, names in entry["labels"].items() if name in columns}
        require(all(type(label) is str for names in self.label_names.values() for label in names), "a label is no text")
        self.features = {name: text for name, text in entry.get("hf_features", {}).items() if name in columns}
        require(all(isinstance(json.loads(text), dict | list) for text in self.features.values()), "a feature is false")
        self.stored_size, self.holdouts = _count(entry["stored_size"]), _count(entry.get("holdouts", 0))

        shards = entry["shards"]
        self.rows = unpack_numbers(shards["rows"], -1, low=1)
        count = len(self.rows)
        self.sizes = unpack_numbers(shards["sizes"], count, low=1)
        self.blocks = unpack_numbers(shards["blocks"], count, low=1, high=_MAX_BLOCKS)
        require(((self.blocks <= self.rows) & (self.rows <= self.blocks * MAX_BLOCK_ROWS)).all(), "rows are false")
        require(((self.blocks <= self.sizes) & (self.sizes <= self.blocks * MAX_BLOCK_SIZE)).all(), "sizes are false")
        require(self.rows.sum(dtype=float) <= MAX_ROWS and self.sizes.sum(dtype=float) < 2**62, "it is too large")
        self.starts = offsets_of(self.rows)
        self.num_rows = int(self.starts[-1])
        self._formats = unpack_numbers(shards["formats"], count, high=len(self.formats) - 1)
        self._digests = np.frombuffer(shards["digests"], np.uint8).reshape(count, 16)
        self._tables = unpack_hashes(shards["tables"], count, 3)
        first, stop = self._tables[:, 0], self._tables[:, 1]
        require(((first < stop) & (stop - first <= TABLE.size) & (stop < 2**62)).all(), "a table's place is false")
        self.large_groups = self._groups(unpack_numbers(shards["parts"], -1, 4)) if "parts" in shards else None

        keys, firsts, counts = unpack_hashes(entry["segments"], -1, 3).T
        require(counts.sum(dtype=float) == self.num_rows and counts.all(), "its segments do not cover its rows")
        self._segment_starts = offsets_of(counts.astype(np.int64))[:-1]
        # Adding a row's number to this gives its origin's key plus its position there, modulo 2 ** 64.
        self._segment_keys = keys + firsts - self._segment_starts.astype(np.uint64)

        digest = xxhash.xxh3_128(packer()([entry["schema"], entry["labels"], count]))
        digest.update(shards["digests"])
        digest.update(entry["segments"])
        self.fingerprint = digest.hexdigest()

    def _groups(self, parts: np.ndarray) -> RowGroups:
        """A shard that has no parts of its own is read as one."""
        whole = np.setdiff1d(np.arange(len(self.rows)), parts[:, 0])
        parts = np.vstack([parts, np.column_stack([whole, self.rows[whole], self.sizes[whole], np.ones_like(whole)])])
        shards, rows, sizes, open_sizes = parts[np.argsort(parts[:, 0], kind="stable")].T
        require(shards[-1] < len(self.rows) and parts[:, 1:].all(), "a part is false")
        require((np.bincount(shards, rows) == self.rows).all(), "its parts do not cover its rows")
        return RowGroups(rows, sizes, int(open_sizes.max()))

    def format(self, shard: int) -> str:
        return self.formats[self._formats[shard]]

    def name(self, shard: int) -> str:
        return shard_name(self._digests[shard].tobytes().hex(), self.format(shard))

    def names(self) -> list[str]:
        return list(map(self.name, range(len(self.rows))))

    def table_range(self, shard: int) -> Range:
        return hashed_range(self.name(shard), [self._tables[shard].tolist()])

    def identities(self, first: int, count: int) -> np.ndarray:
        """The identities of rows of the split, for shards that store none."""
        rows = np.arange(first, first + count)
        low, high = self._segment_starts.searchsorted([first, first + count - 1], "right") - 1
        segments = low if low == high else self._segment_starts.searchsorted(rows, "right") - 1
        return identities_at(self._segment_keys[segments], rows)


def _count(value: int) -> int:
    require(type(value) is int and value >= 0, "a count is not a whole number")
    return value


def _statistics(column: dict[str, Any]) -> ColumnStatistics:
    figures = {key: column[key] for key in ColumnStatistics._fields if key in column}
    require(all(type(figure) in (int, float, bool) for figure in figures.values()), "a statistic is no number")
    return ColumnStatistics(**figures)
