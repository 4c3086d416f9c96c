"""How large a part of a recipe is, as far as the index tells, and the weights that follow from that."""

from typing import NamedTuple

from streamds.recipe.mixture import Weights
from streamds.recipe.nodes import Mix, Node, Source
from streamds.recipe.stage import CutStage, GroupStage
from streamds.stages.holdout import Holdout
from streamds.stages.ordering import Repeat, Skip, Take

# Part of the order, like everything in this file.
_BYTES_PER_TOKEN = 4


class Size(NamedTuple):
    rows: float
    bytes: float
    is_endless: bool = False

    def of_rows(self, rows: float) -> "Size":
        return Size(rows, self.bytes * rows / self.rows if self.rows else 0.0, self.is_endless)

    def at_most(self, rows: int) -> "Size":
        return self.of_rows(rows if self.is_endless else min(self.rows, rows))._replace(is_endless=False)


def size_of(node: Node) -> Size:
    """The size of one pass. Filters are taken to keep every row."""
    if isinstance(node, Source):
        return Size(node.count, node.count * node.row_size)
    if isinstance(node, Mix):
        parts = _capped_sizes(node)
        is_endless = (any if node.mixture.until == "all" else all)(part.is_endless for part in parts)
        return Size(sum(part.rows for part in parts), sum(part.bytes for part in parts), is_endless)
    size = size_of(node.before)
    match node.stage:
        case Take(count):
            return size.at_most(count)
        case Skip(count) if not size.is_endless:
            return size.of_rows(max(size.rows - count, 0))
        case Repeat(times):
            return size._replace(is_endless=True) if times is None else size.of_rows(size.rows * times)
        case Holdout(fraction=fraction, held=held):
            return size.of_rows(size.rows * (fraction if held else 1 - fraction))
        case CutStage(length=length) | GroupStage(length=length):
            return size._replace(rows=size.bytes / (_BYTES_PER_TOKEN * length))
    return size


def _capped_sizes(node: Mix) -> list[Size]:
    sizes = zip(map(size_of, node.parts), node.mixture.caps, strict=True)
    return [size if cap is None else size.at_most(cap) for size, cap in sizes]


def weights_of(node: Mix) -> Weights:
    """The weights that a mixture begins with: given, or from its tasks' sizes and the temperature."""
    mixture = node.mixture
    if mixture.weights is not None:
        return mixture.weights
    sizes = [size.bytes if mixture.by == "tokens" else size.rows for size in _capped_sizes(node)]
    if mixture.temperature is None or not any(sizes):
        return tuple(max(size, 1.0) for size in sizes)
    # Rounded, since the last bits of a power differ between machines.
    return tuple(float(f"{(size / max(sizes)) ** (1 / mixture.temperature):.9g}") if size else 0.0 for size in sizes)
