"""``streamds index``"""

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
def index(
    source: str,
    dest: str | None,
    split: str | None,
    subset: str | None,
    storage_options: dict[str, object] | None,
    progress: bool | None,
    as_json: bool,
) -> None:
    """Make Parquet files streamable where they lie, with no copy.

    SOURCE is a folder, glob, file or repository. The index goes into its folder, or into DEST. Reading a file that
    has changed since is an error; run this again to take in changes.
    """
    dest, summary = index_files(source, dest, split, subset, storage_options, progress)
    report(Store(dest, storage_options=storage_options), summary, "Indexed", as_json)
