"""A job whose ranks are forks, so that a stack is imported only once."""

import os
import uuid
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def on_ranks(world_size, function, *arguments):
    """What the function returns on each rank."""
    name = Path(uuid.uuid4().hex).absolute()

    def run(rank):
        os.environ["RANK"] = str(rank)
        dist.init_process_group("gloo", f"file://{name}", timedelta(seconds=60), world_size, rank)
        torch.save(function(*arguments), f"{name}.{rank}")
        dist.barrier()

    torch.multiprocessing.start_processes(run, nprocs=world_size, start_method="fork")
    return [torch.load(f"{name}.{rank}") for rank in range(world_size)]
