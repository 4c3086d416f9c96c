"""What ``info`` says of a dataset, and ``convert`` and ``index`` of the one that they made."""

import dataclasses
import json
from typing import TYPE_CHECKING, Any

import click

from streamds.arguments import describe_size
from streamds.format import SplitReader, read_split
from streamds.format.versions import require_index
from streamds.inspection.terminal import count, paragraphs, table, type_name
from streamds.storage import Store

if TYPE_CHECKING:
    from streamds.ingest.conversion import Summary

_MOST_COLUMNS = 40  # In the summary of a conversion.


def describe(store: Store, version: int | None, splits: list[str] | None) -> dict[str, Any]:
    """The facts that ``--json`` prints, and of which ``show_tables`` makes its tables."""
    index = require_index(store, version)
    readers = [read_split(store, name, index.version) for name in splits or index.entries]
    readers.sort(key=lambda reader: reader.split != "train")
    return {"url": store.url, "version": index.version, "splits": {r.split: _describe_split(r) for r in readers}}


def show_tables(splits: dict[str, Any], most_columns: int | None = None) -> None:
    rows = [
        [name, f"{split['rows']:,}", f"{split['shards']:,}", *map(describe_size, (split["size"], split["unpacked"]))]
        for name, split in splits.items()
    ]
    click.echo("\n" + table(["split", "rows", "shards", "stored", "unpacked"], rows, numeric=range(1, 5)))
    shown = []
    for name, split in splits.items():
        shape = [(key, column["type"]) for key, column in split["columns"].items()]
        if not shape or shape in shown:  # Splits that are alike are shown once.
            continue
        shown.append(shape)
        rows = [[key, column["type"], _values(column)] for key, column in split["columns"].items()][:most_columns]
        click.echo("\n" + table([f"column ({name})" if len(splits) > 1 else "column", "type", "values"], rows))
        if len(rows) < len(shape):
            click.echo(f"... and {len(shape) - len(rows):,} more")


def report(store: Store, summary: "Summary", verb: str, as_json: bool) -> None:
    facts = describe(store, summary.version, summary.splits)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(summary) | facts, indent=2))
        return
    done = [f"{verb} {count(summary.files_converted, 'file')}"]
    done += [f"kept {summary.files_unchanged:,}"] if summary.files_unchanged else []
    done += [f"removed {summary.files_removed:,}"] if summary.files_removed else []
    rows = f": {count(summary.rows_written, 'row')} in {summary.seconds:.1f} s" if summary.seconds else ""
    state = f"{store.url} is {'now' if summary.changed else 'still'} at version {summary.version}."
    click.echo(paragraphs(f"{', '.join(done)}{rows}.\n{state}" if summary.changed else f"Nothing changed.\n{state}"))
    show_tables(facts["splits"], _MOST_COLUMNS)
    if summary.notes:
        click.echo("\nNotes:")
        for note in summary.notes:
            click.echo(paragraphs(f"- {note}", hang="  "))


def _describe_split(reader: SplitReader) -> dict[str, Any]:
    columns = {}
    for field in reader.schema:
        figures = reader.statistics[field.name]._asdict() if field.name in reader.statistics else {}
        known = {name: value for name, value in figures.items() if value is not None and abs(value) < float("inf")}
        labels = {"labels": list(reader.label_names[field.name])} if field.name in reader.label_names else {}
        columns[field.name] = {"type": type_name(field.type), **labels, **known}
    sizes = {"size": int(reader.stored_size), "unpacked": int(reader.shard_sizes.sum())}
    return {"rows": int(reader.num_rows), "shards": len(reader.shard_rows), **sizes, "columns": columns}


def _values(column: dict[str, Any]) -> str:
    parts = [f"{column[key]:,} {word}" for key, word in (("nulls", "missing"), ("nans", "NaN")) if column.get(key)]
    if "labels" in column:
        parts.append(f"{count(len(column['labels']), 'label')}: {', '.join(column['labels'][:40])}")
    elif "max_length" in column:
        unit = "characters" if column["type"] == "string" else "bytes" if "binary" in column["type"][:20] else "items"
        parts.insert(0, f"{column['min_length']:,} to {column['max_length']:,} {unit}")
    elif "min" in column and "max" in column:
        low, high = (f"{value:.6g}" if isinstance(value, float) else value for value in (column["min"], column["max"]))
        parts.insert(0, f"{low} to {high}")
    return "; ".join(parts)
