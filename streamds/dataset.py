"""``Dataset``: a stream whose rows can be counted and reached by number, and the ways to get one."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, overload

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from streamds.arguments import column_names, whole_number
from streamds.columns.span import Span
from streamds.columns.values import MSGPACK
from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError
from streamds.execution.row_cache import RowCache
from streamds.execution.run import RowsByNumber
from streamds.habits import Splits, explain_arguments, explain_methods, refuse_unknown
from streamds.order.selection import Chosen, Selection, following
from streamds.recipe.indexing import indexed_source, positions, selected
from streamds.recipe.nodes import Source, sources_of, stages_of, with_sources
from streamds.recipe.stage import RowStage
from streamds.sources import SplitReader
from streamds.sources.memory import split_of_rows
from streamds.sources.opening import Opening, one_url, reading_names
from streamds.stages.concat import concatenated
from streamds.stages.holdout import checked_by
from streamds.stages.prompt.few_shot import ExampleSource
from streamds.storage import Cache, Retry
from streamds.storage.filesystems import as_url
from streamds.stream import Stream
from streamds.tables import ranking, splitting
from streamds.tables.column import Column
from streamds.tables.examples import guarded, guards_of, outside, pool_of, require_guarded_rest
from streamds.tables.rows import all_columns
from streamds.tables.scan import Scan

_SAMPLE_ROWS = 32


@explain_methods
class Dataset(Stream):
    """A stream that also has a length and rows by number. Verbs that keep rows one for one return a ``Dataset``.

    >>> import streamds as sds
    >>> ds = sds.from_rows([{"id": n} for n in range(10)])
    >>> len(ds), ds[-1], len(ds[2:5])
    (10, {'id': 9}, 3)
    """

    @classmethod
    def _of(cls, reader: SplitReader) -> Self:
        return cls._from(Source.of(reader))

    @property
    def split(self) -> str:
        """The name of this split, such as "train"."""
        return self._reader.split

    @property
    def splits(self) -> list[str]:
        """The names of all splits stored beside this one."""
        return list(self._reader.splits)

    @property
    def version(self) -> int | str:
        """The number of the stored version that is read. For files opened where they lie, the Hub's commit or 0."""
        return self._reader.version

    @property
    def num_rows(self) -> int:
        """The same as ``len(ds)``."""
        return len(self)

    @property
    def label_names(self) -> dict[str, list[str]]:
        """For each column of class numbers, the names of its classes."""
        return {column: list(names) for column, names in self._traits.label_names.items()}

    @cached_property
    def schema(self) -> pa.Schema:
        """The columns and their Arrow types. Those that verbs compute are judged by the first rows."""
        stored = self._reader.schema
        if isinstance(self._node, Source) or not len(self):
            return pa.schema(
                stored.field(name) if name in stored.names else pa.field(name, pa.null())
                for name in self._traits.columns
            )
        sample = self._take(np.arange(min(len(self), _SAMPLE_ROWS)))
        columns = [(name, sample.columns[name]) for name in sample.visible]
        return pa.schema([(name, column.type if isinstance(column, pa.Array) else MSGPACK) for name, column in columns])

    def permute(self, seed: int = 0) -> Self:
        """A true shuffle of row numbers, anew in each epoch, in constant memory: ``ds.permute(seed=0)``.

        Each row costs a whole block unless the data fits the block cache, so ``shuffle`` is far quicker on large data.
        A slice of the result keeps its rows in every epoch.
        """
        selection = self._source.selection.permuted(whole_number("seed", seed, None))
        return self._selecting(selection)

    def sort(self, column: str | Sequence[str], *, reverse: bool | Sequence[bool] = False) -> Self:
        """The rows in the order of a column of numbers, text or times, or of several. Nulls come last.

        Equal values keep their order. ``reverse`` may be a list, with a flag for each column. The columns are read
        now. The result costs as much to read as that of ``permute``.

        >>> import streamds as sds
        >>> list(sds.from_rows([{"n": 2}, {"n": None}, {"n": 1}]).sort("n")["n"])
        [1, 2, None]
        """
        dataset = self
        for name, falls in reversed(ranking.sort_keys(column, reverse)):
            dataset = dataset._choosing(partial(ranking.sorted_rows, dataset._scan(name, "sort"), len(self), falls))
        return dataset

    def deduplicate(self, columns: str | Sequence[str] | None = None) -> Self:
        """The first of the rows that are equal in these columns, by default in all. The columns are read now.

        >>> import streamds as sds
        >>> list(sds.from_rows([{"text": "a", "n": 1}, {"text": "a", "n": 2}]).deduplicate("text"))
        [{'text': 'a', 'n': 1}]
        """
        names = all_columns(self._recipe) if columns is None else column_names("deduplicate", columns)
        if len(self) and not names:
            raise StreamdsError("deduplicate needs at least one column to compare.")
        scans = [self._scan(name, "deduplicate") for name in names]
        return self._choosing(partial(ranking.first_rows, scans, len(self)))

    def train_test_split(
        self,
        test_size: float | None = None,
        seed: int = 0,
        *,
        train_size: float | None = None,
        by: str | Sequence[str] | None = None,
        stratify: str | None = None,
    ) -> dict[str, Self]:
        """Random ``train`` and ``test`` sets, each in this dataset's order. A size is a fraction or a number of rows.

        As in ``holdout``, a row's set follows its values, which are read now. Sizes are exact where groups allow.

        >>> import streamds as sds
        >>> {name: len(ds) for name, ds in sds.from_rows([{"n": n} for n in range(10)]).train_test_split(0.2).items()}
        {'train': 8, 'test': 2}

        Args:
            by: Rows that are equal in these columns stay in one set. By default, those that are equal in all.
            stratify: A column whose values are to have the same shares in both sets.
        """
        seed, paths = whole_number("seed", seed, None), checked_by("train_test_split", by, self._traits)
        for path in () if stratify is None else column_names("stratify", [stratify]):
            self._traits.require_path(path, "stratify")
        sets = splitting.split(self._recipe, test_size, train_size, seed, paths, stratify)
        whole = self._from(guarded(self._node, lambda prompt: outside(sets.test)), self._epoch)
        return Splits(train=whole._selecting(Selection((sets.train,))), test=whole._selecting(Selection((sets.test,))))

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
    @overload
    def __getitem__(self, index: str) -> Column: ...

    def __getitem__(self, index: Any) -> object:
        """A row for a number; a ``Dataset`` for a slice or a list of numbers; a ``Column`` for a name."""
        if isinstance(index, str):
            return super().__getitem__(index)
        if isinstance(index, slice) and index.start:
            require_guarded_rest(self._node)
        if isinstance(index, slice) or np.ndim(index):
            return self._from(*selected(self._recipe, index))._sliced(None)
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, object]]:
        """Several rows at once. A ``DataLoader`` calls this for each batch."""
        if not len(indices):
            return []
        rows = positions(indices, len(self), self._reader.url)
        if len(rows) > 1 and self._row_cache is not None:
            return self._row_cache.take(rows, self._take)
        return self._take(rows).rows()

    def _selecting(self, selection: Selection) -> Self:
        return self._from(with_sources(self._node, lambda _, source: replace(source, selection=selection)), self._epoch)

    def _choosing(self, find_rows: Callable[[], np.ndarray]) -> Self:
        def choose() -> Chosen:
            return self._source.selection.chosen(self._reader.num_rows, find_rows(), self._epoch)

        return self._selecting(Selection((following([self._source.selection], choose(), choose),)))

    def _scan(self, path: str, user: str) -> Scan:
        self._traits.require_path(path, user)
        return Scan(self._recipe, path, None)

    def _take(self, rows: np.ndarray) -> Span:
        """The rows with these numbers, after all stages. Pickling this method leaves the dataset's caches behind."""
        return self._rows_by_number.take(rows)

    @cached_property
    def _rows_by_number(self) -> RowsByNumber:
        return RowsByNumber(self._recipe)

    @cached_property
    def _row_cache(self) -> RowCache | None:
        # A user's function runs each time it is asked for: it may well be a random augmentation.
        if any(isinstance(stage, RowStage) and stage.runs_user_code for stage in stages_of(self._node)):
            return None
        return RowCache(len(self), self._source.row_size)

    @cached_property
    def _source(self) -> Source:
        return sources_of(self._node)[""]

    @cached_property
    def _count(self) -> int:
        return self._source.count

    @property
    def _reader(self) -> SplitReader:
        return self._source.reader


