"""A mixture's arguments, and what is known of its rows."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from math import fsum, isfinite
from numbers import Real
from operator import itemgetter
from typing import Literal, TypeVar

from streamds.errors import StreamdsError, suggest
from streamds.recipe.style import INPUT_IDS
from streamds.recipe.traits import Traits, mixed_tokens

TASK = "task"

T = TypeVar("T")
Weights = tuple[float, ...]
GivenWeights = Mapping[str, float] | Sequence[float]


@dataclass(frozen=True)
class Mixture:
    """The checked arguments of ``mix``. Weights and caps are in the order of ``names``."""

    names: tuple[str, ...]
    weights: Weights | None
    temperature: float | None
    caps: tuple[int | None, ...]
    by: Literal["rows", "tokens"]
    until: Literal["all", "first"]
    schedule: tuple[tuple[int, Weights], ...]  # Later weights, by their key: a count of global batches or of tokens.
    schedule_by: Literal["batches", "tokens"]
    ramp: bool
    given: Weights | None = None  # By ``Loader.set_weights``. They hold in place of all others.
    # The planner sets these two.
    by_size: Weights = ()  # What stands in for ``weights`` if none were given.
    endless: bool = False  # It goes on for ever, whatever ``until`` says.
    revision = 1  # As a stage's.

    @property
    def is_weighted(self) -> bool:
        """If not, every row comes once."""
        return self.weights is not None or self.temperature is not None or self.given is not None

    @property
    def by_tokens(self) -> bool:
        return self.is_weighted and self.by == "tokens"

    @property
    def counts_tokens(self) -> bool:
        return self.schedule_by == "tokens"

    @property
    def phases(self) -> tuple[tuple[int, Weights], ...]:
        """All weights, by the key at which they begin."""
        return ((0, self.given),) if self.given else ((0, self.weights or self.by_size), *self.schedule)

    def phases_from(self, key: float) -> tuple[tuple[int, Weights], ...]:
        """The phase in which a key lies, and the later ones."""
        return self.phases[max(bisect_right(self.phases, key, key=itemgetter(0)) - 1, 0) :]

    def shares(self, key: float) -> Weights:
        """Each task's fraction of the rows or tokens at a key."""
        (begins, weights), *later = self.phases_from(key)
        if not (self.ramp and later):
            return _fractions(weights)
        ends, goal = later[0]
        gone = (key - begins) / (ends - begins)
        return tuple(old + (new - old) * gone for old, new in zip(_fractions(weights), _fractions(goal), strict=True))

    def nesting(self, task: int, inner: "Mixture") -> "Mixture":
        """With the tasks of ``inner`` in place of the one that it is, under the names that they have in rows."""

        def split(weights: Weights) -> Weights:
            return (*weights[:task], *(weights[task] * share for share in inner.shares(0)), *weights[task + 1 :])

        names = [f"{self.names[task]}/{name}" for name in inner.names]
        return replace(
            self,
            names=(*self.names[:task], *names, *self.names[task + 1 :]),
            weights=split(self.weights or self.by_size),
            caps=(*self.caps[:task], *inner.caps, *self.caps[task + 1 :]),
            schedule=tuple((key, split(weights)) for key, weights in self.schedule),
            given=self.given and split(self.given),
        )

    @property
    def used(self) -> list[bool]:
        """For each task, whether it ever has a weight above 0."""
        return list(map(any, zip(*(weights for _, weights in self.phases), strict=True)))

    def only(self, used: Sequence[bool]) -> "Mixture":
        """Without the tasks that are not ``used``."""

        def kept(values: tuple[T, ...]) -> tuple[T, ...]:
            return tuple(compress(values, used))

        return replace(
            self,
            names=kept(self.names),
            weights=self.weights and kept(self.weights),
            caps=kept(self.caps),
            schedule=tuple((begins, kept(weights)) for begins, weights in self.schedule),
            given=self.given and kept(self.given),
            by_size=kept(self.by_size),
        )

    def arguments(self) -> dict[str, object]:
        def named(values: tuple[object, ...]) -> dict[str, object]:
            return {name: value for name, value in zip(self.names, values, strict=True) if value is not None}

        return {
            "tasks": list(self.names),
            "weights": self.weights and named(self.weights),
            "temperature": self.temperature,
            "cap": named(self.caps),
            "schedule": {str(key): named(weights) for key, weights in self.schedule},
            "schedule_by": self.schedule_by,
            "ramp": self.ramp,
            "by": self.by,
            "until": self.until,
        }


def _fractions(weights: Weights) -> Weights:
    total = fsum(weights) or 1
    return tuple(weight / total for weight in weights)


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


