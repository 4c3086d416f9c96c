"""Folders in which a log says which files count: Delta, Iceberg, Hudi and Lance tables, and the output of Spark."""

import json
import posixpath
import re
from collections.abc import Iterable, Mapping

from streamds.errors import StreamdsError
from streamds.ingest.files import SourceFile

# For each kind of table, a pattern for a path in its log, and how to read its live rows.
_TABLES = {
    "a Delta": (r"_delta_log(/|$)", "deltalake.DeltaTable(url).to_pyarrow_dataset()"),
    "an Iceberg": (r"metadata/[^/]*\.metadata\.json(\.gz)?$", "pyiceberg's table.scan().to_arrow_batch_reader()"),
    "a Hudi": (r"\.hoodie(/|$|_partition_metadata)", "the batches of hudi's read_snapshot() as a pyarrow.Table"),
    "a Lance": (r"_versions/[^/]*\.manifest$|[^/]*\.lance$", "lance.dataset(url).scanner().to_reader()"),
}
_LOGS = {kind: re.compile(f"(^|/){pattern}", re.MULTILINE) for kind, (pattern, _) in _TABLES.items()}
_MARKER = re.compile(r"(.*)_(started|committed)_(\d+)")
_TRANSACTION = re.compile(r"-tid-(\d+)-")


def refuse_tables(paths: Iterable[str], place: str) -> None:
    """Raises if one of ``paths`` belongs to a table's log. Such a table keeps deleted rows beside the live ones."""
    listing = "\n".join(paths)
    for kind, log in _LOGS.items():
        if log.search(listing):
            raise StreamdsError(
                f"{place} has files of {kind} table, where only the log tells live rows from deleted ones. "
                f"Read the table with its own library, and give convert {_TABLES[kind][1]}."
            )


def uncommitted(files: Mapping[str, SourceFile]) -> set[str]:
    """The files that Spark has not committed, or has replaced since. On Databricks, markers beside them say so."""
    names = {name for name in files if "/_temporary/" in f"/{name}"}
    markers = [match for name in files if (match := _MARKER.fullmatch(name))]
    started = {match[3] for match in markers if match[2] == "started"}
    unfinished = started - {match[3] for match in markers if match[2] == "committed"}
    names |= {name for name in files if (match := _TRANSACTION.search(name)) and match[1] in unfinished}
    commits = [files[match[0]] for match in markers if match[2] == "committed"]
    if len({match[3] for match in markers}) > 1:  # One job alone has replaced nothing.
        for commit in commits:
            try:
                removed = json.loads(commit.read(256 << 20))["removed"]
                names |= {posixpath.join(posixpath.dirname(commit.name), name) for name in removed}
            except (ValueError, LookupError, TypeError):
                raise StreamdsError(f"{commit.url} is damaged, so it is unknown which files are current.") from None
    return names
