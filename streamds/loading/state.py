"""A loader's state as plain JSON: writing it, and checking it before it is trusted."""

import json
import marshal
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from typing import Any, NotRequired, TypeAlias, TypedDict

import xxhash

from streamds.errors import StreamdsError, notice
from streamds.order import ORDER_VERSION
from streamds.order.routes import Place
from streamds.order.selection import chosen_digest
from streamds.plan.cursors import Cursor
from streamds.plan.flows.read import Read
from streamds.plan.lane import Lane
from streamds.plan.planner import Plan
from streamds.recipe.nodes import Node, Source, describe, mixture_of, revisions_of, sources_of, with_sources

STATE_VERSION = 2

Bookmark: TypeAlias = tuple[int, Cursor]  # How many of a lane's items are used, and the cursor after them.
RecipeLine: TypeAlias = tuple[str, str, dict[str, object]]  # A stage's task, verb and arguments.
DataVersion: TypeAlias = tuple[str, int | str, str]  # A source's split, version and fingerprint.
Totals: TypeAlias = dict[str, list[int]]  # By task, the rows and the tokens that were delivered.
RankPlaces: TypeAlias = list[list[int]]  # Each rank's epoch and position.


# The keys of this and of the other typed dicts are in users' checkpoints, and never change. Tuples stand for lists.
class Carried(TypedDict):
    """Where the recipe was changed in the middle of an epoch. The rest of that epoch counts from slot 0 again."""

    batches: int  # Those of all ranks before the change.
    places: list[dict[str, list[object]]]  # By lane and source, as ``Place.to_json``.
    # By the name of each take: how many items it had passed before the change, and how many each lane has left.
    takes: dict[str, tuple[int, list[int]]]
    balances: NotRequired[dict[str, dict[str, float]]]  # By lane, as ``Lane.balances``.
    first_share: NotRequired[int]  # Lane 0 has taken over this share, whose turn it was, and the others follow it.


@dataclass(frozen=True)
class Start:
    """A point from which an epoch can be read."""

    epoch: int
    position: int = 0
    cursors: dict[int, Bookmark] = field(default_factory=dict)  # By lane.
    carried: Carried | None = None
    # Under uneven="keep", ranks that save after the same step may stand at different positions. The run goes on from
    # the hindmost, and passes over what the others had delivered. Each resume of that kind adds one list.
    ahead: Sequence[RankPlaces] = ()
    ended: "Start | None" = None  # Where a take ended the epoch before, so that a larger take can go on from there.
    # For lanes that have no cursor: a place not long before the position, from which they are read again.
    earlier: dict[int, Bookmark] = field(default_factory=dict)

    @property
    def earlier_batches(self) -> int:
        return self.carried["batches"] if self.carried else 0

    def lane(self, fresh: Lane, takes: Mapping[Any, str]) -> Lane:
        """A lane as the change of recipe left it, if there was one. ``takes`` are the names of takes, by flow."""
        if not (carried := self.carried):
            return fresh
        number, left = fresh.share, carried["takes"]
        return replace(
            fresh,
            share=(number + carried.get("first_share", 0)) % fresh.lanes,
            places={name: Place.from_json(name, at) for name, at in carried["places"][number].items()},
            earlier_batches=carried["batches"],
            balances=carried.get("balances", {}).get(str(number), {}),
            takes={flow: left[name][1][number] for flow, name in takes.items() if name in left},
        )

    def ahead_of(self, position: int) -> list[RankPlaces]:
        return [places for places in self.ahead if max(places) > [self.epoch, position]]


class IdentityFields(TypedDict):
    streamds_state: int
    order: int
    recipe: list[RecipeLine]
    revisions: list[int]  # One for each line of the recipe.
    data: dict[str, DataVersion]  # By task.
    layouts: dict[str, tuple[list[Any], int, bool]]  # By a read's first task: its layout, and how lanes cut it.
    lanes: int
    weights: NotRequired[dict[str, float]]  # By task, after ``set_weights``.


class PositionFields(TypedDict):
    epoch: int
    position: int
    cursors: dict[str, Bookmark]
    carried: Carried | None


class RunFields(TypedDict, total=False):
    """All but ``totals`` are there only where they apply."""

    totals: Totals  # Of one rank if ``rank`` is there, and else of the whole job.
    rank: tuple[int, int, bool]  # With the world size, and whether it may have passed over steps that others took.
    ahead: list[RankPlaces]
    ended: PositionFields
    earlier: dict[str, Bookmark]
    samples: dict[str, Sequence[str]]  # By task, as ``SplitReader.samples``.


class State(IdentityFields, PositionFields, RunFields):
    """What ``Loader.state_dict`` returns."""

    check: str  # A checksum of the rest.


_POSITION_KEYS = ("epoch", "position", "cursors", "carried")
_CHANGING_KEYS = (*_POSITION_KEYS, *RunFields.__annotations__)
_canonical = json.JSONEncoder(sort_keys=True, check_circular=False).encode


