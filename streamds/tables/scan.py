"""Reading one column alone, a bounded part at a time, on all cores."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from streamds.columns import paths
from streamds.columns.arrays import ABSENT, Column, to_values, with_nulls
from streamds.columns.extensions import absent_as_null
from streamds.columns.ragged import offsets_of
from streamds.columns.span import Span
from streamds.columns.values import MSGPACK
from streamds.concurrency.forking import cached_property
from streamds.concurrency.ordered import in_threads
from streamds.concurrency.processes import may_have_children
from streamds.cores import usable_cores
from streamds.errors import StreamdsError, suggest
from streamds.execution import run
from streamds.format import ColumnStatistics
from streamds.format.schema import has_outline, join
from streamds.order.selection import Permutation, Selection
from streamds.recipe.nodes import Node, Recipe, Source, Step, sources_of, stages_of, with_sources
from streamds.recipe.stage import RowStage
from streamds.sources import CountedReader, Run
from streamds.tables import cells

PART_BYTES = 8 << 20  # Of the column, decoded, for one thread at a time.
PART_ROWS = 1 << 17
_WORTH_PROCESSES = 16 << 20  # Less stored data than this is done before workers would have paid for their start.
_WORTH_PROCESSES_FOR_FUNCTIONS = 1 << 20
_SHARDS_AT_ONCE = 32

Result = TypeVar("Result")


def _processes_for(node: Node) -> int:
    """How many worker processes would pay for their start."""
    has_functions = any(isinstance(stage, RowStage) and stage.runs_user_code for stage in stages_of(node))
    size = sum(source.count * source.row_size for source in sources_of(node).values())
    is_large = size > (_WORTH_PROCESSES_FOR_FUNCTIONS if has_functions else _WORTH_PROCESSES)
    return usable_cores() if is_large and usable_cores() > 1 and may_have_children() else 0


def stored_column(node: Node, name: str) -> tuple[Source, str] | None:
    """The source and the name there of a column that every stage passes on, row for row, as it is."""
    while isinstance(node, Step):
        stage = node.stage
        origin = stage.origin_of(name) if isinstance(stage, RowStage) and stage.one_to_one else None
        if origin is None or name not in node.traits.columns:
            return None
        node, name = node.before, origin
    is_stored = isinstance(node, Source) and name in node.traits.columns and name in node.reader.schema.names
    return (node, name) if isinstance(node, Source) and is_stored else None


class _BlockRange(NamedTuple):
    """A run of blocks, of which ``rows`` are wanted after the first ``skipped``."""

    blocks: Run
    skipped: int
    rows: int


@dataclass(frozen=True)
class Scan:
    """Reads the values at one path of a recipe's rows, or their lengths.

    A stored column is read straight from its blocks, in threads. Every other comes from running the recipe.
    """

    recipe: Recipe
    path: str
    workers: int | None
    measured: bool = False  # It gives the values' lengths.

    @cached_property
    def _stored(self) -> tuple[Source, str, list[str]] | None:
        """For a stored column: its source, its name there, and the keys that lead on from it."""
        name, keys = paths.split(self.path, self.recipe.node.traits.columns)
        found = stored_column(self.recipe.node, name)
        return None if found is None else (*found, keys)

    @cached_property
    def _by_number(self) -> run.RowsByNumber:
        return run.RowsByNumber(self.recipe, paths.columns_of(self.path))

    def kind(self) -> pa.DataType:
        """The type as far as the index tells, else null. Refuses a path that the stored type does not have."""
        if self._stored is not None:
            source, name, keys = self._stored
            empty = self._follow(pa.nulls(0, source.reader.schema.field(name).type), keys)
            if isinstance(empty, pa.Array):
                return empty.type
        return pa.int64() if self.measured else pa.null()

    def statistics(self) -> tuple[ColumnStatistics, int] | None:
        """The index's figures and how many values they cover, if they are those of these very cells."""
        if self._stored is None:
            return None
        source, name, keys = self._stored
        total, known = source.reader.num_rows, source.reader.statistics.get(name)
        is_whole = source.count == total and all(
            isinstance(step, slice | Permutation) for step in source.selection.steps
        )
        if keys or known is None or not is_whole:
            return None
        if self.measured:
            known = ColumnStatistics(known.nulls, known.nans, known.min_length, known.max_length, known.sum_length)
        return None if None in (known.min, known.max, known.sum) else (known, total - known.nulls - known.nans)

    def map(self, function: Callable[[pa.Array], Result], ordered: bool = True) -> Iterator[Result]:
        """``function`` of each part of the column."""
        return self._map(lambda part: function(cells.typed(part)), ordered)

    def values(self) -> Iterator[object]:
        return chain.from_iterable(self._map(cells.as_values, ordered=True))

    def _map(self, function: Callable[[Column], Result], ordered: bool) -> Iterator[Result]:
        found: set[bool] = set()  # Of each part, whether any of its rows has the path.

        def finish(values: "Column | None", rows: int) -> Result:
            found.add(values is not None)
            return function(pa.nulls(rows, pa.int64() if self.measured else pa.null()) if values is None else values)

        yield from self._parts(finish, ordered)
        if found == {False}:
            self._require_column()

    def at(self, position: np.ndarray) -> object:
        """A dataset's value at one position, by way of a cache of blocks."""
        if (values := self._pick(self._by_number.take(position))) is None:
            self._require_column()
        return None if values is None else with_nulls(values)[0]

    def _parts(self, finish: Callable[["Column | None", int], Result], ordered: bool) -> Iterator[Result]:
        """``finish`` of each part's values and its count of rows."""
        recipe, path = self.recipe, self.path
        if self._stored is not None:
            source, name, keys = self._stored
            reader, steps = source.counted, source.selection.steps
            while not ordered and steps and isinstance(steps[-1], Permutation):
                steps = steps[:-1]
            if (rows := Selection(steps).contiguous(reader.num_rows)) is not None:
                # The lengths of lists can be read without their items.
                is_outline = self.measured and not keys and has_outline(reader.schema.field(name).type)

                def read(part: _BlockRange) -> Result:
                    if is_outline:
                        blocks = list(reader.read_outlines([part.blocks], name))
                    else:
                        blocks = [block[name] for block in reader.read([part.blocks], [name])]
                    return finish(self._follow(join(blocks).slice(part.skipped, part.rows), keys), part.rows)

                threads = usable_cores() if self.workers is None else self.workers
                if reader.large_groups is not None:  # Each thread would decode its row group from the start.
                    threads = 1
                return in_threads(read, _parts_of(reader, name, rows), threads)
            if name == paths.split(path, recipe.node.traits.columns)[0]:
                recipe = Recipe(source, recipe.epoch)  # No stage changes the column, so none needs to run.
        workers = _processes_for(recipe.node) if self.workers is None else self.workers
        spans = run.spans(recipe, columns=paths.columns_of(path), workers=workers)
        return (finish(self._pick(span), len(span)) for span in spans)

    def _pick(self, span: Span) -> "Column | None":
        name, keys = paths.split(self.path, span.columns)
        return self._follow(span.columns[name], keys) if name in span.columns else None

    def _follow(self, column: Column, keys: list[str]) -> "Column | None":
        """The values that ``keys`` lead to, or their lengths. None if there are rows, but none has such a value."""
        if not keys and isinstance(column, pa.Array) and column.type != MSGPACK:  # No Python object is needed.
            return cells.lengths(absent_as_null(column), self.path) if self.measured else absent_as_null(column)
        values, gaps, ruled_out = paths.follow(column, keys)
        if ruled_out is not None:
            raise StreamdsError(f"There is no column {self.path!r}: {ruled_out}")
        is_blank = _is_blank if gaps else lambda value: value is ABSENT
        if len(values) and isinstance(values, np.ndarray) and all(map(is_blank, values)):
            return None
        return cells.lengths(values, self.path) if self.measured else values

    def _require_column(self) -> None:
        """Called when no row had the path. That is an error, unless rows outside the chosen slice have it."""
        node, epoch = self.recipe
        if self.path in node.traits.columns:
            return
        unsliced = with_sources(node, lambda _, source: replace(source, selection=Selection()))
        span = next(run.spans(Recipe(unsliced, epoch)))
        if self._pick(span) is not None:
            return
        name, keys = paths.split(self.path, span.columns)
        known = span.visible
        if keys and name in known:
            values = to_values(span.columns[name])
            records = (each for value in values for each in (value if isinstance(value, list) else [value]))
            known = list(dict.fromkeys(f"{name}.{key}" for each in records if isinstance(each, dict) for key in each))
        raise StreamdsError(f"No row has a column {self.path!r}. {suggest(self.path, known)}")


