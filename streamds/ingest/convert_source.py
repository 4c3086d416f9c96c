"""The way in: sorts what a user gives as a source into files and Python objects, converts both, and commits."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import nullcontext
from itertools import chain, islice
from types import GeneratorType
from typing import get_args

from streamds.arguments import one_of, whole_number
from streamds.concurrency.turns import taking_turns
from streamds.errors import StreamdsError
from streamds.ingest.conversion import Conversion, Summary
from streamds.ingest.convert_files import Engine, convert_files
from streamds.ingest.file_tasks import fingerprint
from streamds.ingest.manifest import find_entries, is_converted
from streamds.ingest.objects import as_source
from streamds.ingest.row_writer import RowWriter
from streamds.ingest.splits import check_split_name

ENGINES: tuple[Engine, ...] = get_args(Engine)


def convert_source(
    conversion: Conversion, source: object, split: str | None, workers: int | None, engine: str
) -> Summary:
    runs_on: Engine = one_of("engine", engine, ENGINES)
    if workers is not None:
        workers = whole_number("workers", workers)
    sources = {name: _listed(value) for name, value in _by_split(source, split).items()}
    files = {name: paths for name, value in sources.items() if (paths := _paths(value))}
    objects = {name: as_source(value) for name, value in sources.items() if name not in files}
    if objects and (conversion.mode == "sync" or engine == "ray"):
        wish = 'mode="sync"' if conversion.mode == "sync" else 'engine="ray"'
        raise StreamdsError(f"{wish} is for files, and this source is a Python object. Leave it out.")
    if conversion.subset is not None and not files:
        raise StreamdsError("subset= is for a folder or a repository with a dataset card, not for a Python object.")
    # Of the ranks of a node that all make this call, one converts. Nodes do it side by side, and commit the same.
    lock = os.path.join(tempfile.gettempdir(), f"streamds-{fingerprint(os.getuid(), conversion.store.url, files)}.lock")
    turn = taking_turns(lock, f"converting to {conversion.store.url}") if files else nullcontext(False)
    with turn as waited, conversion:
        if files:
            conversion.refresh()
        entries = [entry for name, paths in files.items() for entry in find_entries(conversion, name, paths)]
        may_be_done = conversion.mode == "create" or (waited and conversion.mode == "overwrite")
        if may_be_done and not objects and is_converted(conversion, entries):
            splits = list(dict.fromkeys(entry.unit.split for entry in entries))
            count = sum(entry.record["files"] for entry in entries)
            return Summary(conversion.destination.version, splits=splits, files_unchanged=count)
        if objects:
            conversion.claim([name or conversion.default_split for name in objects], chosen=None not in objects)
        if files:
            convert_files(conversion, entries, None not in files, workers, runs_on)
        for name, rows in objects.items():
            with RowWriter(conversion, name or conversion.default_split).writing() as writer:
                writer.write_source(rows)
        return conversion.commit()


def _by_split(source: object, split: str | None) -> dict[str | None, object]:
    if not isinstance(source, Mapping):
        return {split if split is None else check_split_name(split): source}
    if not source or any(map(_is_column, source.values())):
        raise StreamdsError(
            'A dict names the source of each split, as in {"train": "a.csv", "test": "b.csv"}. '
            "For a dict of columns give pyarrow.table(columns), and for one row [row]."
        )
    if split is not None:
        raise StreamdsError(f"This source names its own splits, so leave out split=, or give source[{split!r}].")
    # The keys of a Hugging Face DatasetDict may be ``Split`` objects, which have a ``_name``.
    return {check_split_name(str(name) if hasattr(name, "_name") else name): value for name, value in source.items()}


def _is_column(value: object) -> bool:
    """Whether a value in a dict of splits is rather a cell or a column, given by mistake."""
    if value is None or isinstance(value, int | float):
        return True
    if not isinstance(value, list | tuple) or not value or isinstance(value[0], Mapping | os.PathLike):
        return False
    return not isinstance(value[0], str) or not (os.path.exists(value[0]) or set(value[0]) & set("/*."))


def _listed(source: object) -> object:
    """A generator of paths, as ``Path.glob`` gives, made a list. Any other is left with all its items."""
    if not isinstance(source, GeneratorType | map | filter):
        return source
    first = list(islice(source, 1))
    return [*first, *source] if first and isinstance(first[0], os.PathLike) else chain(first, source)


def _paths(source: object) -> list[str] | None:
    if isinstance(source, str | os.PathLike):
        return [os.fspath(source)]
    if isinstance(source, list | tuple) and source and all(isinstance(item, str | os.PathLike) for item in source):
        return list(map(os.fspath, source))
    return None