def _checksum(identity: str, position: str) -> str:
    return xxhash.xxh3_64_hexdigest((identity + position).encode())


class Identity:
    """The part of a state that says what is being read."""

    def __init__(self, plan: Plan) -> None:
        reads = [flow for flow in plan.flows() if isinstance(flow, Read)]
        self._readers = readers = {name: source.reader for name, source in plan.sources.items()}
        fields = {
            "streamds_state": STATE_VERSION,
            "order": ORDER_VERSION,
            "recipe": describe(plan.node),
            "revisions": revisions_of(plan.node),
            "data": {name: [reader.split, reader.version, reader.fingerprint] for name, reader in readers.items()},
            "layouts": {read.sources[0]: [read.layout.to_json(), read.unit, read.whole_units] for read in reads},
            "lanes": plan.lanes,
        }
        if (mixture := mixture_of(plan.node)) and mixture.given:
            fields["weights"] = dict(zip(mixture.names, mixture.given, strict=True))
        self.fields: IdentityFields = json.loads(json.dumps(fields))
        # A state may be asked for at every step, so this part is encoded once, and marshal makes its copies.
        self._text, self._marshalled = _canonical(self.fields), marshal.dumps(self.fields)

    def state(self, start: Start, totals: Totals | None = None, rank: tuple[int, int, bool] | None = None) -> State:
        run = RunFields(totals=totals or {})
        if totals is not None and (
            samples := {name: each.samples for name, each in self._readers.items() if each.samples}
        ):
            run["samples"] = samples
        if rank is not None:
            run["rank"] = rank
        if ahead := start.ahead_of(start.position):
            run["ahead"] = ahead
        if start.ended is not None and not start.position:
            run["ended"] = _position_fields(start.ended)
        if earlier := {str(lane): place for lane, place in start.earlier.items() if lane not in start.cursors}:
            run["earlier"] = earlier
        text = _canonical({**_position_fields(start), **run})
        return marshal.loads(self._marshalled) | json.loads(text) | {"check": _checksum(self._text, text)}


def _position_fields(start: Start) -> PositionFields:
    cursors = {str(lane): bookmark for lane, bookmark in start.cursors.items()}
    return PositionFields(epoch=start.epoch, position=start.position, cursors=cursors, carried=start.carried)


def start_of(state: State) -> Start:
    ended = _start_at(state["ended"]) if "ended" in state else None
    earlier = bookmarks(state.get("earlier", {}))
    return replace(_start_at(state), ahead=state.get("ahead", ()), ended=ended, earlier=earlier)


def bookmarks(saved: Mapping[str, Bookmark]) -> dict[int, Bookmark]:
    """By lane, from their JSON."""
    return {int(lane): (items, cursor) for lane, (items, cursor) in saved.items()}


def _start_at(fields: PositionFields) -> Start:
    return Start(fields["epoch"], fields["position"], bookmarks(fields["cursors"]), fields["carried"])


def checked(states: object) -> list[State]:
    """Copies of one state, or of a list of several ranks', that can be trusted."""
    listed = list(states) if isinstance(states, list | tuple) else [states]
    if not listed:
        raise StreamdsError("The list of states is empty. Give one state, or the states of all ranks.")
    return list(map(_checked, listed))


def _checked(state: object) -> State:
    if not isinstance(state, Mapping) or "streamds_state" not in state:
        found = f"a dict with the keys {list(state)[:8]}" if isinstance(state, Mapping) else type(state).__name__
        raise StreamdsError(f"This is not a whole loader state, but {found}. Give what state_dict() returned.")
    for key, what, known in (("streamds_state", "format", STATE_VERSION), ("order", "order", ORDER_VERSION)):
        if isinstance(state.get(key), int) and state[key] > known:
            raise StreamdsError(
                f"The state has {what} version {state[key]}, from a newer release; this one knows {known}. "
                "Upgrade streamds."
            )
    try:
        copy = json.loads(json.dumps(dict(state)))
    except (TypeError, ValueError):
        copy = {}
    position = {key: copy[key] for key in copy if key in _CHANGING_KEYS}
    identity = {key: copy[key] for key in copy if key not in (*_CHANGING_KEYS, "check")}
    if _checksum(_canonical(identity), _canonical(position)) != state.get("check"):
        keys = ("order", "recipe", "data", "layouts", "lanes", *_POSITION_KEYS, "check")
        missing = ", ".join(repr(key) for key in keys if key not in state)
        raise StreamdsError(
            f"The state is truncated or was edited: {f'it lacks {missing}' if missing else 'its checksum is wrong'}. "
            "Load it as state_dict() returned it, or use an earlier checkpoint."
        )
    return copy


def recipe_of(node: Node) -> list[RecipeLine]:
    """A recipe as it comes back from a state's JSON."""
    return json.loads(json.dumps(describe(node)))


