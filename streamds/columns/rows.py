"""Rows as dicts, out of columns of Python values."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import repeat
from typing import overload

_MOST_DISPLAYED_KEYS = 15

Row = dict[str, object]


def iterate_records(names: Sequence[str], columns: Sequence[Sequence[object]]) -> Iterator[Row]:
    """One dict for each row of one or more columns."""
    if len(names) > _MOST_DISPLAYED_KEYS:
        return map(dict, map(zip, repeat(names), zip(*columns, strict=True)))
    return _record_maker(len(names))(columns, *names)


@cache
def _record_maker(count: int) -> Callable[..., Iterator[Row]]:
    # A dict display is three times as quick as dict(zip(...)). The source holds nothing but numbered variables.
    keys, values = ("".join(f"{letter}{number}, " for number in range(count)) for letter in "kv")
    items = ", ".join(f"k{number}: v{number}" for number in range(count))
    return eval(f"lambda columns, {keys}: ({{{items}}} for {values} in zip(*columns))")


class LazyRecords(Sequence[Row]):
    """Rows whose dicts are made as they are reached.

    A loop that drops each row then reuses the memory of one dict, which stays in the processor's cache.

    >>> list(LazyRecords(["n"], [[1, 2, 3]], range(3))[1:])
    [{'n': 2}, {'n': 3}]
    """

    def __init__(self, names: Sequence[str], columns: Sequence[Sequence[object]], rows: range) -> None:
        self._names, self._columns, self._rows = names, columns, rows

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> "LazyRecords": ...
    def __getitem__(self, index: int | slice) -> "Row | LazyRecords":
        if isinstance(index, slice):
            return LazyRecords(self._names, self._columns, self._rows[index])
        return {name: column[self._rows[index]] for name, column in zip(self._names, self._columns, strict=True)}

    def __iter__(self) -> Iterator[Row]:
        rows, columns = self._rows, self._columns
        if rows.step != 1:
            return super().__iter__()
        if len(rows) < len(columns[0]):
            columns = [column[rows.start : rows.stop] for column in columns]
        return iterate_records(self._names, columns)
