"""The stages that the planner puts at the end of each task of a mixture. They are no part of a state's recipe."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamds.columns import arrays as cols
from streamds.columns.span import HIDDEN, Span
from streamds.recipe.counters import Counters
from streamds.recipe.mixture import TASK, task_taken
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.style import INPUT_IDS
from streamds.recipe.traits import Tokens
from streamds.stages.provenance import token_counts

TOKEN_COUNT = HIDDEN + "token count"  # What each row weighs in a mixture by tokens.


def counted_tokens(span: Span) -> np.ndarray:
    """What each row weighs in a mixture by tokens. An empty row weighs 1, or its task would never lose its turn."""
    return np.maximum(np.asarray(span.columns[TOKEN_COUNT]), 1)


def with_tokens(wanted: Wanted, tokens: Tokens | None) -> Wanted:
    """With the columns by which a row's tokens are counted."""
    return None if wanted is None else wanted.union(tokens.inputs if tokens else [INPUT_IDS])


@dataclass(frozen=True)
class NameTask(RowStage):
    """Adds the column ``task``."""

    name: str
    nested: bool  # The rows come from a mixture, whose names go after this one.
    verb = "mix"
    is_light = True
    reads = (TASK,)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        inner = span.columns.get(TASK)
        if inner is not None and not self.nested:
            raise task_taken(self.name)
        if wanted is not None and TASK not in wanted:
            return span
        if inner is None:
            return span.with_columns({TASK: pa.repeat(self.name, len(span))})
        return span.with_columns({TASK: pa.array([f"{self.name}/{task}" for task in cols.to_values(inner)])})


@dataclass(frozen=True)
class CountTokens(RowStage):
    """Notes each row's tokens, so that what later stages do to its columns cannot change its weight."""

    tokens: Tokens | None  # The mixture's. None if a task's ids are stored ones.
    has_input_ids: bool  # Every row of this task should have them.
    verb = "mix"
    is_light = True

    def needs(self, wanted: Wanted) -> Wanted:
        return with_tokens(wanted, self.tokens)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        if self.has_input_ids:
            span.column("input_ids", 'mix(by="tokens")')  # A function may have left them out.
        return span.with_columns({TOKEN_COUNT: pa.array(token_counts(span, self.tokens))})


class RecountTokens(RowStage):
    """Runs a stage that makes new rows or new tokens, and weighs the rows that come out.

    Those without tokens of their own share the weight of the row that they were made from.
    """

    def __init__(self, stage: RowStage, tokens: Tokens | None) -> None:
        self._stage, self._tokens, self.verb = stage, tokens, stage.verb
        self.one_to_one, self.multiplies, self.group_rows = stage.one_to_one, stage.multiplies, stage.group_rows
        self.runs_user_code, self.needs_identities = stage.runs_user_code, stage.needs_identities

    def needs(self, wanted: Wanted) -> Wanted:
        return self._stage.needs(with_tokens(wanted, self._tokens))

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        # Hidden columns pass through a stage, so while it runs this one holds the number of each row's parent.
        numbered = span.with_columns({TOKEN_COUNT: pa.array(np.arange(len(span)))})
        made = self._stage.apply(numbered, with_tokens(wanted, self._tokens), counters)
        if not len(made):
            return made
        parents = np.asarray(made.columns[TOKEN_COUNT])
        inherited = np.asarray(span.columns[TOKEN_COUNT])[parents] // np.bincount(parents)[parents]
        own = token_counts(made, self._tokens)
        return made.with_columns({TOKEN_COUNT: pa.array(np.where(own > 0, own, inherited))})
