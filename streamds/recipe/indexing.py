"""Choosing rows by number, in a recipe whose stages keep the rows of one source one for one."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import SupportsIndex

import numpy as np

from streamds.arguments import describe_size, whole_number
from streamds.columns.span import ROW, SOURCE, Span
from streamds.concurrency.forking import cached_property
from streamds.errors import RowOutOfRange, StreamdsError
from streamds.recipe.nodes import Node, Recipe, Source, Step, is_mixed, sources_of, with_sources
from streamds.recipe.stage import RowStage

_MOST_NUMBERED = 256 << 20  # Stored bytes of JSON Lines or tars. Each process reads them all to number their rows.


def indexed_source(node: Node) -> Source | None:
    """The source whose row numbers are also those of ``node``. There is one exactly if the stream is a ``Dataset``."""
    while isinstance(node, Step) and isinstance(node.stage, RowStage) and node.stage.one_to_one:
        node = node.before
    return node if isinstance(node, Source) and node.reader.is_exact else None


def positions(indices: Sequence[SupportsIndex] | np.ndarray, count: int, url: str) -> np.ndarray:
    """A user's row numbers, checked against the ``count`` rows of a dataset, where -1 is the last."""
    try:
        given = indices.tolist() if hasattr(indices, "tolist") else indices  # A tensor has this method too.
        if any(isinstance(number, bool) for number in given):
            raise TypeError("found True or False; to choose rows by a condition, use filter")
        numbers = list(map(operator.index, given))
    except TypeError as error:
        raise StreamdsError(f"A dataset is indexed by whole numbers, slices or lists of numbers: {error}.") from None
    for number in (min(numbers), max(numbers)) if numbers else ():
        if not -count <= number < count:
            raise RowOutOfRange(f"There is no row {number}: this dataset of {url} has {count} rows.")
    return np.array(numbers, np.int64) % max(count, 1)


def selected(recipe: Recipe, index: slice | Sequence[SupportsIndex] | np.ndarray) -> Recipe:
    """The recipe of ``dataset[index]``."""
    source = sources_of(recipe.node)[""]
    rows: slice | np.ndarray
    if isinstance(index, slice):
        if index.step == 0:
            raise StreamdsError("The step of a slice cannot be 0.")
        edges = (index.start, index.stop, index.step)
        rows = slice(*(None if edge is None else whole_number("A slice's edge", edge, None) for edge in edges))
    else:
        rows = positions(index, source.count, source.reader.url)
    chosen = replace(source, selection=source.selection.picking(rows, recipe.epoch))
    return Recipe(with_sources(recipe.node, lambda path, _: chosen), recipe.epoch)


class RowIndex:
    """Finds the index that ``map(with_indices=True)`` gives a row: its place in the dataset that was mapped.

    A row keeps its index through whatever reorders or filters it. One that a dataset lists twice has its first place.
    In a mixture the index is the row's number in its split.
    """

    def __init__(self, node: Node) -> None:
        self._source = None if is_mixed(node) else sources_of(node)[""]
        # By the split's size: the dataset's row numbers in it, sorted, and the first place of each.
        self._places: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for source in sources_of(node).values():
            reader = source.reader
            if not reader.is_exact and (self._source is None or reader.stored_size > _MOST_NUMBERED):
                raise StreamdsError(
                    f"with_indices cannot number the rows of {reader.url}. JSON Lines and tars must be read whole for "
                    f"that, which is done for up to {describe_size(_MOST_NUMBERED)}, and not in a mixture. Convert "
                    "them first, or put map before mix."
                )

    def of(self, span: Span) -> list[int]:
        """The indexes of a span's rows."""
        rows = span.marks[:, ROW]
        if self._source is None:
            return rows.tolist()
        if not self._source.reader.is_exact:
            is_copy = span.sources[span.marks[0, SOURCE]].num_rows is not None  # As made for a shuffle.
            return (rows if is_copy else np.searchsorted(self._counted, rows)).tolist()
        # What a selection such as ``[-100:]`` holds depends on the version that is read.
        total = span.sources[span.marks[0, SOURCE]].num_rows or self._source.reader.num_rows
        selection = self._source.selection
        if (adjacent := selection.contiguous(total)) is not None:
            return (rows - adjacent.start).tolist()
        if total not in self._places:
            chosen = selection.rows(total, np.arange(selection.count(total)), epoch=0)
            self._places[total] = np.unique(chosen, return_index=True)
        selected, places = self._places[total]
        return places[np.searchsorted(selected, rows)].tolist()

    @cached_property
    def _counted(self) -> np.ndarray:
        """The numbers of all rows of JSON Lines or tars. They leap at each part, and over blank lines."""
        assert self._source is not None
        return np.concatenate(list(self._source.reader.row_numbers()))
