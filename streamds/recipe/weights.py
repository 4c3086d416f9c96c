"""Checking the weights that a user gives to ``mix`` and to ``Loader.set_weights``."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TypeVar

from streamds.errors import StreamdsError, suggest
from streamds.recipe.mixture import Weights

GivenWeights = Mapping[str, float] | Sequence[float]
Value = TypeVar("Value")


def checked_weights(argument: str, names: tuple[str, ...], given: GivenWeights) -> Weights:
    """A user's weights, in the order of ``names``. An array or a tensor serves as a list."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, Mapping):
        if not isinstance(given, list | tuple) or len(given) != len(names):
            raise StreamdsError(f"{argument} must be a dict by task, or a list of {len(names)}; not {given!r}.")
        given = dict(zip(names, given, strict=True))
    given = by_name(argument, names, given)
    for name in names:
        if name not in given:
            raise StreamdsError(f"{argument} has no weight for task {name!r}. Give it one; 0 leaves the task out.")
        if not is_weight(given[name]):
            raise StreamdsError(
                f"{argument} gives {name!r} {given[name]!r}. A weight is a finite number, not negative."
            )
    if not any(given.values()):
        raise StreamdsError(f"{argument} are all 0. At least one task needs a positive weight.")
    return tuple(float(given[name]) for name in names)


def by_name(argument: str, names: tuple[str, ...], given: Mapping[str, Value]) -> Mapping[str, Value]:
    known = set(names)
    for name in given:
        if name not in known:
            raise StreamdsError(f"{argument} names the unknown task {name!r}. {suggest(name, names)}")
    return given


def is_weight(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value) and float(value) >= 0
