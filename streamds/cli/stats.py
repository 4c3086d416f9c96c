"""``streamds stats``"""

import json
from typing import Any

import click

from streamds.cli import shared, subject


@click.command()
@subject.options
@click.option("--batch-size", type=click.IntRange(1), metavar="N", help="Measure padding in batches of this size.")
@click.option("--sample", default="16MiB", metavar="SIZE", help='Rows, bytes or "all". [default: 16MiB]')
@shared.as_json
def stats(html: str | None, batch_size: int | None, sample: str, as_json: bool, **given: Any) -> None:
    """Show lengths, labels, task shares and timings.

    DATASET may also be a recipe: a .toml or .yaml file.
    """
    subject.require_page_name(html)
    stream = subject.stream_of(**given)
    if batch_size is not None:
        # Some tokenizers have no pad id, and which one is used makes no difference to a profile.
        has_ids = any("input_ids" in row.tokens for row in stream.preview(1).rows)
        stream = stream.batch(batch_size, pad_values={"input_ids": 0} if has_ids else {})
    profile = stream.profile(None if sample == "all" else int(sample) if sample.isdecimal() else sample)
    if as_json:
        click.echo(json.dumps(profile.to_dict(), indent=2))
    else:
        subject.show(profile)
    subject.write_html(profile, html)
