"""What is left of each ``take`` when the recipe is changed in the middle of an epoch.

A take counts from the beginning of the epoch, so the items that the old recipe took count against it. What remains is
dealt to the lanes anew.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from streamds.loading.state import Carried, IdentityFields, Start, State
from streamds.order.lanes import Cut, deal
from streamds.order.layouts import Layout, SourcePass, split_take
from streamds.order.quotas import ENDLESS
from streamds.plan.cursors import Cursor, inner_cursors, nested_cursors
from streamds.plan.flows.base import Flow
from streamds.plan.flows.batches import Batches
from streamds.plan.flows.limit import Limit
from streamds.plan.flows.read import Read
from streamds.plan.flows.repeat import Repetition
from streamds.plan.lane import Lane
from streamds.plan.planner import Plan
from streamds.recipe.nodes import Step
from streamds.recipe.stage import RangeStage

# A take is named by what it counts: batches, rows of the whole stream, or rows of the task with a certain first source.
_BATCHES, _ROWS, _TASK = "batches", "rows", "task "


def takes_of(plan: Plan) -> dict[Limit | Read, str]:
    """The flows that end at a take and can go on after a change, innermost first, with their names."""
    # A take of batches of consecutive rows is planned as a take of their rows.
    ends_in_range = isinstance(plan.node, Step) and isinstance(plan.node.stage, RangeStage)
    folded = plan.flow.input if ends_in_range and isinstance(plan.flow, Batches) else None

    def below(flow: Flow, is_repeated: bool) -> Iterator[tuple[Limit | Read, str]]:
        for inner in flow.inputs:
            yield from below(inner, is_repeated or isinstance(flow, Repetition))
        if not isinstance(flow, Limit | Read) or _stop(flow) == ENDLESS:
            return
        if flow is folded or _makes_batches(flow):
            if not is_repeated:
                yield flow, _BATCHES
        elif not is_repeated or plan.lanes == 1:  # Several lanes may be in different passes.
            yield flow, _ROWS if len(flow.sources) == len(plan.sources) else _TASK + flow.sources[0]

    named = dict(below(plan.flow, False))
    outermost = {name: flow for flow, name in named.items()}  # Of two takes of the same rows, the outer one counts.
    return {flow: name for flow, name in named.items() if outermost[name] is flow}


def sources_under_other_takes(plan: Plan) -> set[str]:
    """The sources under a take that cannot go on after a change, since no state tells how much is left of it."""
    takes = takes_of(plan)
    others = (flow for flow in plan.flows() if isinstance(flow, Limit) and flow.stop < ENDLESS and flow not in takes)
    return {name for flow in others for name in flow.sources}


def is_endless_but_for_take(plan: Plan) -> bool:
    """Whether the stream would go on if its last take were larger."""
    flow = next(reversed(takes_of(plan)), None)
    if flow is None or len(flow.sources) < len(plan.sources):
        return False
    uncut = split_take(flow.layout)[0].count if isinstance(flow, Read) else flow.input.count(Lane(plan.lanes))
    return uncut == ENDLESS


def extends_take(saved: IdentityFields, new: IdentityFields) -> bool:
    """Whether the new recipe's last take is larger than the saved one's, or gone."""

    def last_take(identity: IdentityFields) -> int:
        counts = [arguments["count"] for task, verb, arguments in identity["recipe"] if (task, verb) == ("", "take")]
        return counts[-1] if counts and isinstance(counts[-1], int) else ENDLESS

    return last_take(new) > last_take(saved)


def deal_takes(carried: Carried, saved: State, plan: Plan, old_names: Mapping[str, str]) -> None:
    """Enter in ``carried`` how many items each lane has left under each take of the new plan."""
    taken, start = _taken(saved), Start(0, carried=carried)
    takes = {flow: name for flow, name in takes_of(plan).items() if not _keeps_its_shares(flow, name, saved, old_names)}
    for flow, name in takes.items():
        unit = flow.unit if isinstance(flow, Read) else 1
        if name == _BATCHES:
            before = carried["batches"] * unit
        elif any(source in old_names for source in flow.sources):
            before = taken[name if name == _ROWS else _TASK + old_names.get(flow.sources[0], "")]
        else:
            continue
        lanes = (start.lane(Lane(plan.lanes, number), takes) for number in range(plan.lanes))
        counts = (flow.count(replace(lane, takes={**lane.takes, flow: ENDLESS})) for lane in lanes)
        available = [ENDLESS if count is None else count for count in counts]
        remaining = max(_stop(flow) - before, 0)
        edges = (Cut(plan.lanes, unit).share(remaining, share) for share in range(plan.lanes))
        shares = [high - low for low, high in edges]
        fits = all(share <= count for share, count in zip(shares, available, strict=True))
        carried["takes"][name] = before, shares if fits else deal(remaining, available)


def _keeps_its_shares(flow: Limit | Read, name: str, saved: State, old_names: Mapping[str, str]) -> bool:
    """Whether this is an unchanged take of one pass over one source. Then each lane finishes the share that it had."""
    if not isinstance(flow, Read) or not isinstance(split_take(flow.layout)[0], SourcePass):
        return False
    old_name = old_names.get(flow.sources[0])
    if old_name not in saved["layouts"] or (saved["carried"] and name in saved["carried"]["takes"]):
        return False
    fields, unit, _ = saved["layouts"][old_name]
    inner, stop = split_take(Layout.from_json(fields))
    return isinstance(inner, SourcePass) and stop == _stop(flow) and (name != _BATCHES or unit == flow.unit)


def _stop(flow: Limit | Read) -> int:
    if isinstance(flow, Read):
        return split_take(flow.layout)[1]
    return ENDLESS if flow.start else flow.stop


def _makes_batches(flow: Flow) -> bool:
    return isinstance(flow, Batches) or any(map(_makes_batches, flow.inputs))


def _taken(saved: State) -> Counter[str]:
    """How many rows had passed each take of the saved recipe, in all lanes together."""
    earlier = saved["carried"]["takes"] if saved["carried"] else {}
    taken: Counter[str] = Counter()
    for lane, (_, cursor) in saved["cursors"].items():
        for name, (count, is_carried) in dict(reversed(list(_counts(saved, cursor, True)))).items():
            # After an earlier change, cursors count from there.
            taken[name] += count + (earlier[name][0] if lane == "0" and is_carried and name in earlier else 0)
    return taken


def _counts(saved: State, cursor: Cursor, is_whole: bool) -> Iterator[tuple[str, tuple[int, bool]]]:
    """The takes in a cursor, outermost first: each one's count, and whether it is in the pass that a change found."""
    is_take = "at" in cursor and "input" in cursor
    if "read" in cursor:
        is_take = split_take(Layout.from_json(saved["layouts"][cursor["read"]][0]))[1] < ENDLESS
    if is_take and "at" in cursor:
        first = next(each for each in nested_cursors(cursor) if "read" in each or "source" in each)
        source = first["read"] if "read" in first else str(first.get("source"))
        yield _ROWS if is_whole else _TASK + source, (cursor["at"], bool(first.get("carried", True)))
    for inner in inner_cursors(cursor):
        yield from _counts(saved, inner, is_whole and "parts" not in cursor)
