"""Proving that a chat template writes the same text around the messages whatever these say.

The template is rendered with a ``Blank`` for each message. If it gets through, it cannot have depended on the texts,
except in the ways that the blanks have recorded as *exceptions*.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn, TypeVar

from streamds.text.marks import BLANK
from streamds.text.templates.arrow import WHITESPACE

_Value = TypeVar("_Value")

_exceptions: ContextVar[set[str]] = ContextVar("exceptions")


class Inspected(BaseException):
    """A template looked into a ``Blank``, so what it writes may depend on what the messages say.

    Not an ``Exception``, which some of Jinja's tests would catch and answer with False.
    """


@contextmanager
def recording_exceptions() -> Iterator[set[str]]:
    """Gives a set that collects regular expressions. What the block shows does not hold for texts that match one."""
    token = _exceptions.set(set())
    try:
        yield _exceptions.get()
    finally:
        _exceptions.reset(token)


class Blank:
    """Stands for any message text that is not just whitespace, perhaps joined with other text.

    Asked whether it holds some text, such as ``</think>``, it says no and records that text as an exception.
    """

    __slots__ = ("_text",)

    def __init__(self, text: str = BLANK) -> None:
        self._text = text

    def __add__(self, other: "str | Blank") -> "Blank":
        return Blank(self._text + written(other))

    def __radd__(self, other: "str | Blank") -> "Blank":
        return Blank(written(other) + self._text)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        if other is not None and not (isinstance(other, str) and not other.strip()):
            raise Inspected
        return False

    def __contains__(self, text: object) -> bool:
        if self._text != BLANK or not isinstance(text, str) or not text:
            raise Inspected
        _exceptions.get().add(re.escape(text))
        return False

    startswith = endswith = __contains__

    def split(self, separator: object = None, limit: int = -1) -> list["Blank"]:
        self.__contains__(separator)
        return [self]

    def strip(self, characters: str | None = None) -> "Blank":
        if characters is None and self._text.strip() == BLANK:
            return Blank()  # Trimmed messages need no exception, since they are filled in trimmed.
        return self.lstrip(characters).rstrip(characters)

    def lstrip(self, characters: str | None = None) -> "Blank":
        _exceptions.get().add(f"^[{_whitespace(characters)}]")
        return Blank(self._text.lstrip(characters))

    def rstrip(self, characters: str | None = None) -> "Blank":
        _exceptions.get().add(f"[{_whitespace(characters)}]$")
        return Blank(self._text.rstrip(characters))

    def _refuse(self, *_: object) -> NoReturn:
        raise Inspected

    __str__ = __repr__ = __format__ = __len__ = __iter__ = __getitem__ = __getattr__ = _refuse
    __hash__ = __int__ = __float__ = _refuse


def _whitespace(characters: str | None) -> str:
    if characters is not None and not characters.isspace():
        raise Inspected
    return characters or WHITESPACE


def written(value: _Value | Blank) -> _Value | str:
    """What a template's output gets."""
    return value._text if isinstance(value, Blank) else value


def captured(parts: Iterable[str]) -> str | Blank:
    """What a macro or a block gives back to the template, which may go on to look into it."""
    text = "".join(parts)
    return Blank(text) if BLANK in text else text
