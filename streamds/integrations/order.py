"""The order in which a trainer reads a stream: mixed for training, and that of the rows for scoring."""

import copy
from dataclasses import replace

from streamds.errors import StreamdsError
from streamds.recipe.nodes import Mix, Node, Step, batching_of, followed_by, stages_of, with_inputs
from streamds.recipe.stage import BatchStage, PackStage, RangeStage, RepeatStage, ShuffleStage
from streamds.stages.batch.stage import Batcher
from streamds.stages.ordering import Repeat, Shuffle, Take, reordering_verb


def is_shuffled(node: Node) -> bool:
    """Whether the rows of every source come in a new order in each epoch."""
    if isinstance(node, Mix):
        return all(map(is_shuffled, node.parts))
    if isinstance(node, Step) and reordering_verb(node):
        return isinstance(node.stage, ShuffleStage) or is_shuffled(node.before)
    return reordering_verb(node) is not None


def shuffled(node: Node, seed: int) -> Node:
    """The same rows with a shuffle before they are packed, repeated or batched, but after they are chosen."""
    if isinstance(node, Step) and _is_regrouped(node):
        return replace(node, before=shuffled(node.before, seed))
    if batching_of(node) is not None:
        raise StreamdsError(
            "train_dataset takes or skips batches, so a shuffle would give it other rows. Choose the rows before "
            'batch, or set train_sampling_strategy="sequential".'
        )
    return followed_by(node, [Shuffle.of(node, None, seed)])


def _is_regrouped(node: Node) -> bool:
    if not isinstance(node, Step):
        return False
    # A take of an endless stream only says how long an epoch is.
    if isinstance(node.stage, RangeStage) and not (isinstance(node.stage, Take) and Repeat(None) in stages_of(node)):
        return False
    return isinstance(node.stage, PackStage | RepeatStage | BatchStage) or _is_regrouped(node.before)


def unbucketed(node: Node) -> Node:
    """The recipe whose batches are not sorted by length."""
    if not (isinstance(node, Step) and isinstance(node.stage, Batcher)):
        return with_inputs(node, unbucketed) if batching_of(node) else node
    stage = copy.copy(node.stage)
    stage.grouping = replace(stage.grouping, bucket=())
    return replace(node, stage=stage)
