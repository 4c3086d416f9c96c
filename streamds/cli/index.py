"""``streamds index``"""

from typing import Any

import click

from streamds.cli import shared
from streamds.cli.describing import report
from streamds.ingest.indexing import index_files
from streamds.storage import Store


@click.command()
@click.argument("source")
@click.argument("dest", required=False)
@shared.new_split
@shared.subset
@shared.storage_options
@shared.progress
@shared.as_json
def index(as_json: bool, **given: Any) -> None:
    """Make Parquet files streamable where they lie, with no copy.

    SOURCE is a folder, glob, file or repository. The index goes into its folder, or into DEST. Reading a file that
    has changed since is an error; run this again to take in changes.
    """
    dest, summary = index_files(**given)
    report(Store(dest, storage_options=given["storage_options"]), summary, "Indexed", as_json)
