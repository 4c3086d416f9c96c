"""``streamds verify``"""

import json
from typing import Any

import click

from streamds import sources
from streamds.arguments import describe_size
from streamds.cli import shared
from streamds.display.terminal import count, paragraphs
from streamds.ingest.progress import ProgressBar
from streamds.storage import Store


@click.command()
@shared.dataset
@shared.progress
@shared.as_json
def verify(url: str, version: int | None, progress: bool | None, as_json: bool, **opening: Any) -> None:
    """Check every byte of a dataset against its hashes.

    All damaged and missing files are listed, and the exit code is 1 if there are any.
    """
    store = Store(url, **opening)
    with ProgressBar(progress, "Verifying", None, " shards") as bar:
        found = sources.verify(store, version, lambda done, total: bar.advance(1, total))
    if as_json:
        click.echo(json.dumps({"url": store.url, "sound": not found.problems, **found._asdict()}, indent=2))
    else:
        held = f"{count(found.rows, 'row')} in {count(found.shards, 'shard')}, {describe_size(found.size)}"
        verdict = f"has {count(len(found.problems), 'problem')}:" if found.problems else f"is sound: {held}."
        click.echo(paragraphs(f"Version {found.version} of {store.url} {verdict}"))
        for problem in found.problems:
            click.echo(paragraphs(f"- {problem}", hang="  "))
    if found.problems:
        raise click.exceptions.Exit(1)