@explain_arguments
def concat(datasets: Sequence[Dataset]) -> Dataset:
    """The rows of several datasets, one after another. None is copied, and each keeps its own columns and stages.

    >>> import streamds as sds
    >>> list(sds.concat([sds.from_rows([{"n": 1}]), sds.from_rows([{"m": 2}]).rename(m="n")]))
    [{'n': 1}, {'n': 2}]
    """
    if not isinstance(datasets, list | tuple) or not datasets:
        raise StreamdsError("concat takes a list of one or more datasets, as in concat([train, extra]).")
    for number, dataset in enumerate(datasets):
        if not isinstance(dataset, Dataset):
            raise StreamdsError(
                f"concat needs rows by number, but item {number} is a {type(dataset).__name__}, not a Dataset. Put "
                "concat before shuffle and filter, or join streams with sds.mix."
            )
    if len({dataset._epoch for dataset in datasets}) > 1:
        raise StreamdsError("The datasets to join are at different epochs. Call at_epoch on the result instead.")
    filled = [dataset._recipe for dataset in datasets if dataset] or [datasets[0]._recipe]
    return Dataset._from(concatenated(filled), filled[0].epoch)


def example_source(stream: Stream, examples: Stream | None, shots: int | None) -> ExampleSource | None:
    """What ``stream.prompt(examples=, shots=)`` draws few-shot examples from, if it shows any."""
    if shots is None:
        if examples is not None:
            raise StreamdsError("prompt was given examples. Say how many to show in each prompt, as in shots=4.")
        return None
    given = stream if examples is None else examples
    pool = pool_of(given._node, examples is not None) if isinstance(given, Stream) else None
    if pool is None or (source := indexed_source(pool)) is None:
        raise StreamdsError(
            f"Examples are drawn by row number, which takes a Dataset, not a {type(given).__name__}. Pass "
            "examples=sds.from_rows([...]), or call in_memory() on the stream to draw from."
        )
    if not source.count:
        raise StreamdsError("The dataset to draw examples from has no rows.")
    guards = guards_of(stream._node, source) + ([] if examples is None else guards_of(examples._node, source))
    take = Dataset._from(pool, given._epoch)._take
    return ExampleSource(take, pool, tuple(guards), is_own=given is stream)


