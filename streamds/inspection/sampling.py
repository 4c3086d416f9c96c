"""Random samples of a source's rows, weighted so that sums over them estimate sums over the whole source.

Rows are read at a few *spots* that are spread over the source, since it may be sorted. Large blocks and long rows are
chosen more often and weigh less, so that a few very long documents neither dominate a sample nor slip through it.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamds.columns.arrays import unpacked
from streamds.columns.ragged import offsets_of
from streamds.columns.span import ROW, SourceInfo, Span
from streamds.columns.values import record_batch
from streamds.execution import run
from streamds.format import IDENTITY
from streamds.format.blocks import row_ends
from streamds.hashing import derive, scramble, uniform
from streamds.order.selection import Permutation, Selection
from streamds.reading.block_cache import BlockCache
from streamds.recipe.nodes import Recipe, Source
from streamds.sources.interface import RECORD_BITS, SequentialReader

# Each row has a weight in the estimate itself, and one in each of these variations on it. In a variation, one spot of
# each two counts for 1 + VARIATION and the other for 1 - VARIATION. How far the results differ shows the error.
VARIATIONS = 16
VARIATION = 0.5

_ROWS_A_SPOT = 16
_MOST_SPOTS = 1024
_READ_FACTOR = 16  # Decoding is cheaper than the stages, so this many times more is read than is kept.
_LARGE_GROUP_BYTES = 16 << 20  # About what it takes to reach a block inside a large row group.
_MOST_CANDIDATES = 1 << 20


class Sample(NamedTuple):
    span: Span
    weights: np.ndarray  # Of shape (1 + VARIATIONS, rows).
    is_whole: bool = False  # It holds every row, so nothing is estimated.


class _Found(NamedTuple):
    """Rows that were read at one spot, each of which stands for ``weight`` rows."""

    spot: int
    columns: dict[str, pa.Array]
    rows: np.ndarray
    weight: float


def spread(shares: np.ndarray, count: int, key: int) -> np.ndarray:
    """``count`` rising indexes, each drawn in proportion to ``shares`` from its own stretch of them."""
    ends = np.cumsum(shares)
    points = (np.arange(count) + uniform(scramble(key, np.arange(count)))) * ends[-1] / count
    return np.minimum(ends.searchsorted(points, "right"), len(ends) - 1)


def _shares(rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Half by rows and half by bytes."""
    return (rows / rows.sum() + sizes / sizes.sum()) / 2 if sizes.sum() else rows / rows.sum()


