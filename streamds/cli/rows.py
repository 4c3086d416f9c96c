"""The commands that give a dataset's rows: ``head`` and ``export``."""

import json
import re
import sys
from collections import Counter
from typing import Any

import click

from streamds.cli import shared
from streamds.dataset import Dataset
from streamds.dataset import open as open_dataset
from streamds.display import count, safe, spelled
from streamds.ingest import exporting
from streamds.ingest.exporting import json_encoder
from streamds.inspection.page import INDENT, Field, Fields
from streamds.recipe.nodes import Recipe, Source
from streamds.sources import CountedReader
from streamds.sources.opening import Opening
from streamds.storage import redact
from streamds.tables.frames import saved_rows, stored_rows

# JSON lets these stand unescaped, but a terminal would obey them.
_UNSAFE_IN_JSON = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


@click.command()
@shared.rows
@shared.number("-n", "--rows", default=5, minimum=0, help="How many rows.")
@shared.number("--skip", default=0, minimum=0, help="Start at this row.")
@shared.reading_options()
@shared.full
@shared.as_json
def head(rows: int, skip: int, full: bool, **opening: Any) -> None:
    """Show the first rows of a dataset.

    With --json, each is printed in full as a line of JSON.
    """
    dataset = open_dataset(**opening, **shared.reading())
    encode, labels = json_encoder(Counter()), dataset.label_names if isinstance(dataset, Dataset) else {}
    number = None
    for number, row in enumerate(dataset.skip(skip).take(rows), skip):
        if shared.wants_json():
            line = _UNSAFE_IN_JSON.sub(lambda match: json.dumps(match[0])[1:-1], encode(row))
            click.echo(line.encode())  # JSON is UTF-8, whatever the terminal's encoding.
        else:
            fields: list[Field] = [(name, spelled(value, labels.get(name, ()))) for name, value in row.items()]
            click.echo(f"row {number:,}" if number == skip else f"\nrow {number:,}")
            click.echo(Fields(fields, full).text(INDENT))
    if rows and number is None:
        if isinstance(dataset, Dataset):
            click.echo(f"The split {safe(dataset.split)} has {count(len(dataset), 'row')}.", err=True)
        else:
            click.echo(f"The data ends before row {skip:,}.", err=True)


@click.command()
@shared.rows
@click.argument("file")
@shared.reading_options(without="format")
@click.option("--format", type=click.Choice(exporting.FORMATS), help="[default: by FILE's name]")
@click.option("--raw", is_flag=True, help="In CSV, leave cells that look like formulas as they are.")
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
@shared.progress
@shared.as_json
def export(file: str, format: str | None, raw: bool, overwrite: bool, progress: bool | None, **opening: Any) -> None:
    """Write one split as Parquet, JSON Lines, CSV or TSV.

    FILE is a path or URL, or - for a pipe. A text format is compressed if the name ends in .gz, .zst, .bz2 or .lz4.
    """
    reader, columns = Opening(**opening, reading=shared.reading()).reader(), opening["columns"]
    if isinstance(reader, CountedReader):
        source = stored_rows(reader, columns)
    else:
        source = saved_rows(Recipe(Source.of(reader, None if columns is None else tuple(columns))))
    if file == "-":
        if sys.stdout.isatty():
            raise click.UsageError("Raw data can garble a terminal. Pipe it somewhere, or use `streamds head`.")
        exporting.export(source, sys.stdout.buffer, format or "jsonl", raw, True, None, progress)
        return
    rows = exporting.export(source, file, format, raw, overwrite, opening["storage_options"], progress)
    facts = {"file": redact(file), "split": reader.split, "version": reader.version, "rows": rows}
    shared.answer(facts, f"Wrote {count(rows, 'row')} of {reader.split} to {redact(file)}.")
