"""``skip_errors``: which bad rows a loader leaves out, and at which it stops."""

from collections.abc import Sequence

from streamds.columns.bad_rows import FailedRow
from streamds.errors import StreamdsError, notice
from streamds.execution.run import error_of
from streamds.plan.planner import Plan
from streamds.recipe.counters import Counters
from streamds.recipe.nodes import Node, Step, batching_of
from streamds.recipe.stage import RowStage


def require_full_batches(node: Node) -> None:
    """Refuse ``drop_last`` where a row that is left out would make its batch short. Packs close up over the row."""
    batching = batching_of(node)
    if batching is None or not batching.drop_last:
        return
    may_fail = batching.collate is not None
    while isinstance(node, Step) and node.before.traits.packed:
        may_fail, node = may_fail or (isinstance(node.stage, RowStage) and node.stage.runs_user_code), node.before
    if may_fail or not node.traits.packed:
        raise StreamdsError(
            "skip_errors leaves a batch short of each bad row, but drop_last=True asks for batches of one size. Leave "
            "out drop_last, or keep it and remove the bad rows with filter in place of skip_errors."
        )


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


def nothing_but_bad_rows() -> StreamdsError:
    return StreamdsError("The stream gives nothing but bad rows. The log has the error of each.")