class Sampler:
    """Draws about ``rows`` rows or ``size`` bytes, whichever is less, from the source with this ``number``."""

    def __init__(self, source: Source, number: int, infos: tuple[SourceInfo, ...], rows: int, size: int) -> None:
        self._source, self._number, self._infos = source, number, infos
        self._rows = int(max(min(rows, size / source.row_size), 2 * _ROWS_A_SPOT))
        self._read_bytes = _READ_FACTOR * size
        self._key = derive("sample", infos[number].name, rows)

    def draw(self, wanted: Collection[str] | None, identities: bool) -> Sample | None:
        """None if there are no rows. With ``identities``, IDENTITY is among the columns."""
        source, reader = self._source, self._source.reader
        if source.count <= self._rows:
            return self._whole(wanted, identities)
        if isinstance(reader, SequentialReader):
            spots = self._spots(min(reader.shard_sizes.mean(), _LARGE_GROUP_BYTES / 4))
            return self._thinned(self._in_parts(reader, wanted, identities, spots), spots)
        reader = source.counted
        columns = [name for name in source.traits.columns if wanted is None or name in wanted]
        stored = BlockCache(reader, [*columns, IDENTITY] if identities else columns, 0)
        block_size = reader.shard_sizes.sum() / reader.shard_blocks.sum()
        spots = self._spots(_LARGE_GROUP_BYTES if reader.large_groups else block_size)
        sample = self._thinned(self._in_blocks(stored, self._selected(), spots), spots)
        assert sample is not None
        return sample._replace(weights=sample.weights * source.count / sample.weights.sum(axis=1, keepdims=True))

    def _whole(self, wanted: Collection[str] | None, identities: bool) -> Sample | None:
        if not (spans := list(run.spans(Recipe(self._source), columns=wanted, identities=identities, is_sample=True))):
            return None
        rows = Span.join(spans)
        span = Span.of(rows.columns, rows.marks[:, ROW], self._key, self._infos, self._number)
        return Sample(span, np.ones((1 + VARIATIONS, len(span))), True)

    def _selected(self) -> range | np.ndarray:
        """The source's row numbers in its split, rising. Of very many scattered ones, a sample."""
        steps, count, total = self._source.selection.steps, self._source.count, self._source.reader.num_rows
        while steps and isinstance(steps[-1], Permutation):
            steps = steps[:-1]
        if (adjacent := Selection(steps).contiguous(total)) is not None:
            return adjacent
        places = np.linspace(0, count, min(count, _MOST_CANDIDATES), endpoint=False).astype(np.int64)
        return np.sort(Selection(steps).rows(total, places, 0))

    def _spots(self, cost: float) -> int:
        """An even number of them, if reading at one takes ``cost`` bytes. No byte is read twice."""
        affordable = (
            _MOST_SPOTS if self._source.reader.shard_sizes.sum() <= self._read_bytes else self._read_bytes / cost
        )
        return 2 * int(max(min(self._rows / _ROWS_A_SPOT, affordable, _MOST_SPOTS) // 2, 1))

    def _in_blocks(self, stored: BlockCache, selected: range | np.ndarray, spots: int) -> Iterator[_Found]:
        """The selected rows of one block at each spot. Shards are drawn first, so that only their tables are needed."""

        def before(rows: np.ndarray) -> np.ndarray:
            """How many selected rows lie before each of these."""
            if isinstance(selected, range):
                return np.clip(rows - selected.start, 0, len(selected))
            return selected.searchsorted(rows)

        def shares(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
            rows = np.diff(before(starts))
            return _shares(rows, sizes * (rows / np.diff(starts)))

        reader = stored.reader
        starts = offsets_of(reader.shard_rows)
        of_shards = shares(starts, reader.shard_sizes)
        shards, counts = np.unique(spread(of_shards, spots, self._key), return_counts=True)
        chosen: dict[tuple[int, int], list[tuple[np.ndarray, float]]] = {}
        for shard, count, table in zip(shards.tolist(), counts, reader.block_tables(shards.tolist()), strict=True):
            firsts = starts[shard] + offsets_of(table.rows)
            of_blocks = shares(firsts, table.sizes)
            for block in spread(of_blocks, count, derive(self._key, shard)).tolist():
                weight = 1 / (spots * of_shards[shard] * of_blocks[block])
                chosen.setdefault((shard, block), []).append((firsts[block : block + 2], weight))
        numbers = iter(range(spots))
        for places, block in zip(chosen.values(), stored.blocks(list(chosen)), strict=True):
            for edges, weight in places:
                own = selected[slice(*before(edges))]
                rows = np.arange(own.start, own.stop) if isinstance(own, range) else own
                columns = {name: column.take(rows - edges[0]) for name, column in block.items()}
                yield _Found(next(numbers), columns, rows, weight)

    def _in_parts(
        self, reader: SequentialReader, wanted: Collection[str] | None, identities: bool, spots: int
    ) -> Iterator[_Found]:
        """One segment at each spot. Of a part that is too large to read to its end, the start stands for the rest."""
        sizes, numbers = reader.shard_sizes, iter(range(spots))
        parts, counts = np.unique(spread(sizes, spots, self._key), return_counts=True)
        for part, count in zip(parts.tolist(), counts.tolist(), strict=True):
            segments, size, weight = [], 0, sizes.sum() / (spots * sizes[part])
            for segment in reader.segments(part, wanted, False):
                segments.append(segment)
                size += int(segment.sizes.sum())
                if size > self._read_bytes * count / spots and sizes.sum() > self._read_bytes:
                    weight *= max(sizes[part] / size, 1)
                    break
            if not segments:
                continue
            shares = _shares(*np.array([(len(each.sizes), each.sizes.sum()) for each in segments]).T)
            picks = spread(shares, count, derive(self._key, part))
            parsed = {pick: segments[pick].parse() for pick in set(picks)}
            for pick, spot in zip(picks, numbers, strict=False):
                for batch, records in parsed[pick].batches:
                    rows = records + (part << RECORD_BITS)
                    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                    if identities:  # True ones would take counting lines, and any others hold out as many rows.
                        columns[IDENTITY] = pa.array(scramble(0, rows))
                    yield _Found(spot, columns, rows, weight / shares[pick])

    def _thinned(self, found: Iterator[_Found], spots: int) -> Sample | None:
        """An equal number of rows from each spot."""
        spans, weights, count = [], [], -(-self._rows // spots)
        for spot, columns, rows, weight in found:
            kept, own = np.arange(len(rows)), np.full(len(rows), weight)
            if len(rows) > count:
                shares = _shares(np.ones(len(rows)), np.diff(row_ends(record_batch(columns, len(rows)))))
                kept, times = np.unique(spread(shares, count, derive(self._key, "rows", spot)), return_counts=True)
                own = weight * times / (count * shares[kept])
            signs = (scramble(derive(self._key, "signs", spot // 2), np.arange(VARIATIONS)) % 2 == spot % 2) * 2 - 1
            weights.append(np.outer(np.append(1, 1 + VARIATION * signs), own))
            taken = {name: unpacked(column.take(kept)) for name, column in columns.items()}
            spans.append(Span.of(taken, rows[kept], self._key, self._infos, self._number))
        return Sample(Span.join(spans), np.hstack(weights)) if spans else None
