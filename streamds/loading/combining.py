"""Making one state of the states of several ranks."""

from collections.abc import Sequence

from streamds.errors import StreamdsError
from streamds.loading.ranks import RankInfo
from streamds.loading.state import State, Totals


def combine(states: Sequence[State]) -> State:
    """The state of the whole job, as far as these checked states tell it. Its checksum is no longer right."""
    first = min(states, key=_place)
    for number, state in enumerate(states[1:], 1):
        if _place(state) != _place(states[0]) and not _are_of_one_step(states):
            raise StreamdsError(
                f"The states are of different steps: state 0 is at item {states[0]['position']} of epoch "
                f"{states[0]['epoch']}, and state {number} at item {state['position']} of epoch {state['epoch']}. "
                "Save on all ranks after the same step."
            )
        if state.get("weights") != states[0].get("weights"):
            raise StreamdsError(
                f"The ranks of states 0 and {number} set different weights: {states[0].get('weights')} and "
                f"{state.get('weights')}. Call set_weights with the same weights on every rank, at the same step."
            )
        same = {key: state[key] == states[0][key] for key in ("recipe", "revisions", "data", "lanes")}
        same["carried"] = state["epoch"] != states[0]["epoch"] or _changed_at(state) == _changed_at(states[0])
        if key := next((key for key in same if not same[key]), None):
            raise StreamdsError(f"States 0 and {number} are of different loaders: their {key!r} differs.")
    combined = first.copy()
    combined["cursors"], combined["totals"], ahead = {}, _totals_of_job(states), []
    for state in sorted(states, key=_place, reverse=True):  # Of the ranks that share a lane, the hindmost counts.
        if state["epoch"] == first["epoch"]:
            combined["cursors"] |= state["cursors"]
            if combined["carried"] and state["carried"]:  # A rank may know where the change found its own lanes alone.
                for lane in map(int, state["cursors"]):
                    combined["carried"]["places"][lane] = state["carried"]["places"][lane]
                combined["carried"].setdefault("balances", {}).update(state["carried"].get("balances", {}))
        if "ended" in state and "ended" in combined:
            combined["ended"]["cursors"] |= state["ended"]["cursors"]
        ahead += [places for places in state.get("ahead", ()) if places not in ahead]
    if _place(max(states, key=_place)) != _place(first):
        ahead.append([_place(state) for _, state in sorted(_by_rank(states).items())])
    combined["ahead"] = ahead
    return combined


def totals_of_rank(states: Sequence[State], rank_info: RankInfo) -> Totals:
    """What a rank goes on counting from: its own totals if they are there, and else its part of the job's."""
    if (own := _by_rank(states).get(rank_info)) is not None:
        return own["totals"]
    return part_of(_totals_of_job(states), rank_info)


def part_of(totals: Totals, rank_info: RankInfo) -> Totals:
    """One rank's even part. The parts of all ranks add up to the whole."""
    return {task: [(n + rank_info.rank) // rank_info.world_size for n in counts] for task, counts in totals.items()}


def _place(state: State) -> list[int]:
    return [state["epoch"], state["position"]]


def _changed_at(state: State) -> int | None:
    return state["carried"]["batches"] if state["carried"] else None


def _by_rank(states: Sequence[State]) -> dict[RankInfo, State]:
    """A state that names no rank stands for a whole job."""
    return {RankInfo(*state["rank"][:2]) if "rank" in state else RankInfo(0, 1): state for state in states}


def _are_of_one_step(states: Sequence[State]) -> bool:
    """Whether these are all ranks of a job under ``uneven="keep"``, where one that passed over steps is further on."""
    furthest = max(states, key=_place)
    if "rank" not in furthest:
        return False
    _, world_size, has_passed_steps = furthest["rank"]
    return has_passed_steps and set(_by_rank(states)) == {(rank, world_size) for rank in range(world_size)}


def _totals_of_job(states: Sequence[State]) -> Totals:
    """The sum over all ranks. Those whose states are missing are taken to have had as much as the others."""
    by_rank = _by_rank(states)
    world_size = min(rank_info.world_size for rank_info in by_rank)
    known = [state["totals"] for rank_info, state in by_rank.items() if rank_info.world_size == world_size]
    return {
        task: [sum(totals.get(task, (0, 0))[kind] for totals in known) * world_size // len(known) for kind in range(2)]
        for task in dict.fromkeys(task for totals in known for task in totals)
    }
