"""A recipe rewritten so that its rows tell what was done to them. It runs in this process only."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from streamds.columns.arrays import object_column, to_values
from streamds.columns.span import HIDDEN, Span
from streamds.recipe.counters import Counters
from streamds.recipe.nodes import Mix, Node, Step, batching_of, stages_of, walk, with_inputs
from streamds.recipe.stage import BatchStage, RowStage, Size, Stage, Wanted
from streamds.recipe.traits import Traits

_TRACE = HIDDEN + "trace "


class Silent(Counters):
    """Counters that show no notices, for a run whose result says the same."""

    def announce(self) -> None:
        pass


class Traced(RowStage):
    """Runs a stage unchanged, and leaves for each row, in a hidden column, a ``Trace`` and the row's index in it."""

    def __init__(self, stage: RowStage, number: int) -> None:
        self.stage, self._column = stage, f"{_TRACE}{number}"
        self.one_to_one, self.multiplies, self.group_rows = stage.one_to_one, stage.multiplies, stage.group_rows
        self.runs_user_code, self.verb = stage.runs_user_code, stage.verb

    def needs(self, wanted: Wanted) -> Wanted:
        return None

    def output_size(self, before: Size) -> Size:
        return self.stage.output_size(before)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        # A stage may make several rows of one, so each row carries its index through it.
        made = self.stage.apply(span.with_columns({self._column: pa.array(np.arange(len(span)))}), None, counters)
        trace, indexes = self.stage.trace(span, made), to_values(made.columns[self._column])
        return made.with_columns({self._column: object_column([(trace, index) for index in indexes])})


def trace_columns(span: Span) -> list[np.ndarray]:
    """The columns that ``Traced`` left, in the order of their stages. A task that lacks a stage has ABSENT."""
    names = sorted((name for name in span.columns if name.startswith(_TRACE)), key=lambda name: int(name.split()[1]))
    return [np.asarray(span.columns[name]) for name in names]


def traced(node: Node) -> Node:
    """The recipe with each stage traced that can be. Stages are numbered by how many come before them."""
    node = with_inputs(node, traced)
    if isinstance(node, Step) and isinstance(node.stage, RowStage) and node.stage.traces:
        return replace(node, stage=Traced(node.stage, len(stages_of(node))))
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
