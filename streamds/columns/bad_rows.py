"""Rows on which something failed.

A bad row is not raised where it is found, since that is far ahead of the training loop. It becomes a *hole*: it keeps
its place among the rows, so that counts and cursors stay as they are, and no stage sees it. The hidden column ``BAD``
carries its error to whoever is handed that place, who raises it or leaves the row out.

The other columns of a hole mean nothing. They hold some other row's values, so that the columns keep their types.
"""

import pickle
import traceback
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from streamds.columns.arrays import ABSENT
from streamds.columns.span import BAD, ROW, SOURCE, Span
from streamds.errors import StreamdsError


class Failure:
    """An error in a form that always unpickles, whatever the class of its cause."""

    def __init__(self, error: StreamdsError) -> None:
        self._error = error
        self.message = str(error)

    def error(self, more: str = "") -> StreamdsError:
        """A new error to raise, with ``more`` after the message."""
        error = StreamdsError(self.message + more + str(self._error).removeprefix(self.message))
        error.__cause__ = self._error.__cause__
        return error

    def __getstate__(self) -> tuple[str, str, bytes]:
        import cloudpickle

        cause, text = self._error.__cause__, str(self._error)
        if cause is not None and text == self.message:
            text += "\n\nIn the worker:\n" + "".join(traceback.format_exception(cause)).rstrip()
        try:
            return self.message, text, cloudpickle.dumps(cause)
        except Exception:
            return self.message, text, pickle.dumps(None)

    def __setstate__(self, state: tuple[str, str, bytes]) -> None:
        self.message, text, cause = state
        self._error = StreamdsError(text)
        try:
            self._error.__cause__ = pickle.loads(cause)
        except Exception:
            self._error.__cause__ = None  # The traceback is in the text.


class FailedRow(NamedTuple):
    """A stored row, and what failed on it."""

    source: int
    row: int
    failure: Failure
    may_skip: bool = True


class Faults(NamedTuple):
    """A value of the column ``BAD``. Rows that have nothing to report hold ``ABSENT``."""

    bad_rows: tuple[FailedRow, ...]
    is_hole: bool  # If not, the row is sound, and reports for others: a pack does so for the rows that it lacks.


def mark_bad(span: Span, errors: Mapping[int, StreamdsError]) -> Span:
    """The span with holes at these indexes. Each error should say which row it is about."""
    faults = faults_of(span)
    for index, error in errors.items():
        source, row = span.marks[index, [SOURCE, ROW]].tolist()
        faults[index] = Faults((FailedRow(source, row, Failure(error)),), True)
    return with_faults(span, faults)


def faults_of(span: Span) -> dict[int, Faults]:
    """What the rows report, by rising index."""
    if BAD not in span.columns:
        return {}
    return {index: faults for index, faults in enumerate(span.columns[BAD]) if faults is not ABSENT}


def with_faults(span: Span, faults: Mapping[int, Faults]) -> Span:
    """The span with these faults in place of its own."""
    if not faults and BAD not in span.columns:
        return span
    columns = {name: column for name, column in span.columns.items() if name != BAD}
    if faults:
        reports = np.full(len(span), ABSENT, object)
        for index, each in faults.items():
            reports[index] = each
        columns[BAD] = reports
    return Span(columns, span.marks, span.sources)


def sound_rows(span: Span, faults: Mapping[int, Faults]) -> tuple[Span, np.ndarray]:
    """The rows that are no holes, without the column ``BAD``, and their indexes in ``span``."""
    holes = [index for index, each in faults.items() if each.is_hole]
    indexes, plain = np.delete(np.arange(len(span)), holes), with_faults(span, {})
    return plain.take(indexes) if holes else plain, indexes
