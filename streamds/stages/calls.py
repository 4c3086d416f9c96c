"""Calling users' functions, and checking the columns that only their results can show."""

from collections.abc import Callable, Iterable

import pyarrow as pa

from streamds.columns.arrays import ABSENT
from streamds.columns.span import KEY, Span
from streamds.errors import RowError, StreamdsError
from streamds.recipe.traits import Traits

ColumnSearch = Callable[[frozenset[str]], None]  # It reads a stage's input, and raises if no row has one of these.


def user_error(span: Span, index: int, verb: str, error: BaseException) -> StreamdsError:
    """The error to raise, ``from error``, when a user's function fails on a row."""
    failed = RowError(f"The function given to {verb} failed on {span.locate(index)}: {type(error).__name__}: {error}")
    failed.key = int(span.marks[index, KEY])
    return failed


def require_function(verb: str, function: object) -> None:
    if not callable(function):
        raise StreamdsError(f"{verb} takes a function, not {function!r}.")


def present_columns(span: Span) -> set[str]:
    """The columns that at least one row has."""
    columns = ((name, span.columns[name]) for name in span.visible)
    return {name for name, each in columns if isinstance(each, pa.Array) or any(cell is not ABSENT for cell in each)}


class Removal:
    """Refuses a name to remove that no row has, since the column that was meant would stay."""

    def __init__(self, names: Iterable[str], before: Traits, search: ColumnSearch) -> None:
        self.unknown = self._unseen = frozenset(names) - before.column_set
        self._search = search if self.unknown else None  # It holds the data, which workers need not be sent.

    def check(self, span: Span) -> None:
        """The first rows nearly always have the columns. Only if they do not are others searched, once."""
        if self._search and self._unseen and (unseen := self._unseen - present_columns(span)):
            self._search(unseen)
        self._unseen = frozenset()
