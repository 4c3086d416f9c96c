"""Where rows come from during training. ``interface.py`` defines the two kinds of source, and ``opening.py`` picks one.

Counted: ``stored.py`` (converted), ``row_groups.py`` (indexed Parquet, and the blocks of all Parquet), ``parquet.py``
(in place), ``tokens.py``, ``converted.py`` (a copy in the disk cache), ``memory.py`` and ``concatenated.py``.
Sequential: ``records.py`` (JSON Lines and tars).

Files that are read in place are found by ``listing.py`` and fetched through ``fetching.py``.
"""

from streamds.sources.interface import CountedReader, Run, SequentialReader, SplitReader
from streamds.sources.memory import memory_split
from streamds.sources.stored import open_split, read_split
from streamds.sources.verifying import verify

__all__ = [
    "CountedReader",
    "Run",
    "SequentialReader",
    "SplitReader",
    "memory_split",
    "open_split",
    "read_split",
    "verify",
]
