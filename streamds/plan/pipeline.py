"""What a worker does with a span: a fixed tree of stages that holds no state."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from streamds.columns.arrays import unpacked
from streamds.columns.span import SLOT, Span
from streamds.plan.isolation import Work, as_one_group, row_by_row
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted

Inputs = Mapping[str, Span]  # Rows by the name of their source, or under "" if they come from another flow.


class Action(NamedTuple):
    """One stage, bound to the columns that are wanted of it."""

    verb: str
    run: Callable[[Span, Counters], Span]
    is_light: bool
    # What its output rows are: each made of one input row, new rows made of a whole group, or the input reordered.
    output: Literal["rows", "group", "order"] = "group"
    sees_groups: bool = True  # It is always given the same rows together.
    releases_gil: bool = False


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Row stages that run on a span one after another. The flags are those of ``RowStage``, for all of them."""

    origin: str | tuple["Pipeline", ...]  # The name of an input, or parts whose rows are merged by slot.
    actions: tuple[Action, ...] = ()
    one_to_one: bool = True
    group_rows: int | None = None
    runs_user_code: bool = False

    @classmethod
    def merging(cls, parts: tuple["Pipeline", ...]) -> "Pipeline":
        group_rows = max(part.group_rows or 0 for part in parts) or None
        one_to_one = all(part.one_to_one for part in parts)
        return cls(parts, (), one_to_one, group_rows, any(part.runs_user_code for part in parts))

    def then(self, stage: RowStage, wanted: Wanted) -> "Pipeline":
        def run(span: Span, counters: Counters) -> Span:
            return stage.apply(span, wanted, counters).only(wanted)

        action = Action(stage.verb, run, stage.is_light, "rows", stage.group_rows is not None, stage.releases_gil)
        return replace(
            self,
            actions=(*self.actions, action),
            one_to_one=self.one_to_one and stage.one_to_one,
            group_rows=max(self.group_rows or 0, stage.group_rows or 0) or None,
            runs_user_code=self.runs_user_code or stage.runs_user_code,
        )

    @property
    def _all_actions(self) -> list[Action]:
        parts = () if isinstance(self.origin, str) else self.origin
        return [*(action for part in parts for action in part._all_actions), *self.actions]

    @property
    def is_light(self) -> bool:
        return all(action.is_light for action in self._all_actions)

    @property
    def releases_gil(self) -> bool:
        return all(action.is_light or action.releases_gil for action in self._all_actions)

    @property
    def verbs(self) -> list[str]:
        return [action.verb for action in self._all_actions]

    def __call__(
        self, inputs: Inputs, counters: Counters, skip_errors: int = 0, on_stage: Callable[[str], None] | None = None
    ) -> Span | None:
        """The output, or None if it has no rows. Rows on which a stage raises are holes in it.

        ``on_stage`` is told each verb as that stage begins.
        """
        if isinstance(self.origin, str):
            span = _unpacked(inputs[self.origin]) if self.origin in inputs else None
        else:
            outputs = (part(inputs, counters, skip_errors, on_stage) for part in self.origin)
            span = _merged([made for made in outputs if made is not None])
        for action in self.actions:
            if span is None or not len(span):
                return None
            if on_stage is not None:
                on_stage(action.verb)
            began = time.perf_counter()
            if action.output == "order":
                span = action.run(span, counters)
            else:
                work = Work(action.verb, action.run, skip_errors, action.sees_groups)
                span = (row_by_row if action.output == "rows" else as_one_group)(work, span, counters)
            counters.spend(action.verb, time.perf_counter() - began)
        return span if span is not None and len(span) else None


def _merged(spans: list[Span]) -> Span | None:
    if len(spans) < 2:
        return spans[0] if spans else None
    joined = Span.join(spans)
    return joined.take(np.argsort(joined.marks[:, SLOT], kind="stable"))


def _unpacked(span: Span) -> Span:
    return span.with_columns({name: unpacked(column) for name, column in span.columns.items()})
