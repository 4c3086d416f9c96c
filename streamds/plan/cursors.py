"""Cursors: where a lane stands in each flow.

A cursor is JSON and goes into a loader's state, so its keys never change. It depends neither on the sizes of chunks
nor on how far anything has read ahead. Cursors nest as flows do. A test such as ``"read" in cursor`` tells the kinds
apart, for mypy too.
"""

from collections.abc import Iterator
from typing import Any, NotRequired, TypeAlias, TypedDict, final

Cursor: TypeAlias = "ReadCursor | PartsCursor | InputCursor | RepeatCursor | LimitCursor | MixCursor | NoCursor"


@final
class ReadCursor(TypedDict):
    """Of ``Read``. It names its route, so that a run with another recipe can work out each source's place."""

    read: str  # The first source's name, which is the key of the layout in a state.
    at: int  # Stored rows used up, along the lane's route.
    done: int  # Outputs used of the next stored row, if a stage makes several of it.
    share: NotRequired[int]  # This and the next two are there only inside a ``Repetition``.
    turn: NotRequired[list[int]]
    carried: NotRequired[bool]


@final
class PartsCursor(TypedDict):
    """Of ``ReadParts``: where the lane's chains stood as a window began, and how much of that window is used."""

    source: str
    shuffle: list[Any] | None  # This and the next four decide the lane's order.
    turn: list[int]
    share: int
    skipped: int
    turns_of: int  # If not 0, all lanes read the same rows, and take so many of them in turn.
    is_dealt: NotRequired[bool]  # Each round of those turns then begins at another lane.
    chains: list[list[int]]  # For each, its open part and the records taken from that. Empty at the start.
    before: int  # The rows of earlier windows.
    at: int  # This and the next are as in ``ReadCursor``, within the window.
    done: int


@final
class InputCursor(TypedDict):
    """Of ``Apply``, ``Recut`` and grouped ``Batches``: the start of a row or group, and how much of it is used."""

    input: Cursor
    done: int  # Outputs used or, for ``Recut``, tokens.
    of: NotRequired[int]  # The input rows of the group that is partly used. One, if absent.


_Pass = TypedDict("_Pass", {"pass": int})  # A keyword cannot name a field in a class body.


@final
class RepeatCursor(_Pass):
    """Of ``Repetition``: the number of the pass, and the place in it."""

    input: Cursor


@final
class LimitCursor(TypedDict):
    """Of ``Limit``."""

    at: int  # The input's items so far, skipped ones included.
    input: Cursor


class Balance(TypedDict):
    """What each task of a mixture has sent, in rows or in tokens."""

    names: list[str]  # By which another recipe finds each task's lead.
    lead: list[float]  # How far each was ahead of what had been asked of it, when these ``shares`` began.
    shares: list[float]
    sent: list[int]  # Since then.


@final
class MixCursor(TypedDict):
    """Of ``Mixer``."""

    parts: list[Cursor]
    draws: int  # The turns so far.
    clock: int  # Rows or tokens of all tasks together, from which the place in the schedule follows.
    counts_tokens: NotRequired[bool]  # The schedule does, so the clock goes on under another recipe.
    balance: NotRequired[Balance]  # Where the lane has the shares by itself.
    # After ``set_weights``, earlier weights that hold up to some draw. None stands for the recipe's own.
    held: NotRequired[list[tuple[int, list[float] | None]]]


@final
class NoCursor(TypedDict):
    """What ``Flow.read_every`` gives in place of a cursor. Its items are found by number."""


def inner_cursors(cursor: Cursor) -> list[Cursor]:
    """Those of the flow's inputs."""
    if "parts" in cursor:
        return cursor["parts"]
    return [cursor["input"]] if "input" in cursor else []


def nested_cursors(cursor: Cursor) -> Iterator[Cursor]:
    """A cursor and all those inside it."""
    yield cursor
    for inner in inner_cursors(cursor):
        yield from nested_cursors(inner)


def mix_cursor(cursor: Cursor) -> MixCursor:
    """That of the outermost ``Mixer``."""
    return next(each for each in nested_cursors(cursor) if "parts" in each)
