"""``mix``: several named streams as one."""

from collections.abc import Mapping
from typing import Literal

from streamds.arguments import one_of, whole_number
from streamds.errors import StreamdsError
from streamds.habits import explain_arguments
from streamds.recipe.mixture import (
    TASK,
    GivenWeights,
    Mixture,
    Weights,
    by_name,
    checked_weights,
    is_weight,
    may_have_tokens,
    mixed_traits,
    task_taken,
)
from streamds.recipe.nodes import Mix, batching_of, is_mixed
from streamds.stream import Stream


@explain_arguments
def mix(
    streams: Mapping[str, Stream],
    *,
    weights: GivenWeights | None = None,
    temperature: float | None = None,
    by: Literal["rows", "tokens"] = "rows",
    until: Literal["all", "first"] = "all",
    cap: int | Mapping[str, int] | None = None,
    schedule: Mapping[float, GivenWeights] | None = None,
    schedule_by: Literal["batches", "tokens"] = "batches",
    ramp: bool = False,
) -> Stream:
    """Interleave named streams. Each row's ``task`` names its stream: ``outer/inner`` if mixtures are nested.

    Args:
        weights: Each task's share, in any scale. With neither these nor a temperature, every row comes once.
        temperature: Shares in proportion to ``size ** (1 / temperature)``: 1 follows the sizes, more evens them out.
        by: Whether shares count ``"rows"`` or ``"tokens"``. The latter needs streams with ``input_ids``.
        until: ``"all"`` repeats small tasks until every task has had a full pass; ``"first"`` stops when one ends.
        cap: The most stored rows that a pass over a task reads, for all tasks or by name.
        schedule: Other weights from given global batches on, as in ``{10_000: {"web": 1, "math": 1}}``.
        schedule_by: With ``"tokens"``, the schedule's keys count the tokens of all ranks together.
        ramp: Move the shares in a straight line from ``weights`` to the first key, and from key to key.

    >>> import streamds as sds
    >>> a, b = sds.from_rows([{"x": 1}]), sds.from_rows([{"y": 2}, {"y": 3}])
    >>> [row["task"] for row in sds.mix({"a": a, "b": b}, weights={"a": 1, "b": 1})]
    ['a', 'b', 'a', 'b']
    """
    _check_streams(streams)
    names = tuple(streams)
    phases = _phases(names, weights, schedule)
    if temperature is not None and (0 in phases or not is_weight(temperature) or not temperature):
        raise StreamdsError(
            f"temperature must be a positive number, and cannot go with weights; it is {temperature!r}."
        )
    if phases and 0 not in phases and temperature is None:
        raise StreamdsError("A schedule needs weights to begin with: give weights=, or an entry for 0.")
    if not any(phases) and (ramp or schedule_by == "tokens"):
        raise StreamdsError("ramp and schedule_by need later weights to go to. Give them, as in schedule={1000: ...}.")
    caps = by_name("cap", names, cap) if isinstance(cap, Mapping) else dict.fromkeys(names, cap)
    mixture = Mixture(
        names,
        phases.pop(0, None),
        None if temperature is None else float(temperature),
        tuple(None if caps.get(name) is None else whole_number("cap", caps[name], 1) for name in names),
        one_of("by", by, ("rows", "tokens")),
        one_of("until", until, ("all", "first")),
        tuple(sorted(phases.items())),
        one_of("schedule_by", schedule_by, ("batches", "tokens")),
        bool(one_of("ramp", ramp, (True, False))),
    )
    for name, stream in streams.items():
        if by == "tokens" and not may_have_tokens(stream._traits):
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
    names: tuple[str, ...], weights: GivenWeights | None, schedule: Mapping[float, GivenWeights] | None
) -> dict[int, Weights]:
    """The weights by the key from which they hold."""
    if schedule is not None and not isinstance(schedule, Mapping):
        raise StreamdsError('schedule must map batch numbers to weights, as in {1000: {"web": 1, "code": 2}}.')
    phases = {}
    for key, given in (schedule or {}).items():
        whole = int(key) if isinstance(key, float) and key.is_integer() else key  # Such as 80e9.
        phases[whole_number("A schedule's key", whole)] = checked_weights(f"schedule[{key}]", names, given)
    if weights is not None:
        if 0 in phases:
            raise StreamdsError("Both weights and schedule[0] give the weights to begin with. Leave one out.")
        phases[0] = checked_weights("weights", names, weights)
    return phases
