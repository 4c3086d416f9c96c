"""Making Parquet files a dataset where they lie."""

import posixpath
from concurrent.futures import ThreadPoolExecutor

from fsspec import AbstractFileSystem

from streamds.errors import StreamdsError
from streamds.format import Contents, Destination, Shard
from streamds.format.parquet import index_parquet
from streamds.format.shards import unpack_schema
from streamds.ingest.conversion import Summary
from streamds.ingest.file_tasks import fingerprint
from streamds.ingest.files import SourceFile, suffix_of
from streamds.ingest.finding import find_files
from streamds.ingest.progress import ProgressBar
from streamds.ingest.readers.base import Unit, reader_for
from streamds.ingest.readers.layouts import find_units
from streamds.ingest.readers.options import ReadOptions
from streamds.ingest.splits import DEFAULT_SPLIT, assign_splits, check_split_name
from streamds.storage import Store, filesystem, redact


def index_files(
    source: str, dest: str | None, split: str | None, storage_options: dict[str, object] | None, progress: bool | None
) -> tuple[str, Summary]:
    """Where the dataset is, and what was done. Files that an earlier run saw as they are now are not read again."""
    found = find_files([source], lambda _: storage_options)
    files = [f for f in found.files if found.named or suffix_of(f.name) in (".parquet", ".pq", ".parq")]
    if not files or any(file.member for file in files):
        raise StreamdsError(f"{redact(source)} has no Parquet files to index. For other formats, use convert.")
    units, _ = find_units(files, ReadOptions(format="parquet"), named=True)
    dest = dest or files[0].fs.unstrip_protocol(found.root)
    store = Store(dest, storage_options=storage_options, allow_outside=True)
    destination = Destination(store, "overwrite")
    earlier = {name: contents for name in destination.splits if (contents := destination.contents(name))}
    known = {shard.get("indexed"): shard for contents in earlier.values() for shard in contents.shards}
    names = assign_splits(unit.name for unit in units)
    splits = [check_split_name(split or names[unit.name] or DEFAULT_SPLIT) for unit in units]
    converted = {name for name, old in earlier.items() if not all("indexed" in shard for shard in old.shards)}
    if clashes := sorted(converted.intersection(splits)):
        raise StreamdsError(f"The split {clashes[0]!r} of {store.url} holds converted rows, which this would replace.")

    fs, root = filesystem(dest, storage_options)
    summary = Summary(splits=list(dict.fromkeys(splits)))
    paths = {unit.name: _path(unit.files[0], fs, root) for unit in units}

    def index(unit: Unit) -> tuple[Shard | None, bool]:
        file = unit.files[0]
        stamp = file.stamp and fingerprint(paths[unit.name], unit.name, file.size, file.stamp)
        if stamp and stamp in known:
            return known[stamp], False
        shard = index_parquet(store, paths[unit.name], unit.name)
        reader = reader_for(unit, ReadOptions(), {})
        reader.inspect()
        if shard is not None:
            shard |= {"indexed": stamp, "unit": unit.name, "labels": reader.findings.get("labels", {})}
        return shard, True

    shards: dict[str, list[Shard]] = {name: [] for name in splits}
    with ThreadPoolExecutor(4) as threads, ProgressBar(progress, "Indexing", sum(file.size for file in files)) as bar:
        for name, unit, (shard, fresh) in zip(splits, units, threads.map(index, units), strict=True):
            if shard:
                shards[name].append(shard)
            summary.files_converted += fresh
            summary.files_unchanged += not fresh
            bar.advance(unit.size)
    changes: dict[str, Contents | None] = {} if split else dict.fromkeys(set(earlier) - converted)
    changes |= {name: Contents(listed, _labels(listed)) for name, listed in shards.items()}
    before = destination.version
    summary.version = destination.commit(changes)
    summary.changed = summary.version != before
    stored = {name for listed in shards.values() for shard in listed for name in unpack_schema(shard["schema"]).names}
    if lost := {name for unit in units for name in unit.details.get("constants", ())} - stored:
        summary.notes.append(
            f"Left out, as only the names of folders hold them: {', '.join(sorted(lost))} (convert makes them columns)"
        )
    if any("://" in path for path in paths.values()):
        summary.notes.append("The files lie outside the dataset's folder, so open it with allow_outside=True.")
    return dest, summary


def _path(file: SourceFile, fs: AbstractFileSystem, root: str) -> str:
    """Relative where it can be, so that the folder can be moved as a whole."""
    inside = file.fs.protocol == fs.protocol and file.path.startswith(f"{root.rstrip('/')}/")
    path = posixpath.relpath(file.path, root) if inside else file.fs.unstrip_protocol(file.path)
    if redact(path) != path:
        raise StreamdsError(f"{file.url} holds credentials, which the index would store. Use storage options.")
    return path


def _labels(shards: list[Shard]) -> dict[str, list[str]]:
    labels: dict[str, list[str]] = {}
    for shard in shards:
        for column, names in shard["labels"].items():
            if labels.setdefault(column, names) != names:
                raise StreamdsError(f"The files number the classes of {column!r} differently. Use convert.")
    return labels
