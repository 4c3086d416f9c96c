"""How the library speaks up: one error type, and notices on the ``streamds`` logger."""

import difflib
import logging
from collections.abc import Iterable

_logger = logging.getLogger("streamds")

MORE_FILES = "Raise the limit on open files, as with `ulimit -n 4096`"


class StreamdsError(Exception):
    """Base of every error the library raises itself."""


class UnknownLength(StreamdsError, TypeError):
    """Also a TypeError, which is how ``list`` and the training frameworks expect to hear that there is no length."""


class RowOutOfRange(StreamdsError, IndexError):
    """Also an IndexError, as from any sequence."""


class RowError(StreamdsError):
    """An error that knows its row, by the row's KEY mark, so that nobody has to search for it."""

    key: int


class NoRowAtFault(StreamdsError):
    """An error in a stage that says nothing about the rows, as when storage is out of reach. It is never skipped."""


def notice(message: str) -> None:
    """Tell the user something that is no error. With logging unconfigured, it goes to stderr."""
    _logger.warning("streamds: %s", message)


def needs_extra(user: str, extra: str) -> str:
    """The message for a missing optional package. streamds is on no index, so pip is pointed at the clone."""
    return f'{user} needs the extra {extra!r}. In your clone of streamds, run: pip install ".[{extra}]"'


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of an error about an unknown name: the nearest known one, and the choices."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    return f"{hint}Available: {listed or 'none'}."
