"""The ``streamds`` command. A subcommand is the function of its name, in a file that is imported on demand."""

import io
import json
import logging
import sys
from importlib import import_module

import click

from streamds.cli import flags
from streamds.display import paragraphs, safe
from streamds.errors import StreamdsError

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


def _complain(text: str) -> None:
    """Wrapped for a terminal, but left whole for a log, where it will be searched for."""
    click.echo(paragraphs(text) if sys.stderr.isatty() else "\n".join(map(safe, text.split("\n"))), err=True)


class _Notices(logging.Handler):
    def __init__(self, ctx: click.Context) -> None:
        super().__init__()
        self._ctx = ctx  # A notice may come from another thread, in which click has no current context.

    def emit(self, record: logging.LogRecord) -> None:
        _complain(flags.reworded(self._ctx, record.getMessage()))


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command = getattr(import_module(f"{__name__}.{COMMANDS[cmd_name]}"), cmd_name)
        flags.offer(ctx, command)
        return command

    def invoke(self, ctx: click.Context) -> object:
        logger, handler = logging.getLogger("streamds"), _Notices(ctx)
        logger.addHandler(handler)
        try:
            return super().invoke(ctx)
        except (StreamdsError, OSError) as error:
            if isinstance(error, BrokenPipeError):  # The reader has had enough, and click ends in silence.
                raise
            message = flags.reworded(ctx, str(error))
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
        sys.stdout.reconfigure(errors="backslashreplace")  # Data may have characters that the terminal lacks.
