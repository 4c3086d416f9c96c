"""The storage format: shards of hashed blocks under a versioned index. docs/format.md specifies it."""

from streamds.format.blocks import BlockTable, RowGroups
from streamds.format.commit import Destination
from streamds.format.identity import IDENTITY, identities
from streamds.format.index import Contents
from streamds.format.shards import Shard
from streamds.format.statistics import ColumnStatistics
from streamds.format.upkeep import collect_garbage, list_versions
from streamds.format.writer import ShardWriter

__all__ = [
    "IDENTITY",
    "BlockTable",
    "ColumnStatistics",
    "Contents",
    "Destination",
    "RowGroups",
    "Shard",
    "ShardWriter",
    "collect_garbage",
    "identities",
    "list_versions",
]
