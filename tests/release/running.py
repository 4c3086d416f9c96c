"""Carrying out the runs through the public API, in the same way for a record and for its test."""

import hashlib
import json
from itertools import islice

import numpy as np

import streamds as sds

FOLLOWING = 4  # So many steps are recorded after each state.


def as_saved(state):
    return json.loads(json.dumps(state))


def digest(item):
    """A short hash of an item's names, values and array types, and of whether it is filler."""

    def spell(array):
        array = np.asarray(array)
        return [array.dtype.name, array.shape, array.tolist()]

    # No release had use_cache, which says nothing of the data.
    values = {name: value for name, value in item.items() if name != "use_cache"}
    text = json.dumps([values, getattr(item, "filler", False)], sort_keys=True, default=spell)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def rows_of(items):
    """By task, the numbers of the stored rows that the items hold. An item that cannot tell has them as ``n``."""
    found = {}
    for item in items:
        origins = getattr(item, "rows", None) or [("", int(n)) for n in np.atleast_1d(item["n"])]
        for line in origins:
            for task, row in line if isinstance(line, list) else [line]:
                found.setdefault(task, set()).add(row)
    return {task: sorted(numbers) for task, numbers in found.items()}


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


def resumed(run, states, ranks=1):
    loaders = _loaders(run.stream(), ranks, run.options)
    for loader in loaders:
        loader.load_state_dict(as_saved(states))
    return loaders


def resume(run, states, ranks):
    """For each rank, the digests that follow a state or a list of states."""
    return [_take(_epochs(loader), FOLLOWING) for loader in resumed(run, states, ranks)]


def rest_of_epoch(loader, most=400):
    """The rows up to the end of the epoch. If that is not within ``most`` steps, those of the next few steps."""
    items = list(islice(loader, most))
    return rows_of(items if len(items) < most else items[:FOLLOWING])


def _data_loader(run, epoch):
    from torchdata.stateful_dataloader import StatefulDataLoader

    dataset = run.stream().to_torch(**run.options)
    dataset.set_epoch(epoch)
    return StatefulDataLoader(dataset, batch_size=run.batch_size, num_workers=run.workers)


def play_torch(run):
    loader = _data_loader(run, run.epoch)
    feed = iter(loader)
    return {"before": _take(feed, 3), "state": as_saved(loader.state_dict()), "after": _take(feed, FOLLOWING)}


def resumed_torch(run, state):
    loader = _data_loader(run, 0)  # The epoch must come from the state.
    loader.load_state_dict(as_saved(state))
    return loader


def contents(dataset):
    """A dataset's classes and rows, as text in which a type or a sign that differs shows."""
    rows = [{name: repr(value) for name, value in row.items()} for row in dataset]
    return {"classes": dataset.label_names, "types": list(map(str, dataset.schema.types)), "rows": rows}
