"""Calling users' functions."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from streamds.columns.span import KEY, Span
from streamds.errors import RowError, StreamdsError

Result = TypeVar("Result")


def user_error(span: Span, index: int, verb: str, error: BaseException) -> StreamdsError:
    """The error to raise, ``from error``, when a user's function fails on a row."""
    failed = RowError(f"The function given to {verb} failed on {span.locate(index)}: {type(error).__name__}: {error}")
    failed.key = int(span.marks[index, KEY])
    return failed


def require_function(verb: str, function: object) -> None:
    if not callable(function):
        raise StreamdsError(f"{verb} takes a function, not {function!r}.")


def call_on_rows(verb: str, function: Callable[..., Result], span: Span, seeds: np.ndarray | None) -> list[Result]:
    """``function(row)`` for each row, or ``function(row, generator)`` if there are seeds."""
    rows = span.rows()
    if seeds is None:
        calls = (function(row) for row in rows)
    else:
        generators = (np.random.Generator(np.random.PCG64(seed)) for seed in seeds.tolist())
        calls = (function(row, generator) for row, generator in zip(rows, generators, strict=True))
    results: list[Result] = []
    try:
        for result in calls:
            results.append(result)
    except Exception as error:
        raise user_error(span, len(results), verb, error) from error
    return results
