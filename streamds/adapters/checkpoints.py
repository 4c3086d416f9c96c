"""A loader's state under ``torch.distributed.checkpoint``.

That library takes a nested state apart, loads only the keys that a fresh loader's state has, and keeps each value from
one rank of its own choice. So a state goes to it as one string, which covers all ranks. It tells an object nothing of
who asks for its state, so the call stack has to.
"""

import json
import sys
from collections.abc import Mapping

from streamds.adapters.callers import frames_of
from streamds.errors import StreamdsError, notice
from streamds.loading.progress import Progress

_PACKAGE = "torch.distributed.checkpoint"
_KEY = "streamds_json"  # It is in users' checkpoints, and never changes.


def for_distributed_checkpoint(progress: Progress) -> dict[str, object] | None:
    """The state in the form that the library can load, if that is who asks."""
    if _PACKAGE not in sys.modules:
        return None
    saving = list(frames_of(f"{_PACKAGE}.state_dict_saver"))
    if not saving and not any(frames_of(f"{_PACKAGE}.state_dict_loader")):
        return None
    state = progress.state()
    if saving and not any(frame.f_locals.get("no_dist") for frame in saving):  # All ranks are saving.
        if progress.can_reach_ranks or progress.covers_all_lanes(state):
            state = progress.gather(state)
        else:
            notice(
                "This checkpoint has the place of only one rank's lanes, so a resume will replay the others. "
                "Give the loader its data-parallel group=, in place of rank= and world_size=."
            )
    return {_KEY: json.dumps(state), "epoch": state["epoch"], "position": state["position"]}


def unpacked(state: object) -> object:
    """A state from its JSON text, or from the form above. Anything else is returned as it is."""
    text = state.get(_KEY) if isinstance(state, Mapping) else state
    if not isinstance(text, str):
        return state
    try:
        return json.loads(text)
    except ValueError:
        raise StreamdsError(
            f"This is not a whole loader state, but the text {text[:40]!r}. Give what state_dict() returned."
        ) from None
