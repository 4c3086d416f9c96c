"""Making datasets: ``convert`` for a whole source, ``index`` for Parquet in place, ``Writer`` for a row at a time."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Self

from streamds.arguments import one_of
from streamds.errors import StreamdsError, notice
from streamds.storage.filesystems import as_url

if TYPE_CHECKING:
    from streamds.dataset import Dataset
    from streamds.ingest.conversion import Summary
    from streamds.ingest.row_writer import RowWriter

Location = str | os.PathLike[str]


def convert(
    source: object,
    dest: Location,
    *,
    split: str | None = None,
    subset: str | None = None,
    mode: str = "create",
    columns: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    types: Mapping[str, object] | None = None,
    labels: Mapping[str, Sequence[str] | None] | Sequence[str] | None = None,
    shuffle: bool = False,
    seed: int = 0,
    rejects: Location | None = None,
    block_size: int | str | None = None,
    block_rows: int | None = None,
    shard_size: int | str | None = None,
    compression_level: int | None = None,
    workers: int | None = None,
    engine: str = "local",
    storage_options: dict[str, Any] | None = None,
    progress: bool | None = None,
    **reading: Any,
) -> "Dataset":
    """Write ``source`` as a dataset at ``dest``, with no value changed, and return it.

    Args:
        source: A path, glob, folder or URL, or a list of them; an iterable of dicts; a pandas, Polars or Arrow table;
            a Hugging Face dataset; or a dict from split names to any of these.
        dest: A folder or URL. It changes only if the whole conversion succeeds.
        split: The one split to take, or a name for a source of one split. By default the card or the names say.
        subset: For a repository or a folder with a dataset card, the config to convert. By default the card's default.
        mode: "create" refuses a split that holds other data, "append" adds rows or new files to it, and "overwrite"
            replaces it. "sync" converts the files that were added or edited, and drops the rows of removed ones.
        columns: The columns to keep, in order.
        rename: New names, as ``{"sentence": "text"}``.
        types: Types to cast to, as ``{"id": "string", "score": "float32"}``.
        labels: Class names, as ``{"label": ["no", "yes"]}``; or just ``["label"]``, to find them in the data.
        shuffle: Store the rows in a random order, fixed by ``seed``. Worth it for a source that is sorted.
        rejects: A JSON Lines file for bad rows. Without one, the first bad row is an error.
        block_size: The bytes in a block before compression, as a number or as "256KiB", the default.
        block_rows: The most rows in a block: 1,024 by default.
        shard_size: The most bytes in a shard before compression: "64MiB" by default.
        compression_level: Of zstd: 1 by default.
        workers: The processes that convert files: by default, all cores that the input can keep busy.
        engine: "local", or "ray" to convert files on a Ray cluster.
        storage_options: For fsspec: credentials, an endpoint and so on; or one dict a scheme, as ``{"s3": {...}}``.
        progress: Whether to show a progress bar: by default, on a terminal and in a notebook.
        **reading: How to read files, where what is detected is wrong: ``format``, ``encoding``, ``header`` and so on.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     convert([{"text": "good", "label": "yes"}], folder, labels={"label": ["no", "yes"]})[0]
    {'text': 'good', 'label': 1}
    """
    from streamds.ingest.conversion import Conversion
    from streamds.ingest.convert_source import convert_source
    from streamds.ingest.settings import Settings
    from streamds.loading.ranks import in_job

    changes: dict[str, Any] = {"columns": columns, "rename": rename, "types": types, "labels": labels}
    sizes: dict[str, Any] = {"block_size": block_size, "block_rows": block_rows, "shard_size": shard_size}
    settings = Settings.of(
        shuffle=shuffle, seed=seed, compression_level=compression_level, **changes, **sizes, **reading
    )
    conversion = Conversion(
        dest, mode, settings, subset=subset, rejects=rejects, storage_options=storage_options, progress=progress
    )
    # Rows from Python must be read to be compared with those that another rank has stored.
    conversion.destination.may_repeat = in_job()
    summary = convert_source(conversion, _without_streams(source), split, workers, engine)
    return _finished(conversion.dest, summary, conversion.options_for(conversion.dest))


def index(
    source: Location,
    dest: Location | None = None,
    *,
    split: str | None = None,
    subset: str | None = None,
    storage_options: dict[str, Any] | None = None,
    progress: bool | None = None,
) -> "Dataset":
    """Write an index of Parquet files, which stay where they lie, and return the dataset.

    Each file is read once. The index then has its hashes and statistics, so ``open`` need not list or read anything
    else. Run it again to take in files that were added or changed.

    Args:
        source: A file, glob, folder or repository of Parquet files.
        dest: Where the index goes: by default, into the files' folder. If the files lie outside it, ``open`` needs
            ``allow_outside=True``.
        split: The one split to take, or a name for a source of one split. By default the card or the names say.
        subset: For a repository or a folder with a dataset card, the config to index. By default the card's default.
        storage_options: For fsspec: credentials, an endpoint and so on.
        progress: Whether to show a progress bar: by default, on a terminal and in a notebook.

    >>> import tempfile, pyarrow as pa, pyarrow.parquet as pq
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pq.write_to_dataset(pa.table({"text": ["hi"], "lang": ["en"]}), folder, partition_cols=["lang"])
    ...     index(folder)[0]
    {'text': 'hi', 'lang': 'en'}
    """
    from streamds.ingest.indexing import index_files

    given = None if dest is None else as_url(dest, "dest")
    url, summary = index_files(as_url(source, "source"), given, split, subset, storage_options, progress)
    return _finished(url, summary, storage_options, allow_outside=True)


class Writer:
    """Writes a dataset a row at a time, in bounded memory. Nothing is visible until the ``with`` block ends cleanly.

    ``options`` are those of ``convert`` for columns, labels, shuffling and sizes.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with Writer(folder) as writer:
    ...         writer.write({"text": "one row"})
    ...     len(writer.dataset)
    1
    """

    def __init__(
        self,
        dest: Location,
        *,
        split: str | None = None,
        mode: str = "create",
        rejects: Location | None = None,
        storage_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        from streamds.ingest.conversion import Conversion
        from streamds.ingest.settings import Settings

        mode = one_of("mode", mode, ("create", "append", "overwrite"))
        conversion = Conversion(dest, mode, Settings.of(**options), rejects=rejects, storage_options=storage_options)
        conversion.claim([conversion.default_split if split is None else split], chosen=split is not None)
        self._conversion = conversion
        self._block: AbstractContextManager[None] | None = None
        self._rows: RowWriter | None = None
        self._dataset: Dataset | None = None

    def __enter__(self) -> Self:
        if self._block is not None:
            raise StreamdsError('A Writer writes once. Make another, with mode="append" to add rows.')
        self._block = self._writing()
        self._block.__enter__()
        return self

    def write(self, row: Mapping[str, object]) -> None:
        """Add one row: a dict of text, bytes, numbers, dates, lists, dicts or NumPy arrays."""
        if self._rows is None:
            raise StreamdsError("A Writer takes rows only inside its block: `with Writer(dest) as writer:`.")
        self._rows.write_row(row)

    def __exit__(self, *exception: Any) -> None:
        self._rows = None
        if self._block is not None:
            self._block.__exit__(*exception)

    @property
    def dataset(self) -> "Dataset":
        """The split as it was committed."""
        if self._dataset is None:
            raise StreamdsError("There is no dataset until the Writer's block has ended cleanly.")
        return self._dataset

    @contextmanager
    def _writing(self) -> Iterator[None]:
        from streamds.ingest.row_writer import RowWriter

        with self._conversion as conversion:
            with RowWriter(conversion, conversion.summary.splits[0]).writing() as self._rows:
                yield
            summary = conversion.commit()
        self._dataset = _finished(conversion.dest, summary, conversion.options_for(conversion.dest))


def _without_streams(source: object) -> object:
    """The source with each of our own streams as its rows, since conversion knows nothing of streams."""
    from streamds.recipe.mixture import TASK, require_one_numbering
    from streamds.stream import Stream
    from streamds.tables.frames import saved_rows

    def plain(value: object) -> object:
        if not isinstance(value, Stream):
            return value
        rows, traits = saved_rows(value._recipe), value._traits
        require_one_numbering(traits, traits.columns, TASK in traits.columns)
        return rows

    return {split: plain(value) for split, value in source.items()} if isinstance(source, Mapping) else plain(source)


def _finished(url: str, summary: "Summary", options: dict[str, Any] | None, allow_outside: bool = False) -> "Dataset":
    """Tells the user what was assumed, and opens what was written."""
    from streamds.dataset import Dataset
    from streamds.sources import open_split

    for note in summary.notes:
        notice(note)
    split = "train" if "train" in summary.splits else summary.splits[0]
    reader = open_split(url, split=split, version=summary.version, storage_options=options, allow_outside=allow_outside)
    return Dataset._of(reader)