def _is_blank(value: object) -> bool:
    """Whether a path found nothing: neither in the row, nor in any record of a list."""
    return value is ABSENT or (isinstance(value, list) and all(item is None for item in value))


def _parts_of(reader: CountedReader, name: str, rows: range) -> Iterator[_BlockRange]:
    """Parts that cover ``rows``, each with about ``PART_BYTES`` of the column or ``PART_ROWS`` rows."""
    firsts = offsets_of(reader.shard_rows)
    shards = np.flatnonzero((firsts[:-1] < rows.stop) & (firsts[1:] > rows.start)).tolist() if rows else []
    # A block's size is that of all its columns. MSGPACK grows several times over as Python objects.
    share = reader.column_sizes[name] / max(sum(reader.column_sizes.values()), 1)
    share *= 8 if reader.schema.field(name).type == MSGPACK else 1
    for at in range(0, len(shards), _SHARDS_AT_ONCE):
        group = shards[at : at + _SHARDS_AT_ONCE]
        for shard, table in zip(group, reader.block_tables(group), strict=True):
            edges = firsts[shard] + offsets_of(table.rows)
            blocks = np.flatnonzero((edges[:-1] < rows.stop) & (edges[1:] > rows.start))
            load = np.maximum(table.sizes[blocks] * share / PART_BYTES, table.rows[blocks] / PART_ROWS)
            for part in np.split(blocks, np.flatnonzero(np.diff(np.cumsum(load).astype(int))) + 1):
                first, stop = int(part[0]), int(part[-1]) + 1
                low, high = max(int(edges[first]), rows.start), min(int(edges[stop]), rows.stop)
                yield _BlockRange(Run(shard, first, stop), low - int(edges[first]), high - low)
