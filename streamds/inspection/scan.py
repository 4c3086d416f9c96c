"""Reading one column alone, a bounded part at a time, on all cores."""

import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa

from streamds.columns.arrays import ABSENT, Column, to_values, unpacked
from streamds.columns.paths import columns_of
from streamds.columns.ragged import offsets_of
from streamds.columns.span import HIDDEN, Span
from streamds.columns.values import MSGPACK
from streamds.cores import usable_cores
from streamds.errors import StreamdsError, suggest
from streamds.format import ColumnStatistics, Run, SplitReader
from streamds.format.schema import join
from streamds.inspection import cells
from streamds.order.selection import Permutation, Selection
from streamds.recipe.counters import Counters
from streamds.recipe.nodes import Node, Source, Step, sources_of, stages_of, with_sources
from streamds.recipe.stage import RowStage, Wanted
from streamds.stages.ids import is_present
from streamds.stages.reshape import Drop, Rename, Select

if TYPE_CHECKING:
    from streamds.stream import Stream

PART_BYTES = 8 << 20  # Of the column, decoded, for one thread at a time.
PART_ROWS = 1 << 17
_WORTH_PROCESSES = 16 << 20  # Less stored data than this is done before workers would have paid for their start.
_WORTH_PROCESSES_FOR_FUNCTIONS = 1 << 20
_SHARDS_AT_ONCE = 32
_PICKED = HIDDEN + "picked"

Result = TypeVar("Result")


def processes_for(node: Node, workers: int | None) -> int:
    if workers is not None:
        return workers
    has_functions = any(getattr(stage, "runs_user_code", False) for stage in stages_of(node))
    size = sum(source.count * source.row_size for source in sources_of(node).values())
    is_large = size > (_WORTH_PROCESSES_FOR_FUNCTIONS if has_functions else _WORTH_PROCESSES)
    return usable_cores() if is_large and usable_cores() > 1 and not multiprocessing.current_process().daemon else 0


def stored_column(node: Node, name: str) -> tuple[Source, str] | None:
    """The source and the name there of a column that every stage passes on, row for row, as it is."""
    while isinstance(node, Step):
        stage, tokens = node.stage, node.traits.tokens
        if not (isinstance(stage, RowStage) and stage.one_to_one) or name not in node.traits.columns:
            return None
        if isinstance(stage, Rename):
            name = next((old for old, new in stage.names.items() if new == name), name)
        elif not (
            isinstance(stage, Select | Drop)
            or (stage.verb == "prompt" and name not in stage.arguments()["fields"])
            or (stage.verb == "tokenize" and tokens is not None and name not in tokens.inputs)
        ):
            return None
        node = node.before
    return (node, name) if isinstance(node, Source) and name in node.traits.columns else None


@dataclass(frozen=True)
class Pick(RowStage):
    """Leaves only the column or its lengths, so that workers send no more than is asked for."""

    path: str
    measured: bool
    verb = "column"
    is_light = True

    def needs(self, wanted: Wanted) -> Wanted:
        return frozenset(columns_of(self.path))

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        name, keys = self.split(span.columns)
        if name not in span.columns:
            return replace(span, columns={})
        picked = self.pick(span.columns[name], keys)
        return replace(span, columns={} if picked is None else {_PICKED: picked})

    def split(self, columns: Any) -> tuple[str, list[str]]:
        name, *keys = [self.path] if self.path in columns else self.path.split(".")
        return name, keys

    def pick(self, column: Column, keys: list[str]) -> "Column | None":
        """None if no row has it."""
        column = unpacked(column)
        for key in keys:
            column = cells.field(column, key, self.path)
        if len(column) and isinstance(column, np.ndarray) and not is_present(column).any():
            return None
        return cells.lengths(column, self.path) if self.measured else column


