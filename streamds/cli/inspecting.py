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
from streamds.display import safe
from streamds.errors import StreamdsError, UnknownLength
from streamds.ingest.files import replacing
from streamds.inspection.page import Page
from streamds.loader import is_batched
from streamds.recipe.nodes import is_mixed
from streamds.recipe_files import read_recipe
from streamds.stages.styles import STYLES
from streamds.storage import redact
from streamds.stream import Stream
from streamds.text.templates.files import SUFFIXES, suffix_of

_TEXT = (pa.string(), pa.large_string())
_JUDGED_ROWS = 1000  # Of JSON Lines or tars, whose columns only the rows show.
_TOKENIZING = ("text", "pair", "target", "messages", "style", "max_length")
_WITHOUT_UNICODE = str.maketrans({**dict.fromkeys("█▏▎▍▌▋▊▉", "#"), "▁": "_", "→": "->", "…": "~", "µ": "u"})

_subject = shared.together(
    shared.rows,
    shared.reading_options(),
    click.option("--tokenizer", metavar="NAME", help='A hub name, a path or "bytes".'),
    click.option("--text", metavar="COLUMN", help="The text. [default: each column of text, apart]"),
    click.option("--pair", metavar="COLUMN", help="A second text."),
    click.option("--target", metavar="COLUMN", help="The text to train on."),
    click.option("--messages", metavar="COLUMN", help="Conversations, for the chat template."),
    click.option("--style", type=click.Choice([name for name in STYLES if name]), help="How to train on the target."),
    shared.number("--max-length", minimum=1, help="Cut rows to so many tokens."),
)


def _page_name(path: str) -> str:
    """``--html DATASET`` or ``--html recipe.toml`` must not replace what was meant to be read."""
    if suffix_of(path) not in (".html", ".htm"):
        raise click.UsageError("The file after --html must end in .html.")
    return path


def _html(default: str) -> shared.Decorator:
    help = f"Also write one self-contained page. [default: {default}]"
    return click.option("--html", type=_page_name, is_flag=False, flag_value=default, metavar="[FILE]", help=help)


def _stream_of(url: str, tokenizer: str | None, **given: Any) -> Stream:
    tokenizing = {name: value for name in _TOKENIZING if (value := given.pop(name)) is not None}
    if tokenizing and tokenizer is None:
        raise click.UsageError(f"--{next(iter(tokenizing)).replace('_', '-')} needs --tokenizer.")
    options = {name: value for name, value in given.items() if value is not None} | shared.reading()
    is_recipe = _is_recipe(url)
    if is_recipe:
        if options.keys() - {"split", "allow_outside", "storage_options"}:
            raise click.UsageError(
                "--version, --subset, --columns and reading options are for a dataset. A recipe file has such keys."
            )
        # A recipe file has keys of these names, which is what its messages mean.
        flags.withdraw(["version", "subset", "columns", *(_TOKENIZING if tokenizer is None else ())])
    stream = read_recipe(url, **options) if is_recipe else open_dataset(url, **options)
    if tokenizer is None:
        return stream
    if is_recipe and (stream._traits.tokens or stream._traits.some_tokens or is_batched(stream)):
        raise click.UsageError("This recipe file tokenizes or batches its rows itself, so leave --tokenizer out.")
    if not tokenizing.keys() & {"text", "pair", "target", "messages"}:
        if is_mixed(stream._node):  # Its tasks may differ in their columns, and their names are no text to train on.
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
@_html("preview.html")
@shared.number("-n", "--rows", default=3, minimum=0, help="How many rows.")
@shared.number("--epoch", default=0, minimum=0, help="Use this epoch's shuffle and prompts.")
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
@_html("stats.html")
@shared.number("--batch-size", minimum=1, help="Measure padding in batches of this size.")
@click.option("--sample", default="16MiB", metavar="SIZE", help='Rows, bytes or "all". [default: 16MiB]')
@click.option("--tokens", type=float, metavar="N", help="Plan a run of so many tokens, such as 20e9.")
@shared.number("--steps", help="Plan a run of so many steps. [default: an epoch, or 10,000]")
@shared.number("--world-size", default=1, help="The ranks of that run.")
@shared.as_json
def stats(html: str | None, batch_size: int | None, sample: str, world_size: int, **given: Any) -> None:
    """Show lengths, labels, task shares, timings and the plan of a run.

    DATASET may also be a recipe file: a .toml or .yaml file.
    """
    tokens, steps = given.pop("tokens"), given.pop("steps")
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
    if shared.wants_json():
        click.echo(json.dumps(profile.to_dict(), indent=2))
    else:
        _show(profile)
    _write_html(profile, html)
