"""The library's messages name Python's keywords. On the command line they must name flags, so they are reworded."""

import re
from collections.abc import Iterable

import click

_FLAGS = "flags"  # The key in click's ``meta``: the running command's options, by their keywords.
_KEYWORD = re.compile(
    r"""
    (?<!\w)'[^'\n]*' | "[^"\n]*" | \w\([^)\n]*\)  # Quoted data and calls in Python are passed over whole.
    | (?<![^\s(]) (?P<name>[a-z_]+)
      (?P<assigned> = (?P<value> True | \d+ | "[^"\n]*" | \{[^}\n]*\} )? )?
      (?= [.,:;)]* (?:\s|$) )  # Anything else would make it a part of a path or a file's name.
    """,
    re.VERBOSE,
)


def offer(ctx: click.Context, command: click.Command) -> None:
    """From now on, messages name this command's flags. Each option must be named as the keyword that it sets."""
    ctx.meta[_FLAGS] = {option.name: option.opts[-1] for option in command.params if isinstance(option, click.Option)}


def withdraw(keywords: Iterable[str]) -> None:
    """Leave these keywords as they are, since their flags cannot be used in this call."""
    for keyword in keywords:
        click.get_current_context().meta[_FLAGS].pop(keyword, None)


def reworded(ctx: click.Context, message: str) -> str:
    """``split=`` becomes ``--split``, ``style="causal"`` ``--style causal``, and ``block_size`` ``--block-size``."""
    flags = ctx.meta.get(_FLAGS, {})

    def as_flag(match: re.Match[str]) -> str:
        name, value = match["name"], match["value"]
        # A bare word such as "split" is ordinary English, except where an argument check begins with it.
        is_checked = match.start() == 0 and message.startswith(f"{name} must ")
        if name not in flags or not (match["assigned"] or "_" in name or is_checked):
            return match[0]
        if value in (None, "True"):
            return flags[name]
        if value.startswith("{"):
            value = re.sub(r'"(\w+)": ', r"\1=", value[1:-1]).replace("True", "true")
        return flags[name] + " " + value.strip('"')

    return _KEYWORD.sub(as_flag, message)
