"""What a loader has done, as ``Loader.stats`` shows it."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from streamds.columns.span import HIDDEN, Span
from streamds.loading.state import Totals
from streamds.plan.flows.read import READ, YIELDED
from streamds.plan.planner import Plan
from streamds.recipe.counters import Counters
from streamds.stages.provenance import task_totals

_ALWAYS_SHOWN = ("filler", "skipped", "dropped_rows", "dropped_batches", "bad_rows", "worker_restarts")
_IO = ("bytes_fetched", "requests", "retries", "races", "cache_hits", "cache_misses", "bytes_from_cache")


class Meter:
    """Totals of the steps, rows and tokens that one rank has delivered, and of what it fetched for them."""

    def __init__(self, plan: Plan, counters: Counters) -> None:
        self._plan, self._counters = plan, counters
        self._rows, self._tokens = np.zeros((2, len(plan.sources)), np.int64)
        self._gone: Totals = {}  # Of tasks that an earlier recipe of this run had.
        self._before_shares = np.zeros((2, len(plan.sources)), np.int64)  # What was delivered under other weights.
        self._io_before = self._io()
        self.steps = 0
        self.wait_seconds = 0.0

    def take_over(self, earlier: "Meter") -> None:
        """Go on counting from the meter of another plan."""
        self.steps, self.wait_seconds = earlier.steps, earlier.wait_seconds
        self._io_before.subtract(earlier._io() - earlier._io_before)
        self.restore(earlier.totals())

    def totals(self) -> Totals:
        """The rows and tokens of the whole run so far, for each task that has had any."""
        counts = zip(self._plan.sources, self._rows.tolist(), self._tokens.tolist(), strict=True)
        return self._gone | {name: [rows, tokens] for name, rows, tokens in counts if rows or tokens}

    def restore(self, totals: Totals, is_changed: bool = False) -> None:
        """Go on from these totals. After a change of recipe, the tasks' shares count from here."""
        self._gone = {name: counts for name, counts in totals.items() if name not in self._plan.sources}
        counts = np.array([totals.get(name, [0, 0]) for name in self._plan.sources], np.int64).T
        self._rows, self._tokens = counts.copy()
        self._before_shares = counts * is_changed

    def tally(self, span: Span) -> Callable[[], None]:
        """What to call once these rows are delivered. The counting is done now, and any thread may do it."""
        rows, tokens = task_totals(span, self._plan.node.traits.tokens)

        def add() -> None:
            self._rows += rows
            self._tokens += tokens

        return add

    def report(self, key: int, world_size: int) -> dict[str, object]:
        counts = {name: count for name, count in dict(self._counters.counts).items() if not name.startswith(HIDDEN)}
        report: dict[str, object] = {
            "steps": self.steps,
            "rows": int(self._rows.sum()) + sum(rows for rows, _ in self._gone.values()),
            "tokens": int(self._tokens.sum()) + sum(tokens for _, tokens in self._gone.values()),
        }
        report |= dict.fromkeys(_ALWAYS_SHOWN, 0) | counts | self._counters.facts
        if list(self._plan.sources) != [""]:
            recent = np.array([self._rows, self._tokens]) - self._before_shares
            shares = (recent / np.maximum(recent.sum(axis=1, keepdims=True), 1)).T.tolist()
            report["tasks"] = {
                name: self._task(number, name, shares, asked, world_size)
                for number, (name, asked) in enumerate(self._plan.shares(key).items())
            }
        report |= dict.fromkeys(_IO, 0) | (self._io() - self._io_before)
        return report | {"wait_seconds": self.wait_seconds, "stage_seconds": dict(self._counters.seconds)}

    def _task(
        self, number: int, name: str, shares: list[list[float]], asked: float, world_size: int
    ) -> dict[str, float]:
        rows, tokens = int(self._rows[number]), int(self._tokens[number])
        read, yielded = (self._counters.counts[kind + name] for kind in (READ, YIELDED))
        stored_rows = rows * read / yielded if yielded else rows
        return {
            "asked_share": asked,
            "row_share": shares[number][0],
            "token_share": shares[number][1],
            "rows": rows,
            "tokens": tokens,
            "passes": stored_rows * world_size / max(self._plan.rows_in_pass(name, self._plan.sources[name].count), 1),
        }

    def _io(self) -> Counter[str]:
        counters = {id(stats): stats for stats in (source.reader.io_stats for source in self._plan.sources.values())}
        return sum((stats.copy() for stats in counters.values()), Counter())
