"""``streamds preview``"""

from typing import Any

import click

from streamds.cli import shared, subject


@click.command()
@subject.options
@click.option("-n", "--rows", type=click.IntRange(0), default=3, metavar="N", help="How many rows. [default: 3]")
@click.option("--epoch", type=click.IntRange(0), default=0, metavar="N", help="Use this epoch's shuffle and prompts.")
@shared.full
def preview(html: str | None, rows: int, epoch: int, full: bool, **given: Any) -> None:
    """Show rows as a model gets them: prompts and tokens.

    DATASET may also be a recipe file: a .toml or .yaml file.
    """
    subject.require_page_name(html)
    shown = subject.stream_of(**given).at_epoch(epoch).preview(rows, full=full)
    subject.show(shown)
    subject.write_html(shown, html)
