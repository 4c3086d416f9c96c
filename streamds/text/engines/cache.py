"""Where an engine keeps the ids of the words that it has met."""

import os

from streamds.compiled import core

CACHE_BYTES = 64 << 20


class Cache:
    """A table of words that starts again when it is full. Common words are back within a few thousand texts.

    So it does in a forked child, where writing to the inherited one would copy it a page at a time.
    """

    def __init__(self) -> None:
        self._table: core.Table | None = None
        self._process = 0

    def table(self) -> core.Table:
        if self._table is None or self._table.is_full or self._process != os.getpid():
            # Clearing memory takes time, so a short job makes do with a smaller table.
            size = CACHE_BYTES if self._process == os.getpid() else CACHE_BYTES // 2
            self._table, self._process = core.Table(size), os.getpid()
        return self._table
