"""``info``, and the same description of the dataset that ``convert`` or ``index`` has made."""

import dataclasses
import json
import math
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from streamds.arguments import describe_size
from streamds.cli import flags, shared
from streamds.display.terminal import count, paragraphs, table, type_name
from streamds.format import ColumnStatistics, list_versions
from streamds.sources import SplitReader, read_split
from streamds.sources.opening import Opening
from streamds.storage import Store

if TYPE_CHECKING:
    from streamds.ingest.conversion import Summary

_MOST_LABELS = 40
_MOST_COLUMNS = 40  # In the summary of a conversion.


def _describe(url: str, version: int | str, readers: list[SplitReader]) -> dict[str, object]:
    """The facts that ``--json`` prints."""
    return {"url": url, "version": version, "splits": {each.split: _describe_split(each) for each in readers}}


def _show_tables(readers: list[SplitReader], most_columns: int | None = None) -> None:
    rows = []
    for reader in readers:
        stored, unpacked = map(describe_size, (int(reader.stored_size), int(reader.shard_sizes.sum())))
        about = "" if reader.is_exact else "about "
        rows.append([reader.split, f"{about}{reader.num_rows:,}", f"{reader.file_count:,}", stored, about + unpacked])
    pieces = "shards" if all(reader.file_map is None for reader in readers) else "files"
    click.echo("\n" + table(["split", "rows", pieces, "stored", "unpacked"], rows, numeric=range(1, 5)))
    shown = []
    for reader in readers:
        shape = [(field.name, type_name(field.type)) for field in reader.first_schema()]
        if not shape or shape in shown:  # Splits that are alike are shown once.
            continue
        shown.append(shape)
        rows = [[name, kind, _values(reader, name, kind)] for name, kind in shape[:most_columns]]
        title = f"column ({reader.split})" if len(readers) > 1 else "column"
        click.echo("\n" + table([title, "type", "values"], rows))
        if len(rows) < len(shape):
            click.echo(f"... and {len(shape) - len(rows):,} more")


def report(store: Store, summary: "Summary", verb: str, as_json: bool) -> None:
    splits = sorted(summary.splits, key=lambda split: split != "train")
    readers: list[SplitReader] = [read_split(store, split, summary.version) for split in splits]
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(summary) | _describe(store.url, summary.version, readers), indent=2))
        return
    done = [f"{verb} {count(summary.files_converted, 'file')}"]
    done += [f"kept {summary.files_unchanged:,}"] if summary.files_unchanged else []
    done += [f"removed {summary.files_removed:,}"] if summary.files_removed else []
    rows = f": {count(summary.rows_written, 'row')} in {summary.seconds:.1f} s" if summary.seconds else ""
    state = f"{store.url} is {'now' if summary.changed else 'still'} at version {summary.version}."
    click.echo(paragraphs(f"{', '.join(done)}{rows}.\n{state}" if summary.changed else f"Nothing changed.\n{state}"))
    _show_tables(readers, _MOST_COLUMNS)
    if summary.notes:
        click.echo("\nNotes:")
        for note in summary.notes:
            click.echo(paragraphs(f"- {flags.reworded(click.get_current_context(), note)}", hang="  "))


def _describe_split(reader: SplitReader) -> dict[str, object]:
    columns = {}
    for field in reader.first_schema():
        figures = reader.statistics[field.name]._asdict() if field.name in reader.statistics else {}
        known = {name: value for name, value in figures.items() if value is not None and math.isfinite(value)}
        labels = {"labels": list(reader.label_names[field.name])} if field.name in reader.label_names else {}
        columns[field.name] = {"type": type_name(field.type), **labels, **known}
    sizes = {"size": int(reader.stored_size), "unpacked": int(reader.shard_sizes.sum())}
    estimated = {} if reader.is_exact else {"estimated": True}
    return {"rows": int(reader.num_rows), "shards": reader.file_count, **sizes, **estimated, "columns": columns}


def _values(reader: SplitReader, name: str, kind: str) -> str:
    """What the index knows of a column's values, in a few words."""
    known, labels = reader.statistics.get(name, ColumnStatistics()), reader.label_names.get(name)
    ends = [end for end in (known.min, known.max) if end is not None and math.isfinite(end)]
    parts = [f"{number:,} {word}" for number, word in ((known.nulls, "missing"), (known.nans, "NaN")) if number]
    if labels is not None:
        parts.append(f"{count(len(labels), 'label')}: {', '.join(labels[:_MOST_LABELS])}")
    elif known.max_length is not None:
        unit = "characters" if kind == "string" else "bytes" if "binary" in kind.partition("<")[0] else "items"
        parts.insert(0, f"{known.min_length:,} to {known.max_length:,} {unit}")
    elif len(ends) == 2:
        parts.insert(0, " to ".join(f"{end:.6g}" if isinstance(end, float) else str(end) for end in ends))
    return "; ".join(parts)


@click.command()
@shared.dataset
@click.option("--split", metavar="NAME", help="Only this split.")
@shared.subset
@shared.unlisted_reading_options
@click.option("--versions", is_flag=True, help="List the versions too.")
@shared.as_json
def info(versions: bool, as_json: bool, **given: Any) -> None:
    """Show a dataset's splits, columns and sizes.

    Only the index is read. Other files are opened as by sds.open, which converts some formats into the cache.
    """
    readers = Opening(**given, reading=shared.reading()).readers()
    shown, found, is_in_place = readers[0].url, readers[0].version, readers[0].file_map is not None
    if versions and is_in_place:
        raise click.UsageError("--versions is for a converted dataset.")
    listed = list_versions(Store(given["url"], storage_options=given["storage_options"])) if versions else []
    if as_json:
        facts = _describe(shown, found, readers)
        if versions:
            facts["versions"] = [each._asdict() for each in listed]
        click.echo(json.dumps(facts, indent=2))
        return
    if is_in_place:
        how = f"converted into {readers[0].copy_folder}" if readers[0].copy_folder else "read in place"
        click.echo(paragraphs(f"{shown}, {how}" + (f", commit {found}" if found else "")))
    else:
        click.echo(paragraphs(f"{shown}, version {found}"))
    _show_tables(readers)
    if versions:
        rows = []
        for number, modified, sizes in listed:
            held = ", ".join(f"{split} {count:,}" for split, count in sizes.items())
            rows.append([number, f"{datetime.fromtimestamp(modified):%Y-%m-%d %H:%M}", held])
        click.echo("\n" + table(["version", "written", "rows"], rows, numeric=[0]))