@dataclass(frozen=True)
class Scan:
    stream: "Stream"
    pick: Pick
    workers: int | None

    @cached_property
    def _stored(self) -> tuple[Source, str, list[str]] | None:
        name, keys = self.pick.split(self.stream._traits.columns)
        found = stored_column(self.stream._node, name)
        return found and (*found, keys)

    def kind(self) -> pa.DataType:
        """The type as far as the index tells, else null. Refuses a path that the stored type does not have."""
        if self._stored is not None:
            source, name, keys = self._stored
            empty = self.pick.pick(pa.nulls(0, source.reader.schema.field(name).type), keys)
            if isinstance(empty, pa.Array):
                return empty.type
        return pa.int64() if self.pick.measured else pa.null()

    def statistics(self) -> tuple[ColumnStatistics, int] | None:
        """The index's figures and how many values they cover, if they are those of these very cells."""
        if self._stored is None:
            return None
        source, name, keys = self._stored
        total, known = source.reader.num_rows, source.reader.statistics.get(name)
        is_whole = source.count == total and not any(isinstance(step, np.ndarray) for step in source.selection.steps)
        if keys or known is None or not is_whole:
            return None
        if self.pick.measured:
            known = ColumnStatistics(known.nulls, known.nans, known.min_length, known.max_length, known.sum_length)
        return None if None in (known.min, known.max, known.sum) else (known, total - known.nulls - known.nans)

    def map(self, function: Callable[[pa.Array], Result], ordered: bool = True) -> Iterator[Result]:
        """``function`` of each part of the column."""
        has_rows = is_found = False
        for found, result in self._parts(function, ordered):
            has_rows, is_found = True, is_found or found
            yield result
        if has_rows and not is_found:
            self._require_column()

    def at(self, row: int) -> Any:
        """One value of a dataset, by way of its cache of blocks."""
        dataset: Any = self.stream
        picked = self.pick.apply(dataset._take(np.array([row])), None, Counters()).columns.get(_PICKED)
        if picked is None:
            self._require_column()
        value = None if picked is None else to_values(picked)[0]
        return None if value is ABSENT else value

    def _parts(self, function: Callable[[pa.Array], Result], ordered: bool) -> Iterator[tuple[bool, Result]]:
        def finish(picked: "Column | None", rows: int) -> tuple[bool, Result]:
            blank = pa.int64() if self.pick.measured else pa.null()
            return picked is not None, function(pa.nulls(rows, blank) if picked is None else cells.typed(picked))

        stream = self.stream
        if self._stored is not None:
            source, name, keys = self._stored
            reader, steps = source.reader, source.selection.steps
            while not ordered and steps and isinstance(steps[-1], Permutation):
                steps = steps[:-1]
            if (rows := Selection(steps).contiguous(reader.num_rows)) is not None:
                is_outline = self.pick.measured and not keys and pa.types.is_list(reader.schema.field(name).type)

                def read(part: tuple[Run, int, int]) -> tuple[bool, Result]:
                    run, skipped, count = part
                    if is_outline:
                        blocks = list(reader.read_outlines([run], name))
                    else:
                        blocks = [block[name] for block in reader.read([run], [name])]
                    return finish(self.pick.pick(join(blocks).slice(skipped, count), keys), count)

                return _in_threads(
                    read, _runs(reader, name, rows), usable_cores() if self.workers is None else self.workers
                )
            if name == self.pick.split(stream._traits.columns)[0]:
                stream = stream._from(source, stream._epoch)
        spans = stream._then(self.pick)._spans((), processes_for(stream._node, self.workers))
        return (finish(span.columns.get(_PICKED), len(span)) for span in spans)

    def _require_column(self) -> None:
        """Rows may lack a column that others have. One that the first rows of the unsliced data lack too is a slip."""
        if self.pick.path in self.stream._traits.columns:
            return
        unsliced = with_sources(self.stream._node, lambda _, source: replace(source, selection=Selection()))
        span = next(self.stream._from(unsliced, self.stream._epoch)._spans())
        if self.pick.apply(span, None, Counters()).columns:
            return
        name, keys = self.pick.split(span.columns)
        known = span.visible
        if keys and name in known:
            values = to_values(span.columns[name])
            records = (each for value in values for each in (value if isinstance(value, list) else [value]))
            known = list(dict.fromkeys(f"{name}.{key}" for each in records if isinstance(each, dict) for key in each))
        raise StreamdsError(f"No row has a column {self.pick.path!r}. {suggest(self.pick.path, known)}")


def _runs(reader: SplitReader, name: str, rows: range) -> Iterator[tuple[Run, int, int]]:
    """Runs of blocks that cover ``rows``, each with the rows to skip in it and the count to keep."""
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
                yield Run(shard, first, stop), low - int(edges[first]), high - low


def _in_threads(function: Callable[[Any], Result], items: Iterable[Any], threads: int) -> Iterator[Result]:
    """Like ``map``. Unlike an executor's own, it runs only a few items ahead."""
    if threads < 2:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, "streamds-column")
    running: deque[Future[Result]] = deque()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
