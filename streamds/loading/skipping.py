"""``skip_errors``: which bad rows a loader leaves out, and at which it stops."""

from collections.abc import Sequence

from streamds.columns.bad_rows import FailedRow
from streamds.errors import notice
from streamds.execution.run import error_of
from streamds.plan.planner import Plan
from streamds.recipe.counters import Counters


class SkippedRows:
    """The bad rows that one rank has left out. A row that fails again in a later pass takes no more of the limit."""

    def __init__(self, limit: int, counters: Counters) -> None:
        self._limit, self._counters = limit, counters
        self._known: set[tuple[str, int]] = set()  # By task and row.

    def leave_out(self, plan: Plan, bad_rows: Sequence[FailedRow]) -> None:
        """Log and count the bad rows of one item. If they are too many, raise the error of the first that is."""
        tasks = list(plan.sources)
        new: dict[tuple[str, int], FailedRow] = {}
        for bad in bad_rows:
            if (tasks[bad.source], bad.row) not in self._known:
                new.setdefault((tasks[bad.source], bad.row), bad)
            if len(self._known) + len(new) > self._limit or not bad.may_skip:
                advice = f"That makes more bad rows than skip_errors={self._limit} allows."
                raise error_of(
                    plan, bad, advice if self._limit else "To leave such rows out, use Loader(skip_errors=)."
                )
        for origin, bad in new.items():
            self._known.add(origin)
            notice(f"Left out bad row {len(self._known)} of at most {self._limit}. {error_of(plan, bad)}")
        self._counters.count("bad_rows", len(bad_rows))
