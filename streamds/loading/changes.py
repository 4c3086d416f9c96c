"""Carrying each source's place from a state over to another recipe.

Cursors mean something only to the recipe that made them. So each is turned into *places*, which say how far a lane
has come in each source's rows, and the new recipe begins from those.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from streamds.errors import StreamdsError
from streamds.loading.state import Carried, Identity, IdentityFields, Start, State, start_of
from streamds.loading.takes import deal_takes, extends_take, sources_under_other_takes
from streamds.order.lanes import Cut
from streamds.order.layouts import Layout, Mixed, Repeated, Sliced, SourcePass, cannot_go_on, split_take
from streamds.order.quotas import ENDLESS
from streamds.order.routes import Place
from streamds.plan.cursors import Cursor, ReadCursor, inner_cursors
from streamds.plan.flows.mix import TOKENS, balances_of
from streamds.plan.flows.parts import place_of
from streamds.plan.lane import Lane
from streamds.plan.planner import Plan
from streamds.recipe.nodes import mixture_of


@dataclass(frozen=True)
class Changes:
    """What ``load_state_dict`` found and did, if the recipe was changed or corrected. Tasks are listed by name."""

    differences: list[str]
    kept: list[str]  # They go on from their places.
    restarted: list[str]  # New, or with other rows than before: they begin at their first row.
    removed: list[str]
    repeated_rows: int  # At most so many rows come again, such as those that were part-used in packs or groups.

    def __str__(self) -> str:
        lists = {"Going on from their places": self.kept, "From the beginning": self.restarted, "Gone": self.removed}
        lines = [f"Resuming with changes: {'; '.join(self.differences)}."]
        lines += [
            f"{title}: {', '.join(name or 'the dataset' for name in names)}." for title, names in lists.items() if names
        ]
        repeats = f"At most {self.repeated_rows} rows are" if self.repeated_rows else "No row is"
        return " ".join([*lines, f"{repeats} repeated."])


def carry_over(
    state: State, plan: Plan, differences: list[str], corrected: list[str], own_lanes: range, next_lane: int = 0
) -> tuple[Start, Changes, dict[str, str]]:
    """Where a plan goes on from a state of another recipe, the report, and the old names of the tasks that go on.

    The user made the ``differences``, and is refused where a place cannot be kept. What this release has ``corrected``
    is never refused: a source or a lane whose place is unknown begins its epoch again. The slots count from 0 again, so
    lanes are numbered anew from ``next_lane``.
    """
    identity = Identity(plan).fields
    if "ended" in state and extends_take(state, identity):
        state = state.copy()
        state.update(state.pop("ended"))
    saved, old_names = start_of(state), _old_names(state, identity)
    if differences:
        _require_places(state, identity, old_names)
    places, repeated_rows, anew = _places_by_lane(state, saved)
    before, now = _revisions_by_task(state), _revisions_by_task(identity)
    anew |= {old for new, old in old_names.items() if before[old] != now[new]}
    anew |= set() if differences else sources_under_other_takes(plan)

    batches = saved.position + saved.earlier_batches
    is_unsure = bool(saved.ahead) or any(lane not in saved.cursors for lane in own_lanes)
    if batches or saved.ahead:
        unsure = [new for new, old in old_names.items() if is_unsure or old in anew]
        repeated_rows += sum(plan.sources[name].count for name in unsure)
    # Data that has changed may still hold the rows that were delivered of it.
    changed = (name for name in identity["data"] if name in state["data"] and name not in old_names.values())
    for name in changed if batches else ():
        repeated_rows += state["totals"][name][0] if name in state["totals"] else plan.sources[name].count
    kept = {new: old for new, old in old_names.items() if old not in anew}
    changes = Changes(
        differences + corrected,
        kept=list(kept),
        restarted=[name for name in identity["data"] if name not in kept],
        removed=[name for name in state["data"] if name not in old_names.values() and name not in identity["data"]],
        repeated_rows=repeated_rows,
    )
    old_lanes = [(next_lane + lane) % plan.lanes for lane in range(plan.lanes)]
    carried = Carried(
        batches=batches,
        places=[
            {new: places[lane][old].to_json() for new, old in kept.items() if old in places[lane]} for lane in old_lanes
        ],
        takes={},
        balances={str(new): _balances(state, plan, old) for new, old in enumerate(old_lanes) if old in saved.cursors},
        first_share=saved.lane(Lane(plan.lanes, next_lane), {}).share,
    )
    if batches:
        deal_takes(carried, state, plan, kept)
    return Start(saved.epoch, carried=carried if batches else None), changes, old_names


def _balances(state: State, plan: Plan, lane: int) -> dict[str, float]:
    """What a lane's mixtures had sent. A new schedule by tokens counts those that were delivered before it."""
    mixture, tokens = mixture_of(plan.node), sum(tokens for _, tokens in state["totals"].values())
    balances = {TOKENS: tokens / plan.lanes} if mixture and mixture.counts_tokens else {}
    for cursor in _begun(state["cursors"][str(lane)][1]):
        balances |= balances_of(cursor) if "parts" in cursor else {}
    return balances


