"""``streamds info``"""

import json
from datetime import datetime
from typing import Unpack

import click

from streamds.cli import shared
from streamds.cli.describing import describe, read_splits, show_tables
from streamds.format import list_versions
from streamds.inspection.terminal import paragraphs, table
from streamds.storage import Store


@click.command()
@shared.dataset
@click.option("--split", metavar="NAME", help="Only this split.")
@click.option("--versions", is_flag=True, help="List the versions too.")
@shared.as_json
def info(
    url: str, version: int | None, split: str | None, versions: bool, as_json: bool, **opening: Unpack[shared.Opening]
) -> None:
    """Show a dataset's splits, columns and sizes.

    Only the index is read.
    """
    store = Store(url, **opening)
    version, readers = read_splits(store, version, [split] if split else None)
    listed = list_versions(store) if versions else []
    if as_json:
        facts = describe(store, version, readers)
        if versions:
            facts["versions"] = [each._asdict() for each in listed]
        click.echo(json.dumps(facts, indent=2))
        return
    click.echo(paragraphs(f"{store.url}, version {version}"))
    show_tables(readers)
    if versions:
        rows = [
            [
                number,
                f"{datetime.fromtimestamp(modified):%Y-%m-%d %H:%M}",
                ", ".join(f"{s} {n:,}" for s, n in sizes.items()),
            ]
            for number, modified, sizes in listed
        ]
        click.echo("\n" + table(["version", "written", "rows"], rows, numeric=[0]))
