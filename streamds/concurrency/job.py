"""The key-value store of a torch.distributed job, through which its processes leave each other notes."""

import os
import sys
import uuid
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store

_PROCESS = uuid.uuid4().hex


def torch_distributed() -> ModuleType | None:
    """torch.distributed if it is initialised, which it cannot be before torch is imported."""
    module = sys.modules.get("torch.distributed")
    return module if module is not None and module.is_available() and module.is_initialized() else None


def job_prefix(store: "Store", rank: int, world_size: int) -> str:
    """What the keys of this start of the job begin with. It waits for no other rank.

    Under torchrun the store outlives a restart, and nodes disagree on how many there have been. So the store numbers
    the starts, and a process that finds its rank taken by another begins the next. A rank that never used the store in
    the earlier start cannot tell until another does, so ask again at each use.
    """
    key, process = f"streamds/{world_size}", f"{_PROCESS}/{os.getpid()}"
    start = int(store.compare_set(key, "", "0"))  # This sets the key only if it is absent, and returns its value.
    while store.compare_set(f"{key}/{start}/{rank}", "", process) != process.encode():
        start = int(store.compare_set(key, str(start), str(start + 1)))
    return f"{key}/{start}"
