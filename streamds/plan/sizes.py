"""How large a part of a recipe is, as far as the index tells, and the weights and groups that follow from that.

All of this is part of the order.
"""

from streamds.recipe.mixture import Weights
from streamds.recipe.nodes import Mix, Node, Source, Step
from streamds.recipe.stage import PackStage, ShuffleStage, Size

_BYTES_PER_PACKED_TOKEN = 12
_BYTES_PER_PACK_OF_MEDIA = 1 << 20
_MOST_SHUFFLED_ROWS = 1 << 16


def size_of(node: Node) -> Size:
    """The size of one pass. Filters are taken to keep every row."""
    if isinstance(node, Source):
        return Size(node.count, node.count * node.row_size)
    if isinstance(node, Mix):
        parts = _capped_sizes(node)
        is_endless = (any if node.mixture.until == "all" else all)(part.is_endless for part in parts)
        return Size(sum(part.rows for part in parts), sum(part.bytes for part in parts), is_endless)
    return node.stage.output_size(size_of(node.before))


def _capped_sizes(node: Mix) -> list[Size]:
    sizes = zip(map(size_of, node.parts), node.mixture.caps, strict=True)
    return [size if cap is None else size.at_most(cap) for size, cap in sizes]


def shuffled_rows(node: Step, shuffles: tuple[ShuffleStage, ...]) -> int:
    """How many output rows of ``node`` fill the largest of these buffers."""
    if isinstance(node.stage, PackStage) and node.traits.late:
        row_size = _BYTES_PER_PACK_OF_MEDIA
    elif isinstance(node.stage, PackStage):
        row_size = _BYTES_PER_PACKED_TOKEN * node.stage.length
    else:
        size = size_of(node)
        row_size = int(size.bytes / size.rows) + 1 if size.rows else 1
    return max(s.buffer if s.unit == "rows" else min(s.buffer // row_size + 1, _MOST_SHUFFLED_ROWS) for s in shuffles)


def weights_by_size(node: Mix) -> Weights:
    """The weights that follow from the sizes of a mixture's tasks, and from its temperature if it has one."""
    mixture = node.mixture
    sizes = [size.bytes if mixture.by == "tokens" else size.rows for size in _capped_sizes(node)]
    if mixture.temperature is None or not any(sizes):
        return tuple(max(size, 1.0) for size in sizes)
    # Rounded, since the last bits of a power differ between machines.
    return tuple(float(f"{(size / max(sizes)) ** (1 / mixture.temperature):.9g}") if size else 0.0 for size in sizes)
