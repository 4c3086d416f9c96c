"""The last step of a run: rows or batches as users get them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from streamds.columns.bad_rows import FailedRow, faults_of, sound_rows, with_faults
from streamds.columns.span import Span
from streamds.plan.isolation import Work
from streamds.recipe.counters import Counters


class Faulty(NamedTuple):
    """Stands in for an item that has bad rows."""

    bad_rows: list[FailedRow]
    rest: Sequence[object]  # The item without them, or nothing if no row is left.


class Items(NamedTuple):
    """Item ``i`` is made of the span's rows from ``bounds[i]`` to ``bounds[i + 1]``."""

    items: Sequence[object]
    span: Span
    bounds: np.ndarray


MakeItems = Callable[[Span, np.ndarray | None, Counters], Sequence[object]]


def first_items(make: MakeItems, span: Span, bounds: np.ndarray | None, counters: Counters, skip_errors: int) -> Items:
    """A span's items up to the first that has bad rows. If that is the very first, it comes alone, as ``Faulty``."""
    edges = np.arange(len(span) + 1) if bounds is None else bounds
    count = int(np.searchsorted(edges, next(iter(faults_of(span)), len(span)), "right")) - 1
    while count > 1:
        rows, counted = with_faults(span.slice(0, int(edges[count])), {}), Counters()
        try:
            items = make(rows, edges[: count + 1], counted)
        except Exception:  # The error is met again, and kept, once the item that raises it is the first.
            count //= 2
        else:
            counters.add(counted)
            return Items(items, rows, edges[: count + 1])

    def make_one(rows: Span, counters: Counters) -> Sequence[object]:
        return make(rows, np.array([0, len(rows)]), counters)

    rows = span.slice(0, int(edges[1]))
    made, faults = Work("reading" if bounds is None else "batch", make_one, skip_errors, True).attempt(rows, counters)
    if made is None or faults:
        rows, _ = sound_rows(rows, faults)
        made = [Faulty([bad for each in faults.values() for bad in each.bad_rows], made or [])]
    return Items(made, rows, np.array([0, len(rows)]))
