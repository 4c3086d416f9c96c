"""``streamds cache``"""

import os

import click

from streamds.arguments import describe_size
from streamds.storage import Cache


@click.command()
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False))
@click.option("--clear", is_flag=True, help="Remove the cached blocks, and the converted copies that no job uses.")
def cache(folder: str | None, clear: bool) -> None:
    """Show or clear a disk cache.

    FOLDER is what was passed to sds.open as cache=. Without it, this is the default folder.
    """
    found = Cache(folder)
    entries, size = found.usage()
    held = f"{entries:,} {'entry' if entries == 1 else 'entries'}, {describe_size(size)}"
    if clear:
        found.clear()
        click.echo(f"Cleared {found.folder}: {held}.")
    else:
        click.echo(f"{found.folder}: {held if os.path.isdir(found.folder) else 'nothing has been cached here'}.")
