"""The options that several commands have."""

import contextlib
import json
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import click

from streamds.ingest.settings import READING_OPTIONS

Command = TypeVar("Command", bound=Callable[..., object])


def pairs(ctx: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    for pair in given:
        if "=" not in pair:
            raise click.BadParameter(f"give it as {option.metavar}.")
    return dict(pair.split("=", 1) for pair in given)


def names(ctx: click.Context, option: click.Parameter, given: str | None) -> list[str] | None:
    return None if given is None else [name.strip() for name in given.split(",")]


def _storage_options(ctx: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, object] | None:
    options: dict[str, object] = {}
    for name, value in pairs(ctx, option, given).items():
        options[name] = value
        with contextlib.suppress(ValueError):
            options[name] = json.loads(value.lower() if value in ("True", "False") else value)
    return options or None


def _remember_json(ctx: click.Context, option: click.Parameter, given: bool) -> bool:
    ctx.meta["json"] = given  # An error is then given as JSON too.
    return given


as_json = click.option("--json", "as_json", is_flag=True, callback=_remember_json, help="Print JSON.")
storage_options = click.option(
    "--storage-option",
    "storage_options",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_storage_options,
    help="An fsspec option, such as anon=true. Repeatable.",
)
progress = click.option("--progress/--no-progress", default=None, help="Show a progress bar. [default: on a terminal]")
columns = click.option("--columns", metavar="A,B", callback=names, help="Only these columns, in this order.")
split = click.option("--split", metavar="NAME", help="The split. [default: the only one, or train]")
new_split = click.option(
    "--split", metavar="NAME", help="The split to take, or a name for the only one. [default: each split]"
)
full = click.option("--full", is_flag=True, help="Do not shorten long values.")
subset = click.option("--subset", metavar="NAME", help="A config of the dataset card. [default: the card's default]")


def reading() -> dict[str, Any]:
    """The reading options that the running command was given."""
    return click.get_current_context().meta.setdefault("reading", {})


def _remember_reading(ctx: click.Context, option: click.Parameter, given: object) -> None:
    if given != READING_OPTIONS[str(option.name)].default:
        reading()[str(option.name)] = given


def reading_options(command: Command, hidden: bool = False, without: str = "") -> Command:
    """A flag for each thing that a reader can be told. Their values are in ``reading()``."""
    for name, field in reversed(READING_OPTIONS.items()):
        flag, kind, settings = name.replace("_", "-"), str(field.type), {"help": field.metadata["help"]}
        if "bool" in kind:
            flag = flag if field.default is False else f"{flag}/--no-{flag}"
            settings["is_flag"] = True
        elif "choices" in field.metadata:
            settings["type"] = click.Choice(choices := field.metadata["choices"])
            if len(choices) > 3:
                settings |= {"metavar": "NAME", "help": f"{settings['help'][:-1]}: {', '.join(choices)}."}
        elif "str" not in kind:
            settings |= {"type": int, "metavar": "N"}
        settings |= {"hidden": hidden, "expose_value": False, "callback": _remember_reading}
        option = click.option(f"--{flag}", default=field.default, show_default=bool(field.default), **settings)
        command = command if name == without else option(command)
    return command


# The help of a command that only looks at data leaves them out, to stay short.
unlisted_reading_options = partial(reading_options, hidden=True)


def dataset(command: Command) -> Command:
    """The argument DATASET and the options for opening it. They are keywords of ``open``."""
    for decorate in (
        storage_options,
        click.option("--allow-outside", is_flag=True, help="Let the index name files outside its folder."),
        click.option("--version", type=int, metavar="N", help="The version. [default: the newest]"),
        click.argument("url", metavar="DATASET"),
    ):
        command = decorate(command)
    return command
