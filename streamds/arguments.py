"""Checks of users' arguments. Like ``errors``, open to every layer."""

import numbers
import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

from streamds.errors import StreamdsError

Choice = TypeVar("Choice")

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def whole_number(name: str, value: object, minimum: int | None = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise StreamdsError(f"{name} must be a whole number, not {value!r}.")
    if minimum is not None and int(value) < minimum:
        raise StreamdsError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def share(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise StreamdsError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)


def one_of(name: str, value: object, choices: Sequence[Choice]) -> Choice:
    if value not in choices:
        raise StreamdsError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return choices[choices.index(value)]


def byte_size(name: str, value: int | str, minimum: int = 1) -> int:
    """Bytes from a number or from text such as ``"256KiB"`` (powers of 1,024) or ``"2GB"`` (of 1,000)."""
    if isinstance(value, str):
        match = _SIZE.fullmatch(value)
        if match is None:
            raise StreamdsError(f'{name} must be a size such as "256KiB" or "2GB", not {value!r}.')
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        value = int(float(number) * (1024 if binary else 1000) ** power)
    return whole_number(name, value, minimum)


def describe_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def is_name(name: object) -> bool:
    """Whether Arrow, and the C interface through which other tools read it, can hold this as a field's name."""
    return isinstance(name, str) and "\0" not in name and name.encode(errors="replace").decode() == name


def _listed(value: object) -> list[object]:
    """A set is sorted, since its own order differs from one process to the next."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def listed_names(argument: str, value: object) -> tuple[str, ...]:
    """One name or several, with repeats left out."""
    names = _listed(value)
    if not all(map(is_name, names)):
        raise StreamdsError(f"{argument} must be a column's name or a list of them, not {value!r}.")
    return tuple(dict.fromkeys(map(str, names)))


def distinct_names(argument: str, value: object) -> list[str]:
    """One name or several, where a repeat is a mistake."""
    names = _listed(value)
    if not all(map(is_name, names)) or len(set(names)) < len(names):
        raise StreamdsError(f"{argument} must hold names, each of them once, not {value!r}.")
    return list(map(str, names))


def column_names(user: str, *given: object) -> tuple[str, ...]:
    """Distinct names, from names and from lists of them."""
    names = [name for item in given for name in (item if isinstance(item, list | tuple) else [item])]
    for name in names:
        if not is_name(name):
            raise StreamdsError(f"{user} takes names of columns, not {name!r}.")
    return tuple(dict.fromkeys(map(str, names)))
