"""``streamds stats``"""

import json
from typing import Any

import click

from streamds.cli import shared, subject
from streamds.errors import UnknownLength


@click.command()
@subject.options
@click.option("--batch-size", type=click.IntRange(1), metavar="N", help="Measure padding in batches of this size.")
@click.option("--sample", default="16MiB", metavar="SIZE", help='Rows, bytes or "all". [default: 16MiB]')
@click.option("--tokens", type=float, metavar="N", help="Plan a run of so many tokens, such as 20e9.")
@click.option("--steps", type=int, metavar="N", help="Plan a run of so many steps. [default: an epoch, or 10,000]")
@click.option("--world-size", type=int, default=1, metavar="N", help="The ranks of that run. [default: 1]")
@shared.as_json
def stats(
    html: str | None,
    batch_size: int | None,
    sample: str,
    tokens: float | None,
    steps: int | None,
    world_size: int,
    as_json: bool,
    **given: Any,
) -> None:
    """Show lengths, labels, task shares, timings and the plan of a run.

    DATASET may also be a recipe file: a .toml or .yaml file.
    """
    subject.require_page_name(html)
    stream = subject.stream_of(**given)
    if batch_size is not None:
        # Some tokenizers have no pad id, and which one is used makes no difference to a profile.
        has_ids = any("input_ids" in row.tokens for row in stream.preview(1).rows)
        stream = stream.batch(batch_size, pad_values={"input_ids": 0} if has_ids else {})
    profile = stream.profile(None if sample == "all" else int(sample) if sample.isdecimal() else sample)
    if tokens is not None or steps is not None or profile.tokens or (profile.tasks and profile.rows):
        try:
            profile.plan = stream.plan(tokens=tokens, steps=steps, world_size=world_size)
        except UnknownLength:
            profile.plan = stream.plan(steps=10_000, world_size=world_size)
    if as_json:
        click.echo(json.dumps(profile.to_dict(), indent=2))
    else:
        subject.show(profile)
    subject.write_html(profile, html)
