"""``streamds trace``"""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any, TextIO

import click

from streamds.adapters.callers import unpacked
from streamds.cli import shared
from streamds.display import safe
from streamds.errors import StreamdsError
from streamds.loader import Loader, is_batched, progress_of
from streamds.loading.state import checked
from streamds.recipe_files import read_recipe
from streamds.stages.batch.batch import Batch
from streamds.stages.provenance import Piece
from streamds.text import Tokenizer, load_tokenizer

_SHOWN = 200  # Characters of each piece.


def _read(file: TextIO) -> list[Any]:
    try:
        return checked(unpacked(json.load(file)))
    except (ValueError, StreamdsError) as error:
        raise StreamdsError(f"{file.name} must hold json.dumps(loader.state_dict()). {error}") from None


@click.command()
@click.argument("recipe")
@click.option(
    "--state",
    "files",
    type=click.File(encoding="utf-8-sig"),
    required=True,
    multiple=True,
    metavar="FILE",
    help="A loader's state as JSON, or a list of them. Repeatable.",
)
@shared.number("--steps", default=1, minimum=1, help="How many steps.")
@shared.number("--skip", default=0, minimum=0, help="Pass over so many steps first.")
@shared.number("--world-size", minimum=1, help="The ranks of the run. [default: the state's]")
@shared.number("--rank", minimum=0, help="Only this rank.")
@click.option("--tokenizer", metavar="NAME", help="Decode stored ids with this. [default: the recipe's]")
@shared.full
@shared.as_json
@shared.storage_options
def trace(recipe: str, files: tuple[TextIO, ...], steps: int, skip: int, full: bool, **given: Any) -> None:
    """Show the files, rows and text of the steps after a checkpoint.

    RECIPE is the run's recipe file. A step is one batch on each rank.
    """
    stream, tokenizer = read_recipe(recipe, storage_options=given["storage_options"]), given["tokenizer"]
    states = [state for file in files for state in _read(file)]
    if not is_batched(stream):
        raise StreamdsError("A step is a batch on each rank, but this recipe makes none. Add the run's batch to it.")
    tokens = stream._traits.tokens or stream._traits.some_tokens
    decoder = load_tokenizer(tokenizer) if tokenizer else (tokens.tokenizer if tokens else None)
    world_size = given["world_size"] or (states[0]["rank"][1] if "rank" in states[0] else states[0]["lanes"])
    # One rank is run after another, so that only one's shuffle buffer is in memory.
    for rank in range(world_size) if given["rank"] is None else [given["rank"]]:
        loader = Loader(stream, rank=rank, world_size=world_size, format="numpy")
        loader.load_state_dict(states)
        loader.skip(skip)
        for epoch, step, batch in islice(_steps(loader, world_size), steps):
            place = {"rank": rank, "epoch": epoch, "step": step, "filler": batch.filler}
            if not shared.wants_json():
                click.echo(f"rank {rank}, epoch {epoch}, step {step:,}{' (filler)' * batch.filler}")
            for line, pieces in enumerate(batch.origins()):
                for piece in pieces:
                    text = _text(batch, line, piece, decoder)
                    found = place | {"line": line, **piece._asdict(), "text": text}
                    click.echo(json.dumps(found) if shared.wants_json() else _described(line, piece, text, full))
        loader.close()


def _steps(loader: Loader, world_size: int) -> Iterator[tuple[int, int, Batch]]:
    """Each batch after its epoch and its step in that epoch, up to an epoch that has none."""
    while True:
        epoch, first = loader.epoch, progress_of(loader).position // world_size
        step = -1
        for step, batch in enumerate(loader, first):
            yield epoch, step, batch
        if step < 0 and not first:
            return


def _text(batch: Batch, line: int, piece: Piece, decoder: Tokenizer | None) -> str:
    """A piece's decoded tokens. With no tokenizer it is their ids, and with no tokens the row's values."""
    if "input_ids" not in batch:
        return str({name: str(column[line]) for name, column in batch.items() if not isinstance(column, dict)})
    ids = batch["input_ids"][line][piece.start : piece.stop].tolist()
    return decoder.decode(ids) if decoder else " ".join(map(str, ids))


def _described(line: int, piece: Piece, text: str, full: bool) -> str:
    task = f" (task {piece.task})" if piece.task else ""
    where = f"line {line} [{piece.start}:{piece.stop}] row {piece.row} of {piece.file}{task}"
    return f"  {safe(where)}\n    {safe(text if full or len(text) <= _SHOWN else text[:_SHOWN] + '...')}"
