"""How a recipe is run. Of all this only the number of lanes bears on the order of batches."""

from multiprocessing.context import BaseContext
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Uneven: TypeAlias = Literal["pad", "drop", "keep"]
Format: TypeAlias = Literal["torch", "numpy"]


class Options(NamedTuple):
    """The checked arguments of ``Loader``, which documents them. None stands for a default that is found later."""

    rank: int | None = None
    world_size: int | None = None
    group: "ProcessGroup | None" = None
    lanes: int | None = None
    uneven: Uneven = "pad"
    format: Format = "torch"
    pin_memory: bool = False
    workers: int = 0
    persistent_workers: bool = False
    context: str | BaseContext | None = None
    timeout: float | None = None
    skip_errors: int = 0
    worker_timeout: float | None = None
    seeds_globals: bool = True  # The global generators, for each row that a user's function sees.
    site: str | None = None  # Where the program built the loader, if all ranks must build the same one there.
