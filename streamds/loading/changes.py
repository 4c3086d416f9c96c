"""Carrying each source's place from a state over to another recipe."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from streamds.errors import StreamdsError
from streamds.loading.epoch import Carried, Start
from streamds.loading.state import State, start_of
from streamds.order.lanes import Cut
from streamds.order.layouts import Layout
from streamds.order.routes import Place
from streamds.plan.flows.base import Cursor


@dataclass(frozen=True)
class Changes:
    """What ``load_state_dict(state, allow_changes=True)`` found and did. Tasks are listed by name."""

    differences: list[str]
    kept: list[str]  # They go on from their places.
    restarted: list[str]  # New, or with other rows than before: they begin at their first row.
    removed: list[str]
    repeated_rows: int  # At most so many rows, part-used in packs or groups, come again.

    def __str__(self) -> str:
        lists = {"Going on from their places": self.kept, "From the beginning": self.restarted, "Gone": self.removed}
        lines = [f"Resuming with changes: {'; '.join(self.differences)}."]
        lines += [
            f"{title}: {', '.join(name or 'the dataset' for name in names)}." for title, names in lists.items() if names
        ]
        repeats = f"At most {self.repeated_rows} part-used rows are" if self.repeated_rows else "No row is"
        return " ".join([*lines, f"{repeats} repeated."])


def carry_over(state: State, identity: State, differences: list[str]) -> tuple[Start, Changes]:
    saved = start_of(state)
    if len(saved.cursors) < state["lanes"]:
        raise StreamdsError(
            f"allow_changes needs the places of all {state['lanes']} lanes, and this state has {len(saved.cursors)}. "
            "Load the list of all ranks' states, or save with state_dict(gather=True)."
        )
    names = _matched(state, identity)
    places, repeated = [], 0
    for lane in range(state["lanes"]):
        cursors = list(_cursors_in(saved.cursors[lane][1]))
        repeated += sum(cursor.get("of", 1) for cursor in cursors if cursor.get("done"))
        found = dict(saved.carried.places[lane]) if saved.carried else {}
        for cursor in cursors:
            if "read" in cursor:
                found |= _places(state, saved.carried, lane, cursor)
        places.append({new: Place.from_json(new, found[old].to_json()) for new, old in names.items() if old in found})
    earlier = saved.position + (saved.carried.batches if saved.carried else 0)
    changes = Changes(
        differences,
        kept=list(names),
        restarted=[name for name in identity["data"] if name not in names],
        removed=[name for name in state["data"] if name not in names.values() and name not in identity["data"]],
        repeated_rows=repeated,
    )
    return Start(saved.epoch, carried=Carried(places, earlier) if earlier else None), changes


def _matched(old: State, new: State) -> dict[str, str]:
    """For each source that has a place to go on from, its name in the state: the same, or that of the same rows."""
    before, now = _contents(old), _contents(new)
    names = {name: name for name in now if before.get(name) == now[name]}
    for name in now.keys() - before.keys():
        twins = [other for other in before.keys() - now.keys() if before[other] == now[name]]
        if len(twins) == 1 and [now[other] for other in now.keys() - before.keys()].count(now[name]) == 1:
            names[name] = twins[0]
    return {name: names[name] for name in now if name in names}


def _contents(state: State) -> dict[str, Any]:
    return {task: (state["data"][task][2], rows) for task, verb, rows in state["recipe"] if verb == "open"}


def _cursors_in(cursor: Cursor) -> Iterator[Cursor]:
    yield cursor
    for inner in cursor.get("parts", [cursor["input"]] if "input" in cursor else []):
        yield from _cursors_in(inner)


def _places(state: State, carried: Carried | None, lane: int, cursor: Cursor) -> dict[str, Place]:
    fields, unit, whole_units = state["layouts"][cursor["read"]]
    layout, share, turn = Layout.from_json(fields), cursor.get("share", lane), tuple(cursor.get("turn", ()))
    if carried and carried.places[lane] and cursor.get("carried", True):
        route = layout.go_on(carried.places[lane], share, state["lanes"], turn)
    else:
        route = layout.lane(share, Cut(state["lanes"], unit, whole_units), turn)
    return route.places(cursor["at"])