def counterparts(lines: Sequence[RecipeLine], others: Sequence[RecipeLine]) -> list[int | None]:
    """For each line, the index of the same use of its verb by its task in another recipe, if there is one."""

    def numbered(recipe: Sequence[RecipeLine]) -> Iterator[tuple[str, str, int]]:
        uses: Counter[tuple[str, str]] = Counter()
        for task, verb, _ in recipe:
            uses[task, verb] += 1
            yield task, verb, uses[task, verb]

    indexes = {use: index for index, use in enumerate(numbered(others))}
    return [indexes.get(use) for use in numbered(lines)]


def corrections(saved: IdentityFields, node: Node) -> list[str]:
    """In words, the stages whose output has changed since a state was saved, if there are any."""
    lines = recipe_of(node)
    matched = zip(lines, revisions_of(node), counterparts(lines, saved["recipe"]), strict=True)
    changed = [line for line, revision, index in matched if index is not None and saved["revisions"][index] != revision]
    # The revision of a converted copy follows its rows, so where the files have changed it tells of no correction.
    data, sources = saved["data"], sources_of(node)
    changed = [line for line in changed if line[1] != "open" or data[line[0]][2] == sources[line[0]].reader.fingerprint]
    return [f"this release of streamds has corrected {_stages(changed)}"] if changed else []


def recipe_differences(old: list[RecipeLine], new: list[RecipeLine]) -> list[str]:
    """In words, the stages and arguments in which a saved recipe differs from this one."""
    before, after = ([json.dumps(line, sort_keys=True) for line in recipe] for recipe in (old, new))
    differences = []
    for kind, low, high, new_low, new_high in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        was, now = old[low:high], new[new_low:new_high]
        if kind == "equal":
            continue
        if [line[:2] for line in was] != [line[:2] for line in now]:
            differences.append(f"the state has {_stages(was)} where this stream has {_stages(now)}")
            continue
        for (task, verb, arguments), (_, _, new_arguments) in zip(was, now, strict=True):
            differences += [
                _change(_stages([(task, verb, {})]), name, arguments.get(name), new_arguments.get(name))
                for name in arguments | new_arguments
                if arguments.get(name) != new_arguments.get(name)
            ]
    return differences


def _change(stage: str, name: str, old: object, new: object) -> str:
    if name == "rows" and None not in (chosen := (chosen_digest(old), chosen_digest(new))) and chosen[0] != chosen[1]:
        return (
            f"{stage} has other rows from sort, deduplicate, train_test_split or concat (if the data has changed "
            'since, pass sds.open the version= that is in state["data"]; for a state of 0.1.0, write '
            'train_test_split(..., by="@origin"))'
        )
    return f"{stage} had {name}={old!r}, now {new!r}"


def _stages(lines: list[RecipeLine]) -> str:
    return ", ".join(f"{verb} (of task {task!r})" if task else verb for task, verb, _ in lines) or "nothing"


def with_edits_marked(state: State, node: Node) -> State:
    """The state, in which data that has been edited since has a fingerprint that nothing matches."""
    data, samples = dict(state["data"]), state.get("samples", {})
    for name, source in sources_of(node).items():
        if name in samples and any(map(operator.ne, samples[name], source.reader.samples)):
            data[name] = (*data[name][:2], "edited")
    return state | {"data": data}


def at_saved_versions(node: Node, data: Mapping[str, DataVersion], strict: bool) -> Node:
    """The recipe over the data that a state was saved on. Unless ``strict``, data that is gone stays as it is.

    So does data from which a verb has computed rows. Only under ``strict`` are those known to be the state's rows.
    """

    def reopen(name: str, source: Source) -> Source:
        reader = source.reader
        if name not in data or data[name][2] == reader.fingerprint or (source.selection.is_computed and not strict):
            return source
        split, version, fingerprint = data[name]
        if split != reader.split:
            reason = f"the state is of its split {split!r}, not {reader.split!r}"
        else:
            try:
                saved = reader.at_version(version)
                reason = f"its version {version} holds other rows than when the state was saved"
                if reader.file_map is not None:
                    reason = "a file has been added, removed, renamed or changed since the state was saved"
            except StreamdsError as error:
                reason = f"the state's version {version} cannot be opened ({error})"
            else:
                if saved.fingerprint == fingerprint:
                    notice(f"{reader.url} has changed since the state was saved. Reading its version {version}.")
                    columns = tuple(column for column in source.traits.columns if column in saved.schema.names)
                    whole = source.traits.columns == tuple(reader.schema.names)
                    return replace(Source.of(saved, None if whole else columns), selection=source.selection)
        if not strict:
            return source
        how = "" if reader.file_map is not None else f", with version={version}"
        raise StreamdsError(
            f"The state is of other data than {reader.url}{f' (task {name!r})' if name else ''}: {reason}. Open the "
            f"dataset it was saved on, or a copy{how}; or pass allow_changes=True to begin it anew."
        )

    return with_sources(node, reopen)
