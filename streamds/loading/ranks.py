"""Which rank this process is, and of how many."""

import os
import sys
from typing import TYPE_CHECKING, NamedTuple

from streamds.arguments import whole_number
from streamds.concurrency.job import torch_distributed
from streamds.errors import StreamdsError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


def process_group(group: "ProcessGroup | DeviceMesh | None") -> "ProcessGroup | None":
    """The group of what was given as ``group=``. A mesh may have several dimensions if all are data-parallel."""
    meshes = sys.modules.get("torch.distributed.device_mesh")
    if group is None or meshes is None or not isinstance(group, meshes.DeviceMesh):
        return group
    if group.ndim == 1:
        return group.get_group()
    names = group.mesh_dim_names or ()
    if not names or not all(name.startswith(("dp", "data", "fsdp", "replicate", "shard")) for name in names):
        raise StreamdsError(
            f"group= is a mesh with the dimensions {names or group.ndim}, and only you know which of them share out "
            'the data. Give the data-parallel one, as in mesh["dp"], or several, as in '
            'mesh["replicate", "shard"]._flatten().'
        )
    return group._flatten().get_group()


def in_job() -> bool:
    """Whether this process has others that it takes steps with."""
    return default_rank(None).world_size > 1


def can_reach(rank_info: "RankInfo", group: "ProcessGroup | None") -> bool:
    """Whether the process group is that of the ranks which share out the data."""
    return torch_distributed() is not None and default_rank(group) == rank_info


def unreachable(rank_info: "RankInfo", way_out: str) -> StreamdsError:
    """The error of a loader that cannot do without the other ranks. ``way_out`` is what the user can do instead."""
    reason = (
        "torch.distributed is not initialised. Call init_process_group first"
        if torch_distributed() is None
        else f"its process group is not one of {rank_info.world_size} ranks with this as rank {rank_info.rank}. "
        "Pass the data-parallel group as group="
    )
    return StreamdsError(f"This loader needs to reach the other ranks, but {reason}; or {way_out}.")


class RankInfo(NamedTuple):
    """A process's place among those that share out the data."""

    rank: int
    world_size: int

    @classmethod
    def find(
        cls, rank: int | None = None, world_size: int | None = None, group: "ProcessGroup | DeviceMesh | None" = None
    ) -> "RankInfo":
        """As given; else by ``group``, by torch.distributed, or by torchrun's variables."""
        if rank is None or world_size is None:
            found = default_rank(process_group(group))
            if rank is None and world_size not in (None, 1, found.world_size):
                raise StreamdsError(f"world_size={world_size!r} needs rank= too.")
            rank = (0 if world_size == 1 else found.rank) if rank is None else rank
            world_size = found.world_size if world_size is None else world_size
        rank_info = cls(whole_number("rank", rank), whole_number("world_size", world_size, 1))
        if rank_info.rank >= rank_info.world_size:
            raise StreamdsError(f"rank must be below world_size, but rank is {rank} and world_size is {world_size}.")
        return rank_info


def default_rank(group: "ProcessGroup | None") -> RankInfo:
    if (distributed := torch_distributed()) is not None:
        if (rank := distributed.get_rank(group)) < 0:
            raise StreamdsError("This process is no member of the group it was given. Pass the group that holds it.")
        return RankInfo(rank, distributed.get_world_size(group))
    if group is not None:
        raise StreamdsError("group= needs torch.distributed to be initialised.")
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return RankInfo(int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else RankInfo(0, 1)