def _require_places(state: State, new: IdentityFields, old_names: dict[str, str]) -> None:
    if state.get("ahead"):
        raise StreamdsError(
            'allow_changes cannot go on from ranks that stood at different places under uneven="keep". '
            "Finish the epoch with the old recipe, or use a checkpoint from before the first lane ended."
        )
    if len(state["cursors"]) < state["lanes"]:
        raise StreamdsError(
            f"allow_changes needs the places of all {state['lanes']} lanes, and this state has "
            f"{len(state['cursors'])}. Load the list of all ranks' states, or save with state_dict(gather=True)."
        )
    if state["position"] and any(_skips(new, name) not in ([], _skips(state, old)) for name, old in old_names.items()):
        raise cannot_go_on("a new skip")


def _skips(identity: IdentityFields, source: str) -> list[object]:
    """The counts of the skips that a source's rows go through."""
    skips = ((task, arguments) for task, verb, arguments in identity["recipe"] if verb == "skip")
    return [arguments["count"] for task, arguments in skips if not task or f"{source}/".startswith(f"{task}/")]


def _places_by_lane(state: State, saved: Start) -> tuple[list[dict[str, Place]], int, set[str]]:
    """Each lane's places, the most rows that come again from there, and the sources whose places are of no use."""
    # After an earlier change, a source that has not been read since is still where that change left it.
    lanes = [saved.lane(Lane(state["lanes"], number), {}) for number in range(state["lanes"])]
    places = [dict(lane.places) for lane in lanes]
    lengths: list[Any] = [arguments["length"] for _, verb, arguments in state["recipe"] if verb == "pack"]
    outer_turns: dict[SourcePass, list[object]] = {}  # Of each lane, for the sources under a counted repeat.
    repeated_rows = 0
    for lane, (_, outermost) in saved.cursors.items():
        for cursor in _begun(outermost):
            if cursor.get("done"):  # A row or a group is part-used, and will be read again whole.
                # Either may be of packs, each of at most as many rows as it has tokens.
                of_packs = sum("done" in each and "input" in each for each in _begun(cursor)) > 1
                items = cursor["of"] if "of" in cursor else 1  # noqa: SIM401  # mypy narrows only by ``in``.
                repeated_rows += items * (max(lengths, default=1) if of_packs else 1)
            if "read" in cursor:
                places[lane] |= _places(state, lanes[lane], cursor)
                for rows in _under_counted_repeats(Layout.from_json(state["layouts"][cursor["read"]][0])):
                    outer_turns.setdefault(rows, []).append(cursor.get("turn"))
            elif "chains" in cursor:
                places[lane][cursor["source"]] = place_of(cursor)
    if not saved.carried:
        _deal_rows_beyond_takes(state, places)
    useless = set()
    for rows, turns in outer_turns.items():
        if turns == turns[:1] * state["lanes"]:
            repeated_rows += _back_to_one_pass(places, rows)
        else:
            useless.add(rows.name)
    return places, repeated_rows, useless


def _deal_rows_beyond_takes(state: State, places: list[dict[str, Place]]) -> None:
    """Under a take, a mixture's lanes hold just the rows that its weights asked for. Other weights may ask for more."""
    for fields, *_ in state["layouts"].values():
        inner, stop = split_take(Layout.from_json(fields))
        for rows in _under_counted_repeats(inner, True) if stop < ENDLESS and len(inner.sources) > 1 else ():
            pieces = [lane[rows.name].piece for lane in places if rows.name in lane]
            if len(pieces) == len(places) and len({piece.turn for piece in pieces}) == 1:
                end = max(piece.high for piece in pieces)
                for number, lane in enumerate(places):
                    low, high = Cut(len(places)).share(rows.count - end, number)
                    lane[rows.name] = lane[rows.name]._replace(spare=(end + low, end + high) if low < high else ())


