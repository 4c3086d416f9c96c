"""Who is asking for data.

A ``DataLoader`` tells its dataset nothing of its batch size, Accelerate nothing of splitting it again, and Lightning
nothing of reading ahead, and ``torch.distributed.checkpoint`` nothing of taking a state apart. Yet each decides whether
rows are lost, and the call stack is the only place that says so. This module imports no framework.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from streamds.errors import StreamdsError, notice
from streamds.loading.progress import Progress

_CHECKPOINT = "torch.distributed.checkpoint"
_KEY = "streamds_json"  # It is in users' checkpoints, and never changes.


def frames_of(*modules: str) -> Iterator[FrameType]:
    """Each running function, innermost first, whose module's name ends in one of these."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).endswith(modules):
            yield frame
        frame = frame.f_back


def callers(*modules: str) -> list[dict[str, Any]]:
    """The variables of each running method in these modules."""
    return [frame.f_locals for frame in frames_of(*modules) if "self" in frame.f_locals]


def follow_lightning(loader: object, stream: object, progress: Progress) -> bool:
    """Returns whether Lightning is asking."""
    if found := callers("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"):
        _follow_fit(found[0]["self"], loader, stream, progress)
    return any(frames_of("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers"))


def _follow_fit(loop: Any, loader: object, stream: object, progress: Progress) -> None:
    """If Lightning is training on this very loader, take its epoch, and refuse what would skip or repeat data."""
    sources = loop._combined_loader.flattened if loop._combined_loader is not None else ()
    way_out = "Give it streamds.integrations.lightning.DataModule(train=...) instead."
    if any(source is stream for source in sources):
        raise StreamdsError(f"Lightning would give every rank all of a Stream, in one order. {way_out}")
    if not any(source is loader for source in sources):
        return
    if progress.steps_left() is None:
        raise StreamdsError(
            f"Lightning reads ahead of a loader with no length, so its checkpoints would skip a batch. {way_out}"
        )
    progress.set_epoch(progress.recipe.epoch + loop.epoch_progress.current.processed)
    counted = loop.epoch_loop.batch_progress.current.ready
    taken = progress.steps_taken() if progress.is_resuming else 0
    if counted and counted != taken:
        raise StreamdsError(
            f"Lightning resumes at step {counted} of the epoch, but the loader is at step {taken}: the number of "
            f"ranks has changed, or Lightning did not load the loader's state. {way_out}"
        )


def refuse_unprepared(progress: Progress) -> None:
    """Refuse a plain loader in a job of Accelerate, which would neither save its place nor gather its last rows."""
    state = sys.modules.get("accelerate.state")
    processes = state.AcceleratorState._shared_state.get("num_processes", 1) if state else 1
    if processes == 1 or progress.rank_info.world_size == 1:
        return
    modules = (str(frame.f_globals.get("__name__")) for frame in frames_of(""))
    if not any(module.startswith(("streamds.integrations.", "transformers.trainer")) for module in modules):
        raise StreamdsError(
            "Accelerate does not know this Loader, so gather_for_metrics would miscount its last batches and "
            "save_state would leave it out. Use streamds.integrations.accelerate.prepare(accelerator, loader)."
        )


def for_distributed_checkpoint(progress: Progress) -> dict[str, object] | None:
    """The state as one string that covers all ranks, if ``torch.distributed.checkpoint`` asks for it.

    That takes a nested state apart, loads only the keys that a fresh loader's has, and keeps each value from one rank.
    """
    if _CHECKPOINT not in sys.modules:
        return None
    saving = list(frames_of(f"{_CHECKPOINT}.state_dict_saver"))
    if not saving and not any(frames_of(f"{_CHECKPOINT}.state_dict_loader")):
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
