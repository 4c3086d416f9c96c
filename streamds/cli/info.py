"""``streamds info``"""

import json
from datetime import datetime
from typing import Any

import click

from streamds.cli import shared
from streamds.cli.describing import describe, show_tables
from streamds.display.terminal import paragraphs, table
from streamds.format import list_versions
from streamds.sources.opening import Opening
from streamds.storage import Store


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
        facts = describe(shown, found, readers)
        if versions:
            facts["versions"] = [each._asdict() for each in listed]
        click.echo(json.dumps(facts, indent=2))
        return
    if is_in_place:
        how = f"converted into {readers[0].copy_folder}" if readers[0].copy_folder else "read in place"
        click.echo(paragraphs(f"{shown}, {how}" + (f", commit {found}" if found else "")))
    else:
        click.echo(paragraphs(f"{shown}, version {found}"))
    show_tables(readers)
    if versions:
        rows = []
        for number, modified, sizes in listed:
            held = ", ".join(f"{split} {count:,}" for split, count in sizes.items())
            rows.append([number, f"{datetime.fromtimestamp(modified):%Y-%m-%d %H:%M}", held])
        click.echo("\n" + table(["version", "written", "rows"], rows, numeric=[0]))
