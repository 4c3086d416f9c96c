"""The storage format: shards of hashed blocks under a versioned index. docs/format.md specifies it."""

from streamds.format.commit import Destination
from streamds.format.identity import IDENTITY, identities
from streamds.format.index import Contents
from streamds.format.memory import memory_split
from streamds.format.parts import PartReader
from streamds.format.reader import open_split, read_split
from streamds.format.shards import Shard
from streamds.format.split import BlockTable, RowGroups, Run, SplitReader
from streamds.format.statistics import ColumnStatistics
from streamds.format.upkeep import collect_garbage, list_versions, verify
from streamds.format.writer import ShardWriter

__all__ = [
    "IDENTITY",
    "BlockTable",
    "ColumnStatistics",
    "Contents",
    "Destination",
    "PartReader",
    "RowGroups",
    "Run",
    "Shard",
    "ShardWriter",
    "SplitReader",
    "collect_garbage",
    "identities",
    "list_versions",
    "memory_split",
    "open_split",
    "read_split",
    "verify",
]
