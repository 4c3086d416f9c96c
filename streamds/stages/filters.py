"""``filter``, with a function or with an Arrow expression."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns import arrays as cols
from streamds.columns.expressions import Condition
from streamds.columns.paths import follow
from streamds.columns.span import Span
from streamds.errors import StreamdsError, suggest
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.trace import Description
from streamds.recipe.traits import Traits
from streamds.stages.functions import OnRows


def _keeping(span: Span, passed: np.ndarray, wanted: Wanted, counters: Counters) -> Span:
    kept = np.flatnonzero(passed)
    counters.count("filtered_rows", len(span) - len(kept))
    return span.only(wanted).take(kept)


class Filter(OnRows):
    """Keeps the rows for which the function is true."""

    verb = "filter"
    makes = ()
    one_to_one = False

    def traits(self, before: Traits) -> Traits:
        return replace(super().traits(before), complete=before.complete)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        return _keeping(span, np.array(self._call(span, bool)[1]), wanted, counters)


class ExpressionFilter(RowStage):
    """Keeps the rows for which an expression is true. A column that a row lacks is null there. It runs no Python."""

    verb = "filter"
    one_to_one = False
    is_light = True
    makes = ()

    def __init__(self, before: Traits, expression: pc.Expression, with_rng: bool) -> None:
        if with_rng:
            raise StreamdsError("with_rng=True gives a generator to a function. An expression cannot use one.")
        self.condition = Condition(expression)
        self.reads = self.condition.columns
        # The columns have the same types in all spans, so a field that one lacks is a mistake.
        self.has_fixed_types = before.complete
        before.require(self.reads, "filter")

    def arguments(self) -> Mapping[str, object]:
        return {"expression": self.condition.spelled}

    def describe(self) -> Description:
        return Description([" ".join(str(self.condition.expression).split())], {})

    def conditions(self, later: tuple[Condition, ...]) -> tuple[Condition, ...]:
        return (self.condition, *later)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        for name, *keys in self.condition.fields:
            if self.has_fixed_types and isinstance(column := span.columns.get(name), pa.StructArray):
                if (reason := follow(column, keys).ruled_out) is not None:
                    raise StreamdsError(f"filter needs {'.'.join([name, *keys])!r}, but {reason}")
            elif name not in span.columns:
                text = f"filter takes {name!r} for null in rows that lack it, such as {span.locate(0)}."
                counters.notices.setdefault(f"filter {name}", f"{text} {suggest(name, span.visible)}")
        return _keeping(span, self._passed(span), wanted, counters)

    def _passed(self, span: Span) -> np.ndarray:
        try:
            columns = {name: _as_arrow(span, name) for name in self.condition.columns}
            return self.condition.test(columns, len(span)).fill_null(False).to_numpy(zero_copy_only=False)
        except (pa.ArrowException, OverflowError) as error:
            if len(span) > 1:  # The halves may each have one type, and otherwise lead to the row that is at fault.
                middle = len(span) // 2
                return np.concatenate([self._passed(span.slice(*half)) for half in ((0, middle), (middle, len(span)))])
            reason = str(error).partition("\n")[0]
            raise StreamdsError(f"filter cannot test {span.locate(0)} by {self.describe()[0][0]}: {reason}.") from None


def _as_arrow(span: Span, name: str) -> pa.Array:
    column = span.columns.get(name, pa.nulls(len(span)))
    return column if isinstance(column, pa.Array) else pa.array(cols.with_nulls(column))
