"""Which sources a shuffle reads from a converted copy, since they come in too few parts to mix as they are.

This is part of the order. It follows from the files and the recipe alone, and never from the number of lanes.
"""

import math
from dataclasses import replace

from streamds.format.blocks import BLOCK_ROWS, BLOCK_SIZE
from streamds.order.parts import MOST_CHAINS
from streamds.plan.passes import drop_unused_tasks, move_shuffles_into_scans, move_skips_into_scans, weigh_tasks_by_size
from streamds.plan.planned import SourceScan
from streamds.recipe.nodes import Node, Source, Step, sources_of, walk, with_sources
from streamds.recipe.stage import ShuffleStage
from streamds.sources import SequentialReader

_LEAST_STORED = 16 << 10  # Less is not worth the sample that tells the size of its rows.


def with_copies(node: Node) -> Node:
    """The recipe, with each such source replaced by its copy. It is converted now, unless the cache has it."""
    if all(_parts(source) >= MOST_CHAINS for source in sources_of(node).values()):
        return node
    moved = drop_unused_tasks(move_shuffles_into_scans(move_skips_into_scans(weigh_tasks_by_size(node))))
    scans = ((path, found.stage) for path, found in walk(moved) if isinstance(found, Step))
    shuffles = {path: scan.shuffles for path, scan in scans if isinstance(scan, SourceScan)}

    def copied(path: str, source: Source) -> Source:
        own = [shuffle for shuffle in shuffles.get(path, ()) if shuffle.copying != "never"]
        if not own or not _mixes_weakly(source, own):
            return source
        reader = source.reader.for_shuffling(all(shuffle.copying == "required" for shuffle in own))
        if source.traits.complete or reader is source.reader:
            return replace(source, reader=reader)
        # The columns of JSON Lines and tars are known only now.
        traits = replace(source.traits, columns=tuple(reader.schema.names), complete=True)
        return replace(source, reader=reader, traits=traits)

    changed = with_sources(node, copied)
    before, after = ([source.reader for source in sources_of(each).values()] for each in (node, changed))
    # A copy has exact sizes in place of estimates, so the tasks of a mixture may get other shares of the buffer.
    return node if before == after else with_copies(changed)


def _parts(source: Source) -> float:
    """How many equal parts would mix as well as those that it has. Beside one huge part, small ones hardly count."""
    if isinstance(source.reader, SequentialReader):
        sizes = source.reader.part_sizes.tolist()
    elif source.counted.large_groups is not None and source.windowed_rows is not None:
        sizes = source.counted.large_groups.sizes.tolist()
    else:
        return math.inf
    return round(sum(sizes) ** 2 / max(sum(size * size for size in sizes), 1))


def _mixes_weakly(source: Source, shuffles: list[ShuffleStage]) -> bool:
    """Whether it outgrows the buffer, which would draw from more places in a copy than it can in the files."""
    if (parts := _parts(source)) >= MOST_CHAINS or source.reader.stored_size < _LEAST_STORED:
        return False
    buffer = max(shuffle.in_bytes(source.row_size) for shuffle in shuffles)
    block = min(BLOCK_SIZE, BLOCK_ROWS * source.row_size)
    return source.count * source.row_size > buffer >= 2 * parts * block
