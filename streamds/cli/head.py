"""``streamds head``"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import click
import numpy as np
import pyarrow as pa

from streamds.cli import shared
from streamds.columns.values import ABSENT, decode_values, record_batch
from streamds.format import IDENTITY, Run, SplitReader, open_split
from streamds.ingest.exporting import json_lines
from streamds.inspection.terminal import clip, count, safe, screen_width, shortened, spelled, width


@click.command()
@shared.dataset
@shared.split
@click.option("-n", "--rows", type=click.IntRange(0), default=5, metavar="N", help="How many rows. [default: 5]")
@click.option("--skip", type=click.IntRange(0), default=0, metavar="N", help="Start at this row.")
@shared.columns
@click.option("--full", is_flag=True, help="Do not shorten long values.")
@shared.as_json
def head(url: str, rows: int, skip: int, columns: list[str] | None, full: bool, as_json: bool, **opening: Any) -> None:
    """Show the first rows of a dataset.

    With --json, each is printed in full as a line of JSON.
    """
    reader = open_split(url, **opening)
    names, number = columns or reader.schema.names, skip
    indent = min(max((width(safe(name)) for name in names), default=0), 24)
    for batch in _batches(reader, names, skip, skip + rows):
        if as_json:
            for line in json_lines(batch, Counter()):
                click.echo(re.sub(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069]", lambda m: json.dumps(m[0])[1:-1], line))
            continue
        values = list(map(decode_values, batch.columns))
        for index in range(len(batch)):
            click.echo(f"row {number:,}" if number == skip else f"\nrow {number:,}")
            number += 1
            for name, column in zip(names, values, strict=True):
                if column[index] is not ABSENT:
                    text = spelled(column[index], reader.label_names.get(name, ()))
                    title = clip(safe(name), indent)
                    lines = shortened(text, screen_width() - indent - 4, full)
                    click.echo(f"  {title}{' ' * (indent - width(title))}  " + f"\n{' ' * (indent + 4)}".join(lines))
    if rows and skip >= reader.num_rows:
        click.echo(f"The split {safe(reader.split)} has {count(reader.num_rows, 'row')}.", err=True)


def _batches(reader: SplitReader, names: list[str], start: int, stop: int) -> Iterator[pa.RecordBatch]:
    """Rows ``start:stop``, from only the blocks that hold them."""
    reader._column_types(names)
    firsts = np.cumsum(reader.shard_rows) - reader.shard_rows
    for shard in np.flatnonzero((firsts < stop) & (firsts + reader.shard_rows > start) & (start < stop)).tolist():
        sizes = reader.block_tables([shard])[0].rows
        starts = firsts[shard] + np.cumsum(sizes) - sizes
        blocks = np.flatnonzero((starts < stop) & (starts + sizes > start)).tolist()
        read = reader.read([Run(shard, blocks[0], blocks[-1] + 1)], names or [IDENTITY])
        for first, block in zip(starts[blocks].tolist(), read, strict=True):
            yield record_batch(block, 0)[max(start - first, 0) : stop - first].select(names)
