"""The notice that a rank's shuffle buffers take a lot of memory."""

from streamds.arguments import describe_size
from streamds.plan.planner import Plan
from streamds.recipe.counters import Counters

BUFFERS_A_LANE = 1.5
_NOTICED_BYTES = 2 * 10**9


def note_memory(plan: Plan, own_lanes: int, counters: Counters) -> None:
    total = int(own_lanes * BUFFERS_A_LANE * plan.buffer_bytes())
    if total > _NOTICED_BYTES:
        lanes = f"for its {own_lanes} lanes" if own_lanes > 1 else "for its lane"
        counters.notices["memory"] = (
            f"this rank will hold about {describe_size(total)} of shuffle buffers {lanes}. If that is too much, "
            f"give shuffle a smaller buffer{', or use more ranks' if own_lanes > 1 else ''}."
        )
