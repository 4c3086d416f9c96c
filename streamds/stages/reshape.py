"""The stages that choose and name columns: select, drop and rename."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral

from streamds.arguments import column_names
from streamds.columns.media import ANY_MEDIA
from streamds.columns.span import HIDDEN, Span
from streamds.errors import StreamdsError
from streamds.habits import UnknownArgument, advice
from streamds.recipe.counters import Counters
from streamds.recipe.mixture import TASK
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.traits import Traits
from streamds.stages.ids import present_columns

# A note for ``batch`` that a function added a column after ``tokenize``. That column's name follows.
ADDED = HIDDEN + "added "

ColumnSearch = Callable[[frozenset[str]], None]  # It reads a stage's input, and raises if no row has one of these.


class Removal:
    """Refuses a name to remove that no row has, since the column that was meant would stay."""

    def __init__(self, names: Iterable[str], before: Traits, search: ColumnSearch) -> None:
        self.unknown = frozenset(names) - before.column_set
        self._search = search if self.unknown else None  # It holds the data, which workers need not be sent.

    def check(self, span: Span) -> None:
        """The first rows nearly always have the columns. Only if they do not are others searched, once."""
        if (search := self._search) and (unseen := self.unknown.difference(present_columns(span))):
            search(unseen)
        self._search = None


def _require(span: Span, name: str, before: Traits, verb: str) -> None:
    """Check that each row has a column, if the traits could not tell. After a mixture, some tasks may lack it."""
    if TASK not in before.column_set and not (name in before.column_set and name in span.columns):
        span.column(name, verb)


def _without_notes(span: Span, names: Iterable[str]) -> Span:
    """A user who chooses, drops or renames a column that a function added needs no notice about it from ``batch``."""
    return span.without([ADDED + name for name in names])


class Select(RowStage):
    """Keeps only the columns named, in that order."""

    verb = "select"
    records = ("columns",)
    is_light = True
    makes = ()

    def __init__(self, before: Traits, columns: Sequence[object]) -> None:
        if columns and isinstance(columns[0], Iterable) and isinstance(next(iter(columns[0]), None), Integral):
            raise UnknownArgument(f"select takes names of columns, not row numbers. {advice('select()', 'indices')}")
        self.columns, self.before = column_names(self.verb, *columns), before

    def traits(self, before: Traits) -> Traits:
        before.require(self.columns, "select")
        return replace(before.renamed({name: name for name in self.columns}), complete=True)

    def needs(self, wanted: Wanted) -> Wanted:
        return frozenset(self.columns) if wanted is None else wanted & {*self.columns, ANY_MEDIA}

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        for name in self.columns:
            if wanted is None or name in wanted:
                _require(span, name, self.before, self.verb)
        chosen = {name: span.columns[name] for name in self.columns if name in span.columns}
        return span.only(()).without([name for name in span.columns if name.startswith(ADDED)]).with_columns(chosen)


class DropColumns(RowStage):
    """Leaves out the columns named."""

    verb = "drop"
    records = ("columns",)
    is_light = True
    makes = ()

    def __init__(self, before: Traits, columns: Iterable[str | Iterable[str]], search: ColumnSearch) -> None:
        self.columns = column_names(self.verb, *columns)
        self._removal = Removal(self.columns, before, search)
        self.others = before.column_set.difference(self.columns) if before.complete else None  # Those that stay.

    def traits(self, before: Traits) -> Traits:
        before.require(self.columns, "drop")
        return before.without(self.columns)

    def needs(self, wanted: Wanted) -> Wanted:
        return self.others if wanted is None else (wanted - frozenset(self.columns)) | self._removal.unknown

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        self._removal.check(span)
        return _without_notes(span, self.columns).without(self.columns)


class Rename(RowStage):
    """Gives columns new names, all at once, so that two may swap."""

    verb = "rename"
    keeps_values = True
    records = ("columns",)
    is_light = True

    def __init__(
        self, before: Traits, names: Mapping[str, str] | str | None, new: str | None, more: dict[str, str]
    ) -> None:
        given = {names: new} if isinstance(names, str) and new is not None else names or {}
        if not isinstance(given, Mapping) or not all(
            isinstance(name, str) for name in (*given.values(), *more.values())
        ):
            raise StreamdsError('rename takes old names and new ones, as in rename(sentence="text").')
        self.columns, self.before = {**given, **more}, before  # Old names to new ones.
        column_names(self.verb, *self.columns, *self.columns.values())

    def origin_of(self, name: str) -> str:
        return next((old for old, new in self.columns.items() if new == name), name)

    def traits(self, before: Traits) -> Traits:
        before.require(self.columns, "rename")
        # After a function, only the rows show whether a new name is still taken: flat_map may have left it out.
        known = (name for name in before.columns if before.complete or name not in self.columns.values())
        return before.renamed(self._new_names((*known, *self.columns)))

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted | {old for old, new in self.columns.items() if new in wanted}

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        for old, new in self.columns.items():
            if wanted is None or new in wanted:
                _require(span, old, self.before, self.verb)
        span = _without_notes(span, self.columns)
        names = self._new_names(tuple(span.columns))
        return replace(span, columns={new: span.columns[old] for old, new in names.items()})

    def _new_names(self, columns: tuple[str, ...]) -> dict[str, str]:
        """What each of ``columns`` is called afterwards."""
        names = {name: self.columns.get(name, name) for name in columns}
        new = list(names.values())
        for name in self.columns.values():
            if new.count(name) > 1:
                raise StreamdsError(f"rename would give two columns the name {name!r}. Drop one of them first.")
        return names
