"""Calling users' functions."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from streamds.columns.span import KEY, Span
from streamds.errors import RowError, StreamdsError
from streamds.stages.captured import Captured
from streamds.stages.global_draws import GlobalDraws

Result = TypeVar("Result")


class UserFunction:
    """It sees its variables as they were when the verb was called, and global generators that follow its rows."""

    def __init__(self, verb: str, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise StreamdsError(f"{verb} takes a function, not {function!r}.")
        self.verb, self.captured, self._draws = verb, Captured(function), GlobalDraws()

    def run(
        self,
        span: Span,
        keys: np.ndarray,
        calls: Callable[[Callable[..., Any]], Iterator[Result]],
        bounds: np.ndarray | None = None,
    ) -> list[Result]:
        """The results of one call for each row, or for each group of rows ``bounds[i]:bounds[i + 1]``.

        ``keys`` has a seed for each row. ``calls`` is given the function, and calls it once for each result that it
        yields. It may be begun again, and must then make the arguments anew.
        """
        edges = np.arange(len(span) + 1) if bounds is None else bounds

        def work(seeding: Iterator[None]) -> list[Result]:
            results, coming = list[Result](), calls(self.captured.function)
            try:
                for _ in seeding:
                    results.append(next(coming))  # A loop over them would take a function's StopIteration for the end.
            except Exception as error:
                raise self._failure(span.slice(*edges[len(results) :][:2]), error) from error
            return results

        return self._draws.run(keys[edges[:-1]], work)

    def _failure(self, rows: Span, error: Exception) -> StreamdsError:
        text = f"The function given to {self.verb} failed on {rows.describe()}: {type(error).__name__}: {error}"
        if len(rows) > 1:
            return StreamdsError(text)
        failure = RowError(text)
        failure.key = int(rows.marks[0, KEY])
        return failure
