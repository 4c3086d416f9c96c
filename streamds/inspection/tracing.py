"""A recipe rewritten so that its rows tell what was done to them. It runs in this process only."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from streamds.columns.arrays import object_column, to_values
from streamds.columns.span import HIDDEN, ROW, SOURCE, Span
from streamds.recipe.counters import Counters
from streamds.recipe.nodes import Mix, Node, Step, batching_of, stages_of, walk, with_inputs
from streamds.recipe.stage import BatchStage, RowStage, Size, Stage, Wanted
from streamds.recipe.style import INPUT_IDS, LABELS
from streamds.recipe.traits import Traits

_TRACE = HIDDEN + "trace "

Lost = dict[tuple[int, int], int]  # How many tokens were cut from a row, by its source and its number there.


class Silent(Counters):
    """Counters that show no notices, for a run whose result says the same."""

    def announce(self) -> None:
        pass


class Traced(RowStage):
    """Runs a stage unchanged, and leaves for each row, in a hidden column, a ``Trace`` and the row's index in it."""

    def __init__(self, stage: RowStage, number: int, lost: Lost | None) -> None:
        self.stage, self._column, self._lost = stage, f"{_TRACE}{number}", lost
        self.one_to_one, self.multiplies, self.group_rows = stage.one_to_one, stage.multiplies, stage.group_rows
        self.runs_user_code, self.verb = stage.runs_user_code, stage.verb

    def needs(self, wanted: Wanted) -> Wanted:
        return None

    def output_size(self, before: Size) -> Size:
        return self.stage.output_size(before)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        # A stage may make several rows of one, so each row carries its index through it.
        made = self.stage.apply(span.with_columns({self._column: pa.array(np.arange(len(span)))}), None, counters)
        trace = self.stage.trace(span, made)
        if self._lost is not None:
            lost = np.zeros(len(span), np.int64)
            for encoded in trace.encoded:
                if encoded.column in (INPUT_IDS, LABELS):  # Only these are packed.
                    lost += encoded.lost()
            for row in np.flatnonzero(lost).tolist():
                self._lost[int(span.marks[row, SOURCE]), int(span.marks[row, ROW])] = int(lost[row])
        indexes = to_values(made.columns[self._column])
        return made.with_columns({self._column: object_column([(trace, index) for index in indexes])})


def trace_columns(span: Span) -> list[np.ndarray]:
    """The columns that ``Traced`` left, in the order of their stages. A task that lacks a stage has ABSENT."""
    names = sorted((name for name in span.columns if name.startswith(_TRACE)), key=lambda name: int(name.split()[1]))
    return [np.asarray(span.columns[name]) for name in names]


def traced(node: Node, lost: Lost | None = None) -> Node:
    """The recipe with each stage traced that can be. A run fills ``lost``, since ``pack`` keeps no hidden column."""
    node = with_inputs(node, lambda before: traced(before, lost))
    if isinstance(node, Step) and isinstance(node.stage, RowStage) and node.stage.traces:
        return replace(node, stage=Traced(node.stage, len(stages_of(node)), lost))  # Later stages have higher numbers.
    return node


def traits_along(node: Node, task: str) -> list[Traits]:
    """What is known of one task's rows after each step that they pass through."""
    return [found.traits for path, found in walk(node) if not path or f"{task}/".startswith(f"{path}/")]


def up_to(node: Node, kinds: tuple[type[Stage], ...]) -> Node:
    """The recipe without stages of these kinds and all that follows them. Mixtures stay."""
    while isinstance(node, Step) and any(isinstance(stage, kinds) for stage in stages_of(node)):
        node = node.before
    return with_inputs(node, lambda part: up_to(part, kinds)) if isinstance(node, Mix) else node


def before_batching(node: Node) -> Node:
    """The recipe of the rows that go into batches. A schedule counts batches, so it is made to count these rows."""
    batching = batching_of(node)
    size = batching.size if batching is not None and batching.size else 1

    def scaled(node: Node) -> Node:
        if isinstance(node, Mix) and not node.mixture.counts_tokens:
            schedule = tuple((batch * size, weights) for batch, weights in node.mixture.schedule)
            return replace(node, mixture=replace(node.mixture, schedule=schedule))
        return with_inputs(node, scaled)

    return scaled(up_to(node, (BatchStage,)))
