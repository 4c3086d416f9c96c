"""The commands that look after stored data: ``verify``, ``gc`` and ``cache``."""

import json
import os
import re
from typing import Any

import click

from streamds import sources
from streamds.arguments import describe_size
from streamds.cli import shared
from streamds.display.terminal import count, paragraphs
from streamds.format import collect_garbage
from streamds.ingest.progress import ProgressBar
from streamds.storage import Cache, Store

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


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


def _duration(ctx: click.Context, option: click.Parameter, given: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([smhd]?)", given)):
        raise click.BadParameter("give a time such as 0, 30m, 12h or 7d.")
    return float(match[1]) * _SECONDS[match[2]]


@click.command()
@click.argument("url", metavar="DATASET")
@click.option("--keep", type=int, default=1, metavar="N", help="How many of the newest versions stay. [default: 1]")
@click.option(
    "--grace",
    default="24h",
    metavar="TIME",
    callback=_duration,
    help="Spare the versions that were the newest this recently, and uncommitted files this young. [default: 24h]",
)
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@shared.storage_options
@shared.as_json
def gc(
    url: str, keep: int, grace: float, dry_run: bool, storage_options: dict[str, object] | None, as_json: bool
) -> None:
    """Remove old versions, and the files that no kept one needs.

    A job that still reads a removed version will fail, so the grace should outlast your longest job.
    """
    garbage = collect_garbage(Store(url, storage_options=storage_options), keep, grace, dry_run)
    if as_json:
        facts = {"removed": garbage.names, "size": garbage.size, "kept": garbage.kept, "dry_run": dry_run}
        click.echo(json.dumps(facts, indent=2))
        return
    what = f"{count(len(garbage.names), 'file')}, {describe_size(garbage.size)}" if garbage.names else "nothing"
    kept = ", ".join(map(str, garbage.kept)) or "none"
    click.echo(paragraphs(f"{'Would remove' if dry_run else 'Removed'} {what}. Versions kept: {kept}."))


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
