"""Running a stage past bad rows, and finding out which rows those are.

Stages need know nothing of this. One that raises is tried on smaller and smaller parts of its span, until the rows at
fault are found. They become holes (see ``columns/bad_rows.py``), and the stage runs again on the others.
"""

from collections.abc import Callable, Iterator
from math import inf
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from streamds.columns.bad_rows import FailedRow, Failure, Faults, faults_of, sound_rows, with_faults
from streamds.columns.span import KEY, ROW, SLOT, SOURCE, Span
from streamds.errors import NoRowAtFault, RowError, StreamdsError
from streamds.recipe.counters import Counters

T = TypeVar("T")

# The search ends at so many more bad rows than may be skipped, so that a slow function that always fails is soon heard.
_SPARE_ROWS = 8


class Attempt(NamedTuple, Generic[T]):
    """What came of some work on a span."""

    result: T | None  # None if no row was left.
    faults: dict[int, Faults]  # Old and new, by index in the span.


class Work(NamedTuple, Generic[T]):
    """Something that a stage does to rows."""

    verb: str
    run: Callable[[Span, Counters], T]
    skip_errors: float = inf
    # The rows are always the same ones, as those of a batch are, so they can be blamed for failing only together.
    is_group: bool = False

    def attempt(self, span: Span, counters: Counters) -> Attempt[T]:
        """Run on the sound rows. If there are faults, each row's SLOT is its index in ``span``."""
        faults = faults_of(span)
        while True:
            rows, indexes = with_faults(span, {}), None
            if faults:
                rows, indexes = sound_rows(span, faults)
                rows = Span(rows.columns, rows.marks.copy(), rows.sources)
                rows.marks[:, SLOT] = indexes
                if not len(rows):
                    return Attempt(None, faults)
            counted = Counters()
            try:
                result = self._run(rows, counted)
            except NoRowAtFault:
                raise
            except StreamdsError as error:
                for at, bad in self._blame(rows, error):
                    index = at if indexes is None else int(indexes[at])
                    faults[index] = Faults((*(faults[index].bad_rows if index in faults else ()), bad), True)
                faults = dict(sorted(faults.items()))
            else:
                counters.add(counted)
                return Attempt(result, faults)

    def _run(self, span: Span, counters: Counters) -> T:
        try:
            return self.run(span, counters)
        except (StreamdsError, MemoryError):
            raise
        except Exception as error:
            raise StreamdsError(f"{self.verb} failed on {span.describe()}: {type(error).__name__}: {error}") from error

    def _error(self, span: Span) -> StreamdsError | None:
        try:
            self._run(span, Counters())
        except NoRowAtFault:
            raise
        except StreamdsError as error:
            return error
        return None

    def _blame(self, span: Span, error: StreamdsError) -> list[tuple[int, FailedRow]]:
        """The rows to leave out of a span that raised ``error``: at least one."""
        origins: list[tuple[int, int]] = list(map(tuple, span.marks[:, [SOURCE, ROW]].tolist()))
        found, distinct = [], set()
        for index, own_error in self._search(span, 0, len(span), error):
            failure = Failure(own_error)
            found.append((index, FailedRow(*origins[index], failure)))
            distinct.add(origins[index])
            if len(distinct) > self.skip_errors + _SPARE_ROWS:
                # The run cannot get past these. The rest is not tried, so it must never be left out in silence.
                untried = FailedRow(*origins[index], failure, may_skip=False)
                return found + [(later, untried) for later in range(index + 1, len(span))]
        if found:
            return found
        if not self.is_group:
            raise error
        failure = Failure(error)
        return [(index, FailedRow(*origins[index], failure)) for index in self._odd_one_out(span) or range(len(span))]

    def _search(self, span: Span, start: int, stop: int, error: StreamdsError) -> Iterator[tuple[int, StreamdsError]]:
        """Of the rows from ``start`` to ``stop``, which raised ``error``, those that fail by themselves."""
        named: list[int] = []
        if isinstance(error, RowError):
            named = np.flatnonzero(span.marks[start:stop, KEY] == error.key).tolist()
        if named or stop - start == 1:
            start += named[0] if named else 0
            yield start, error
            start += 1
        middle = (start + stop) // 2
        for low, high in ((start, middle), (middle, stop)):
            if low < high and (found := self._error(span.slice(low, high))):
                yield from self._search(span, low, high, found)

    def _odd_one_out(self, span: Span) -> list[int]:
        """The one row without which the others pass, such as an image of another size, if there is just one."""
        if not self.skip_errors:
            return []
        rows = np.arange(len(span))
        odd = [index for index in range(len(span)) if not self._error(span.take(np.delete(rows, index)))]
        return odd if len(odd) == 1 else []


def row_by_row(work: Work[Span], span: Span, counters: Counters) -> Span:
    """The output of a row stage, with each hole where its row would be."""
    made, faults = work.attempt(span, counters)
    if not faults:
        assert made is not None
        return made
    made = no_rows(span) if made is None else made
    parents = made.marks[:, SLOT]
    # A sound row hands what it reports to the first row that is made of it. If none is, it leaves a hole.
    first_made = {parent: index for index, parent in reversed(list(enumerate(parents.tolist())))}
    passed_on = {first_made[index]: each for index, each in faults.items() if index in first_made}
    holes = {index: each.bad_rows for index, each in faults.items() if index not in first_made}
    places = np.concatenate([parents, np.array(list(holes), np.int64)])
    order = np.argsort(places, kind="stable")
    joined = Span.join([with_faults(made, passed_on), holes_at(span, holes)]).take(order)
    joined.marks[:, SLOT] = span.marks[places[order], SLOT]
    return joined


def as_one_group(work: Work[Span], span: Span, counters: Counters) -> Span:
    """The output of a stage that regroups rows. The first row reports the bad ones, since all rows depend on them."""
    made, faults = work.attempt(span, counters)
    bad_rows = tuple(bad for each in faults.values() for bad in each.bad_rows)
    if made is None or not len(made):
        return holes_at(span, {0: bad_rows} if bad_rows else {})
    return with_faults(made, {0: Faults(bad_rows, False)}) if bad_rows else made


def holes_at(span: Span, bad_rows: dict[int, tuple[FailedRow, ...]]) -> Span:
    """Holes that stand for these rows of a span."""
    bare = Span({}, span.marks[list(bad_rows)], span.sources)
    return with_faults(bare, {index: Faults(each, True) for index, each in enumerate(bad_rows.values())})


def no_rows(span: Span) -> Span:
    return holes_at(span, {})


def sizes_past_holes(measure: Callable[[Span], np.ndarray], span: Span) -> np.ndarray:
    """Each row's size, which is 0 for a hole, and for a row that is to become one since it cannot be measured."""
    measured, faults = Work("measuring", lambda rows, _: measure(rows)).attempt(span, Counters())
    if measured is not None and len(measured) == len(span):
        return measured
    sizes = np.zeros(len(span), np.int64)
    if measured is not None:
        sizes[sound_rows(span, faults)[1]] = measured
    return sizes
