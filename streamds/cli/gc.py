"""``streamds gc``"""

import json
import re

import click

from streamds.arguments import describe_size
from streamds.cli import shared
from streamds.display.terminal import count, paragraphs
from streamds.format import collect_garbage
from streamds.storage import Store

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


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
