"""The commands that look after stored data: ``verify``, ``gc`` and ``cache``."""

import os
import re
from typing import Any

import click

from streamds import sources
from streamds.arguments import describe_size
from streamds.cli import shared
from streamds.display import count
from streamds.format import collect_garbage
from streamds.ingest.progress import ProgressBar
from streamds.storage import Cache, Store

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


@click.command()
@shared.dataset
@shared.progress
@shared.as_json
def verify(url: str, version: int | None, progress: bool | None, **opening: Any) -> None:
    """Check every byte of a dataset against its hashes.

    All damaged and missing files are listed, and the exit code is 1 if there are any.
    """
    store = Store(url, **opening)
    with ProgressBar(progress, "Verifying", None, " shards") as bar:
        found = sources.verify(store, version, lambda done, total: bar.advance(1, total))
    held = f"{count(found.rows, 'row')} in {count(found.shards, 'shard')}, {describe_size(found.size)}"
    verdict = f"has {count(len(found.problems), 'problem')}:" if found.problems else f"is sound: {held}."
    lines = [f"Version {found.version} of {store.url} {verdict}", *(f"- {problem}" for problem in found.problems)]
    shared.answer({"url": store.url, "sound": not found.problems, **found._asdict()}, "\n".join(lines), hang="  ")
    if found.problems:
        raise click.exceptions.Exit(1)


def _duration(given: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([smhd]?)", given)):
        raise ValueError("give a time such as 0, 30m, 12h or 7d.")
    return float(match[1]) * _SECONDS[match[2]]


@click.command()
@click.argument("url", metavar="DATASET")
@shared.number("--keep", default=1, help="How many of the newest versions stay.")
@click.option(
    "--grace", type=_duration, default="24h", metavar="TIME", help="Spare what is this recent. [default: 24h]"
)
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@shared.storage_options
@shared.as_json
def gc(url: str, keep: int, grace: float, dry_run: bool, storage_options: dict[str, object] | None) -> None:
    """Remove old versions, and the files that no kept one needs.

    Versions that were the newest within the grace are spared, and so are uncommitted files that young. A job that
    still reads a removed version will fail, so the grace should outlast your longest job.
    """
    garbage = collect_garbage(Store(url, storage_options=storage_options), keep, grace, dry_run)
    facts = {"removed": garbage.names, "size": garbage.size, "kept": garbage.kept, "dry_run": dry_run}
    what = f"{count(len(garbage.names), 'file')}, {describe_size(garbage.size)}" if garbage.names else "nothing"
    kept = ", ".join(map(str, garbage.kept)) or "none"
    shared.answer(facts, f"{'Would remove' if dry_run else 'Removed'} {what}. Versions kept: {kept}.")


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
