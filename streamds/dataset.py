"""``Dataset``: a stream whose rows can be counted and reached by number, and the ways to get one."""

import operator
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, overload

import numpy as np
import pyarrow as pa

from streamds.arguments import column_names, whole_number
from streamds.columns.span import Span
from streamds.columns.values import MSGPACK, encode_rows
from streamds.errors import RowOutOfRange, StreamdsError
from streamds.execution.row_cache import RowCache
from streamds.format import SplitReader, memory_split, open_split
from streamds.order.selection import Selection
from streamds.plan.flows.read import Read
from streamds.plan.pipeline import Pipeline
from streamds.plan.planner import Plan
from streamds.reading.block_cache import CACHE_BYTES
from streamds.reading.prefetch import SourceReader
from streamds.recipe.counters import Counters
from streamds.recipe.nodes import Source, sources_of, stages_of, with_sources
from streamds.recipe.stage import RowStage, Stage
from streamds.storage import Cache, Retry
from streamds.stream import Stream

_SAMPLE_ROWS = 32


class Dataset(Stream):
    """A stream that also has a length and rows by number. Verbs that keep rows one for one return a ``Dataset``.

    >>> import streamds as sds
    >>> ds = sds.from_rows([{"id": n} for n in range(10)])
    >>> len(ds), ds[-1], len(ds[2:5])
    (10, {'id': 9}, 3)
    """

    @classmethod
    def _of(cls, reader: SplitReader, columns: tuple[str, ...] | None = None) -> Self:
        return cls._from(Source.of(reader, columns))

    @property
    def split(self) -> str:
        return self._reader.split

    @property
    def splits(self) -> list[str]:
        """The names of all splits stored beside this one."""
        return list(self._reader.splits)

    @property
    def version(self) -> int:
        return self._reader.version

    @property
    def label_names(self) -> dict[str, list[str]]:
        """For each column of class numbers, the names of its classes."""
        return {column: list(names) for column, names in self._traits.label_names.items()}

    @cached_property
    def schema(self) -> pa.Schema:
        """The columns and their Arrow types. Those that verbs compute are judged by the first rows."""
        stored = self._reader.schema
        if isinstance(self._node, Source) or not len(self):
            return pa.schema([stored.field(n) if n in stored.names else (n, pa.null()) for n in self._traits.columns])
        sample = self._take(np.arange(min(len(self), _SAMPLE_ROWS)))
        return pa.schema([(name, getattr(sample.columns[name], "type", MSGPACK)) for name in sample.visible])

    def permute(self, seed: int = 0) -> Self:
        """A true shuffle of row numbers, anew in each epoch, in constant memory: ``ds.permute(seed=0)``.

        Each row costs a whole block unless the data fits the block cache, so ``shuffle`` is far quicker on large data.
        A slice of the result keeps its rows in every epoch.
        """
        return self._selecting(self._source.selection.permuted(whole_number("seed", seed, None)))

    def take(self, count: int) -> Self:
        """The first rows: ``ds.take(100)`` is ``ds[:100]``."""
        return self[: whole_number("count", count)]

    def skip(self, count: int) -> Self:
        """All but the first rows: ``ds.skip(100)`` is ``ds[100:]``."""
        return self[whole_number("count", count) :]

    def __len__(self) -> int:
        return self._count

    def __bool__(self) -> bool:
        return len(self) > 0

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> Self: ...
    def __getitem__(self, index: Any) -> Any:
        """A row for a number; a ``Dataset`` for a slice or a list of numbers."""
        if isinstance(index, str):
            raise StreamdsError(f"A dataset is indexed by row numbers. For a column, use ds.column({index!r}).")
        if isinstance(index, slice):
            edges = (index.start, index.stop, index.step)
            if index.step == 0:
                raise StreamdsError("The step of a slice cannot be 0.")
            rows = slice(*(None if edge is None else whole_number("A slice's edge", edge, None) for edge in edges))
            return self._selecting(self._source.selection.picking(rows, self._epoch))
        if np.ndim(index):
            return self._selecting(self._source.selection.picking(self._positions(index), self._epoch))
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Several rows at once. A ``DataLoader`` calls this for each batch."""
        if len(indices) > 1 and self._finished is not None:
            return self._finished.take(self._positions(indices), self._take)
        return self._take(self._positions(indices)).rows() if len(indices) else []

    def _positions(self, indices: Any) -> np.ndarray:
        try:
            numbers = indices.tolist() if hasattr(indices, "tolist") else indices
            if any(isinstance(number, bool) for number in numbers):
                raise TypeError("found True or False; to choose rows by a condition, use filter")
            numbers = list(map(operator.index, numbers))
        except TypeError as error:
            raise StreamdsError(
                f"A dataset is indexed by whole numbers, slices or lists of numbers: {error}."
            ) from None
        count = len(self)
        for number in (min(numbers), max(numbers)) if numbers else ():
            if not -count <= number < count:
                raise RowOutOfRange(f"There is no row {number}: this dataset of {self._reader.url} has {count} rows.")
        return np.array(numbers, np.int64) % max(count, 1)

    def _take(self, positions: np.ndarray) -> Span:
        """The rows at one or more positions, after all stages."""
        reader, pipeline, counters = self._by_number
        span = pipeline({"": reader.take(self._epoch, [((), positions)])}, counters)
        counters.announce()
        assert span is not None
        return span

    @cached_property
    def _finished(self) -> RowCache | None:
        # A user's function runs each time it is asked for: it may well be a random augmentation.
        if any(isinstance(stage, RowStage) and stage.runs_user_code for stage in stages_of(self._node)):
            return None
        return RowCache(len(self), self._source.row_size)

    @cached_property
    def _by_number(self) -> tuple[SourceReader, Pipeline, Counters]:
        read = Plan(self._node, 1).flow
        assert isinstance(read, Read)
        reader = read.readers[""]
        return replace(reader, stored=reader.stored.with_cache(CACHE_BYTES)), read.pipeline, Counters()

    @cached_property
    def _source(self) -> Source:
        return sources_of(self._node)[""]

    @cached_property
    def _count(self) -> int:
        return self._source.count

    @property
    def _reader(self) -> SplitReader:
        return self._source.reader

    def _selecting(self, selection: Selection) -> Self:
        return self._from(with_sources(self._node, lambda _, source: replace(source, selection=selection)), self._epoch)

    def _stays_itself(self, stage: Stage) -> bool:
        return isinstance(stage, RowStage) and stage.one_to_one


def open(
    url: str | os.PathLike[str],
    *,
    split: str | None = None,
    columns: str | Sequence[str] | None = None,
    version: int | None = None,
    storage_options: dict[str, Any] | None = None,
    cache: Cache | str | os.PathLike[str] | bool | None = None,
    retry: Retry | None = None,
    allow_outside: bool = False,
) -> Dataset:
    """Open a converted dataset: ``sds.open("s3://lab/reviews", split="validation")``. Only its index is read.

    Args:
        split: By default the only split, else ``train``.
        columns: Read only these.
        version: By default the newest.
        storage_options: For fsspec: credentials, an endpoint and so on.
        cache: Keep fetched blocks on disk: a folder, ``Cache(folder, limit=)``, or True for the default folder.
        retry: How long and how often to try again after a network fault.
        allow_outside: Let the index name files outside the dataset's folder, as one over Parquet elsewhere does.
    """
    reader = open_split(
        url,
        split=split,
        version=version,
        storage_options=storage_options,
        cache=cache,
        retry=retry,
        allow_outside=allow_outside,
    )
    return Dataset._of(reader, None if columns is None else column_names("columns", columns))


def from_rows(rows: Any) -> Dataset:
    """A dataset in memory, with no files: ``sds.from_rows([{"text": "Hi", "label": 1}])``.

    ``rows`` is an iterable of dicts, an Arrow table, a pandas or Polars DataFrame, a Hugging Face dataset, or anything
    else that offers an Arrow stream.
    """
    if isinstance(rows, list):
        return Dataset._of(memory_split(encode_rows(rows)))
    from streamds.inspection.tables import read_into_memory

    return Dataset._of(read_into_memory(rows))
