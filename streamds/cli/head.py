"""``streamds head``"""

import json
import re
from collections import Counter
from typing import Any

import click

from streamds.cli import shared
from streamds.dataset import Dataset
from streamds.dataset import open as open_dataset
from streamds.display.terminal import count, safe, spelled
from streamds.ingest.exporting import json_encoder
from streamds.inspection.page import INDENT, Field, Fields

# JSON lets these stand unescaped, but a terminal would obey them.
_UNSAFE_IN_JSON = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


@click.command()
@shared.dataset
@shared.split
@shared.subset
@click.option("-n", "--rows", type=click.IntRange(0), default=5, metavar="N", help="How many rows. [default: 5]")
@click.option("--skip", type=click.IntRange(0), default=0, metavar="N", help="Start at this row.")
@shared.columns
@shared.unlisted_reading_options
@shared.full
@shared.as_json
def head(rows: int, skip: int, full: bool, as_json: bool, **opening: Any) -> None:
    """Show the first rows of a dataset.

    With --json, each is printed in full as a line of JSON.
    """
    dataset = open_dataset(**opening, **shared.reading())
    encode, labels = json_encoder(Counter()), dataset.label_names if isinstance(dataset, Dataset) else {}
    number = None
    for number, row in enumerate(dataset.skip(skip).take(rows), skip):
        if as_json:
            click.echo(_UNSAFE_IN_JSON.sub(lambda match: json.dumps(match[0])[1:-1], encode(row)))
        else:
            fields: list[Field] = [(name, spelled(value, labels.get(name, ()))) for name, value in row.items()]
            click.echo(f"row {number:,}" if number == skip else f"\nrow {number:,}")
            click.echo(Fields(fields, full).text(INDENT))
    if rows and number is None:
        if isinstance(dataset, Dataset):
            click.echo(f"The split {safe(dataset.split)} has {count(len(dataset), 'row')}.", err=True)
        else:
            click.echo(f"The data ends before row {skip:,}.", err=True)
