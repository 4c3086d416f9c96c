"""New weights for a running loader's outermost mixture.

Where lanes mix as they read, their cursors serve under any weights. Where the order is arithmetic on the weights, each
source's place is carried over, as after any change of recipe.
"""

from copy import deepcopy
from dataclasses import replace
from typing import Any

from streamds.errors import StreamdsError, notice
from streamds.loading.changes import carry_over
from streamds.loading.combining import combine
from streamds.loading.progress import Progress
from streamds.loading.ranks import unreachable
from streamds.loading.state import Bookmark, State, bookmarks, checked, start_of
from streamds.plan.cursors import Cursor, mix_cursor
from streamds.plan.flows.base import Flow
from streamds.plan.flows.batches import Batches
from streamds.plan.flows.mix import Mixer
from streamds.plan.flows.repeat import Repetition
from streamds.plan.lane import Lane
from streamds.plan.planner import Plan
from streamds.recipe.mixture import GivenWeights, Weights, checked_weights
from streamds.recipe.nodes import Mix, Node, mixture_of, with_inputs


def set_weights(progress: Progress, given: GivenWeights) -> None:
    """Go on from the next step with these weights. If they are refused, nothing has changed."""
    if (mixture := mixture_of(progress.plan.node)) is None:
        raise StreamdsError("set_weights needs a mixture, and this loader's stream is none. Make one with sds.mix.")
    weights = checked_weights("weights", mixture.names, given)
    if progress.active_loop is None:
        progress.undo_peek()
    state = progress.state()
    plan = Plan(_with_weights(progress.plan.node, weights), progress.plan.lanes)
    keeps_cursors = _outline(plan.flow) is not None and _outline(plan.flow) == _outline(progress.plan.flow)
    notes: list[Any] = [[weights, state, _held_cursors(progress, state) if keeps_cursors else {}]]
    if progress.peers.in_touch:
        notes = progress.peers.exchange(notes[0], "every rank to call set_weights", None)
    for rank, (other, _, _) in enumerate(notes):
        if other != notes[0][0]:
            first, second = (dict(zip(mixture.names, each, strict=True)) for each in (notes[0][0], other))
            raise StreamdsError(
                f"Ranks 0 and {rank} set different weights: {first} and {second}. Give all the same, for instance "
                "by broadcasting those of rank 0."
            )
    saved = combine(checked([each for _, each, _ in notes]))
    if weights == mixture.given:
        return
    if not saved["position"] and not saved["carried"]:
        start = replace(start_of(saved), cursors={}, earlier={})
    elif len(saved["cursors"]) < plan.lanes and not plan.endless and progress.options.uneven != "keep":
        # Each rank finds the end of the epoch by reading the others' lanes, and cannot tell where those now stand.
        raise unreachable(progress.rank_info, 'set weights between epochs, or use uneven="keep" or an endless repeat()')
    elif keeps_cursors:
        cursors = {lane: place for _, _, own in notes for lane, place in bookmarks(own).items()}
        start = replace(start_of(saved), cursors=cursors, earlier={})
    else:
        # The round goes on, by whole steps so that each rank keeps its lanes. Else later lanes might never get a turn.
        next_lane = (saved["position"] - saved["position"] % progress.rank_info.world_size) % plan.lanes
        start, changes, _ = carry_over(saved, plan, [], ["set_weights"], progress.current.own_lanes, next_lane)
        if changes.repeated_rows:
            notice(f"After set_weights, at most {changes.repeated_rows} rows come again, since they were part-used.")
    progress.reweigh(plan, start)


def with_saved_weights(node: Node, state: State) -> Node:
    """The recipe with the weights that were set when a state was saved, unless its mixture has been changed since."""
    saved = [arguments for task, verb, arguments in state["recipe"] if (task, verb) == ("", "mix")]
    if "weights" not in state or (mixture := mixture_of(node)) is None or saved != [mixture.arguments()]:
        return node
    return _with_weights(node, tuple(state["weights"][name] for name in mixture.names))


def require_cursors(state: State, plan: Plan, own_lanes: range) -> None:
    """A lane cannot be read again up to the position, since a state does not tell which weights held on the way."""
    lacking = [lane for lane in own_lanes if str(lane) not in state["cursors"] | state.get("earlier", {})]
    if "weights" in state and (state["position"] or state["carried"]) and lacking and not plan.flow.seekable:
        raise StreamdsError(
            f"After set_weights, a state needs a place for each lane, and this one has none for lane {lacking[0]}. "
            "Load the list of all ranks' states, or save with state_dict(gather=True)."
        )


def _with_weights(node: Node, weights: Weights) -> Node:
    if isinstance(node, Mix):
        return replace(node, mixture=replace(node.mixture, given=weights))
    return with_inputs(node, lambda before: _with_weights(before, weights))


def _outline(flow: Flow) -> object:
    """What decides the shape of cursors, if the flow comes from one ``Mixer`` that never begins anew."""
    if isinstance(flow, Mixer):
        return flow.mixture.names, flow.mixture.by, flow.until, list(map(type, flow.parts))
    inner = _outline(flow.inputs[0]) if flow.inputs and not isinstance(flow, Repetition) else None
    return inner and (type(flow), inner)


def _held_cursors(progress: Progress, state: State) -> dict[str, Bookmark]:
    """The cursors of this rank's lanes, in which the old weights hold for the rows that later stages have begun on."""
    progress.close()
    cursors = deepcopy(state["cursors"])
    given = next(flow for flow in progress.plan.flows() if isinstance(flow, Mixer)).mixture.given
    for lane, (_, cursor) in cursors.items():
        own = mix_cursor(cursor)
        last = _last_draw(progress.plan.flow, progress.current.uncounted_lane(int(lane)), cursor)
        if last > own["draws"]:
            own["held"] = [*own.get("held", ()), (last, list(given) if given else None)]
    return cursors


def _last_draw(flow: Flow, lane: Lane, cursor: Cursor) -> int:
    """How far the mixture must give the same rows, for a part-used row or group to be made the same again."""
    if isinstance(flow, Mixer):
        return mix_cursor(cursor)["draws"]
    (inner,) = flow.inputs
    if isinstance(flow, Batches) and flow.stage.group_rows is None:
        return _last_draw(inner, lane, cursor)
    assert "input" in cursor
    rows = inner.backlog(lane, cursor["input"])
    if cursor.get("done"):
        wanted = cursor["of"] + 1 if "of" in cursor else 1  # Where a group ends may depend on the row after it.
        rows.drop(min(rows.fill(wanted), wanted))
    return _last_draw(inner, lane, rows.cursor)
