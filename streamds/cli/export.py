"""``streamds export``"""

import json
import sys
from functools import partial
from typing import Any

import click

from streamds.cli import shared
from streamds.display.terminal import count, paragraphs
from streamds.ingest import exporting
from streamds.recipe.nodes import Recipe, Source
from streamds.sources import CountedReader
from streamds.sources.opening import Opening
from streamds.storage import redact
from streamds.tables.frames import saved_rows, stored_rows


@click.command()
@shared.dataset
@click.argument("file")
@shared.split
@shared.subset
@shared.columns
@partial(shared.unlisted_reading_options, without="format")
@click.option("--format", type=click.Choice(exporting.FORMATS), help="[default: by FILE's name]")
@click.option("--raw", is_flag=True, help="In CSV, leave cells that look like formulas as they are.")
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
@shared.progress
@shared.as_json
def export(
    file: str, format: str | None, raw: bool, overwrite: bool, progress: bool | None, as_json: bool, **opening: Any
) -> None:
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
    if as_json:
        click.echo(json.dumps({"file": redact(file), "split": reader.split, "version": reader.version, "rows": rows}))
    else:
        click.echo(paragraphs(f"Wrote {count(rows, 'row')} of {reader.split} to {redact(file)}."))
