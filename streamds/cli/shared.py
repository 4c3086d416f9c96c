"""The options that several commands have, and how they answer. An option is named as the keyword that it sets."""

import contextlib
import json
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

import click

from streamds.display import paragraphs
from streamds.ingest.settings import READING_OPTIONS

Decorator: TypeAlias = Callable[[Any], Any]


def together(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda made, option: option(made), reversed(options), command)


def number(*flags: str, help: str, default: int | None = None, minimum: int | None = None) -> Decorator:
    kind = int if minimum is None else click.IntRange(minimum)
    return click.option(*flags, type=kind, default=default, show_default=bool(default), metavar="N", help=help)


def entries(flag: str, keyword: str, metavar: str, help: str, value: Callable[[str], object] = str) -> Decorator:
    """An option that is repeated for each entry of a dict. ``value`` reads what follows the equals sign."""

    def as_dict(ctx: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, object] | None:
        if "[=" not in metavar and not all("=" in pair for pair in given):
            raise click.BadParameter(f"give it as {metavar}.")
        return {key: value(text) for key, _, text in (pair.partition("=") for pair in given)} or None

    return click.option(flag, keyword, multiple=True, metavar=metavar, callback=as_dict, help=f"{help} Repeatable.")


def names(given: str) -> list[str] | None:
    return [name.strip() for name in given.split(",")] if given else None


def _json_or_text(value: str) -> object:
    with contextlib.suppress(ValueError):
        return json.loads(value.lower() if value in ("True", "False") else value)
    return value


def _remember(ctx: click.Context, option: click.Parameter, given: object) -> None:
    ctx.meta[str(option.name)] = given


def wants_json() -> bool:
    return click.get_current_context().meta["json"]


def answer(facts: object, text: str, hang: str = "") -> None:
    """Print one or the other, as ``--json`` says."""
    click.echo(json.dumps(facts, indent=2) if wants_json() else paragraphs(text, hang))


def reading() -> dict[str, Any]:
    """The reading options that the running command was given."""
    given = {name: click.get_current_context().meta.get(name) for name in READING_OPTIONS}
    return {name: value for name, value in given.items() if value not in (None, READING_OPTIONS[name].default)}


def reading_options(hidden: bool = True, without: str = "") -> Decorator:
    """A flag for each thing that a reader can be told. A command that only looks at data hides them from its help."""
    options = []
    for name, field in READING_OPTIONS.items():
        flag, kind, settings = name.replace("_", "-"), str(field.type), {"help": field.metadata["help"]}
        if "bool" in kind:
            flag = flag if field.default is False else f"{flag}/--no-{flag}"
            settings["is_flag"] = True
        elif choices := field.metadata.get("choices"):  # ``ReadOptions`` checks the value.
            settings["help"] += f" One of {', '.join(map(repr, choices))}."
        elif "str" not in kind:
            settings |= {"type": int, "metavar": "N"}
        settings |= {"hidden": hidden, "expose_value": False, "callback": _remember}
        if name != without:
            options.append(click.option(f"--{flag}", default=field.default, show_default=True, **settings))
    return together(*options)


as_json = click.option("--json", is_flag=True, expose_value=False, callback=_remember, help="Print JSON.")
storage_options = entries(
    "--storage-option", "storage_options", "KEY=VALUE", "An fsspec option, such as anon=true.", _json_or_text
)
progress = click.option("--progress/--no-progress", default=None, help="Show a progress bar. [default: on a terminal]")
columns = click.option("--columns", type=names, metavar="A,B", help="Only these columns, in this order.")
split = click.option("--split", metavar="NAME", help="The split. [default: the only one, or train]")
any_split = click.option("--split", metavar="NAME", help="Only this split. [default: each split]")
full = click.option("--full", is_flag=True, help="Do not shorten long values.")
subset = click.option("--subset", metavar="NAME", help="A config of the dataset card. [default: the card's default]")
dataset = together(
    click.argument("url", metavar="DATASET"),
    number("--version", help="The version. [default: the newest]"),
    click.option("--allow-outside", is_flag=True, help="Let the index name files outside its folder."),
    storage_options,
)
rows = together(dataset, split, subset, columns)
