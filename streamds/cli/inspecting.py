"""``preview`` and ``stats``. They look at a recipe file, or at a dataset that they are told how to tokenize."""

import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import click
import pyarrow as pa

from streamds.cli import flags, shared
from streamds.dataset import Dataset
from streamds.dataset import open as open_dataset
from streamds.display.terminal import safe
from streamds.errors import StreamdsError, UnknownLength
from streamds.ingest.files import replacing
from streamds.inspection.page import Page
from streamds.recipe_files import RecipeFile
from streamds.stages.styles import STYLES
from streamds.storage import redact
from streamds.stream import Stream
from streamds.text.templates.files import SUFFIXES, suffix_of

_TEXT = (pa.string(), pa.large_string())
_JUDGED_ROWS = 1000  # Of JSON Lines or tars, whose columns only the rows show.
_TOKENIZING = ("text", "pair", "target", "messages", "style", "max_length")
_WITHOUT_UNICODE = str.maketrans({**dict.fromkeys("█▏▎▍▌▋▊▉", "#"), "▁": "_", "→": "->", "…": "~", "µ": "u"})


def _page_name(ctx: click.Context, option: click.Parameter, path: str | None) -> str | None:
    """``--html DATASET`` or ``--html recipe.toml`` must not replace what was meant to be read."""
    if path is not None and suffix_of(path) not in (".html", ".htm"):
        raise click.UsageError("The file after --html must end in .html.")
    return path


def _subject(command: shared.Command) -> shared.Command:
    for decorate in (
        click.option(
            "--html",
            is_flag=False,
            flag_value=f"{command.__name__}.html",
            metavar="[FILE]",
            callback=_page_name,
            help=f"Also write one self-contained page. [default: {command.__name__}.html]",
        ),
        click.option("--max-length", type=click.IntRange(1), metavar="N", help="Cut rows to so many tokens."),
        click.option(
            "--style", type=click.Choice([name for name in STYLES if name]), help="How to train on the target."
        ),
        click.option("--messages", metavar="COLUMN", help="Conversations, for the chat template."),
        click.option("--target", metavar="COLUMN", help="The text to train on."),
        click.option("--pair", metavar="COLUMN", help="A second text."),
        click.option("--text", metavar="COLUMN", help="The text. [default: each column of text, apart]"),
        click.option("--tokenizer", metavar="NAME", help='A hub name, a path or "bytes".'),
        shared.unlisted_reading_options,
        shared.columns,
        shared.subset,
        shared.split,
        shared.dataset,
    ):
        command = decorate(command)
    return command


def _stream_of(url: str, tokenizer: str | None, columns: list[str] | None, **given: Any) -> Stream:
    tokenizing = {name: value for name in _TOKENIZING if (value := given.pop(name)) is not None}
    if tokenizing and tokenizer is None:
        raise click.UsageError(f"--{next(iter(tokenizing)).replace('_', '-')} needs --tokenizer.")
    stream: Stream
    is_recipe = _is_recipe(url)
    if is_recipe:
        if given.pop("version") is not None or given.pop("subset") is not None or columns or shared.reading():
            raise click.UsageError(
                "--version, --subset, --columns and reading options are for a dataset. A recipe file has such keys."
            )
        # A recipe file has keys of these names, which is what its messages mean.
        flags.withdraw(["version", "subset", "columns", *(_TOKENIZING if tokenizer is None else ())])
        file = RecipeFile(url, given.pop("split"), given)
        stream = file.stream()
        if tokenizer is not None and file.verbs & {"tokenize", "batch"}:
            raise click.UsageError("This recipe file tokenizes or batches its rows itself, so leave --tokenizer out.")
    else:
        stream = open_dataset(url, columns=columns, **given, **shared.reading())
    if tokenizer is None:
        return stream
    if not tokenizing.keys() & {"text", "pair", "target", "messages"}:
        if is_recipe and not isinstance(stream, Dataset):
            raise click.UsageError("Say which column of the recipe file to tokenize, with --text or --messages.")
        judged = stream if isinstance(stream, Dataset) else stream.take(_JUDGED_ROWS).in_memory()
        paths = [path for field in judged.schema for path in _texts(field.name, field.type, False)]
        paths = [path for path in paths if path not in judged.label_names]
        if not paths:
            raise StreamdsError("No column holds only text. Name one with --text, or a chat's with --messages.")
        is_one = len(paths) == 1 and paths[0] in judged.schema.names and judged.schema.field(paths[0]).type in _TEXT
        if is_one and judged.column(paths[0]).lengths().count() == len(judged):  # Only columns= allows nulls.
            tokenizing["text"] = paths[0]
        else:
            tokenizing["columns"] = paths
    return stream.tokenize(tokenizer, **tokenizing)


def _is_recipe(url: str) -> bool:
    if suffix_of(url) == ".json" and os.path.isfile(url):  # Most files of that name are data.
        with open(url, "rb") as file:
            return bool(re.match(rb'(?s)[^\[{]*\{.*"(dataset|tasks)"\s*:', file.read(64 << 10)))
    return suffix_of(url) in SUFFIXES and not os.path.isdir(url) and "*" not in url


def _texts(path: str, kind: pa.DataType, in_list: bool) -> Iterator[str]:
    """The paths of all text in a column, through records and one level of lists."""
    if kind in _TEXT:
        yield path
    elif pa.types.is_struct(kind):
        for field in kind:
            if "." not in field.name:
                yield from _texts(f"{path}.{field.name}", field.type, in_list)
    elif pa.types.is_list(kind) and not in_list:
        yield from _texts(path, kind.value_type, True)


def _show(page: Page) -> None:
    text, encoding = str(page), getattr(sys.stdout, "encoding", None) or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.translate(_WITHOUT_UNICODE).encode(encoding, "backslashreplace").decode(encoding)
    click.echo(text)


def _write_html(page: Page, path: str | None) -> None:
    if path is not None:
        with replacing(path, None) as file:
            file.write(page.to_html().encode())
        click.echo(f"Wrote {safe(redact(path))}", err=True)


@click.command()
@_subject
@click.option("-n", "--rows", type=click.IntRange(0), default=3, metavar="N", help="How many rows. [default: 3]")
@click.option("--epoch", type=click.IntRange(0), default=0, metavar="N", help="Use this epoch's shuffle and prompts.")
@shared.full
def preview(html: str | None, rows: int, epoch: int, full: bool, **given: Any) -> None:
    """Show rows as a model gets them: prompts and tokens.

    DATASET may also be a recipe file: a .toml or .yaml file.
    """
    shown = _stream_of(**given).at_epoch(epoch).preview(rows, full=full)
    _show(shown)
    _write_html(shown, html)


@click.command()
@_subject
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
    stream = _stream_of(**given)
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
        _show(profile)
    _write_html(profile, html)