def _begun(cursor: Cursor) -> Iterator[Cursor]:
    """A cursor and those inside it, but none under a skip that has not yet skipped."""
    yield cursor
    if not ("input" in cursor and cursor.get("at") == 0):
        for inner in inner_cursors(cursor):
            yield from _begun(inner)


def _under_counted_repeats(layout: Layout, is_under: bool = False) -> Iterator[SourcePass]:
    match layout:
        case SourcePass() if is_under:
            yield layout
        case Mixed(parts):
            for part in parts:
                yield from _under_counted_repeats(part, is_under)
        case Repeated(inner, times):
            yield from _under_counted_repeats(inner, is_under or times is not None)
        case Sliced(inner):
            yield from _under_counted_repeats(inner, is_under)


def _back_to_one_pass(places: list[dict[str, Place]], rows: SourcePass) -> int:
    """Put lanes that are in a later pass than others at the end of that one, since later passes are dealt anew.

    Returns the most rows that come again for it.
    """
    first, repeated_rows = min(lane[rows.name].piece.turn for lane in places), 0
    for lane in places:
        piece, done, *_ = lane[rows.name]
        if piece.turn != first:
            repeated_rows += done if piece.turn == (*first[:-1], first[-1] + 1) else rows.count
            lane[rows.name] = Place(piece._replace(turn=first, high=piece.low), 0, 0)
    return min(repeated_rows, rows.count)


def _revisions_by_task(identity: IdentityFields) -> dict[str, int]:
    lines = zip(identity["recipe"], identity["revisions"], strict=True)
    return {task: revision for (task, verb, _), revision in lines if verb == "open"}


def _old_names(old: IdentityFields, new: IdentityFields) -> dict[str, str]:
    """For each source that has a place to go on from, its name in the state.

    A source keeps its place if its name and rows are the same. It also does if it was renamed, which is taken to be so
    when exactly one name that is gone and exactly one that is new have these rows.
    """
    before, now = _rows_by_task(old), _rows_by_task(new)
    old_names = {}
    for name, rows in now.items():
        if before.get(name) == rows:
            old_names[name] = name
        elif name not in before:
            gone = [other for other in before.keys() - now.keys() if before[other] == rows]
            added = [other for other in now.keys() - before.keys() if now[other] == rows]
            if len(gone) == len(added) == 1:
                old_names[name] = gone[0]
    return old_names


def _rows_by_task(identity: IdentityFields) -> dict[str, object]:
    """What tells each source's rows from others: the data's fingerprint, and the selection from it."""
    recipe, data = identity["recipe"], identity["data"]
    return {task: (data[task][2], selection) for task, verb, selection in recipe if verb == "open"}


def _places(state: State, lane: Lane, cursor: ReadCursor) -> dict[str, Place]:
    """The places of the sources under one read, found by laying out the lane's route as the old recipe did."""
    fields, unit, whole_units = state["layouts"][cursor["read"]]
    layout, share, turn = Layout.from_json(fields), cursor.get("share", lane.share), tuple(cursor.get("turn", ()))
    if state["carried"] and lane.places and cursor.get("carried", True):
        layout = split_take(layout)[0] if state["carried"]["takes"] else layout
        return layout.go_on(lane.places, share, lane.lanes, turn, lane.earlier_batches // lane.lanes).places(
            cursor["at"]
        )
    places = layout.lane(share, Cut(lane.lanes, unit, whole_units), turn).places(cursor["at"])
    inner = split_take(layout)[0]
    is_last = share == lane.lanes - 1
    if inner is not layout and isinstance(inner, SourcePass) and is_last and (not inner.shuffle or inner.shuffle.fixed):
        # In a fixed order, the rows beyond a take are in no lane's piece. The last lane gets them, for a larger take.
        place = places[inner.name]
        places[inner.name] = place._replace(piece=place.piece._replace(high=inner.rows))
    return places
