"""The flow that groups rows into batches first, and runs their last stages afterwards."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from streamds.plan.chunk import Chunk
from streamds.plan.cursors import Cursor
from streamds.plan.flows.batches import Batches
from streamds.plan.lane import Lane
from streamds.plan.pipeline import Inputs, Pipeline
from streamds.recipe.nodes import Node, Step
from streamds.recipe.stage import BatchStage, RepeatStage, RowStage, ShuffleStage


@dataclass(frozen=True, eq=False)
class BatchesBeforeStages(Batches):
    """A window of buckets holds encoded images or sounds, and only a few batches at a time are decoded."""

    pipeline: Pipeline

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        # One job for each batch, so that a batched function gets the same rows after a resume.
        batches = (chunk.slice(at, at + 1) for chunk in super().read(lane, cursor) for at in range(len(chunk)))
        for span, batch, _ in lane.executor.results(self.pipeline, map(_job, batches), lane.counters, eager=False):
            assert span is not None
            yield replace(batch, span=span)


def _job(batch: Chunk) -> tuple[Inputs, Chunk]:
    # A slice would be sent to a worker with all of the buffers that it is cut from.
    return {"": batch.span.take(np.arange(len(batch.span)))}, batch


def split_late_stages(node: Node, batching: BatchStage) -> tuple[Node, list[RowStage]]:
    """The recipe without the stages that can wait until ``batching`` has grouped the rows, and those stages.

    They begin at one that inflates rows. Shuffles and repeats among them stay, since those do not look at the rows.
    """
    steps: list[Step] = []  # The last of the recipe comes first.
    moved = 0
    while batching.group_rows is not None and isinstance(node, Step) and _can_wait(node, batching):
        steps.append(node)
        if isinstance(node.stage, RowStage) and node.stage.inflates:
            moved = len(steps)
        node = node.before
    late: list[RowStage] = []
    for place, step in reversed(list(enumerate(steps))):
        if place < moved and isinstance(step.stage, RowStage):
            late.append(step.stage)
        else:
            node = replace(step, before=node)
    return node, late


def _can_wait(step: Step, batching: BatchStage) -> bool:
    if isinstance(step.stage, RowStage):
        return step.stage.one_to_one and batching.can_precede(step.stage, step.before.traits)
    return isinstance(step.stage, ShuffleStage | RepeatStage)
