"""The storage format: shards of hashed blocks under a versioned index. docs/format.md specifies it."""

from streamds.format.identity import IDENTITY
from streamds.format.memory import memory_split
from streamds.format.split import BlockTable, Run, SplitReader
from streamds.format.statistics import ColumnStatistics

__all__ = ["IDENTITY", "BlockTable", "ColumnStatistics", "Run", "SplitReader", "memory_split"]
