"""The ``streamds`` command. A subcommand is the function of its name, in a file that is imported on demand."""

import io
import json
import logging
import re
import sys
from importlib import import_module

import click

from streamds.display import paragraphs, safe
from streamds.errors import StreamdsError
from streamds.recipe_files import RecipeError

COMMANDS = {
    "convert": "making",
    "info": "describing",
    "head": "rows",
    "preview": "inspecting",
    "stats": "inspecting",
    "trace": "trace",
    "index": "making",
    "export": "rows",
    "verify": "upkeep",
    "gc": "upkeep",
    "cache": "upkeep",
}
INTERRUPTED = 130

_KEYWORD = re.compile(
    r"""
    (?<!\w)'[^'\n]*' | "[^"\n]*" | \w\([^)\n]*\)  # Quoted data and calls in Python are passed over whole.
    | (?<![^\s(]) (?P<name>[a-z_]+)
      (?: =True | =(?P<value> \d+ | "[^"\n]*" )? | (?=\ must\ be\ ) )
      (?= [.,:;)]* (?:\s|$) )  # Anything else would make it a part of a path or a file's name.
    """,
    re.VERBOSE,
)


def _with_flags(message: str, command: click.Command) -> str:
    """The library names Python's keywords. So ``split=`` becomes ``--split``, and ``style="a"`` ``--style a``."""
    flags = {option.name: option.opts[-1] for option in command.params if isinstance(option, click.Option)}

    def as_flag(match: re.Match[str]) -> str:
        value = " " + match["value"].strip('"') if match["value"] else ""
        return flags[match["name"]] + value if match["name"] in flags else match[0]

    return _KEYWORD.sub(as_flag, message)


def _complain(text: str) -> None:
    """Wrapped for a terminal, but left whole for a log, where it will be searched for."""
    click.echo(paragraphs(text) if sys.stderr.isatty() else "\n".join(map(safe, text.split("\n"))), err=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _complain(record.getMessage())


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        file = COMMANDS.get(cmd_name)
        return None if file is None else getattr(import_module(f"{__name__}.{file}"), cmd_name)

    def invoke(self, ctx: click.Context) -> object:
        logger, handler = logging.getLogger("streamds"), _Notices()
        logger.addHandler(handler)
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # The reader has had enough, and click ends in silence.
            raise
        except (StreamdsError, OSError) as error:
            message, command = str(error), self.get_command(ctx, str(ctx.invoked_subcommand))
            if command and not isinstance(error, RecipeError):  # That means the keys of its file.
                message = _with_flags(message, command)
            if ctx.meta.get("json"):
                click.echo(json.dumps({"error": message}))
            _complain(f"Error: {message}")
            ctx.exit(1)
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(INTERRUPTED)
        finally:
            logger.removeHandler(handler)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="streamds", prog_name="streamds")
def main() -> None:
    """Turn raw files into datasets that stream, and look after them."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A pipe on Windows could not hold most text otherwise.
