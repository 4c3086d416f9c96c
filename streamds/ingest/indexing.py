"""Making Parquet files a dataset where they lie."""

import posixpath
from collections.abc import Sequence

from fsspec import AbstractFileSystem

from streamds.concurrency.ordered import in_threads
from streamds.errors import StreamdsError
from streamds.format import Contents, Destination, Shard
from streamds.format.parquet_shards import index_parquet
from streamds.ingest.conversion import Summary
from streamds.ingest.data_files import find_data
from streamds.ingest.file_tasks import fingerprint, inspect_unit
from streamds.ingest.files import SourceFile
from streamds.ingest.progress import ProgressBar
from streamds.ingest.readers.base import Unit, reader_for
from streamds.ingest.readers.options import ReadOptions
from streamds.ingest.splits import check_split_name
from streamds.storage import Store, filesystem, redact

_TABLES = 2  # It rises when tables come to hold more, so that a file is indexed again although it has not changed.


def index_files(
    source: str,
    dest: str | None,
    split: str | None,
    subset: str | None,
    storage_options: dict[str, object] | None,
    progress: bool | None,
) -> tuple[str, Summary]:
    """Where the dataset is, and what was done. Files that an earlier run saw as they are now are not read again."""
    chosen = split if split is None else check_split_name(split)
    options = ReadOptions(format="parquet")
    data = find_data([source], lambda _: storage_options, subset=subset, reading=options, split=chosen, only="parquet")
    units = data.units
    if any(unit.files[0].member for unit in units):
        raise StreamdsError(f"The files of {redact(source)} are in a zip archive, so cannot be indexed. Use convert.")
    if dest is None and data.commit:
        raise StreamdsError(f"Name a folder for the index of {redact(source)}. To read it with no index, use open.")
    dest = dest or data.root
    store = Store(dest, storage_options=storage_options, allow_outside=True)
    destination = Destination(store, "overwrite")
    earlier = {name: contents for name in destination.splits if (contents := destination.contents(name))}
    known = {shard.get("indexed"): shard for contents in earlier.values() for shard in contents.shards}
    converted = {name for name, old in earlier.items() if not all("indexed" in shard for shard in old.shards)}
    if clashes := sorted(converted.intersection(map(check_split_name, data.splits))):
        raise StreamdsError(f"The split {clashes[0]!r} of {store.url} holds converted rows, which this would replace.")

    fs, root = filesystem(dest, storage_options)
    summary = Summary(splits=list(data.splits), notes=data.notes)
    paths = {unit.name: _path(unit.files[0], fs, root) for unit in units}

    def index(unit: Unit) -> tuple[Shard | None, bool]:
        file = unit.files[0]
        stamp = file.stamp and fingerprint(_TABLES, paths[unit.name], unit.name, file.size, file.stamp, unit.details)
        if stamp and stamp in known:
            return known[stamp], False
        shard = index_parquet(store, paths[unit.name], unit.name, unit.details.get("constants"))
        if shard is not None:
            findings = inspect_unit(reader_for(unit, options, {}))
            shard |= {"indexed": stamp, "unit": unit.name, "labels": findings.get("labels", {})}
            if "features" in findings:
                shard["features"] = findings["features"]
        return shard, True

    shards: dict[str, list[Shard]] = {name: [] for name in data.splits}
    with ProgressBar(progress, "Indexing", sum(unit.size for unit in units)) as bar:
        for unit, (shard, fresh) in zip(units, in_threads(index, units, 4, ahead=64), strict=True):
            if shard:
                shards[unit.split].append(shard)
            summary.files_converted += fresh
            summary.files_unchanged += not fresh
            bar.advance(unit.size)
    changes: dict[str, Contents | None] = {} if split else dict.fromkeys(set(earlier) - converted)
    changes |= {name: _contents(listed) for name, listed in shards.items()}
    before = destination.version
    summary.version = destination.commit(changes)
    summary.changed = summary.version != before
    if any("://" in path for path in paths.values()):
        summary.notes.append("The files lie outside the dataset's folder, so open it with allow_outside=True.")
    return dest, summary


def _path(file: SourceFile, fs: AbstractFileSystem, root: str) -> str:
    """Relative where it can be, so that the folder can be moved as a whole."""
    inside = file.fs.protocol == fs.protocol and file.path.startswith(f"{root.rstrip('/')}/")
    return posixpath.relpath(file.path, root) if inside else file.fs.unstrip_protocol(file.path)


def _contents(shards: list[Shard]) -> Contents:
    labels: dict[str, Sequence[str]] = {}
    for column, names in (pair for shard in shards for pair in shard["labels"].items()):
        if labels.setdefault(column, names) != names:
            raise StreamdsError(f"The files number the classes of {column!r} differently. Use convert.")
    return Contents(shards, labels, features=dict(pair for each in shards for pair in each.get("features", {}).items()))
