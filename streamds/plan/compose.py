"""Adding one step to a flow. Where it can be, the step is folded into a ``Read``; else another flow wraps it.

Which of the two happens decides the shape of cursors, so saved states depend on it.
"""

from dataclasses import replace

import numpy as np

from streamds.columns.span import ROW, Span
from streamds.errors import StreamdsError
from streamds.hashing import derive, permutation
from streamds.order.layouts import Repeated, Sliced
from streamds.order.quotas import ENDLESS
from streamds.plan.flows.apply import Apply
from streamds.plan.flows.base import Flow, nothing_to_repeat
from streamds.plan.flows.batches import Batches, BatchesBeforeStages
from streamds.plan.flows.limit import Limit
from streamds.plan.flows.parts import ReadParts
from streamds.plan.flows.read import Read
from streamds.plan.flows.repeat import Repetition
from streamds.plan.lane import Lane
from streamds.plan.pipeline import Action, Pipeline
from streamds.plan.planned import ShuffleGroups
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted


def is_endless(flow: Flow, lanes: int) -> bool:
    return flow.count(Lane(lanes)) == ENDLESS


def with_stage(flow: Flow, stage: RowStage, wanted: Wanted) -> Flow:
    if isinstance(flow, Batches):
        pipeline = flow.pipeline if isinstance(flow, BatchesBeforeStages) else Pipeline("")
        return BatchesBeforeStages(flow.input, flow.stage, pipeline.then(stage, wanted))
    if isinstance(flow, Read) or (
        isinstance(flow, Apply | ReadParts) and not flow.pipeline.group_rows and not stage.group_rows
    ):
        return replace(flow, pipeline=flow.pipeline.then(stage, wanted))
    return Apply(flow, Pipeline("").then(stage, wanted))


def finished(flow: Flow, stage: RowStage, wanted: Wanted) -> Flow:
    if isinstance(flow, Batches):
        return with_stage(flow, stage, wanted)
    return Apply(flow, Pipeline("").then(stage, wanted), lambda backlog: backlog.groups(1))


def limited(flow: Flow, lanes: int, start: int, stop: int, verb: str = "take") -> Flow:
    """Items [start, stop) of all lanes together. ``verb`` is what a refusal calls this."""
    # An endless layout cannot be cut into ranges, so lanes skip in their own rounds.
    if stop < ENDLESS or lanes == 1 or not is_endless(flow, lanes):
        if isinstance(flow, Read) and flow.pipeline.one_to_one:
            return replace(flow, layout=Sliced(flow.layout, start, stop))
        if isinstance(flow, ReadParts) and flow.pipeline.one_to_one:
            return flow.sliced(start, stop)
        if isinstance(flow, Batches) and flow.stage.group_rows is None:
            rows, size = flow.input, flow.stage.size or 1
            if isinstance(rows, Read | ReadParts) and rows.pipeline.one_to_one:
                return replace(flow, input=limited(rows, lanes, min(start * size, ENDLESS), min(stop * size, ENDLESS)))
    if lanes > 1 and flow.count(Lane(lanes)) is None:
        raise StreamdsError(
            f"{verb} counts over the whole stream, but after filter, holdout, flat_map, pack or a mixture that is "
            f"weighed as it is read, and over repeated or mixed JSON Lines or tars, {lanes} lanes cannot know each "
            f"other's counts. Put "
            f"{'take' if verb == 'cap' else verb} before that stage, or use lanes=1."
        )
    return Limit(flow, start, stop)


def capped(flow: Flow, lanes: int, rows: int) -> Flow:
    """A cap counts stored rows where it can, so that it also holds before a filter, on any number of lanes."""
    if isinstance(flow, Read):
        return replace(flow, layout=Sliced(flow.layout, 0, rows))
    return flow.sliced(0, rows) if isinstance(flow, ReadParts) else limited(flow, lanes, 0, rows, "cap")


def repeated(flow: Flow, lanes: int, times: int | None) -> Flow:
    if is_endless(flow, lanes):
        return flow if times != 0 else limited(flow, lanes, 0, 0)
    if not isinstance(flow, Read):
        return Repetition(flow, times) if times != 0 else Limit(flow, 0, 0)
    if times is None and not flow.layout.count:
        raise nothing_to_repeat(flow.sources)
    return replace(flow, layout=Repeated(flow.layout, times))


def shuffled(flow: Flow, groups: ShuffleGroups) -> Flow:
    def shuffle(span: Span, counters: Counters) -> Span:
        if groups.fixed:  # A row's key is new in each epoch, but its number is not.
            return span.take(permutation(derive("shuffle", list(groups.seeds), int(span.marks[0, ROW])), len(span)))
        return span.take(np.argsort(span.random("shuffle", list(groups.seeds)), kind="stable"))

    return Apply(flow, Pipeline("", (Action("shuffle", shuffle, True, "order"),), True, groups.rows))
