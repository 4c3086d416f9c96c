"""Where an engine keeps the ids of the words that it has met."""

import os

from streamds.compiled import core
from streamds.concurrency.forking import new_lock

CACHE_BYTES = 64 << 20
_FIRST_BYTES = 16 << 20  # Fresh pages take time, so a short job makes do with a small table.


class Cache:
    """A table of words that starts again when it is full. Common words are back within a few thousand texts.

    So it does in a forked child, where writing to the inherited one would copy it a page at a time.
    """

    def __init__(self) -> None:
        self._table: core.Table | None = None
        self._process, self._lock = 0, new_lock()

    def table(self) -> core.Table:
        with self._lock:
            self._table, self._process = self._renewed(self._table), os.getpid()
            return self._table

    def _renewed(self, table: core.Table | None) -> core.Table:
        if table is None or self._process != os.getpid():
            table = core.Table(min(_FIRST_BYTES, CACHE_BYTES))
        elif table.size < CACHE_BYTES and table.is_half_full:
            table = core.Table(min(2 * table.size, CACHE_BYTES), table)
        elif table.is_full:
            table = core.Table(CACHE_BYTES)
        return table
