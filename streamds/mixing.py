"""``mix``: several named streams as one."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Literal, TypeVar

from streamds.arguments import one_of, whole_number
from streamds.errors import StreamdsError, suggest
from streamds.habits import explain_arguments
from streamds.recipe.mixture import TASK, Mixture, Weights, mixed_traits, task_taken
from streamds.recipe.nodes import Mix, batching_of, is_mixed
from streamds.stream import Stream

GivenWeights = Mapping[str, float] | Sequence[float]
Value = TypeVar("Value")


@explain_arguments
def mix(
    streams: Mapping[str, Stream],
    *,
    weights: GivenWeights | None = None,
    temperature: float | None = None,
    by: Literal["rows", "tokens"] = "rows",
    until: Literal["all", "first"] = "all",
    cap: int | Mapping[str, int] | None = None,
    schedule: Mapping[int, GivenWeights] | None = None,
) -> Stream:
    """Interleave named streams. Each row's ``task`` names its stream: ``outer/inner`` if mixtures are nested.

    Args:
        weights: Each task's share, in any scale. With neither these nor a temperature, every row comes once.
        temperature: Shares in proportion to ``size ** (1 / temperature)``: 1 follows the sizes, more evens them out.
        by: Whether shares count ``"rows"`` or ``"tokens"``. The latter needs tokenized streams.
        until: ``"all"`` repeats small tasks until every task has had a full pass; ``"first"`` stops when one ends.
        cap: The most stored rows that a pass over a task reads, for all tasks or by name.
        schedule: Other weights from given global batches on, as in ``{10_000: {"web": 1, "math": 1}}``.

    >>> import streamds as sds
    >>> a, b = sds.from_rows([{"x": 1}]), sds.from_rows([{"y": 2}, {"y": 3}])
    >>> [row["task"] for row in sds.mix({"a": a, "b": b}, weights={"a": 1, "b": 1})]
    ['a', 'b', 'a', 'b']
    """
    _check_streams(streams)
    names = tuple(streams)
    phases = _phases(names, weights, schedule)
    if temperature is not None and (0 in phases or not _is_weight(temperature) or not temperature):
        raise StreamdsError(
            f"temperature must be a positive number, and cannot go with weights; it is {temperature!r}."
        )
    if phases and 0 not in phases and temperature is None:
        raise StreamdsError("A schedule needs weights to begin with: give weights=, or an entry for batch 0.")
    caps = _by_name("cap", names, cap) if isinstance(cap, Mapping) else dict.fromkeys(names, cap)
    mixture = Mixture(
        names,
        phases.pop(0, None),
        None if temperature is None else float(temperature),
        tuple(None if caps.get(name) is None else whole_number("cap", caps[name], 1) for name in names),
        one_of("by", by, ("rows", "tokens")),
        one_of("until", until, ("all", "first")),
        tuple(sorted(phases.items())),
    )
    for name, stream in streams.items():
        if by == "tokens" and stream._traits.tokens is None:
            raise StreamdsError(f'by="tokens" needs tokenized streams, but {name!r} is not. Put tokenize before mix.')
    traits = mixed_traits({name: stream._traits for name, stream in streams.items()})
    epochs = {stream._epoch for stream in streams.values()}
    if len(epochs) > 1:
        raise StreamdsError("The streams to mix are at different epochs. Call at_epoch on the mixture instead.")
    return Stream._from(Mix(tuple(stream._node for stream in streams.values()), mixture, traits), epochs.pop())


def _check_streams(streams: object) -> None:
    if not isinstance(streams, Mapping) or not streams:
        raise StreamdsError('mix takes a dict of one or more named streams, as in mix({"web": web, "code": code}).')
    for name, stream in streams.items():
        if not isinstance(name, str) or not name or "/" in name:
            raise StreamdsError(f"A task's name must be text without '/', which marks nesting; not {name!r}.")
        if not isinstance(stream, Stream):
            raise StreamdsError(f"Task {name!r} must be a stream, such as sds.open(url), not {type(stream).__name__}.")
        if batching_of(stream._node) is not None:
            raise StreamdsError(
                f'Task {name!r} is batched, but mix works on rows. For batches of one task, use batch(group_by="task").'
            )
        if TASK in stream._traits.columns and stream._traits.complete and not is_mixed(stream._node):
            raise task_taken(name)


def _phases(
    names: tuple[str, ...], weights: GivenWeights | None, schedule: Mapping[int, GivenWeights] | None
) -> dict[int, Weights]:
    """The weights by the batch from which they hold."""
    if schedule is not None and not isinstance(schedule, Mapping):
        raise StreamdsError('schedule must map batch numbers to weights, as in {1000: {"web": 1, "code": 2}}.')
    phases = {
        whole_number("A schedule's batch", batch): _weights(f"schedule[{batch}]", names, given)
        for batch, given in (schedule or {}).items()
    }
    if weights is not None:
        if 0 in phases:
            raise StreamdsError("Both weights and schedule[0] give the weights to begin with. Leave one out.")
        phases[0] = _weights("weights", names, weights)
    return phases


def _weights(argument: str, names: tuple[str, ...], given: GivenWeights) -> Weights:
    if not isinstance(given, Mapping):
        if not isinstance(given, list | tuple) or len(given) != len(names):
            raise StreamdsError(f"{argument} must be a dict by task, or a list of {len(names)}; not {given!r}.")
        given = dict(zip(names, given, strict=True))
    given = _by_name(argument, names, given)
    for name in names:
        if name not in given:
            raise StreamdsError(f"{argument} has no weight for task {name!r}. Give it one; 0 leaves the task out.")
        if not _is_weight(given[name]):
            raise StreamdsError(
                f"{argument} gives {name!r} {given[name]!r}. A weight is a finite number, not negative."
            )
    if not any(given.values()):
        raise StreamdsError(f"{argument} are all 0. At least one task needs a positive weight.")
    return tuple(float(given[name]) for name in names)


def _by_name(argument: str, names: tuple[str, ...], given: Mapping[str, Value]) -> Mapping[str, Value]:
    known = set(names)
    for name in given:
        if name not in known:
            raise StreamdsError(f"{argument} names the unknown task {name!r}. {suggest(name, names)}")
    return given


def _is_weight(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value) and float(value) >= 0
