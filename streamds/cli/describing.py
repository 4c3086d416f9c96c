"""``info``, and the same description of the dataset that ``convert`` or ``index`` has made."""

import dataclasses
import math
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click
import pyarrow as pa

from streamds.arguments import describe_size
from streamds.cli import flags, shared
from streamds.display import count, paragraphs, table, type_name
from streamds.format import list_versions
from streamds.sources import SplitReader, read_split
from streamds.sources.opening import Opening
from streamds.storage import Store

if TYPE_CHECKING:
    from streamds.ingest.conversion import Summary

_MOST_LABELS = 40
_MOST_COLUMNS = 40  # In the summary of a conversion.


def _describe(url: str, version: int | str, readers: list[SplitReader]) -> dict[str, Any]:
    """The facts that ``--json`` prints, and from which the tables are made."""
    splits: dict[str, dict[str, object]] = {}
    for reader in readers:
        sizes = {"size": int(reader.stored_size), "unpacked": int(reader.shard_sizes.sum())}
        splits[reader.split] = {"rows": int(reader.num_rows), "shards": reader.file_count, **sizes}
        splits[reader.split] |= {} if reader.is_exact else {"estimated": True}
        splits[reader.split]["columns"] = {field.name: _column(reader, field) for field in reader.first_schema()}
    return {"url": url, "version": version, "splits": splits}


def _column(reader: SplitReader, field: pa.Field) -> dict[str, Any]:
    figures = reader.statistics[field.name]._asdict() if field.name in reader.statistics else {}
    known = {name: value for name, value in figures.items() if value is not None and math.isfinite(value)}
    labels = {"labels": list(reader.label_names[field.name])} if field.name in reader.label_names else {}
    return {"type": type_name(field.type), **labels, **known}


def _show(facts: dict[str, Any], heading: str, pieces: str = "shards", most_columns: int | None = None) -> None:
    shared.answer(facts, heading)
    if shared.wants_json():
        return
    sizes, shapes = [], dict[tuple[object, ...], str]()
    for name, split in facts["splits"].items():
        about = "about " if "estimated" in split else ""
        stored, unpacked = describe_size(split["size"]), describe_size(split["unpacked"])
        sizes.append([name, f"{about}{split['rows']:,}", f"{split['shards']:,}", stored, about + unpacked])
        if split["columns"]:
            shapes.setdefault(tuple((key, column["type"]) for key, column in split["columns"].items()), name)
    click.echo("\n" + table(["split", "rows", pieces, "stored", "unpacked"], sizes, numeric=range(1, 5)))
    for name in shapes.values():  # Splits that are alike are shown once.
        rows = [[key, column["type"], _values(column)] for key, column in facts["splits"][name]["columns"].items()]
        title = f"column ({name})" if len(sizes) > 1 else "column"
        click.echo("\n" + table([title, "type", "values"], rows[:most_columns]))
        if most_columns and len(rows) > most_columns:
            click.echo(f"... and {len(rows) - most_columns:,} more")


def _values(column: dict[str, Any]) -> str:
    """What the index knows of a column's values, in a few words."""
    parts = [f"{column[key]:,} {word}" for key, word in (("nulls", "missing"), ("nans", "NaN")) if column.get(key)]
    if "labels" in column:
        parts.append(f"{count(len(column['labels']), 'label')}: {', '.join(column['labels'][:_MOST_LABELS])}")
    elif "max_length" in column:
        kind = column["type"].partition("<")[0]
        unit = "characters" if kind == "string" else "bytes" if "binary" in kind else "items"
        parts.insert(0, f"{column['min_length']:,} to {column['max_length']:,} {unit}")
    elif "min" in column and "max" in column:
        ends = column["min"], column["max"]
        parts.insert(0, " to ".join(f"{end:.6g}" if isinstance(end, float) else str(end) for end in ends))
    return "; ".join(parts)


def report(store: Store, summary: "Summary", verb: str) -> None:
    splits = sorted(summary.splits, key=lambda split: split != "train")
    facts = _describe(store.url, summary.version, [read_split(store, split, summary.version) for split in splits])
    done = f"{verb} {count(summary.files_converted, 'file')}"
    done += f", kept {summary.files_unchanged:,}" if summary.files_unchanged else ""
    done += f", removed {summary.files_removed:,}" if summary.files_removed else ""
    done += f": {count(summary.rows_written, 'row')} in {summary.seconds:.1f} s" if summary.seconds else ""
    state = f"{done}.\n{store.url} is now" if summary.changed else f"Nothing changed.\n{store.url} is still"
    _show(dataclasses.asdict(summary) | facts, f"{state} at version {summary.version}.", most_columns=_MOST_COLUMNS)
    if summary.notes and not shared.wants_json():
        click.echo("\nNotes:")
        for note in summary.notes:
            click.echo(paragraphs(f"- {flags.reworded(click.get_current_context(), note)}", hang="  "))


@click.command()
@shared.dataset
@shared.any_split
@shared.subset
@shared.reading_options()
@click.option("--versions", is_flag=True, help="List the versions too.")
@shared.as_json
def info(versions: bool, **given: Any) -> None:
    """Show a dataset's splits, columns and sizes.

    Only the index is read. Other files are opened as by sds.open, which converts some formats into the cache.
    """
    first, *others = Opening(**given, reading=shared.reading()).readers()
    facts = _describe(first.url, first.version, [first, *others])
    if first.file_map is not None:
        if versions:
            raise click.UsageError("--versions is for a converted dataset.")
        how = f"converted into {first.copy_folder}" if first.copy_folder else "read in place"
        _show(facts, f"{first.url}, {how}" + (f", commit {first.version}" if first.version else ""), "files")
        return
    listed = list_versions(Store(given["url"], storage_options=given["storage_options"])) if versions else []
    if listed:
        facts["versions"] = [each._asdict() for each in listed]
    _show(facts, f"{first.url}, version {first.version}")
    if listed and not shared.wants_json():
        rows = []
        for number, modified, sizes in listed:
            held = ", ".join(f"{split} {count:,}" for split, count in sizes.items())
            rows.append([number, f"{datetime.fromtimestamp(modified):%Y-%m-%d %H:%M}", held])
        click.echo("\n" + table(["version", "written", "rows"], rows, numeric=[0]))
