"""Carrying out the runs through the public API, in the same way for the record and for its test."""

import hashlib
import json
import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from itertools import islice
from pathlib import Path

import numpy as np
import torch

import streamds as sds
from tests.release.recipes import GATHERED, RUNS

RECORD = Path(__file__).parent / "record.json"
FOLLOWING = 4  # So many steps are recorded after each state.


def as_saved(state):
    return json.loads(json.dumps(state))


def digest(item):
    """A short hash of an item's names, values and array types, and of whether it is filler."""

    def spell(array):
        array = np.asarray(array)
        return [array.dtype.name, array.shape, array.tolist()]

    text = json.dumps([dict(item), getattr(item, "filler", False)], sort_keys=True, default=spell)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _epochs(loader):
    for _ in range(10):
        yield from loader


def _take(items, steps):
    return [digest(item) for item in islice(items, steps)]


def _loaders(stream, ranks, options):
    return [sds.Loader(stream, rank=rank, world_size=ranks, format="numpy", **options) for rank in range(ranks)]


def play(run):
    """For each rank: the digests up to the state, the state, and the digests after it with no interruption."""
    states = None
    for build in (*run.earlier, run.stream):
        loaders = _loaders(build(), run.ranks, run.options)
        for loader in loaders if states else ():
            loader.load_state_dict(states, allow_changes=True)
        feeds = [_epochs(loader) for loader in loaders]
        before = [_take(feed, run.steps) for feed in feeds]
        states = [as_saved(loader.state_dict()) for loader in loaders]
    return {"before": before, "states": states, "after": [_take(feed, FOLLOWING) for feed in feeds]}


def resume(run, state, ranks):
    """For each rank, the digests that follow a state or a list of states."""
    loaders = _loaders(run.stream(), ranks, run.options)
    for loader in loaders:
        loader.load_state_dict(state)
    return [_take(_epochs(loader), FOLLOWING) for loader in loaders]


def _gather_on(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    meeting = (Path(folder) / "meeting").as_uri()
    torch.distributed.init_process_group("gloo", meeting, timedelta(seconds=120), world_size=2, rank=rank)
    states = {}
    for name in GATHERED:
        loader = sds.Loader(RUNS[name].stream(), format="numpy", **RUNS[name].options)
        feed = _epochs(loader)
        _take(feed, RUNS[name].steps)
        states[name] = as_saved(loader.state_dict(gather=True))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return states


def gather(folder):
    """For each of two processes, the states that it gathered, by the name of the run."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(_gather_on, range(2), [folder] * 2))


def _data_loader(run, epoch):
    from torchdata.stateful_dataloader import StatefulDataLoader

    dataset = run.stream().to_torch(**run.options)
    dataset.set_epoch(epoch)
    return StatefulDataLoader(dataset, batch_size=run.batch_size, num_workers=run.workers)


def play_torch(run):
    loader = _data_loader(run, run.epoch)
    feed = iter(loader)
    return {"before": _take(feed, 3), "state": as_saved(loader.state_dict()), "after": _take(feed, FOLLOWING)}


def resume_torch(run, state):
    loader = _data_loader(run, 0)  # The epoch must come from the state.
    loader.load_state_dict(state)
    return _take(loader, FOLLOWING)