def by_name(argument: str, names: tuple[str, ...], given: Mapping[str, T]) -> Mapping[str, T]:
    known = set(names)
    for name in given:
        if name not in known:
            raise StreamdsError(f"{argument} names the unknown task {name!r}. {suggest(name, names)}")
    return given


def is_weight(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and isfinite(value) and float(value) >= 0


def may_have_tokens(traits: Traits) -> bool:
    """Stored ids count as any others do."""
    return traits.tokens is not None or INPUT_IDS in traits.columns or not traits.complete


def mixed_traits(parts: Mapping[str, Traits]) -> Traits:
    joined = joined_traits(parts)
    classes: dict[str, dict[str, tuple[str, ...]]] = {}
    for task, traits in parts.items():
        for column, inner in traits.unlike_classes.items():
            classes.setdefault(column, {}).update({f"{task}/{name}": names for name, names in inner.items()})
        for column, names in traits.label_names.items():
            classes.setdefault(column, {})[task] = names
    unlike = {column: tasks for column, tasks in classes.items() if column not in joined.label_names}
    return replace(joined, columns=tuple(dict.fromkeys((*joined.columns, TASK))), unlike_classes=unlike)


def require_one_numbering(traits: Traits, columns: Sequence[str], shows_task: bool) -> None:
    """Refuse to batch or save these columns as one, where a number means other classes in other tasks.

    A batch that ``shows_task`` may hold unlike sets of classes, since a model may have a head for each.
    """
    numbers: dict[str, int] = {}
    orders: dict[frozenset[str], tuple[str, ...]] = {}
    for column in columns:
        for task, names in traits.unlike_classes.get(column, {}).items():
            known, own = list(numbers), [numbers.setdefault(name, len(numbers)) for name in names]
            is_first_order = orders.setdefault(frozenset(names), names) == names
            if own != list(range(len(own))) and not (shows_task and is_first_order):
                raise StreamdsError(
                    f"The classes of {column!r} are {list(names)} in task {task!r} and {known} in those before it, so "
                    f"a number would have two meanings. To join them by name, add this to task {task!r}: "
                    f".map(lambda row: {{{column!r}: {own}[row[{column!r}]]}}, remove_columns=[{column!r}]). "
                    f'For batches of one task, use batch(group_by="task"). If they are not needed, drop the column.'
                )


def joined_traits(parts: Mapping[str, Traits]) -> Traits:
    """What is known of rows that may come from any of these named parts."""
    every = list(parts.values())
    if len({traits.packed for traits in every}) > 1:
        packed = next(name for name, traits in parts.items() if traits.packed)
        raise StreamdsError(f"Task {packed!r} is packed and another is not. Pack them all, or put pack after mix.")
    if len({traits.shifted for traits in every}) > 1:
        shifted = next(name for name, traits in parts.items() if traits.shifted)
        raise StreamdsError(f"Task {shifted!r} has shifted labels and another has not. Give all packs the same shift.")
    late = [traits.late for traits in every if traits.late]
    if any(stage.arguments() != late[0].arguments() for stage in late):
        raise StreamdsError("These tasks have different processors, but one must make each batch. Use one for all.")
    columns = tuple(dict.fromkeys(name for traits in every for name in traits.columns))

    def agreed(described: Callable[[Traits], Mapping[str, T]]) -> dict[str, T]:
        """What all parts that have a column say of it alike."""
        known = {name: value for traits in every for name, value in described(traits).items()}
        return {
            name: value
            for name, value in known.items()
            if all(described(traits).get(name) == value for traits in every if name in traits.columns)
        }

    some = {own.tokenizer.fingerprint: own for traits in every if (own := traits.tokens or traits.some_tokens)}
    return Traits(
        columns,
        complete=all(traits.complete for traits in every),
        label_names=agreed(lambda traits: traits.label_names),
        features=agreed(lambda traits: traits.features),
        tokens=mixed_tokens({name: traits.tokens for name, traits in parts.items()}),
        some_tokens=some.popitem()[1] if len(some) == 1 else None,
        pad_values={name: value for traits in every for name, value in traits.pad_values.items()},
        folders={url: folder for traits in every for url, folder in traits.folders.items()},
        late=late[0] if late else None,
        has_ends=all(traits.has_ends for traits in every),
        has_running=any(traits.has_running for traits in every),
        packed=any(traits.packed for traits in every),
        draws=max(traits.draws for traits in every),
        holdouts=max(traits.holdouts for traits in every),
    )


def task_taken(name: str) -> StreamdsError:
    return StreamdsError(
        f"Task {name!r} already has a column {TASK!r}, which mix needs for the task's name. "
        f"Rename or drop it first, as in rename({TASK}='kind')."
    )
