"""The way in: from whatever a user gives as a source to a committed version."""

import os
from collections.abc import Mapping
from itertools import chain, islice
from types import GeneratorType
from typing import Any

from streamds.arguments import one_of, whole_number
from streamds.errors import StreamdsError
from streamds.ingest.conversion import Conversion, Summary
from streamds.ingest.objects import as_source
from streamds.ingest.planning import convert_files
from streamds.ingest.sink import Sink
from streamds.ingest.splits import check_split_name

ENGINES = ("local", "ray")


def convert_source(conversion: Conversion, source: Any, split: str | None, workers: int | None, engine: str) -> Summary:
    one_of("engine", engine, ENGINES)
    if workers is not None:
        workers = whole_number("workers", workers)
    sources = {name: _listed(value) for name, value in _by_split(source, split).items()}
    files = {name: paths for name, value in sources.items() if (paths := _paths(value))}
    objects = {name: as_source(value) for name, value in sources.items() if name not in files}
    if objects and (conversion.mode == "sync" or engine == "ray"):
        wish = 'mode="sync"' if conversion.mode == "sync" else 'engine="ray"'
        raise StreamdsError(f"{wish} is for files, and this source is a Python object. Leave it out.")
    with conversion:
        if objects:
            conversion.claim([name or conversion.default_split for name in objects], chosen=None not in objects)
        if files:
            convert_files(conversion, files, workers, engine)
        for name, rows in objects.items():
            with Sink(conversion, name or conversion.default_split) as sink:
                sink.write_source(rows)
        return conversion.commit()


def _by_split(source: Any, split: str | None) -> dict[str | None, Any]:
    if not isinstance(source, Mapping):
        return {split if split is None else check_split_name(split): source}
    if not source or any(map(_is_column, source.values())):
        raise StreamdsError(
            'A dict names the source of each split, as in {"train": "a.csv", "test": "b.csv"}. '
            "For a dict of columns give pyarrow.table(columns), and for one row [row]."
        )
    if split is not None:
        raise StreamdsError(f"This source names its own splits, so leave out split=, or give source[{split!r}].")
    return {check_split_name(str(name) if hasattr(name, "_name") else name): value for name, value in source.items()}


def _is_column(value: Any) -> bool:
    if value is None or isinstance(value, int | float):
        return True
    if not isinstance(value, list | tuple) or not value or isinstance(value[0], Mapping | os.PathLike):
        return False
    return not isinstance(value[0], str) or not (os.path.exists(value[0]) or set(value[0]) & set("/*."))


def _listed(source: Any) -> Any:
    """A generator of paths, as ``Path.glob`` gives, made a list. Any other is left with all its items."""
    if not isinstance(source, GeneratorType | map | filter):
        return source
    first = list(islice(source, 1))
    return [*first, *source] if first and isinstance(first[0], os.PathLike) else chain(first, source)


def _paths(source: Any) -> list[Any] | None:
    if isinstance(source, str | os.PathLike):
        return [source]
    if isinstance(source, list | tuple) and source and all(isinstance(item, str | os.PathLike) for item in source):
        return list(source)
    return None
