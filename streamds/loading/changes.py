"""Carrying each source's place from a state over to another recipe.

Cursors mean something only to the recipe that made them. So each is turned into *places*, which say how far a lane
has come in each source's rows, and the new recipe begins from those.
"""

from dataclasses import dataclass

from streamds.errors import StreamdsError
from streamds.loading.state import Carried, Identity, IdentityFields, Start, State, start_of
from streamds.loading.takes import extends_take, with_takes
from streamds.order.lanes import Cut
from streamds.order.layouts import Layout, Rows, split_take
from streamds.order.routes import Place
from streamds.plan.cursors import ReadCursor, nested_cursors
from streamds.plan.flows.parts import place_of
from streamds.plan.planner import Plan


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


def carry_over(state: State, plan: Plan, differences: list[str]) -> tuple[Start, Changes, dict[str, str]]:
    """Where a plan goes on from a state of another recipe, the report, and the old names of the tasks that go on."""
    identity = Identity(plan).fields
    if state.get("ahead"):
        raise StreamdsError(
            'allow_changes cannot go on from ranks that stood at different places under uneven="keep". '
            "Finish the epoch with the old recipe, or use a checkpoint from before the first lane ended."
        )
    if "ended" in state and extends_take(state, identity):
        state = state.copy()
        state.update(state.pop("ended"))
    saved = start_of(state)
    if len(saved.cursors) < state["lanes"]:
        raise StreamdsError(
            f"allow_changes needs the places of all {state['lanes']} lanes, and this state has {len(saved.cursors)}. "
            "Load the list of all ranks' states, or save with state_dict(gather=True)."
        )
    old_names = _old_names(state, identity)
    places, repeated_rows = [], 0
    for lane in range(state["lanes"]):
        # After an earlier change, a source that has not been read since is still where that change left it.
        found = dict(saved.carried.places[lane]) if saved.carried else {}
        for cursor in nested_cursors(saved.cursors[lane][1]):
            if cursor.get("done"):  # A row or a group is part-used, and will be read again whole.
                repeated_rows += cursor["of"] if "of" in cursor else 1  # noqa: SIM401  # mypy narrows only by ``in``.
            if "read" in cursor:
                found |= _places(state, saved.carried, lane, cursor)
            elif "chains" in cursor:
                found[cursor["source"]] = place_of(cursor)
        places.append({new: _renamed(found[old], new) for new, old in old_names.items() if old in found})
    changes = Changes(
        differences,
        kept=list(old_names),
        restarted=[name for name in identity["data"] if name not in old_names],
        removed=[name for name in state["data"] if name not in old_names.values() and name not in identity["data"]],
        repeated_rows=repeated_rows,
    )
    batches = saved.position + (saved.carried.batches if saved.carried else 0)
    carried = with_takes(Carried(places, batches), state, plan, old_names) if batches else None
    return Start(saved.epoch, carried=carried), changes, old_names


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


def _renamed(place: Place, name: str) -> Place:
    return Place.from_json(name, place.to_json())


def _places(state: State, carried: Carried | None, lane: int, cursor: ReadCursor) -> dict[str, Place]:
    """The places of the sources under one read, found by laying out the lane's route as the old recipe did."""
    fields, unit, whole_units = state["layouts"][cursor["read"]]
    layout, share, turn = Layout.from_json(fields), cursor.get("share", lane), tuple(cursor.get("turn", ()))
    if carried and carried.places[lane] and cursor.get("carried", True):
        layout = split_take(layout)[0] if carried.takes else layout
        route = layout.go_on(carried.places[lane], share, state["lanes"], turn)
        return route.places(cursor["at"])
    places = layout.lane(share, Cut(state["lanes"], unit, whole_units), turn).places(cursor["at"])
    inner = split_take(layout)[0]
    if inner is not layout and isinstance(inner, Rows) and inner.shuffle is None and share == state["lanes"] - 1:
        # Without a shuffle, the rows beyond a take are in no lane's piece. The last lane gets them, for a larger take.
        place = places[inner.name]
        places[inner.name] = place._replace(piece=place.piece._replace(high=inner.rows))
    return places
