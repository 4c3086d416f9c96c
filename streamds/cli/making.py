"""The commands that make a dataset: ``convert`` and ``index``."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import click

from streamds.cli import shared
from streamds.cli.describing import report
from streamds.ingest.conversion import Conversion
from streamds.ingest.convert_source import ENGINES, convert_source
from streamds.ingest.settings import MODES, Settings
from streamds.storage import Store

_split = click.option("--split", metavar="NAME", help="The split to take, or a name for the only one. [default: each]")


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.argument("dest")
@_split
@shared.subset
@click.option("--mode", type=click.Choice(MODES), default="create", help="[default: create]")
@shared.columns
@shared.entries("--rename", "rename", "OLD=NEW", "Rename a column.")
@shared.entries("--type", "types", "COLUMN=TYPE", "Cast a column, as in id=string.")
@shared.entries("--label", "labels", "COLUMN[=A,B]", "Name a column's classes, or find their names.", shared.names)
@click.option("--shuffle", is_flag=True, help="Store the rows in a random order.")
@shared.number("--seed", default=0, help="The shuffle's seed. [default: 0]")
@click.option("--rejects", metavar="FILE", help="Set bad rows aside in this file and go on.")
@shared.reading_options(hidden=False)
@click.option("--block-size", metavar="SIZE", help="Bytes in a block. [default: 256KiB]")
@shared.number("--block-rows", help="The most rows in a block. [default: 1024]")
@click.option("--shard-size", metavar="SIZE", help="The most bytes in a shard. [default: 64MiB]")
@shared.number("--compression-level", help="Of zstd, up to 22. [default: 1]")
@shared.number("--workers", help="Processes to use. [default: all cores]")
@click.option("--engine", type=click.Choice(ENGINES), default="local", help="Where they run. [default: local]")
@shared.storage_options
@shared.progress
@shared.as_json
def convert(sources: tuple[str, ...], split: str | None, workers: int | None, engine: str, **options: Any) -> None:
    """Convert files into a dataset.

    Each SOURCE is a file, folder, glob or URL, or - for standard input. DEST is a folder or URL. Formats, encodings
    and splits are detected; the summary says what was assumed.

    \b
      streamds convert reviews.tsv data/reviews --label label=no,yes
      streamds convert train=a.jsonl test=b.jsonl s3://lab/qa
      streamds convert "crawl/*.jsonl.gz" data/crawl --mode sync
    """
    given = {name: options.pop(name) for name in ("dest", "mode", "subset", "rejects", "storage_options", "progress")}
    conversion = Conversion(settings=Settings.of(**options, **shared.reading()), **given)
    with _standard_input() if sources == ("-",) else nullcontext(_by_split(sources)) as source:
        summary = convert_source(conversion, source, split, workers, engine)
    report(conversion.store, summary, "Converted")


@contextmanager
def _standard_input() -> Iterator[str]:
    """As a file, since a source is read more than once."""
    with tempfile.TemporaryDirectory(prefix="streamds-") as folder:
        with open(path := os.path.join(folder, "stdin"), "wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        yield path


def _by_split(sources: tuple[str, ...]) -> list[str] | dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for source in sources:
        match = re.fullmatch(r"([\w.-]+)=(.+)", source)
        named = match and not os.path.exists(source.split("/")[0]) and match[2] != "*"  # Not Spark's year=2024/...
        splits.setdefault(match[1] if match and named else "", []).append(match[2] if match and named else source)
    if "" in splits and len(splits) > 1:
        raise click.UsageError("Give every source as SPLIT=PATH, or none.")
    return splits.get("", splits)


@click.command()
@click.argument("source")
@click.argument("dest", required=False)
@_split
@shared.subset
@shared.storage_options
@shared.progress
@shared.as_json
def index(**given: Any) -> None:
    """Make Parquet files streamable where they lie, with no copy.

    SOURCE is a folder, glob, file or repository. The index goes into its folder, or into DEST. Reading a file that
    has changed since is an error; run this again to take in changes.
    """
    from streamds.ingest.indexing import index_files  # Only here, as Parquet's reader is slow to import.

    dest, summary = index_files(**given)
    report(Store(dest, storage_options=given["storage_options"]), summary, "Indexed")