@explain_arguments
def open(
    url: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    split: str | None = None,
    subset: str | None = None,
    columns: str | Sequence[str] | None = None,
    version: int | None = None,
    storage_options: dict[str, Any] | None = None,
    cache: Cache | str | os.PathLike[str] | bool | None = None,
    retry: Retry | None = None,
    allow_outside: bool = False,
    **reading: Any,
) -> Dataset | Stream:
    """Open a dataset, or any files that ``convert`` reads: ``sds.open("s3://lab/reviews", split="validation")``.

    ``url`` may also be a file, a list of files, a glob, a folder or a repository of the Hub:
    ``sds.open("hf://datasets/owner/name", subset="en")``. Parquet, JSON Lines and WebDataset tars are read where they
    lie. Other formats are converted into the disk cache, up to 8 GB, and again only when the files change.
    JSON Lines and tars give a ``Stream``, since their rows cannot be counted without reading them. All else gives a
    ``Dataset``.

    Args:
        split: By default the only split, else ``train``.
        subset: A config of the dataset card. By default the one that the card makes the default.
        columns: Read only these.
        version: Of a converted dataset. By default the newest.
        storage_options: For fsspec: credentials, an endpoint and so on.
        cache: Keep fetched blocks on disk: a folder, ``Cache(folder, limit=)``, or True for the default folder.
            Converted copies go there too. With False, none is made.
        retry: How long and how often to try again after a network fault.
        allow_outside: Let the index or the rows name files outside the dataset's folder.
        **reading: As for ``convert``: ``rename``, ``types``, ``labels``, ``format``, ``encoding`` and so on.
    """
    if reading:
        refuse_unknown(open, reading, reading_names())
    names = None if columns is None else column_names("columns", columns)
    given = {name: value for name, value in reading.items() if value is not None}
    opening = Opening(one_url(url), split, subset, names, version, storage_options, cache, retry, allow_outside, given)
    reader = opening.reader()
    return (Dataset if reader.is_exact else Stream)._from(Source.of(reader, names, allow_outside))


@explain_arguments
def open_tokens(
    url: str | os.PathLike[str],
    dtype: DTypeLike | None = None,
    length: int | None = None,
    offset: int = 0,
    *,
    split: str | None = None,
    storage_options: dict[str, Any] | None = None,
    cache: Cache | str | os.PathLike[str] | bool | None = None,
    retry: Retry | None = None,
) -> Dataset:
    """A dataset of ``input_ids``, read where they lie: ``sds.open_tokens("s3://lab/pile_text_document.idx")``.

    ``url`` is a file, a glob or a folder. Megatron's ``.idx`` and ``.bin`` give a row for each document. A flat file or
    an ``.npy`` gives rows of ``length``, and a shorter last one. The keywords are those of ``open``.

    Args:
        dtype: The type of the ids in a file that has no header, such as ``"uint16"``.
        length: The ids in a row. By default the width of an array that has two dimensions.
        offset: The bytes to skip at the start of each flat file.
    """
    from streamds.sources.token_files import TokenOptions

    options = TokenOptions.of(dtype, length, offset)
    opening = Opening(as_url(url), split, storage_options=storage_options, cache=cache, retry=retry, tokens=options)
    return Dataset._of(opening.reader())


@explain_arguments
def from_rows(rows: object) -> Dataset:
    """A dataset in memory, with no files: ``sds.from_rows([{"text": "Hi", "label": 1}])``.

    ``rows`` is an iterable of dicts, an Arrow table, a pandas or Polars DataFrame, a Hugging Face dataset, or anything
    else that offers an Arrow stream. A PIL image is kept as the bytes of a lossless file, which ``decode`` reads.
    """
    if isinstance(rows, list):
        return Dataset._from(Source.of(split_of_rows(rows), allow_outside=True))
    from streamds.tables.frames import read_into_memory, saved_rows

    if isinstance(rows, Stream):  # The paths in a stream's rows are no more to be trusted than before.
        source = Source.of(read_into_memory(saved_rows(rows._recipe)))
        return Dataset._from(replace(source, traits=replace(source.traits, folders=rows._traits.folders)))
    return Dataset._from(Source.of(read_into_memory(rows), allow_outside=True))
