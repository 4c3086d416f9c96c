"""Calling users' functions."""

from streamds.columns.span import KEY, Span
from streamds.errors import RowError, StreamdsError


def user_error(span: Span, index: int, verb: str, error: BaseException) -> StreamdsError:
    """The error to raise, ``from error``, when a user's function fails on a row."""
    failed = RowError(f"The function given to {verb} failed on {span.locate(index)}: {type(error).__name__}: {error}")
    failed.key = int(span.marks[index, KEY])
    return failed


def require_function(verb: str, function: object) -> None:
    if not callable(function):
        raise StreamdsError(f"{verb} takes a function, not {function!r}.")
